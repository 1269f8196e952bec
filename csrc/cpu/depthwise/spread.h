// The mean and variance of values that come a tile at a time.
#pragma once

#include <vector>

#include "cpu/base/filter/tap_loops.h"

namespace pdconv::cpu {

// Each tile's values are centred on the mean so far, and tiles merge in fp64 (Chan et al., 1979),
// so a large mean cannot cancel the variance.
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

// A tile far from the mean so far rounds more, but it also adds as much to the variance.
template <class R, class T>
void merge_spread(const Bundle<R>& bundle, const Tile<T>& tile, const Box& box, Spread* spreads) {
  const Runs runs = bundle.runs(box);
  const bool planar = bundle.vector_axis == VectorAxis::kColumns;
  const auto by_channel = [&](Vec<R> sums) { return planar ? splat(sum_lanes<R>(sums)) : sums; };
  const double count = box.pixels();
  spreads += bundle.channel;
  Vec<R> centre = {};
  if (spreads->count == 0) {
    for (Index t = box.frames.begin; t < box.frames.end; ++t)
      centre += sum(runs, bundle.cursor(tile, t, box));
    centre /= static_cast<R>(count);
  } else {
    for (int i = 0; i < bundle.channels; ++i) centre[i] = static_cast<R>(spreads[i].mean);
  }
  centre = by_channel(centre);
  Distances<R> total;
  for (Index t = box.frames.begin; t < box.frames.end; ++t) {
    const Distances<R> frame = sum_distances(runs, bundle.cursor(tile, t, box), centre);
    total.sum += frame.sum;
    total.squares += frame.squares;
  }
  total = {by_channel(total.sum), by_channel(total.squares)};
  for (int i = 0; i < bundle.channels; ++i) {
    const double gap = total.sum[i] / count;
    const double squares = total.squares[i] - gap * total.sum[i];
    spreads[i].merge({count, centre[i] + gap, std::max(squares, 0.0)});
  }
}

// Merges the `count` spreads of each later part into the first part's.
inline void merge_parts(std::vector<Spread>& spreads, Index count) {
  for (size_t i = count; i < spreads.size(); ++i) spreads[i % count].merge(spreads[i]);
}

}  // namespace pdconv::cpu
