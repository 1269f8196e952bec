// Which way a depthwise stencil's grids slide.
#pragma once

#include <vector>

#include "cpu/base/filter/tap_order.h"
#include "cpu/base/tile.h"
#include "cpu/tuning.h"

namespace pdconv::cpu {

// Whether a grid should slide down the rows: they are short, or hold the lanes.
inline bool slides_down(const View& x, VectorAxis vector_axis, const Stencil& stencil) {
  const Tap halo = Reach(stencil).halo();
  const bool tall = x.size[kColumn] < tuning::kShortRowColumns + halo.x &&
                    x.size[kRow] > tuning::kTallRatio * x.size[kColumn];
  return vector_axis == VectorAxis::kColumns || (tall && halo.y > 0);
}

// For a stencil of one point. A planar image is then as good as one long row, which the vectors can
// run along, if all these tensors keep their rows end to end.
inline void join_planar_rows(std::initializer_list<View*> views) {
  const auto joins = [](const View* view) {
    return !*view || (view->stride[kColumn] == 1 && view->stride[kRow] == view->size[kColumn]);
  };
  if (!std::all_of(views.begin(), views.end(), joins)) return;
  for (View* view : views) view->size[kColumn] *= std::exchange(view->size[kRow], 1);
}

inline std::vector<TapOrder> branch_orders(const Stencil& stencil, Index branches, int sign,
                                           bool downward) {
  std::vector<TapOrder> orders;
  for (int b = 0; b < branches; ++b) orders.emplace_back(stencil, b, sign, downward);
  return orders;
}

}  // namespace pdconv::cpu
