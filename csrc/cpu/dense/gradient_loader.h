// The first step of the dense stencil's backward pass.
#pragma once

#include "cpu/base/pool_tiles.h"
#include "cpu/base/tile_access.h"

namespace pdconv::cpu {

// Loads the gradient of the convolution itself: from before the ReLU or the pool.
template <class R>
class GradientLoader {
 public:
  GradientLoader(const View& grad, const View& relu_out, const View& winners)
      : grad_(grad), winners_(winners), pooled_(grad), relu_out_(relu_out) {}

  Tile<R> load(const Box& box) {
    if (winners_) {
      const Box windows = pooled(box);
      const Box inside = windows.within(grad_);
      const Tile<R> tile = scratch_.tile<R>(unpooled(windows));
      if (inside.pixels() != windows.pixels()) clear_tile(tile);
      if (!inside.empty()) unpool_tile(pooled_.read(inside), winners_, tile);
      return tile;
    }
    const Tile<R> tile = scratch_.tile<R>(box);
    load_tile(grad_, tile);
    const Box inside = box.within(grad_);
    if (inside.empty()) return tile;
    if (const Tile<R> gate = relu_out_.read(inside)) apply_gate(tile, gate);
    return tile;
  }

 private:
  static void apply_gate(const Tile<R> tile, const Tile<R> gate) {
    const Box& box = gate.box;
    const Index channels = box.channels.size();
    for_each_band(box, 1, [&](const Box& row) {
      R* value = tile.at(row);
      const R* out = gate.at(row);
      for (Index x = box.columns.size(); x > 0; --x, value += tile.pixel, out += gate.pixel) {
        for (Index c = 0; c < channels; c += kLanes<R>) {
          const int lanes = static_cast<int>(std::min<Index>(kLanes<R>, channels - c));
          store(value + c, relu_gradient(cpu::load(value + c), cpu::load(out + c, lanes)));
        }
      }
    });
  }

  const View &grad_, &winners_;
  TileAccess<R> pooled_, relu_out_;
  Scratch scratch_;
};

}  // namespace pdconv::cpu
