// Cuts a batch into boxes that fit the cache.
#pragma once

#include "cpu/base/box.h"

namespace pdconv::cpu {

// A tile's share of a core's second-level cache, in bytes.
Index tile_budget();

struct TileShape {
  Index channels = 1;     // the most in a tile
  Index pixel_bytes = 1;  // the cache that one pixel takes, over all of a kernel's buffers
  Tap halo = {};
  Tap multiple = {1, 1, 1};         // of a tile's sides
  bool channels_outermost = false;  // so that tiles follow the order of a planar tensor's memory
};

class Tiling {
 public:
  // Tiles `view` for about `cycles` of work on at most `threads`.
  Tiling(const View& view, const TileShape& shape, int threads, double cycles);

  int parts() const { return parts_; }
  Index size() const { return batch_ * counts_[0] * counts_[1] * counts_[2] * counts_[3]; }
  Box operator[](Index item) const;

 private:
  int parts_;
  bool channels_outermost_;
  Index batch_;
  Index lengths_[4], steps_[4], counts_[4];  // channels, frames, rows, columns
};

}  // namespace pdconv::cpu
