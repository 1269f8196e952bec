// Copies between tensors and tiles. A kernel on tiles sees no layout, stride, dtype or border.
#pragma once

#include "cpu/base/tile.h"

namespace pdconv::cpu {

// What happens to values inside the image as they are loaded.
template <class R>
struct Prologue {
  bool replicate_time = false;
  const R* scale = nullptr;  // by channel, readable up to a whole vector
  const R* shift = nullptr;
  bool relu = false;
};

// Fills the tile from its box of `view`. Borders and spare lanes become zeros.
template <class R>
void load_tile(const View& view, const Tile<R>& tile, const Prologue<R>& prologue = {});

// The same, but it leaves the borders as they are.
template <class R>
void load_inside(const View& view, const Tile<R>& tile);

// Writes `box`, which lies inside both the tile and the view.
template <class R>
void store_tile(const View& view, const Tile<R>& tile, const Box& box);

template <class R>
void clear_tile(const Tile<R>& tile);

}  // namespace pdconv::cpu
