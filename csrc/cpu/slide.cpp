#include "slide.h"

#include <algorithm>

#include "tiling.h"

namespace pdconv::cpu {
namespace {

template <bool Prefetch, class T, class Body>
PDCONV_INLINE void slide(const Strip<T>& strip, Body& body) {
  using V = Vec<RealOf<T>>;
  const Index step = strip.step, across[3] = {strip.across[0], strip.across[1], strip.across[2]};
  const LaneMask<RealOf<T>> masks[3] = {strip.masks[0], strip.masks[1], strip.masks[2]};
  const Index ahead = strip.ahead, lead = ahead + std::max(across[2], step) - 2 * step;
  const T* next = strip.centre - step;
  const auto fetch = [&](V(&line)[3], bool present) PDCONV_INLINE_LAMBDA {
    PDCONV_UNROLL
    for (int j = 0; j < 3; ++j) line[j] = present ? load(next + across[j], masks[j]) : V{};
    next += step;
  };
  const auto visit = [&](const V(&a)[3], const V(&b)[3], const V(&c)[3]) PDCONV_INLINE_LAMBDA {
    const V window[9] = {a[0], a[1], a[2], b[0], b[1], b[2], c[0], c[1], c[2]};
    if constexpr (Prefetch) prefetch(next, lead), body.prefetch_ahead(ahead);
    body(window, masks[1]);
  };
  V a[3], b[3], c[3];
  fetch(a, strip.has_before), fetch(b, true);
  Index left = strip.count;
  for (; left > 3; left -= 3) {
    fetch(c, true), visit(a, b, c);
    fetch(a, true), visit(b, c, a);
    fetch(b, true), visit(c, a, b);
  }
  for (; left > 0; --left) {
    fetch(c, left > 1 || strip.has_after), visit(a, b, c);
    PDCONV_UNROLL
    for (int j = 0; j < 3; ++j) a[j] = b[j], b[j] = c[j];
  }
}

template <class T, bool Affine>
__attribute__((noinline)) void backpropagate(const Strip<T>& strip, const Vec<RealOf<T>>* weights,
                                             const InputCursors<T>& inputs,
                                             Vec<RealOf<T>>* weight_sums,
                                             AffineSums<RealOf<T>>& affine) {
  Backpropagating<T, 9, Affine> body(weights, weight_sums, affine);
  body.at = inputs;
  strip.ahead ? slide<true>(strip, body) : slide<false>(strip, body);
  body.finish(weight_sums, affine);
}

}  // namespace

TapOrder::TapOrder(const Stencil& stencil, int chosen, int sign, bool downward)
    : branch(std::max(chosen, 0)), direction(sign) {
  bool left[kMaxTaps];
  for (int k = 0; k < stencil.count; ++k) left[k] = chosen < 0 || stencil.readers[k] >> branch & 1;
  const Reach reach(stencil);
  const Tap low = reach.low, high = reach.high;
  centre = {(low.t + high.t) / 2, (low.y + high.y) / 2, (low.x + high.x) / 2};
  along = downward || low.x == high.x ? Tap{0, 1, 0} : Tap{0, 0, 1};
  across = low.t != high.t ? Tap{1, 0, 0} : Tap{0, along.x, along.y};
  const bool slides = (along.x ? stencil.stride_x : stencil.stride_y) == 1;
  for (int d = 1; slides && 2 * d <= dot(reach.halo(), along) && grids < kMostGrids; ++d) {
    int* const grid = index + count;
    std::fill_n(grid, 9, -1);
    const auto on_grid = [d](Index offset) { return offset == 0 || std::abs(offset) == d; };
    for (int k = 0; k < stencil.count; ++k) {
      const Tap tap = stencil.taps[k];
      const Tap offset = {tap.t - centre.t, tap.y - centre.y, tap.x - centre.x};
      const Index i = dot(offset, along), j = dot(offset, across);
      if (left[k] && on_grid(i) && on_grid(j) && dot(offset, offset) == i * i + j * j)
        grid[4 + direction * (3 * i + j) / d] = k;
    }
    if (std::count(grid, grid + 9, -1) != (grid[4] < 0)) continue;
    std::for_each(grid, grid + 9, [&](int k) {
      if (k >= 0) left[k] = false;
    });
    dilations[grids++] = d, count += 9;
  }
  for (int k = 0; k < stencil.count; ++k) {
    if (left[k]) index[count++] = k;
  }
}

template <class T>
void filter_strip(const Strip<T>& strip, const Vec<RealOf<T>>* weights, Vec<RealOf<T>> bias,
                  bool accumulate, bool relu, Cursor<T> out) {
  Filtering<T, 9> body(weights, bias, accumulate, relu);
  body.out = out;
  strip.ahead ? slide<true>(strip, body) : slide<false>(strip, body);
}

template <class T>
void backpropagate_strip(const Strip<T>& strip, const Vec<RealOf<T>>* weights,
                         const InputCursors<T>& inputs, Vec<RealOf<T>>* weight_sums,
                         AffineSums<RealOf<T>>& affine) {
  affine.present ? backpropagate<T, true>(strip, weights, inputs, weight_sums, affine)
                 : backpropagate<T, false>(strip, weights, inputs, weight_sums, affine);
}

#define PDCONV_INSTANTIATE(T, R)                                                             \
  template void filter_strip(const Strip<T>&, const Vec<R>*, Vec<R>, bool, bool, Cursor<T>); \
  template void backpropagate_strip(const Strip<T>&, const Vec<R>*, const InputCursors<T>&,  \
                                    Vec<R>*, AffineSums<R>&);
PDCONV_INSTANTIATE(float, float)
PDCONV_INSTANTIATE(Half, float)
PDCONV_INSTANTIATE(BFloat16, float)
PDCONV_INSTANTIATE(double, double)

}  // namespace pdconv::cpu
