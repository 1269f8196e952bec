#include "cpu/depthwise/lags.h"

#include "cpu/base/filter/lag_loops.h"
#include "cpu/tuning.h"

namespace pdconv::cpu {
namespace {

// Adds the step between two taps to `steps` unless it is there, and returns its place.
int place_of(std::vector<Tap>& steps, Tap from, Tap to) {
  if (std::pair(to.y, to.x) < std::pair(from.y, from.x)) std::swap(from, to);
  const Tap step = {0, to.y - from.y, to.x - from.x};
  const auto same = [&](const Tap& other) { return other.y == step.y && other.x == step.x; };
  const size_t place = std::find_if(steps.begin(), steps.end(), same) - steps.begin();
  if (place == steps.size()) steps.push_back(step);
  return static_cast<int>(place);
}

}  // namespace

std::optional<Lags> Lags::of(const Stencil& stencil, Index branches, const View& x,
                             VectorAxis vector_axis) {
  const Reach reach(stencil);
  const Tap halo = reach.halo();
  const bool shrinks = stencil.shrink.t | stencil.shrink.y | stencil.shrink.x;
  if (shrinks || is_strided(stencil) || halo.t || !tiles_cover_outputs(stencil)) return {};
  const double pixels = 1.0 * x.size[kRow] * x.size[kColumn];
  const double rim = 1.0 * (x.size[kRow] + halo.y) * (x.size[kColumn] + halo.x) - pixels;
  if (vector_axis != VectorAxis::kChannels || rim > tuning::kMostRimShare * pixels) return {};
  Lags lags{stencil, x, std::vector<std::vector<int>>(branches), {}, {}, reach, halo};
  double most = 0;
  for (int b = 0; b < branches; ++b) {
    for (int k = 0; k < stencil.count; ++k) {
      if (stencil.readers[k] >> b & 1) lags.taps[b].push_back(k);
    }
    most += tuning::kMostLagsPerTap * lags.taps[b].size();
  }
  for (int b = 0; b < branches; ++b) {
    const std::vector<int>& own = lags.taps[b];
    for (size_t i = 0; i < own.size(); ++i) {
      for (size_t j = 0; j < i; ++j) {
        const int lag = place_of(lags.steps, stencil.taps[own[i]], stencil.taps[own[j]]);
        lags.pairs.push_back({b, own[i], own[j], lag});
      }
      if (lags.steps.size() > most) return {};
    }
  }
  if (lags.steps.empty()) return {};
  lags.steps.resize(round_up(lags.steps.size(), kLagMultiple));
  return lags;
}

Box Lags::around(Box box) const {
  box.rows = {box.rows.begin - halo.y, box.rows.end + halo.y};
  box.columns = {box.columns.begin - halo.x, box.columns.end + halo.x};
  return box;
}

Box Lags::past_edges(Box box, Tap before, Tap after) const {
  const auto grown = [](Range range, Index length, Index low, Index high) {
    return Range{range.begin == 0 ? -low : range.begin,
                 range.end == length ? length + high : range.end};
  };
  box.rows = grown(box.rows, x.size[kRow], before.y, after.y);
  box.columns = grown(box.columns, x.size[kColumn], before.x, after.x);
  return box;
}

Box Lags::clear_of_rim(Box box) const {
  const auto clipped = [](Range range, Index first, Index end) {
    first = std::clamp(first, range.begin, range.end);
    return Range{first, std::clamp(end, first, range.end)};
  };
  box.rows = clipped(box.rows, reach.high.y, x.size[kRow] + reach.low.y);
  box.columns = clipped(box.columns, reach.high.x, x.size[kColumn] + reach.low.x);
  return box;
}

std::array<Box, 4> outside(const Box& box, const Box& inside) {
  const auto part = [&](Range rows, Range columns) {
    return Box{box.n, box.channels, box.frames, rows, columns};
  };
  return {part({box.rows.begin, inside.rows.begin}, box.columns),
          part({inside.rows.end, box.rows.end}, box.columns),
          part(inside.rows, {box.columns.begin, inside.columns.begin}),
          part(inside.rows, {inside.columns.end, box.columns.end})};
}

}  // namespace pdconv::cpu
