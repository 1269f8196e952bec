// The sampling maths of deformable convolution, for host and device.
#pragma once

#include <cstring>
#include <type_traits>

#include "view.h"

namespace pdconv {

// Python keeps these and the padded image's sides within 2^29.
struct Geometry {
  int stride_y = 1;
  int stride_x = 1;
  int dilation_y = 1;
  int dilation_x = 1;
  int top = 0;
  int left = 0;
};

// A point between the pixels (y, x) and (y + 1, x + 1). Its corners are numbered 2 * row + column,
// and those outside the image count as zero.
template <class R>
struct Sample {
  int y, x;
  R down, right, mask;

  PDCONV_HOST_DEVICE R share(int corner) const {
    return (corner & 2 ? down : 1 - down) * (corner & 1 ? right : 1 - right) * mask;
  }

  // Each of these takes, for every corner, the sum over channels of the pixel times the gradient of
  // the sample's value.
  PDCONV_HOST_DEVICE R grad_y(const R* dots) const {
    return ((dots[2] - dots[0]) * (1 - right) + (dots[3] - dots[1]) * right) * mask;
  }
  PDCONV_HOST_DEVICE R grad_x(const R* dots) const {
    return ((dots[1] - dots[0]) * (1 - down) + (dots[3] - dots[2]) * down) * mask;
  }
  PDCONV_HOST_DEVICE R grad_mask(const R* dots) const {
    return (dots[0] * (1 - right) + dots[1] * right) * (1 - down) +
           (dots[2] * (1 - right) + dots[3] * right) * down;
  }
};

template <class To, class From>
PDCONV_HOST_DEVICE To with_bits_of(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Returns the floor of `offset` and leaves the rest. Splitting before the tap's position is added
// keeps the fraction exact on any image. NaN leaves NaN, and lands far away like an infinity.
template <class R>
PDCONV_HOST_DEVICE int take_whole(R& offset) {
  // The clamp works on the bits, as GCC vectorises no loop that chooses between floats this way.
  using Bits = std::conditional_t<sizeof(R) == 4, int32_t, int64_t>;
  const Bits bits = with_bits_of<Bits>(offset);
  const Bits sign = with_bits_of<Bits>(-R{0});
  const Bits magnitude = bits & ~sign;
  const Bits far = with_bits_of<Bits>(R{1 << 30});
  const R bounded = with_bits_of<R>((bits & sign) | (magnitude < far ? magnitude : far));
  const int truncated = static_cast<int>(bounded);
  const int whole = truncated - (bounded < static_cast<R>(truncated));
  const Bits all_if_nan = -static_cast<Bits>(offset != offset);
  offset = with_bits_of<R>(with_bits_of<Bits>(bounded - static_cast<R>(whole)) | all_if_nan);
  return whole;
}

// The input's and the output's pixels.
struct SamplingGrid : Geometry {
  int height, width, out_width;
  Index batch, pixels, channels;  // pixels of one output image

  SamplingGrid(const Geometry& geometry, const View& x, const View& offset)
      : Geometry(geometry),
        height(static_cast<int>(x.size[kRow])),
        width(static_cast<int>(x.size[kColumn])),
        out_width(static_cast<int>(offset.size[kColumn])),
        batch(x.size[kBatch]),
        pixels(offset.size[kRow] * out_width),
        channels(x.size[kChannel]) {}

  // A sample's corners lie in a grid of cells: the image, a row of zeros above it and two below,
  // and a column of zeros that ends one row and starts the next.
  PDCONV_HOST_DEVICE Index cell_row() const { return width + 1; }
  PDCONV_HOST_DEVICE Index cells() const { return (height + 3) * cell_row(); }
  PDCONV_HOST_DEVICE Index cell(int y, int x) const { return (y + 1) * cell_row() + (x + 1); }

  // A sample that misses the image is moved to just below it.
  template <class R>
  PDCONV_HOST_DEVICE Sample<R> placed(int y, int x, R down, R right, R mask) const {
    const bool touches = (static_cast<unsigned>(y + 1) <= static_cast<unsigned>(height)) &
                         (static_cast<unsigned>(x + 1) <= static_cast<unsigned>(width));
    return {touches ? y : height, touches ? x : -1, down, right, mask};
  }

  // The sample that is (dy, dx) from a pixel.
  template <class R>
  PDCONV_HOST_DEVICE Sample<R> moved(int y, int x, R dy, R dx, R mask) const {
    y += take_whole(dy);
    x += take_whole(dx);
    return placed(y, x, dy, dx, mask);
  }
};

// The sizes of one deformable convolution.
struct DeformShape : SamplingGrid {
  int kernel_width, taps;
  Index out_channels, offset_groups, offset_group_channels;
  Index group_channels, group_out_channels;

  DeformShape(const Geometry& geometry, const View& x, const View& offset, const View& weight)
      : SamplingGrid(geometry, x, offset),
        kernel_width(static_cast<int>(weight.size[kColumn])),
        taps(static_cast<int>(weight.size[kRow]) * kernel_width),
        out_channels(weight.size[0]),
        offset_groups(offset.size[kChannel] / (Index{2} * taps)),
        offset_group_channels(channels / offset_groups),
        group_channels(weight.size[1]),
        group_out_channels(out_channels / (channels / group_channels)) {}

  // The sample of an output pixel's tap.
  template <class R>
  Sample<R> locate(int row, int column, int tap_row, int tap_column, R dy, R dx, R mask) const {
    return moved(row * stride_y - top + tap_row * dilation_y,
                 column * stride_x - left + tap_column * dilation_x, dy, dx, mask);
  }
};

}  // namespace pdconv
