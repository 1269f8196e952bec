// Sums across the lanes of several vectors at once.
#pragma once

#include "cpu/base/shuffle.h"

namespace pdconv::cpu {

// Adds the sum of each vector's lanes to the four `totals`.
template <class R>
PDCONV_INLINE void add_lane_sums(Vec<R> (&v)[4], R* totals) {
  if constexpr (kLanes<R> < 4) {
    for (int i = 0; i < 4; ++i) totals[i] += sum_lanes<R>(v[i]);
  } else {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes<R>>{};
    detail::trade_blocks<R, 1>(v[0], v[1], lanes);
    detail::trade_blocks<R, 1>(v[2], v[3], lanes);
    Vec<R> low = v[0] + v[1];
    Vec<R> high = v[2] + v[3];
    detail::trade_blocks<R, 2>(low, high, lanes);
    low += high;
    typename VectorOf<R, 4>::type quads[kLanes<R> / 4], sum;
    std::memcpy(quads, &low, sizeof low);
    std::memcpy(&sum, totals, sizeof sum);
    PDCONV_UNROLL
    for (const auto& quad : quads) sum += quad;
    std::memcpy(totals, &sum, sizeof sum);
  }
}

}  // namespace pdconv::cpu
