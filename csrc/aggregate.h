// Deformable aggregation, for host and device: each channel's output is a weighted sum of its own
// samples. That is the core of DCNv3 and DCNv4, and depthwise deformable convolution.
#pragma once

#include "deform.h"

namespace pdconv {

// pdconv/kernels/interface.py explains these.
struct Window {
  int kernel_height = 1;
  int kernel_width = 1;
  int groups = 1;
  bool columns_first = false;
  bool skips_centre = false;
  bool packed = false;
};

// A tap before its offset: its pixels from the window's corner, and how far the scale moves it.
template <class R>
struct TapPlace {
  int y, x;
  R drift_y, drift_x;
};

struct AggregateShape : SamplingGrid, Window {
  int taps;
  Index group_channels;
  Index offset_step, mask_step;  // channels from one group's fields to the next one's

  AggregateShape(const Geometry& geometry, const Window& window, const View& x, const View& offset)
      : SamplingGrid(geometry, x, offset),
        Window(window),
        taps(kernel_height * kernel_width - skips_centre),
        group_channels(channels / groups),
        offset_step(Index{packed ? 3 : 2} * taps),
        mask_step(Index{packed ? 3 : 1} * taps) {}

  // How many taps follow each other in one row, or in one column.
  PDCONV_HOST_DEVICE int line() const { return columns_first ? kernel_height : kernel_width; }

  // A tap's number in the whole window.
  PDCONV_HOST_DEVICE int with_centre(int tap) const {
    return tap + (skips_centre && 2 * tap >= taps);
  }

  template <class R>
  PDCONV_HOST_DEVICE TapPlace<R> tap_place(int line, int within, R scale) const {
    const int y = (columns_first ? within : line) * dilation_y;
    const int x = (columns_first ? line : within) * dilation_x;
    return {y, x, (scale - 1) * static_cast<R>(y - dilation_y * (kernel_height - 1) / 2),
            (scale - 1) * static_cast<R>(x - dilation_x * (kernel_width - 1) / 2)};
  }
};

}  // namespace pdconv
