// Dense 3x3s by Winograd's F(2x2, 3x3) (Lavin and Gray, 2016): 16 products for a cell of 2x2
// outputs, in place of 36. Larger cells would lose digits, and spread a NaN past its window.
#pragma once

#include <optional>

#include "cpu/base/products.h"

namespace pdconv::cpu {

// A stencil that is a 3x3, dilated or not, along two axes. Dilated cells interleave.
struct Square {
  Tap centre, down, right;  // the last two step from tap to tap
  int index[9];             // in the stencil, row by row; -1 for a missing centre

  // With `direction` -1, against the taps. Empty unless a group's channels repay the transforms.
  static std::optional<Square> of(const Stencil& stencil, int direction, Index group_inputs,
                                  Index group_outputs);

  // The same, but empty also if `domain` has too few pixels, or the cells overhang it a lot.
  static std::optional<Square> over(const Stencil& stencil, int direction, const View& domain,
                                    const View& weight, Index groups);

  // The sides of the smallest box that whole cells fill.
  Tap period() const {
    const auto side = [](int step) { return std::max(2 * step, 1); };
    return {side(down.t + right.t), side(down.y + right.y), side(down.x + right.x)};
  }

  // Grows `box` to whole cells.
  Box covering(Box box) const;
};

// Fills 16 `transformed` matrices from one for each tap.
template <class R>
void transform_weights(const Square& square, const Matrices<R>& weights,
                       const Matrices<R>& transformed, int threads);

// One thread's work on cells.
template <class R>
class Winograd {
 public:
  // Either result may be unwanted: `weights` are then absent, or `sums` null. `sums` get the
  // gradient of each tap's weights, as (channels of the result, channels of the source).
  Winograd(const Square& square, const Matrices<R>& weights, const Matrices<R>* sums);

  // Convolves `source`, which must surround the box's cells. For the weights' gradient, `partner`
  // is the gradient of the result: in a backward pass, the forward's input.
  void run(const Tile<R>& source, const Box& box, const Epilogue<R>& epilogue,
           const Tile<R>& partner = {});

  // Adds the weights' gradient to `sums`.
  void finish() const;

 private:
  static constexpr int kMostCells = tuning::kMostWinogradCells;

  struct Cell {
    Index t, y, x;
  };

  // 16 matrices with a row for each cell.
  struct Planes {
    R* data;
    Index pitch, plane;
  };

  Planes planes(Scratch& scratch, Index channels) const;
  void corners(const Cell& cell, const Tile<R>& tile, const Box& box, R* (&places)[4]) const;
  void transform_source(const Tile<R>& source, const Planes& transformed) const;
  void convolve(const Planes& transformed, Index depth, const Box& box,
                const Epilogue<R>& epilogue);
  void accumulate(const Planes& transformed, Index depth, const Box& box, const Tile<R>& partner);

  const Square& square_;
  const Matrices<R>& weights_;
  const Matrices<R>* const sums_;
  Scratch source_, other_;
  const Matrices<R> gradient_;
  Cell cells_[kMostCells];
  int count_ = 0;
};

}  // namespace pdconv::cpu
