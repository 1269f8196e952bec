// Moves blocks between tensors, of any strides and dtype, and scratch memory.
// Unlike base/tile_copy.h, it takes runs of pixels in either order, and writes no lane outside the
// block.
#pragma once

#include "cpu/base/copy.h"

namespace pdconv::cpu {

// Some of one image's pixels, counted in row-major order, in a range of its channels.
struct PixelSpan {
  Index image, first_channel, channels, first_pixel, pixels;
};

template <class R>
void read_span(const View& tensor, const PixelSpan& span, const Block<R>& block);

template <class R>
void write_span(const View& tensor, const PixelSpan& span, const Block<R>& block);

}  // namespace pdconv::cpu
