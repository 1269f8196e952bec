#include "cuda/kernels.h"
#include "cuda/sampler.cuh"

namespace pdconv::cuda {
namespace sampling {

// A team holds the corners of so many taps in shared memory. It is odd, so teams use all the banks.
constexpr int kRoundTaps = 9;

enum class Result { kSum, kWeightedSum, kColumns };

// A team takes one site, or a piece of it if its threads outnumber a warp.
struct Teams {
  Divisor by_pieces, by_size;
  ImageBlocks blocks;

  Teams(const AggregateShape& shape, Index threads)
      : by_pieces(ceil_div(threads, kWarp)),
        by_size(ceil_div(threads, by_pieces.value())),
        blocks(shape.pixels * shape.groups * by_pieces.value(), kThreads / by_size.value()) {}
};

// Finding a sample takes more instructions than reading a pack of it. So each member of a team
// finds other taps, and then all of them read every tap. A thread has a pack in each of the
// group's `Halves`.
template <class T, int N, Result Kind, int Halves>
static __global__ void __launch_bounds__(kThreads, kLeastBlocks<T> - 2 * (Halves - 1))
    forward_kernel(Sampler<T> s, Teams teams, ValueLayout layout, const Real<T>* weights,
                   const Real<T>* bias, T* out) {
  using R = Real<T>;
  const auto [team, member] = teams.by_size(threadIdx.x);
  const auto [image, item] = teams.blocks.find(team);
  const auto [site_number, piece] = teams.by_pieces(item);
  const auto [pixel, group] = s.by_groups(site_number);
  const Site site = s.site(image, pixel, group);
  const unsigned within = (piece * teams.by_size.value() + member) * N;
  const unsigned group_channels = s.group_channels;
  const unsigned c = group * group_channels + within;
  const bool finds = team < teams.blocks.per_block && item < teams.blocks.items;
  const unsigned half = group_channels / Halves;
  const bool reads = finds && within < half;

  auto* all_shares = static_cast<Pack<R, 4>*>(dynamic_shared());
  auto* shares = all_shares + team * kRoundTaps;
  auto* pixels = reinterpret_cast<Pack<int, 4>*>(all_shares + teams.blocks.per_block * kRoundTaps) +
                 team * kRoundTaps;
  const int tap_bytes = s.channels * sizeof(R);
  const T* input = s.input(image, c);
  out += (image * s.pixels + pixel) * layout.pixel_step +
         (Kind == Result::kColumns ? layout.place(c) : c);
  if (Kind == Result::kWeightedSum) weights += c;
  Pack<R, N> sums[Halves] = {};
  if (Kind == Result::kWeightedSum && bias && reads) {
#pragma unroll
    for (int h = 0; h < Halves; ++h) {
      const R* own = bias + (c + h * half);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[h][i] = own[i];
    }
  }

#pragma unroll 1
  for (int first = 0; first < s.taps; first += kRoundTaps) {
    const int count = min(kRoundTaps, s.taps - first);
    if (first > 0) __syncthreads();
#pragma unroll 1
    for (int k = member; finds && k < count; k += teams.by_size.value()) {
      const Corners<R> corners = s.corners(s.sample_at(site, first + k));
      pixels[k] = corners.pixel;
      shares[k] = corners.share;
    }
    __syncthreads();
#pragma unroll 1
    for (int k = 0; reads && k < count; ++k) {
      const Corners<R> corners{pixels[k], shares[k]};
      if (Kind != Result::kColumns && corners.is_zero()) continue;
#pragma unroll
      for (int h = 0; h < Halves; ++h) {
        Pack<R, N> value = {};
        if (!corners.is_zero()) {
          s.add_value(input + h * half, corners, Kind == Result::kSum ? sums[h] : value);
        }
        if constexpr (Kind == Result::kWeightedSum) {
          const auto weight = load<N>(stepped(weights + h * half, first + k, tap_bytes));
#pragma unroll
          for (int i = 0; i < N; ++i) sums[h][i] += value[i] * weight[i];
        } else if constexpr (Kind == Result::kColumns) {
          store<N>(out + (first + k) * layout.tap_step, value);
        }
      }
    }
  }
  if (Kind != Result::kColumns && reads) {
#pragma unroll
    for (int h = 0; h < Halves; ++h) store<N>(out + h * half, sums[h]);
  }
}

}  // namespace sampling

void sample_forward(const Context& context, const Geometry& geometry, const Window& window,
                    const View& x, const View& offset, const View& mask, const View& scale,
                    const View& taps, const View& bias, int run, const View& out) {
  using namespace sampling;
  const AggregateShape shape(geometry, window, x, offset);
  with_pack(shape, run, x, out, [&](auto element, auto lanes) {
    using T = decltype(element);
    using R = Real<T>;
    constexpr int N = decltype(lanes)::value;
    Index threads = shape.group_channels / N;
    auto kernel = run    ? forward_kernel<T, N, Result::kColumns, 1>
                  : taps ? forward_kernel<T, N, Result::kWeightedSum, 1>
                         : forward_kernel<T, N, Result::kSum, 1>;
    // Two packs halve a thread's other work. Narrower halves would waste the cache's bandwidth.
    if constexpr (sizeof(T) * N == 16) {
      if (!run && threads >= 8 && threads % 2 == 0) {
        threads /= 2;
        kernel = taps ? forward_kernel<T, N, Result::kWeightedSum, 2>
                      : forward_kernel<T, N, Result::kSum, 2>;
      }
    }
    const Teams teams(shape, threads);
    launch(context, kernel, teams.blocks.blocks(shape.batch), kThreads,
           teams.blocks.per_block * kRoundTaps * sizeof(Corners<R>),
           Sampler<T>(shape, x, offset, mask, scale), teams, ValueLayout(shape, run), taps.at<R>(),
           bias.at<R>(), out.at<T>());
  });
}

}  // namespace pdconv::cuda
