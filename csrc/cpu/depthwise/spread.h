// The mean and variance of values that come a tile at a time.
#pragma once

#include <vector>

#include "cpu/base/filter/tap_loops.h"

namespace pdconv::cpu {

// Each tile's values are centred on their own mean, and tiles merge in fp64 (Chan et al., 1979), so
// a large mean cannot cancel the variance.
struct Spread {
  double count = 0;
  double mean = 0;
  double squares = 0;

  void merge(const Spread& other) {
    if (other.count == 0) return;
    const double gap = other.mean - mean;
    const double share = other.count / (count + other.count);
    squares += other.squares + gap * gap * count * share;
    mean += gap * share;
    count += other.count;
  }
};

template <class R>
void merge_spread(const Bundle<R>& bundle, const Tile<R>& tile, const Box& box, Spread* spreads) {
  const Runs runs = bundle.runs(box);
  const bool planar = bundle.vector_axis == VectorAxis::kColumns;
  const R count = static_cast<R>(box.pixels());
  Vec<R> sums = {};
  Vec<R> squares = {};
  for (Index t = box.frames.begin; t < box.frames.end; ++t) {
    sums += sum(runs, bundle.cursor(tile, t, box));
  }
  const Vec<R> mean = (planar ? splat(sum_lanes<R>(sums)) : sums) / count;
  for (Index t = box.frames.begin; t < box.frames.end; ++t) {
    squares += sum_of_squares(runs, bundle.cursor(tile, t, box), mean);
  }
  if (planar) squares = splat(sum_lanes<R>(squares));
  for (int i = 0; i < bundle.channels; ++i) {
    spreads[bundle.channel + i].merge({count, mean[i], squares[i]});
  }
}

// Merges the `count` spreads of each later part into the first part's.
inline void merge_parts(std::vector<Spread>& spreads, Index count) {
  for (size_t i = count; i < spreads.size(); ++i) spreads[i % count].merge(spreads[i]);
}

}  // namespace pdconv::cpu
