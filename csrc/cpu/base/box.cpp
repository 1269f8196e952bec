#include "cpu/base/box.h"

namespace pdconv::cpu {

Reach::Reach(const Stencil& stencil) : low(stencil.taps[0]), high(low) {
  for (int k = 1; k < stencil.count; ++k) {
    const Tap tap = stencil.taps[k];
    low = {std::min(low.t, tap.t), std::min(low.y, tap.y), std::min(low.x, tap.x)};
    high = {std::max(high.t, tap.t), std::max(high.y, tap.y), std::max(high.x, tap.x)};
  }
}

Reach Reach::reversed() const {
  Reach back = *this;
  back.low = {-high.t, -high.y, -high.x};
  back.high = {-low.t, -low.y, -low.x};
  return back;
}

}  // namespace pdconv::cpu
