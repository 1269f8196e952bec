// Which stencils Winograd's method takes, and how its cells lie. A cell of 2x2 outputs takes 16
// products in place of 36, and one of 4x4 takes 36 in place of 144.
#pragma once

#include <optional>

#include "cpu/base/box.h"

namespace pdconv::cpu {

// A cell's first output.
struct Cell {
  Index t, y, x;
};

// A stencil that is a 3x3, dilated or not, along two axes. Dilated cells interleave.
struct Square {
  Tap centre, down, right;  // the last two step from tap to tap
  int index[9];             // in the stencil, row by row; -1 for a missing centre
  int side = 2;             // of a cell
  bool wide = false;        // whether the weights are best transformed a block at a time

  // With `direction` -1, against the taps. Empty unless a group's channels repay the transforms.
  static std::optional<Square> of(const Stencil& stencil, int direction, Index group_inputs,
                                  Index group_outputs);

  // The same with cells of `side`, but empty also unless `domain` has enough pixels for them, and
  // fills them.
  static std::optional<Square> over(const Stencil& stencil, int direction, const View& domain,
                                    const View& weight, Index groups, int side);

  // A cell's products.
  int points() const { return (side + 2) * (side + 2); }

  // The sides of the smallest box that whole cells fill.
  Tap period() const {
    const auto length = [&](int step) { return std::max(side * step, 1); };
    return {length(down.t + right.t), length(down.y + right.y), length(down.x + right.x)};
  }

  // Grows `box` to whole cells.
  Box covering(Box box) const;

  // The most cells that `for_each_cell` visits.
  Index cells(const Box& box) const { return covering(box).pixels() / (side * side); }

  template <class Body>
  void for_each_cell(const Box& box, Body&& body) const {
    // Cells start in the first steps of each period.
    const auto for_each_start = [&](Range range, int length, auto&& visit) {
      for (Index first = range.begin; first < range.end; first += length) {
        for (Index i = first; i < std::min(first + ceil_div(length, side), range.end); ++i)
          visit(i);
      }
    };
    const Tap lengths = period();
    for_each_start(box.frames, lengths.t, [&](Index t) {
      for_each_start(box.rows, lengths.y, [&](Index y) {
        for_each_start(box.columns, lengths.x, [&](Index x) { body(Cell{t, y, x}); });
      });
    });
  }
};

}  // namespace pdconv::cpu
