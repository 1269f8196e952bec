// Tiles: boxes of a tensor with their borders, in cache and in the type that sums use.
#pragma once

#include "cpu/base/box.h"

namespace pdconv::cpu {

// What a vector's lanes run along. A tile along columns has a plane for each channel.
enum class VectorAxis { kChannels, kColumns };

template <class R>
struct Tile {
  R* data = nullptr;  // the box's first element
  Index frame = 0;
  Index row = 0;
  Index pixel = 0;
  Box box;
  Index channel = 1;
  VectorAxis vector_axis = VectorAxis::kChannels;

  explicit operator bool() const { return data != nullptr; }

  // In the tensor's coordinates.
  R* at(Index t, Index y, Index x) const {
    return data + (t - box.frames.begin) * frame + (y - box.rows.begin) * row +
           (x - box.columns.begin) * pixel;
  }
  R* at(const Box& part) const {
    return at(part.frames.begin, part.rows.begin, part.columns.begin);
  }
  Tile part(const Box& inner) const {
    return {at(inner), frame, row, pixel, inner, channel, vector_axis};
  }
  Tile plane(Index c) const {
    return {data + (c - box.channels.begin) * channel,
            frame,
            row,
            pixel,
            box.with_channels({c, c + 1}),
            channel,
            vector_axis};
  }
  // The same memory in longer steps.
  Tile stepping(Index rows, Index columns) const {
    return {data, frame, row * rows, pixel * columns, box, channel, vector_axis};
  }
  Index offset(const Tap& tap) const { return tap.t * frame + tap.y * row + tap.x * pixel; }

  // Whether rows of this many pixels follow each other with no gap.
  bool flat(Index columns) const { return !data || row == columns * pixel; }
};

// The pixels of `tile` that lie `phase` past multiples of `period`, in coordinates divided by that.
template <class R>
Tile<R> every_nth(Tile<R> tile, Tap period, Tap phase) {
  Box box = tile.box;
  box.rows = {box.rows.begin - phase.y, box.rows.end - phase.y};
  box.columns = {box.columns.begin - phase.x, box.columns.end - phase.x};
  box = divided(box, period.y, period.x);
  if (tile && !box.empty()) {
    tile.data = tile.at(box.frames.begin, box.rows.begin * period.y + phase.y,
                        box.columns.begin * period.x + phase.x);
  }
  tile.box = box;
  return tile.stepping(period.y, period.x);
}

}  // namespace pdconv::cpu
