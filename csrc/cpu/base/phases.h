// A stride, taken apart into stencils that have none.
#pragma once

#include <vector>

#include "cpu/base/box.h"

namespace pdconv::cpu {

// The inputs that lie `offset` past the multiples of `period` are all read by the same taps.
struct Phase {
  Tap period, offset;
  Stencil stencil;  // over those inputs alone; the other taps keep their places, with no readers
  bool used = false;

  // Unless `branched`, all taps make one branch.
  Phase(const Stencil& whole, Tap period, Tap offset, bool branched)
      : period(period), offset(offset), stencil(whole) {
    stencil.stride_y = 1;
    stencil.stride_x = 1;
    Tap any = {};
    for (int k = 0; k < whole.count; ++k) {
      const int y = whole.taps[k].y - offset.y;
      const int x = whole.taps[k].x - offset.x;
      const bool own = y % period.y == 0 && x % period.x == 0;
      stencil.readers[k] = !own ? 0 : branched ? whole.readers[k] : 1;
      if (own) {
        any = {whole.taps[k].t, y / period.y, x / period.x};
        stencil.taps[k] = any;
        used = true;
      }
    }
    for (int k = 0; k < whole.count; ++k) {
      if (!stencil.readers[k]) stencil.taps[k] = any;
    }
  }

  // This phase's part of a tensor shaped like the input.
  View of(View view) const {
    view.size[kRow] = ceil_div(view.size[kRow] - offset.y, period.y);
    view.size[kColumn] = ceil_div(view.size[kColumn] - offset.x, period.x);
    if (view && elements(view) > 0) {
      view.data =
          static_cast<char*>(view.data) +
          (offset.y * view.stride[kRow] + offset.x * view.stride[kColumn]) * element_bytes(view);
    }
    view.stride[kRow] *= period.y;
    view.stride[kColumn] *= period.x;
    return view;
  }
};

// Those that a tap reads or, with `all`, every one.
inline std::vector<Phase> split_phases(const Stencil& whole, Tap period, bool branched,
                                       bool all = false) {
  std::vector<Phase> phases;
  for (int y = 0; y < period.y; ++y) {
    for (int x = 0; x < period.x; ++x) {
      const Phase phase(whole, period, {0, y, x}, branched);
      if (all || phase.used) phases.push_back(phase);
    }
  }
  return phases;
}

}  // namespace pdconv::cpu
