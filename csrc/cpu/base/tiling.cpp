#include "cpu/base/tiling.h"

#include <unistd.h>

#include <limits>

#include "cpu/base/parallel.h"

namespace pdconv::cpu {

Index tile_budget() {
  static const Index budget = [] {
    Index cache = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return std::clamp<Index>(cache, tuning::kLeastCacheBytes, tuning::kMostCacheBytes) /
           tuning::kTilesInCache;
  }();
  return budget;
}

Tiling::Tiling(const View& view, const TileShape& shape, int threads, double cycles)
    : parts_(useful_threads(threads, cycles)),
      channels_outermost_(shape.channels_outermost),
      batch_(view.size[kBatch]) {
  for (int axis = 0; axis < 4; ++axis) {
    lengths_[axis] = view.size[kChannel + axis];
    steps_[axis] = lengths_[axis];
    counts_[axis] = 1;
  }
  steps_[0] = shape.channels;
  counts_[0] = ceil_div(lengths_[0], steps_[0]);
  const Index halo[4] = {0, shape.halo.t, shape.halo.y, shape.halo.x};
  const Index multiple[4] = {1, shape.multiple.t, shape.multiple.y, shape.multiple.x};
  // Besides its halo, a cut costs short loops. Cutting rows short also breaks up the streams that
  // the prefetcher follows.
  const double waste[4] = {0, tuning::kFrameCutCost, tuning::kRowCutCost,
                           tuning::kColumnCutCost + tuning::kColumnCutBytes / shape.pixel_bytes};
  const auto bytes = [&] {
    return (steps_[1] + halo[1]) * (steps_[2] + halo[2]) * (steps_[3] + halo[3]) *
           shape.pixel_bytes;
  };
  const auto unbalanced = [&] {
    return size() < tuning::kLeastUnevenTilesPerThread * parts_ && size() % parts_ != 0;
  };
  while (bytes() > tile_budget() || unbalanced()) {
    int best = 0;
    double least = std::numeric_limits<double>::infinity();
    for (int axis = 1; axis < 4; ++axis) {
      const double cost = (halo[axis] + waste[axis]) / steps_[axis];
      // A tile that spills to the next cache is better than one that is nearly all halo.
      if (steps_[axis] > std::max(multiple[axis], 3 * halo[axis] / 2) && cost < least) {
        best = axis;
        least = cost;
      }
    }
    if (best == 0) break;
    const Index unit = multiple[best];
    const Index units = ceil_div(lengths_[best], unit);
    const Index smaller = ceil_div(units, counts_[best] + 1 + counts_[best] / 8);
    counts_[best] = ceil_div(units, std::min(smaller, ceil_div(steps_[best], unit) - 1));
    steps_[best] = ceil_div(units, counts_[best]) * unit;
  }
  parts_ = static_cast<int>(std::min<Index>(parts_, size()));
}

Box Tiling::operator[](Index item) const {
  Range ranges[4];
  const auto take = [&](int axis) {
    Index index = 0;
    if (counts_[axis] > 1) {
      index = item % counts_[axis];
      item /= counts_[axis];
    }
    ranges[axis] = {index * steps_[axis], std::min((index + 1) * steps_[axis], lengths_[axis])};
  };
  if (!channels_outermost_) take(0);
  take(3);
  take(2);
  take(1);
  if (channels_outermost_) take(0);
  return {item, ranges[0], ranges[1], ranges[2], ranges[3]};
}

}  // namespace pdconv::cpu
