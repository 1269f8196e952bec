// Memory for tiles, which each thread keeps between calls.
#pragma once

#include "cpu/base/buffer.h"
#include "cpu/base/tile.h"

namespace pdconv::cpu {

// Memory that returns to its thread, so that the next call finds it mapped and in cache.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;

  // Uninitialised. It replaces what this scratch held.
  template <class R>
  R* reserve(Index count) {
    return static_cast<R*>(bytes(count * sizeof(R)));
  }

  template <class R>
  Tile<R> tile(const Box& box, Index pixel) {
    const Index row = box.columns.size() * pixel;
    const Index frame = row * box.rows.size();
    return {reserve<R>(frame * box.frames.size()), frame, row, pixel, box};
  }

  // Pixels narrower than a vector have no gaps between them.
  template <class R>
  Tile<R> packed_tile(const Box& box) {
    const Index channels = box.channels.size();
    return tile<R>(box, channels < kLanes<R> ? channels : pitch_for<R>(channels));
  }

  template <class R>
  Tile<R> planes(const Box& box, Index row) {
    const Index frame = row * box.rows.size();
    const Index plane = pitch_for<R>(frame * box.frames.size());
    return {
        reserve<R>(plane * box.channels.size()), frame, row, 1, box, plane, VectorAxis::kColumns};
  }

  template <class R>
  Tile<R> tile(const Box& box, VectorAxis vector_axis = VectorAxis::kChannels) {
    return vector_axis == VectorAxis::kColumns
               ? planes<R>(box, round_up(box.columns.size(), kLanes<R>))
               : tile<R>(box, pitch_for<R>(box.channels.size()));
  }

 private:
  void* bytes(Index count);

  Buffer<char> buffer_;
  Index capacity_ = 0;
};

}  // namespace pdconv::cpu
