#include "cpu/base/filter/lag_loops.h"

#include "cpu/base/filter/loop_bodies.h"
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

// Stops the compiler from keeping a pointer for each lag, for which there are too few registers.
template <class R>
PDCONV_INLINE const R* opaque(const R* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

template <class R, int K>
__attribute__((noinline)) void square_some(const Runs runs, const Index* all_offsets,
                                           const Cursor<R> in, Vec<R>* all_sums) {
  Held<K, Index> offsets(all_offsets);
  Held<K, Vec<R>> sums(all_sums);
  Prefetcher* const prefetcher = Prefetcher::current();
  for (Index row = 0; row < runs.rows; ++row) {
    const R* source = in.at({row}).data;
    if (prefetcher) prefetcher->advance(runs.vectors * K);
    for (Index left = runs.vectors; left > 0; --left) {
      const Vec<R> value = load(source);
      PDCONV_UNROLL
      for (int k = 0; k < K; ++k) {
        const Vec<R> difference = load(source + offsets[k]) - value;
        sums[k] += difference * difference;
      }
      source = opaque(source + in.step);
    }
  }
  sums.hand_back(all_sums);
}

template <class R, int K, bool First>
__attribute__((noinline)) void filter_some(const Runs runs, const Index* all_offsets,
                                           const Vec<R>* all_weights, const Vec<R>& slope,
                                           const Vec<R>& offset, const Cursor<R> in,
                                           const Cursor<R> out, Vec<R>* all_sums) {
  Held<K, Index> offsets(all_offsets);
  Held<K, Vec<R>> weights(all_weights);
  Held<K, Vec<R>> sums(all_sums);
  Prefetcher* const prefetcher = Prefetcher::current();
  for (Index row = 0; row < runs.rows; ++row) {
    const R* source = in.at({row}).data;
    R* target = out.at({row}).data;
    if (prefetcher) prefetcher->advance(runs.vectors * K);
    for (Index left = runs.vectors; left > 0; --left, target += out.step) {
      const Vec<R> value = load(source);
      const Vec<R> twice = value + value;
      Vec<R> totals[2] = {First ? slope * value + offset : load(target), -Vec<R>{}};
      PDCONV_UNROLL
      for (int k = 0; k < K; ++k) {
        const Vec<R> bend = (load(source + offsets[k]) + load(source - offsets[k])) - twice;
        totals[k % 2] += weights[k] * bend;
        sums[k] += value * bend;
      }
      store(target, totals[0] + totals[1]);
      source = opaque(source + in.step);
    }
  }
  sums.hand_back(all_sums);
}

}  // namespace

template <class R>
void square_differences(const Runs& runs, const LagSums<R>& lags, Cursor<R> in) {
  std::fill_n(lags.sums, lags.count, Vec<R>{});
  for_each_pass<12>(lags.count, [&](Index first, auto k) {
    square_some<R, k>(runs, lags.offsets + first, in, lags.sums + first);
  });
}

template <class R>
void filter_bends(const Runs& runs, const LagSums<R>& lags, const Vec<R>* weights, Vec<R> slope,
                  Vec<R> offset, Cursor<R> in, Cursor<R> out) {
  std::fill_n(lags.sums, lags.count, Vec<R>{});
  for_each_pass<kRegisters >= 32 ? 12 : 4>(lags.count, [&](Index first, auto k) {
    const auto pass = first == 0 ? filter_some<R, k, true> : filter_some<R, k, false>;
    pass(runs, lags.offsets + first, weights + first, slope, offset, in, out, lags.sums + first);
  });
}

#define PDCONV_INSTANTIATE(R)                                                               \
  template void square_differences(const Runs&, const LagSums<R>&, Cursor<R>);              \
  template void filter_bends(const Runs&, const LagSums<R>&, const Vec<R>*, Vec<R>, Vec<R>, \
                             Cursor<R>, Cursor<R>);
PDCONV_INSTANTIATE(float)
PDCONV_INSTANTIATE(double)

}  // namespace pdconv::cpu
