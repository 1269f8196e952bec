#include "cpu/base/filter/tap_order.h"

#include <algorithm>

#include "cpu/base/box.h"

namespace pdconv::cpu {

TapOrder::TapOrder(const Stencil& stencil, int chosen, int sign, bool downward)
    : branch(std::max(chosen, 0)), direction(sign) {
  bool left[kMaxTaps];
  for (int k = 0; k < stencil.count; ++k) left[k] = chosen < 0 || stencil.readers[k] >> branch & 1;
  const Reach reach(stencil);
  const Tap low = reach.low;
  const Tap high = reach.high;
  centre = {(low.t + high.t) / 2, (low.y + high.y) / 2, (low.x + high.x) / 2};
  along = downward || low.x == high.x ? Tap{0, 1, 0} : Tap{0, 0, 1};
  const Tap halo = reach.halo();
  const bool by_frame = halo.t && halo.y && halo.x;
  across = halo.t && !by_frame ? Tap{1, 0, 0} : Tap{0, along.x, along.y};
  const auto try_grid = [&](const Tap& middle, int d) {
    int* const grid = index + count;
    std::fill_n(grid, 9, -1);
    const auto on_grid = [d](Index offset) { return offset == 0 || std::abs(offset) == d; };
    for (int k = 0; k < stencil.count; ++k) {
      const Tap tap = stencil.taps[k];
      const Tap offset = {tap.t - middle.t, tap.y - middle.y, tap.x - middle.x};
      const Index i = dot(offset, along);
      const Index j = dot(offset, across);
      if (left[k] && on_grid(i) && on_grid(j) && dot(offset, offset) == i * i + j * j)
        grid[4 + direction * (3 * i + j) / d] = k;
    }
    if (std::count(grid, grid + 9, -1) != (grid[4] < 0 && middle.t == centre.t)) return;
    std::for_each(grid, grid + 9, [&](int k) {
      if (k >= 0) left[k] = false;
    });
    dilations[grids++] = d;
    count += 9;
  };
  const bool slides = (along.x ? stencil.stride_x : stencil.stride_y) == 1;
  const int most = by_frame ? kMostGrids : kMostGridsInPlane;
  for (int d = 1; slides && 2 * d <= dot(halo, along); ++d) {
    const Range frames = by_frame ? Range{low.t, high.t + 1} : range_of(centre.t, 1);
    for (int t = frames.begin; t < frames.end && grids < most; ++t)
      try_grid({t, centre.y, centre.x}, d);
  }
  for (int k = 0; k < stencil.count; ++k) {
    if (left[k]) index[count++] = k;
  }
}

}  // namespace pdconv::cpu
