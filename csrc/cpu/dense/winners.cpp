#include "cpu/dense/winners.h"

#include "cpu/base/channel_sums.h"
#include "cpu/base/lane_masks.h"
#include "cpu/base/partial_sums.h"
#include "cpu/base/pool_tiles.h"
#include "cpu/base/prefetch.h"
#include "cpu/base/shuffle.h"
#include "cpu/base/tile_access.h"
#include "cpu/base/tiling.h"

namespace pdconv::cpu {

#ifdef __AVX2__
namespace {

constexpr int L = kLanes<float>;
using V = Vec<float>;

constexpr int kWindow = 4;
// Weights whose sums, and whose places in the input, stay in registers.
constexpr int kWeightsAtOnce = 9;

// Each lane takes its winner's value from the window.
PDCONV_INLINE V pick(const float* window, Mask<float> winner) {
  const __m128 values = _mm_loadu_ps(window);
#ifdef __AVX512F__
  return _mm512_maskz_permutevar_ps(0xffff, _mm512_maskz_broadcast_f32x4(0xffff, values),
                                    (__m512i)winner);
#else
  return _mm256_permutevar_ps(_mm256_set_m128(values, values), (__m256i)winner);
#endif
}

// In place of each value, the window of 2x2 that starts there. The last row and column have none.
Tile<float> windows_of(const Tile<float>& in, Scratch& scratch) {
  const Index count = in.frame - in.row - in.pixel;
  float* const windows = scratch.reserve<float>(kWindow * round_up(count, L));
  for (Index i = 0; i < count; i += L) {
    const float* corner = in.data + i;
    V values[kWindow] = {load(corner), load(corner + in.pixel), load(corner + in.row),
                         load(corner + in.row + in.pixel)};
    interleave<float>(values);
    PDCONV_UNROLL
    for (int j = 0; j < kWindow; ++j) store(windows + kWindow * i + j * L, values[j]);
  }
  return {windows, kWindow * in.frame, kWindow * in.row, kWindow * in.pixel, in.box, kWindow};
}

// Adds the gradients of the weights whose inputs lie at some offsets from the windows.
template <class T>
__attribute__((noinline)) void sum_weights(const Runs runs, const Cursor<T> grad,
                                           const Mask<float>* winner, const Cursor<float> windows,
                                           const Index* all_offsets, V* all_sums) {
  Held<kWeightsAtOnce, Index> offsets(all_offsets);
  Held<kWeightsAtOnce, V> sums(all_sums);
  const LaneMask<float> lanes{0, runs.lanes};
  Prefetcher* const prefetcher = Prefetcher::current();
  for (Index row = 0; row < runs.rows; ++row) {
    if (prefetcher) prefetcher->advance(runs.vectors * kWeightsAtOnce);
    const T* gradient = grad.at({row}).data;
    const float* window = windows.at({row}).data;
    for (const Mask<float>* const end = winner + runs.vectors; winner < end; ++winner) {
      const V g = load(gradient, lanes);
      PDCONV_UNROLL
      for (int k = 0; k < kWeightsAtOnce; ++k) sums[k] += g * pick(window + offsets[k], *winner);
      gradient += grad.step;
      window = opaque(window + windows.step);
    }
  }
  sums.hand_back(all_sums);
}

template <class T>
void backward(int threads, const Stencil& stencil, const View& grad, const View& x, bool relu_input,
              const View& winners, const View& grad_weight, const View& grad_bias) {
  const Index inputs = x.size[kChannel];
  const Index outputs = grad.size[kChannel];
  const Index weights = inputs * stencil.count;
  const Reach reach(stencil);
  const Index bytes = (kWindow * kWindow * inputs + pitch_for<float>(outputs)) * sizeof(float);
  const Tiling tiling(grad, {outputs, bytes, reach.halo()}, threads, elements(grad) * weights / L);
  const Index bias_row = round_up(weights, kWeightsAtOnce);
  PartialChannelSums totals(tiling.parts(), bias_row + 1, outputs);
  const auto reads = [&](const Box& box) {
    return reach.around(unpooled(box)).with_channels(inputs);
  };
  parallel_parts(tiling.parts(), tiling.size(), [&](int part, Index begin, Index end) {
    Scratch input, gathered, places;
    TileAccess<T> gradient(grad);
    std::vector<Index> offsets(bias_row);
    Prefetcher prefetcher(grad);
    for (Index item = begin; item < end; ++item) {
      const Box box = tiling[item];
      const Box next = tiling[item + 1];
      prefetcher.plan({{x, reads(next)}, {grad, next}, {winners, next}});
      const Tile<float> in = input.packed_tile<float>(reads(box));
      load_tile(x, in, {false, nullptr, nullptr, relu_input});
      const Tile<float> windows = windows_of(in, gathered);
      for (Index i = 0; i < weights; ++i)
        offsets[i] = windows.offset(stencil.taps[i % stencil.count]) + i / stencil.count * kWindow;
      for (Index i = weights; i < bias_row; ++i) offsets[i] = offsets[0];
      for_each_band(box, tuning::kWinnerBandPixels, [&](const Box& band) {
        const Tile<T> g = gradient.read(band);
        const Cursor<float> corners{windows.at(unpooled(band)), 2 * windows.pixel, 2 * windows.row};
        Mask<float>* const winner = places.reserve<Mask<float>>(band.pixels());
        for_each_bundle<float>(VectorAxis::kChannels, band.channels, [&](Bundle<float> bundle) {
          load_winners(winners, bundle.narrowed(band), winner);
          for (Index first = 0; first < weights; first += kWeightsAtOnce) {
            V sums[kWeightsAtOnce] = {};
            sum_weights(bundle.runs(band), bundle.cursor(g, 0, band), winner, corners,
                        &offsets[first], sums);
            for (int k = 0; k < kWeightsAtOnce; ++k)
              bundle.add(sums[k], totals.row(part, first + k));
          }
        });
        if (grad_bias) add_channel_sums(VectorAxis::kChannels, g, band, totals.row(part, bias_row));
      });
    }
  });
  for (Index i = 0; i < weights; ++i) {
    totals.write(i, outputs, grad_weight.at<float>(0, i / stencil.count, i % stencil.count),
                 grad_weight.stride[0]);
  }
  if (grad_bias) totals.write(bias_row, outputs, grad_bias.at<float>());
}

}  // namespace

bool try_winners_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                          bool relu_input, const View& winners, const View& grad_weight,
                          const View& grad_bias) {
  const bool grouped = grad_weight.size[1] != x.size[kChannel];
  if (grouped || is_strided(stencil) || x.dtype == DType::kFloat64) return false;
  with_tile_type<float>(VectorAxis::kChannels, {&grad}, [&](auto element) {
    backward<decltype(element)>(threads, stencil, grad, x, relu_input, winners, grad_weight,
                                grad_bias);
  });
  return true;
}
#else
bool try_winners_backward(int, const Stencil&, const View&, const View&, bool, const View&,
                          const View&, const View&) {
  return false;
}
#endif

}  // namespace pdconv::cpu
