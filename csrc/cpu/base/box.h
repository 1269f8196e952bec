// Boxes of a tensor, and how a stencil's inputs and outputs lie to each other.
#pragma once

#include <algorithm>

#include "cpu/base/simd.h"
#include "stencil.h"
#include "view.h"

namespace pdconv::cpu {

inline Index dot(const Tap& a, const Tap& b) {
  return Index{a.t} * b.t + Index{a.y} * b.y + Index{a.x} * b.x;
}

struct Range {
  Index begin = 0;
  Index end = 0;

  Index size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool contains(Index i) const { return begin <= i && i < end; }
  Range within(Index length) const {
    const Index first = std::clamp<Index>(begin, 0, length);
    return {first, std::clamp(end, first, length)};
  }
};

inline Range range_of(Index first, Index count) { return {first, first + count}; }

// One of `parts` even shares of `items`.
inline Range share_of(Index items, Index part, Index parts) {
  return {items * part / parts, items * (part + 1) / parts};
}

inline Range overlap(Range a, Range b) {
  return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
}

// Part of one sample. It may reach past the edges.
struct Box {
  Index n = 0;
  Range channels, frames, rows, columns;

  bool empty() const { return frames.empty() || rows.empty() || columns.empty(); }
  Index pixels() const { return frames.size() * rows.size() * columns.size(); }
  Box within(const View& view) const {
    return {n, channels, frames.within(view.size[kTime]), rows.within(view.size[kRow]),
            columns.within(view.size[kColumn])};
  }
  Box with_channels(Range others) const { return {n, others, frames, rows, columns}; }
  Box with_channels(Index count) const { return with_channels({0, count}); }
};

// The positions that, times the strides, lie in `box`.
inline Box divided(Box box, Index stride_y, Index stride_x) {
  const auto up = [](Index i, Index stride) { return i > 0 ? ceil_div(i, stride) : i / stride; };
  box.rows = {up(box.rows.begin, stride_y), up(box.rows.end, stride_y)};
  box.columns = {up(box.columns.begin, stride_x), up(box.columns.end, stride_x)};
  return box;
}

// Calls `body` with each run of the box's rows that has about `pixels` pixels.
template <class Body>
PDCONV_INLINE void for_each_band(const Box& box, Index pixels, Body&& body) {
  const Index step =
      ceil_div(box.rows.size(), ceil_div(box.rows.size() * box.columns.size(), pixels));
  Box band = box;
  for (Index t = box.frames.begin; t < box.frames.end; ++t) {
    band.frames = {t, t + 1};
    for (Index y = box.rows.begin; y < box.rows.end; y += step) {
      band.rows = {y, std::min(y + step, box.rows.end)};
      body(band);
    }
  }
}

// How far a stencil's taps reach each way.
struct Reach {
  Tap low, high;

  explicit Reach(const Stencil& stencil);

  // The same for the gradient, which flows against the taps.
  Reach reversed() const;

  Tap halo() const { return {high.t - low.t, high.y - low.y, high.x - low.x}; }

  // The inputs that the outputs in `box` read.
  Box around(const Box& box, Index stride_y = 1, Index stride_x = 1) const {
    return {box.n,
            box.channels,
            {box.frames.begin + low.t, box.frames.end + high.t},
            {box.rows.begin * stride_y + low.y, (box.rows.end - 1) * stride_y + high.y + 1},
            {box.columns.begin * stride_x + low.x, (box.columns.end - 1) * stride_x + high.x + 1}};
  }
};

inline Index element_bytes(const View& view) {
  constexpr Index kBytes[] = {4, 8, 2, 2, 1};  // in DType's order
  return kBytes[static_cast<int>(view.dtype)];
}

inline double elements(const View& view) {
  double count = 1;
  for (Index size : view.size) count *= size;
  return count;
}

inline bool is_strided(const Stencil& stencil) {
  return stencil.stride_y > 1 || stencil.stride_x > 1;
}

inline bool is_point(const Stencil& stencil) {
  const Tap tap = stencil.taps[0];
  const Tap shrink = stencil.shrink;
  const bool moved = tap.t | tap.y | tap.x | shrink.t | shrink.y | shrink.x;
  return stencil.count == 1 && !is_strided(stencil) && !moved;
}

// The sizes of the stencil's output for x, with x's channels and no data.
inline View output_shape(const Stencil& stencil, const View& x) {
  return {nullptr,
          x.dtype,
          {x.size[kBatch], x.size[kChannel], stencil.output_frames(x), stencil.output_rows(x),
           stencil.output_columns(x)}};
}

// The frames of the padded clip that are copies of those in `frames`.
inline Range with_replicas(Range frames, Index length, const Stencil& stencil, const Reach& reach) {
  if (!stencil.replicate_time) return frames;
  if (frames.begin == 0) frames.begin = std::min(reach.low.t, 0);
  if (frames.end == length) frames.end += std::max(reach.high.t - stencil.shrink.t, 0);
  return frames;
}

// Whether a backward pass over the input's tiles sees each output's gradient at its own position.
inline bool tiles_cover_outputs(const Stencil& stencil) {
  const Reach reach(stencil);
  const Tap low = reach.low;
  const Tap high = reach.high;
  const Tap shrink = stencil.shrink;
  return std::max({low.t, low.y, low.x}) <= 0 &&
         std::min({high.t, high.y, high.x, shrink.t, shrink.y, shrink.x}) >= 0;
}

}  // namespace pdconv::cpu
