#include "cpu/base/filter/lag_loops.h"

#include "cpu/base/lane_masks.h"
#include "cpu/base/prefetch.h"

namespace pdconv::cpu {
namespace {

// Calls `body(first, K)` for runs of K lags that cover them all, with K up to `Most`.
template <int Most, class Body>
PDCONV_INLINE void for_each_pass(Index count, Body&& body) {
  Index first = 0;
  for (; first + Most <= count; first += Most) body(first, std::integral_constant<int, Most>{});
  if constexpr (Most > kLagMultiple) {
    for_each_pass<Most - kLagMultiple>(count - first, [&](Index i, auto k) { body(first + i, k); });
  }
}

template <class R, int K>
__attribute__((noinline)) void square_some(const Runs runs, const Index* all_offsets,
                                           const Cursor<R> in, Vec<R>* all_sums) {
  Held<K, Index> offsets(all_offsets);
  Prefetcher* const prefetcher = Prefetcher::current();
  for (Index row = 0; row < runs.rows; ++row) {
    const R* source = in.at({row}).data;
    if (prefetcher) prefetcher->advance(runs.vectors * K);
    // Under a large mean, a total of many rows' steps at the border would swallow all the others.
    Vec<R> sums[K] = {};
    for (Index left = runs.vectors; left > 0; --left) {
      const Vec<R> value = load(source);
      PDCONV_UNROLL
      for (int k = 0; k < K; ++k) {
        const Vec<R> difference = load(source + offsets[k]) - value;
        sums[k] += difference * difference;
      }
      source = opaque(source + in.step);
    }
    PDCONV_UNROLL
    for (int k = 0; k < K; ++k) all_sums[k] += sums[k];
  }
}

// Neighbours lie at fixed distances, so each lag needs two pointers however many pixels it serves.
template <int Pixels, class R>
PDCONV_INLINE void add_bends(const LagSums<R>& lags, const Vec<R>* weights, const R* source,
                             Vec<R> (&totals)[Pixels]) {
  constexpr int L = kLanes<R>;
  Vec<R> twice[Pixels];
  PDCONV_UNROLL
  for (int i = 0; i < Pixels; ++i) {
    const Vec<R> value = load(source + i * L);
    twice[i] = value + value;
    totals[i] = weights[lags.count] * value + weights[lags.count + 1];
  }
  for (Index k = 0; k < lags.count; ++k) {
    const R* after = opaque(source + lags.offsets[k]);
    const R* before = opaque(source - lags.offsets[k]);
    const Vec<R> weight = weights[k];
    Vec<R> sums[2] = {lags.sums[k], -Vec<R>{}};
    PDCONV_UNROLL
    for (int i = 0; i < Pixels; ++i) {
      const Vec<R> bend = (load(after + i * L) + load(before + i * L)) - twice[i];
      totals[i] += weight * bend;
      sums[i % 2] += twice[i] * bend;
    }
    lags.sums[k] = sums[0] + sums[1];
  }
}

template <bool Affine, class T, class R>
__attribute__((noinline)) void bends_pass(const Runs runs, const LagSums<R> lags,
                                          const Vec<R>* weights, const Cursor<R> in,
                                          const Margin<R> margin, const InputCursors<T>& inputs,
                                          AffineSums<R>& affine) {
  Backpropagating<T, Affine> body(affine);
  const LaneMask<R> lanes{0, runs.lanes};
  Prefetcher* const prefetcher = Prefetcher::current();
  for (Index row = 0; row < runs.rows; ++row) {
    body.at = inputs.at({row});
    const Range inner = margin.rows.contains(row) ? margin.columns : Range{};
    Index x = 0;
    const auto take = [&](auto count) PDCONV_INLINE_LAMBDA {
      constexpr int kPixels = count;
      for (; x + kPixels <= runs.vectors; x += kPixels) {
        if (prefetcher) prefetcher->advance(kPixels * lags.count);
        Vec<R> totals[kPixels];
        add_bends(lags, weights, in.at({row, x}).data, totals);
        if (x < inner.begin || x + kPixels > inner.end) {
          PDCONV_UNROLL
          for (int i = 0; i < kPixels; ++i) {
            if (!inner.contains(x + i)) totals[i] += load(margin.values.at({row, x + i}).data);
          }
        }
        PDCONV_UNROLL
        for (int i = 0; i < kPixels; ++i) body.finish(totals[i], lanes);
      }
    };
    take(std::integral_constant<int, kBendPixels>{});
    take(std::integral_constant<int, kBendPixels / 2>{});
    take(std::integral_constant<int, 1>{});
  }
  body.hand_back(affine);
}

}  // namespace

template <class R>
void square_differences(const Runs& runs, const LagSums<R>& lags, Cursor<R> in) {
  std::fill_n(lags.sums, lags.count, Vec<R>{});
  for_each_pass<12>(lags.count, [&](Index first, auto k) {
    square_some<R, k>(runs, lags.offsets + first, in, lags.sums + first);
  });
}

template <class T, class R>
void backpropagate_bends(const Runs& runs, const LagSums<R>& lags, const Vec<R>* weights,
                         Cursor<R> in, const Margin<R>& margin, const InputCursors<T>& inputs,
                         AffineSums<R>& affine) {
  std::fill_n(lags.sums, lags.count, Vec<R>{});
  const auto pass = affine.present ? bends_pass<true, T, R> : bends_pass<false, T, R>;
  pass(runs, lags, weights, in, margin, inputs, affine);
  for (Index k = 0; k < lags.count; ++k) lags.sums[k] /= 2;
}

template void square_differences(const Runs&, const LagSums<float>&, Cursor<float>);
template void square_differences(const Runs&, const LagSums<double>&, Cursor<double>);
#define PDCONV_INSTANTIATE(T, R)                                                              \
  template void backpropagate_bends(const Runs&, const LagSums<R>&, const Vec<R>*, Cursor<R>, \
                                    const Margin<R>&, const InputCursors<T>&, AffineSums<R>&);
PDCONV_INSTANTIATE(float, float)
PDCONV_INSTANTIATE(BFloat16, float)
PDCONV_INSTANTIATE(double, double)

}  // namespace pdconv::cpu
