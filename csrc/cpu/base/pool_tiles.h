// The 2x2 max-pool on tiles, alone or as part of the dense stencil.
#pragma once

#include "cpu/base/tile.h"

namespace pdconv::cpu {

// The largest of a window, or a NaN if it has one.
template <class V>
PDCONV_INLINE V window_maximum(V first, V second, V third, V fourth) {
  const auto larger = [](V a, V b) { return a != a ? a : a > b ? a : b; };
  return larger(larger(first, second), larger(third, fourth));
}

// The pixels that the pooled `box` is taken from.
inline Box unpooled(Box box) {
  box.rows = {2 * box.rows.begin, 2 * box.rows.end};
  box.columns = {2 * box.columns.begin, 2 * box.columns.end};
  return box;
}

// Fills `out`, and its box of `winners` if they are present, from the tile `in`.
template <class T, class R>
void pool_tile(const Tile<T>& in, const Tile<R>& out, const View& winners);

// Sends each gradient in `grad` to its winner's place in `out`, and zeros to the other three.
template <class R>
void unpool_tile(const Tile<R>& grad, const View& winners, const Tile<R>& out);

// The pooled pixels whose windows meet `box`.
inline Box pooled(Box box) {
  box.rows = {box.rows.begin >> 1, (box.rows.end + 1) >> 1};
  box.columns = {box.columns.begin >> 1, (box.columns.end + 1) >> 1};
  return box;
}

// The winners in a box of up to a vector's worth of channels, a vector for each pixel.
void load_winners(const View& winners, const Box& box, Mask<float>* target);

}  // namespace pdconv::cpu
