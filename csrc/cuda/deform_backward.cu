#include "cuda/deform_sampler.cuh"
#include "cuda/kernels.h"

namespace pdconv::cuda {
namespace deform {

// The gradient of a sample's value.
template <int N, class T>
__device__ __forceinline__ Pack<Real<T>, N> sample_gradient(const Sampler<T>& s, const Site& site,
                                                            unsigned c, const T* incoming,
                                                            const Real<T>* taps) {
  if (!taps) return load<N>(incoming + s.in_columns(site, c));
  auto grad = load<N>(incoming + site.pixel * s.channels + c);
  const auto weight = load<N>(taps + site.tap * s.channels + c);
#pragma unroll
  for (int i = 0; i < N; ++i) grad[i] *= weight[i];
  return grad;
}

template <class R, int N>
__device__ __forceinline__ void add_atomically(R* target, const Pack<R, N>& grad, R share) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1202
  if constexpr (std::is_same_v<R, float> && N == 4) {
    atomicAdd(reinterpret_cast<float4*>(target),
              make_float4(grad[0] * share, grad[1] * share, grad[2] * share, grad[3] * share));
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < N; ++i) atomicAdd(target + i, grad[i] * share);
  }
}

template <class T, int N>
static __global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? kLeastBlocks / 2 : kLeastBlocks)
    differentiate_kernel(Sampler<T> s, const T* incoming, const Real<T>* taps, T* columns,
                         Real<T>* grad_x, View grad_offset, View grad_mask) {
  using R = Real<T>;
  if (s.team() >= s.samples) return;
  const Site site = s.site_of(s.team());
  const auto sample = s.sample_at(site);
  const auto corners = s.corners(site, sample);
  const bool wants_dots = grad_offset || grad_mask;
  R dots[4] = {};
  s.template for_own_packs<N>(site, [&](unsigned c) {
    const auto grad = sample_gradient<N>(s, site, c, incoming, taps);
    if (wants_dots || columns) {
      const auto value = s.template value<N>(corners, c, [&](int corner, const auto& pixel) {
#pragma unroll
        for (int i = 0; i < N; ++i) dots[corner] += grad[i] * pixel[i];
      });
      if (columns) store<N>(columns + s.in_columns(site, c), value);
    }
    if (!grad_x) return;
    R* first = grad_x + (corners.first + c);
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      if (!corners.inside[corner]) continue;
      add_atomically(first + s.corner_steps[corner], grad, corners.share[corner]);
    }
  });
  if (!wants_dots) return;
  R dy = sample.grad_y(dots);
  R dx = sample.grad_x(dots);
  R scale = sample.grad_mask(dots);
  for (int flip = (1 << s.team_bits) / 2; flip > 0; flip /= 2) {
    dy += __shfl_xor_sync(kAllLanes, dy, flip);
    dx += __shfl_xor_sync(kAllLanes, dx, flip);
    scale += __shfl_xor_sync(kAllLanes, scale, flip);
  }
  if (s.member() != 0) return;
  if (grad_offset) {
    s.write(grad_offset, site, 2, 0, dy);
    s.write(grad_offset, site, 2, 1, dx);
  }
  if (grad_mask) s.write(grad_mask, site, 1, 0, scale);
}

// A thread sums one pack of one tap over every `shares`-th pixel.
template <class T, int N>
static __global__ void __launch_bounds__(kThreads, kLeastBlocks)
    filter_gradient_kernel(Sampler<T> s, const T* grad, unsigned shares, Real<T>* partials) {
  const unsigned item = blockIdx.x * kThreads + threadIdx.x;
  const unsigned packs = s.channels / N;
  const unsigned c = item % packs * N;
  const unsigned tap = item / packs % s.taps;
  const unsigned share = item / packs / s.taps;
  if (share >= shares) return;
  const unsigned group = c / static_cast<unsigned>(s.offset_group_channels);
  Pack<Real<T>, N> sum = {};
  for (unsigned pixel = share; pixel < s.chunk_pixels; pixel += shares) {
    const Site site = s.site_at(pixel, group, tap);
    const auto value = s.template value<N>(s.corners(site), c);
    const auto incoming = load<N>(grad + pixel * s.channels + c);
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += value[i] * incoming[i];
  }
  store<N>(partials + Index{item} * N, sum);
}

template <class T>
static __global__ void __launch_bounds__(kThreads, kLeastBlocks)
    keys_kernel(Sampler<T> s, Index* keys) {
  const unsigned item = blockIdx.x * kThreads + threadIdx.x;
  if (item >= s.samples) return;
  const Site site = s.site_of(item);
  const auto sample = s.sample_at(site);
  keys[item] = (site.image * s.offset_groups + site.group) * s.cells() + s.cell(sample.y, sample.x);
}

