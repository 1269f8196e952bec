// Hides which way the vectors run from the loops over them.
#pragma once

#include "cpu/base/filter/cursor.h"
#include "cpu/base/tile.h"

namespace pdconv::cpu {

struct Runs {
  Index rows, vectors;
  int lanes, last_lanes;  // those in use in a vector, and in the last one of a run
};

// One vector's worth of channels, or one channel along columns.
template <class R>
struct Bundle {
  VectorAxis vector_axis;
  Index channel;
  int channels;

  Runs runs(const Box& box) const {
    const Index rows = box.rows.size();
    const Index columns = box.columns.size();
    if (vector_axis == VectorAxis::kChannels) return {rows, columns, channels, channels};
    const Index vectors = ceil_div(columns, kLanes<R>);
    return {rows, vectors, kLanes<R>, static_cast<int>(columns - (vectors - 1) * kLanes<R>)};
  }

  template <class T>
  Cursor<T> cursor(const Tile<T>& tile, Index t, Index y, Index x, Index stride_y = 1,
                   Index stride_x = 1) const {
    if (!tile) return {};
    const Index step = vector_axis == VectorAxis::kChannels ? tile.pixel * stride_x : kLanes<R>;
    return {tile.at(t, y, x) + (channel - tile.box.channels.begin) * tile.channel, step,
            tile.row * stride_y};
  }
  template <class T>
  Cursor<T> cursor(const Tile<T>& tile, Index t, const Box& box) const {
    return cursor(tile, t, box.rows.begin, box.columns.begin);
  }

  // This bundle's values from a padded row of per-channel values.
  Vec<R> pick(const R* values, R otherwise = 0) const {
    if (!values) return splat(otherwise);
    return vector_axis == VectorAxis::kChannels ? load(values + channel) : splat(values[channel]);
  }

  // Adds sums that were kept by lane to per-channel totals, which are padded too.
  void add(Vec<R> sums, double* totals) const {
    if (vector_axis == VectorAxis::kColumns) return void(totals[channel] += sum_lanes<R>(sums));
    constexpr int kWide = kLanes<double>;
    typename VectorOf<R, kWide>::type parts[kLanes<R> / kWide];
    std::memcpy(parts, &sums, sizeof sums);
    double* total = totals + channel;
    for (const auto& part : parts) {
      store(total, load(total) + __builtin_convertvector(part, Vec<double>));
      total += kWide;
    }
  }

  Box narrowed(Box box) const {
    box.channels = {channel, channel + channels};
    return box;
  }
};

template <class R, class Body>
PDCONV_INLINE void for_each_bundle(VectorAxis vector_axis, Range channels, Body&& body) {
  const Index step = vector_axis == VectorAxis::kChannels ? kLanes<R> : 1;
  for (Index c = channels.begin; c < channels.end; c += step) {
    body(Bundle<R>{vector_axis, c, static_cast<int>(std::min(step, channels.end - c))});
  }
}

}  // namespace pdconv::cpu
