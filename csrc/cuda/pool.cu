// The 2x2 max-pool. A thread takes a pack of channels, or one window of a plane.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/numbers.cuh"

namespace pdconv::cuda {
namespace {

constexpr int kThreads = 256;

struct Window {
  Index n, c, y, x;
};

// The windows of a batch, in the order in which they lie in memory.
struct Windows {
  Index packs, rows, columns, count;
  bool channels_last;

  Windows(const View& dense, int lanes, Index window_rows, Index window_columns)
      : packs(dense.size[kChannel] / lanes),
        rows(window_rows),
        columns(window_columns),
        count(dense.size[kBatch] * packs * rows * columns),
        channels_last(dense.stride[kChannel] == 1) {}

  template <class Integer>
  __device__ __forceinline__ Window split(Integer index, int lanes) const {
    const auto take = [&](Index size) {
      const Integer digit = index % static_cast<Integer>(size);
      index /= static_cast<Integer>(size);
      return static_cast<Index>(digit);
    };
    const Index inner = channels_last ? take(packs) : 0;
    const Index x = take(columns);
    const Index y = take(rows);
    const Index pack = channels_last ? inner : take(packs);
    return {static_cast<Index>(index), pack * lanes, y, x};
  }

  template <class Body>
  __device__ __forceinline__ void for_each(int lanes, Body body) const {
    const Index step = Index{gridDim.x} * kThreads;
    for (Index i = Index{blockIdx.x} * kThreads + threadIdx.x; i < count; i += step) {
      // 64-bit division is slow enough to hide the memory's speed.
      body(count <= UINT32_MAX ? split(static_cast<uint32_t>(i), lanes) : split(i, lanes));
    }
  }
};

__device__ __forceinline__ Index offset_of(const View& view, int place) {
  return place / 2 * view.stride[kRow] + place % 2 * view.stride[kColumn];
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    pool_forward_kernel(Windows windows, View x, View out, View winners) {
  windows.for_each(N, [&](const Window& w) {
    const T* corner = x.at<T>(w.n, w.c, 0, 2 * w.y, 2 * w.x);
    auto best = load<N>(corner);
    Pack<uint8_t, N> winner = {};
#pragma unroll
    for (int place = 1; place < 4; ++place) {
      const auto next = load<N>(corner + offset_of(x, place));
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (next[i] > best[i] || next[i] != next[i]) {
          best[i] = next[i];
          winner[i] = place;
        }
      }
    }
    store<N>(out.at<T>(w.n, w.c, 0, w.y, w.x), best);
    *reinterpret_cast<Pack<uint8_t, N>*>(winners.at<uint8_t>(w.n, w.c, 0, w.y, w.x)) = winner;
  });
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    pool_backward_kernel(Windows windows, View grad, View winners, View grad_x) {
  windows.for_each(N, [&](const Window& w) {
    Pack<Real<T>, N> incoming = {};
    Pack<uint8_t, N> winner = {};
    // An odd last row or column is half a window.
    const bool whole_rows = w.y < grad.size[kRow];
    const bool whole_columns = w.x < grad.size[kColumn];
    if (whole_rows && whole_columns) {
      incoming = load<N>(grad.at<T>(w.n, w.c, 0, w.y, w.x));
      winner = *reinterpret_cast<Pack<uint8_t, N>*>(winners.at<uint8_t>(w.n, w.c, 0, w.y, w.x));
    }
    T* corner = grad_x.at<T>(w.n, w.c, 0, 2 * w.y, 2 * w.x);
    // Unrolled, the stores lose their alignment in the compiler and are split into words.
#pragma unroll 1
    for (int place = 0; place < 4; ++place) {
      if ((place / 2 && !whole_rows) || (place % 2 && !whole_columns)) continue;
      Pack<Real<T>, N> share;
#pragma unroll
      for (int i = 0; i < N; ++i) share[i] = winner[i] == place ? incoming[i] : 0;
      store<N>(corner + offset_of(grad_x, place), share);
    }
  });
}

constexpr int kLanes = 4;

int lanes_for(const View& a, const View& b, const View& c) {
  const auto packs = [](const View& view) { return packs_along(view, kChannel, kLanes); };
  return packs(a) && packs(b) && packs(c) ? kLanes : 1;
}

}  // namespace

void pool_forward(const Context& context, const View& x, const View& out, const View& winners) {
  const int lanes = lanes_for(x, out, winners);
  const Windows windows(out, lanes, out.size[kRow], out.size[kColumn]);
  with_element_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    launch(context, lanes == 1 ? pool_forward_kernel<T, 1> : pool_forward_kernel<T, kLanes>,
           blocks_for(context, windows.count, kThreads), kThreads, 0, windows, x, out, winners);
  });
}

void pool_backward(const Context& context, const View& grad, const View& winners,
                   const View& grad_x) {
  const int lanes = lanes_for(grad, winners, grad_x);
  const Windows windows(grad_x, lanes, ceil_div(grad_x.size[kRow], 2),
                        ceil_div(grad_x.size[kColumn], 2));
  with_element_type(grad.dtype, [&](auto element) {
    using T = decltype(element);
    launch(context, lanes == 1 ? pool_backward_kernel<T, 1> : pool_backward_kernel<T, kLanes>,
           blocks_for(context, windows.count, kThreads), kThreads, 0, windows, grad, winners,
           grad_x);
  });
}

}  // namespace pdconv::cuda
