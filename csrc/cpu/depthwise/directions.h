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

inline std::vector<TapOrder> branch_orders(const Stencil& stencil, Index branches, int sign,
                                           bool downward) {
  std::vector<TapOrder> orders;
  for (int b = 0; b < branches; ++b) orders.emplace_back(stencil, b, sign, downward);
  return orders;
}

}  // namespace pdconv::cpu
