#include "cuda/deform_sampler.cuh"
#include "cuda/kernels.h"

namespace pdconv::cuda {
namespace deform {

template <class T, int N>
static __global__ void __launch_bounds__(kThreads, kLeastBlocks)
    columns_kernel(Sampler<T> s, T* columns) {
  if (s.team() >= s.samples) return;
  const Site site = s.site_of(s.team());
  const auto corners = s.corners(site);
  s.template for_own_packs<N>(site, [&](unsigned c) {
    store<N>(columns + s.in_columns(site, c), s.template value<N>(corners, c));
  });
}

// A thread sums the taps of one pack of one output pixel.
template <class T, int N>
static __global__ void __launch_bounds__(kThreads, kLeastBlocks)
    filter_kernel(Sampler<T> s, const Real<T>* taps, const Real<T>* bias, T* out) {
  const unsigned item = blockIdx.x * kThreads + threadIdx.x;
  const unsigned packs = s.channels / N;
  if (item / packs >= s.chunk_pixels) return;
  const unsigned c = item % packs * N;
  Site site = s.site_at(item / packs, c / static_cast<unsigned>(s.offset_group_channels), 0);
  Pack<Real<T>, N> sum = {};
  if (bias) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] = bias[c + i];
  }
  for (; site.tap < static_cast<unsigned>(s.taps); ++site.tap) {
    const auto value = s.template value<N>(s.corners(site), c);
    const auto weight = load<N>(taps + site.tap * s.channels + c);
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += value[i] * weight[i];
  }
  store<N>(out + site.pixel * s.channels + c, sum);
}

}  // namespace deform

void deform_columns(const Context& context, const Geometry& geometry, const View& x,
                    const View& offset, const View& mask, const View& weight, const View& columns) {
  const DeformShape shape(geometry, x, offset, weight);
  deform::with_sampler(shape, x, offset, mask, true, [&](const auto& s, auto element, auto lanes) {
    using T = decltype(element);
    launch(context, deform::columns_kernel<T, decltype(lanes)::value>, s.team_blocks(),
           deform::kThreads, 0, s, columns.at<T>());
  });
}

void deform_filter(const Context& context, const Geometry& geometry, const View& x,
                   const View& offset, const View& mask, const View& weight, const View& taps,
                   const View& bias, const View& out) {
  const DeformShape shape(geometry, x, offset, weight);
  deform::with_sampler(shape, x, offset, mask, true, [&](const auto& s, auto element, auto lanes) {
    using T = decltype(element);
    constexpr int N = decltype(lanes)::value;
    launch(context, deform::filter_kernel<T, N>,
           ceil_div(s.chunk_pixels * s.channels / N, deform::kThreads), deform::kThreads, 0, s,
           taps.at<Real<T>>(), bias.at<Real<T>>(), out.at<T>());
  });
}

}  // namespace pdconv::cuda