// The team at the head of a run of equal keys sums the run. For one corner, no two runs share a
// pixel.
template <class T, int N>
static __global__ void __launch_bounds__(kThreads, kLeastBlocks)
    scatter_in_order_kernel(Sampler<T> s, const T* incoming, const Real<T>* taps, const Index* keys,
                            const Index* order, int corner, Real<T>* grad_x) {
  const unsigned head = s.team();
  if (head >= s.samples || (head > 0 && keys[head - 1] == keys[head])) return;
  const Site first = s.site_of(static_cast<unsigned>(order[head]));
  // The wanted corner is the first of a sample that is moved onto it.
  auto moved = s.sample_at(first);
  moved.y += corner / 2;
  moved.x += corner % 2;
  const auto corners = s.corners(first, moved);
  if (!corners.inside[0]) return;
  Real<T>* target = grad_x + corners.first;
  s.template for_own_packs<N>(first, [&](unsigned c) {
    auto sum = load<N>(target + c);
    for (unsigned item = head; item < s.samples && keys[item] == keys[head]; ++item) {
      const Site site = s.site_of(static_cast<unsigned>(order[item]));
      const auto share = s.sample_at(site).share(corner);
      const auto grad = sample_gradient<N>(s, site, c, incoming, taps);
#pragma unroll
      for (int i = 0; i < N; ++i) sum[i] += grad[i] * share;
    }
    store<N>(target + c, sum);
  });
}

// Columns are ours, and so aligned. An output's gradient may be anyone's.
static bool is_packable(const View& incoming, const View& taps) {
  return !taps || packs_along(incoming, kChannel, kPack);
}

}  // namespace deform

void deform_differentiate(const Context& context, const Geometry& geometry, const View& x,
                          const View& offset, const View& mask, const View& weight,
                          const View& incoming, const View& taps, bool wide, const View& columns,
                          const View& grad_x, const View& grad_offset, const View& grad_mask) {
  const auto run = [&](const auto& s, auto element, auto lanes) {
    using T = decltype(element);
    launch(context, deform::differentiate_kernel<T, decltype(lanes)::value>, s.team_blocks(),
           deform::kThreads, 0, s, incoming.at<T>(), taps.at<Real<T>>(), columns.at<T>(),
           grad_x.at<Real<T>>(), grad_offset, grad_mask);
  };
  const bool packable = wide && deform::is_packable(incoming, taps);
  deform::with_sampler({geometry, x, offset, weight}, x, offset, mask, packable, run);
}

void deform_filter_gradient(const Context& context, const Geometry& geometry, const View& x,
                            const View& offset, const View& mask, const View& weight,
                            const View& grad, const View& partials) {
  const auto run = [&](const auto& s, auto element, auto lanes) {
    using T = decltype(element);
    constexpr int N = decltype(lanes)::value;
    const auto shares = static_cast<unsigned>(partials.size[0]);
    launch(context, deform::filter_gradient_kernel<T, N>,
           ceil_div(s.channels / N * s.taps * shares, deform::kThreads), deform::kThreads, 0, s,
           grad.at<T>(), shares, partials.at<Real<T>>());
  };
  const bool packable = packs_along(grad, kChannel, deform::kPack);
  deform::with_sampler({geometry, x, offset, weight}, x, offset, mask, packable, run);
}

void deform_keys(const Context& context, const Geometry& geometry, const View& x,
                 const View& offset, const View& mask, const View& weight, const View& keys) {
  const auto run = [&](const auto& s, auto element, auto) {
    launch(context, deform::keys_kernel<decltype(element)>, ceil_div(s.samples, deform::kThreads),
           deform::kThreads, 0, s, keys.at<Index>());
  };
  deform::with_sampler({geometry, x, offset, weight}, x, offset, mask, false, run);
}

void deform_scatter_in_order(const Context& context, const Geometry& geometry, const View& x,
                             const View& offset, const View& mask, const View& weight,
                             const View& incoming, const View& taps, const View& keys,
                             const View& order, const View& grad_x) {
  const auto run = [&](const auto& s, auto element, auto lanes) {
    using T = decltype(element);
    for (int corner = 0; corner < 4; ++corner) {
      launch(context, deform::scatter_in_order_kernel<T, decltype(lanes)::value>, s.team_blocks(),
             deform::kThreads, 0, s, incoming.at<T>(), taps.at<Real<T>>(), keys.at<Index>(),
             order.at<Index>(), corner, grad_x.at<Real<T>>());
    }
  };
  const bool packable = deform::is_packable(incoming, taps);
  deform::with_sampler({geometry, x, offset, weight}, x, offset, mask, packable, run);
}

}  // namespace pdconv::cuda
