#include "cuda/kernels.h"
#include "cuda/sampler.cuh"

namespace pdconv::cuda {
namespace sampling {

// A team holds the corners of so many taps in shared memory.
constexpr int kRoundTaps = 9;
// A team takes up to so many groups in turn, while that leaves so many blocks to a multiprocessor.
constexpr int kMostTurns = 4;
constexpr int kLeastQueuedBlocks = 12;

enum class Result { kSum, kWeightedSum, kColumns };

// Its size is an odd number of 128 bits, so teams use all the banks.
template <class R>
struct Round {
  Pack<int, 4> pixels[kRoundTaps + (sizeof(R) == 4)];
  Pack<R, 4> shares[kRoundTaps];
};

// A team takes one site at a time, or a piece of it if its threads outnumber a warp. It then turns
// to other groups of the same pixel, which spares it the work of finding its place.
struct Teams {
  Divisor by_pieces, by_size;
  Divisor by_groups;  // those that neighbouring teams take at once
  ImageBlocks blocks;

  Teams(const AggregateShape& shape, Index threads, int turns)
      : by_pieces(ceil_div(threads, kWarp)),
        by_size(ceil_div(threads, by_pieces.value())),
        by_groups(shape.groups / turns),
        blocks(shape.pixels * by_groups.value() * by_pieces.value(), kThreads / by_size.value()) {}

  static Teams filling(const Context& context, const AggregateShape& shape, Index threads) {
    for (int turns = kMostTurns; turns > 1; --turns) {
      if (shape.groups % turns) continue;
      const Teams teams(shape, threads, turns);
      if (teams.blocks.blocks(shape.batch) >= kLeastQueuedBlocks * context.multiprocessors)
        return teams;
    }
    return {shape, threads, 1};
  }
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
  const auto [pixel, group] = teams.by_groups(site_number);
  Origin<R> origin = s.origin(s.site(image, pixel, group));
  const unsigned within = (piece * teams.by_size.value() + member) * N;
  const unsigned group_channels = s.group_channels;
  const bool finds = team < teams.blocks.per_block && item < teams.blocks.items;
  const unsigned half = group_channels / Halves;
  const bool reads = finds && within < half;

  Round<R>& round = static_cast<Round<R>*>(dynamic_shared())[team];
  const int tap_bytes = s.channels * sizeof(R);
  const T* image_input = s.input(image, 0);
  out += (image * s.pixels + pixel) * layout.pixel_step;
  const unsigned stride = teams.by_groups.value();

#pragma unroll 1
  for (unsigned turn = 0; turn < s.groups; turn += stride) {
    const unsigned c = (turn + group) * group_channels + within;
    const T* input = image_input + c;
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
#pragma unroll 1
      for (int k = member; finds && k < count; k += teams.by_size.value()) {
        const Corners<R> corners = s.corners(s.sample_at(origin, first + k));
        round.pixels[k] = corners.pixel;
        round.shares[k] = corners.share;
      }
      __syncthreads();
#pragma unroll 1
      for (int k = 0; reads && k < count; ++k) {
        const Corners<R> corners{round.pixels[k], round.shares[k]};
        if (Kind != Result::kColumns && corners.is_zero()) continue;
#pragma unroll
        for (int h = 0; h < Halves; ++h) {
          Pack<R, N> value = {};
          if (!corners.is_zero()) {
            s.add_value(input + h * half, corners, Kind == Result::kSum ? sums[h] : value);
          }
          if constexpr (Kind == Result::kWeightedSum) {
            const auto weight = load<N>(stepped(weights + c + h * half, first + k, tap_bytes));
#pragma unroll
            for (int i = 0; i < N; ++i) sums[h][i] += value[i] * weight[i];
          } else if constexpr (Kind == Result::kColumns) {
            store<N>(out + layout.place(c) + (first + k) * layout.tap_step, value);
          }
        }
      }
      __syncthreads();
    }
    if (Kind != Result::kColumns && reads) {
#pragma unroll
      for (int h = 0; h < Halves; ++h) store<N>(out + c + h * half, sums[h]);
    }
    origin.offset += s.offset.groups(stride);
    origin.mask += s.mask.groups(stride);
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
    const Teams teams = Teams::filling(context, shape, threads);
    launch(context, kernel, teams.blocks.blocks(shape.batch), kThreads,
           teams.blocks.per_block * sizeof(Round<R>), Sampler<T>(shape, x, offset, mask, scale),
           teams, ValueLayout(shape, run), taps.at<R>(), bias.at<R>(), out.at<T>());
  });
}

}  // namespace pdconv::cuda
