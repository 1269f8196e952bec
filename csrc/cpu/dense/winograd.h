// Dense 3x3s by Winograd's method, for weights that stay in cache once they are transformed.
#pragma once

#include "cpu/dense/cells.h"
#include "cpu/paths.h"

namespace pdconv::cpu {

inline Path winograd_path(const Square& square) {
  return square.side == 4 ? paths::kLargeCells : paths::kWinograd;
}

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

  // Adds the weights' gradient to `sums`. Returns false if cells of 4x4 met a value that is not
  // finite, which they spread too far. All results are then void.
  bool finish() const;

 private:
  Planes<R> planes(Scratch& scratch, Index channels) const;
  void convolve(const Planes<R>& transformed, Index depth, const Epilogue<R>& epilogue);
  void accumulate(const Planes<R>& transformed, Index depth, const Tile<R>& partner);

  const Square& square_;
  const Matrices<R>& weights_;
  const Matrices<R>* const sums_;
  Scratch source_, other_;
  const Matrices<R> gradient_;
  Cells<R> cells_;
  bool finite_ = true;
};

}  // namespace pdconv::cpu
