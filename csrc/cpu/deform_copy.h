// Moves blocks between tensors, of any strides and dtype, and scratch memory.
// Unlike tile.h, it takes runs of pixels in either order, and writes no lane outside the block.
#pragma once

#include "copy.h"

namespace pdconv::cpu {

// A run of one image's pixels, counted in row-major order, in a range of its channels.
struct Patch {
  Index image, first_channel, channels, first_pixel, pixels;
};

template <class R>
void read_patch(const View& tensor, const Patch& patch, const Block<R>& block);

template <class R>
void write_patch(const View& tensor, const Patch& patch, const Block<R>& block);

}  // namespace pdconv::cpu
