// Each channel's sum, which is a bias's gradient.
#pragma once

#include "cpu/base/filter/tap_loops.h"

namespace pdconv::cpu {

// Adds each channel's sum over `box` to `totals`.
template <class T>
void add_channel_sums(VectorAxis vector_axis, const Tile<T>& tile, const Box& box, double* totals) {
  using R = RealOf<T>;
  for_each_bundle<R>(vector_axis, box.channels, [&](const Bundle<R>& bundle) {
    Vec<R> sums = {};
    for (Index t = box.frames.begin; t < box.frames.end; ++t) {
      sums += sum(bundle.runs(box), bundle.cursor(tile, t, box));
    }
    bundle.add(sums, totals);
  });
}

// The bias's gradient in a pass of its own, for stencils whose tiles do not cover the outputs.
void sum_channels(int threads, const View& grad, const View& sums);

}  // namespace pdconv::cpu
