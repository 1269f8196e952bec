// The geometry of a stencil; pdconv/stencil.py defines it.
#pragma once

#include "view.h"

namespace pdconv {

constexpr int kMaxTaps = 128;
constexpr int kMaxBranches = 8;

struct Tap {
  int t, y, x;
};

// Output (t, y, x) reads input (t + tap.t, y * stride_y + tap.y, x * stride_x + tap.x).
// Outside the input lie zeros or, along time with `replicate_time`, the nearest frame.
struct Stencil {
  int count = 0;
  int stride_y = 1;
  int stride_x = 1;
  bool replicate_time = false;
  Tap shrink = {};
  Tap taps[kMaxTaps] = {};
  uint8_t readers[kMaxTaps] = {};  // bit b is set where branch b uses the tap

  PDCONV_HOST_DEVICE Index output_frames(const View& x) const { return x.size[kTime] - shrink.t; }
  PDCONV_HOST_DEVICE Index output_rows(const View& x) const {
    return ceil_div(x.size[kRow] - shrink.y, stride_y);
  }
  PDCONV_HOST_DEVICE Index output_columns(const View& x) const {
    return ceil_div(x.size[kColumn] - shrink.x, stride_x);
  }
};

}  // namespace pdconv
