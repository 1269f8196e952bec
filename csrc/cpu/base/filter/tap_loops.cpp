#include "cpu/base/filter/tap_loops.h"

#include "cpu/base/filter/grid_loops.h"
#include "cpu/base/prefetch.h"

namespace pdconv::cpu {
namespace {

// The most taps whose weights and sums stay in registers. More take another pass.
constexpr int kTapsAtOnce = 9;

template <int K = kTapsAtOnce, class Body>
PDCONV_INLINE void with_count(int count, Body&& body) {
  if (count == K) return body(std::integral_constant<int, K>{});
  if constexpr (K > 1) with_count<K - 1>(count, body);
}

// Calls `body(row)` for each run, and lets the prefetcher keep up with `work` for each vector.
template <class Body>
PDCONV_INLINE void for_each_run(const Runs& runs, int work, Body&& body) {
  Prefetcher* const prefetcher = Prefetcher::current();
  for (Index row = 0; row < runs.rows; ++row) {
    if (prefetcher) prefetcher->advance(runs.vectors * work);
    body(row);
  }
}

// Calls `body(lanes)` for each vector of a run. Whole vectors get a loop without masks.
template <class R, class Body>
PDCONV_INLINE void along_run(const Runs& runs, const LaneMask<R>& last, Body&& body) {
  const Index whole = runs.lanes < kLanes<R> ? 0 : runs.vectors - (runs.last_lanes < kLanes<R>);
  Index i = 0;
  for (; i < whole; ++i) body(AllLanes{});
  for (; i < runs.vectors; ++i) body(last);
}

// Has `body` finish the weighted sum of each window of K taps. `start(row)` readies it for a run.
// With `Products`, `sums` also get each tap's value times the body's input.
template <class R, int K, bool Products, class Body, class Start>
PDCONV_INLINE void gather(const Runs runs, const Taps<R>& taps, int first, const Cursor<R> in,
                          Vec<R>* all_sums, Body& body, Start&& start) {
  Held<K, Index> offsets(taps.offsets + first);
  Held<K, Vec<R>> weights(taps.weights + first);
  Held<K, Vec<R>> sums((Products ? all_sums : taps.weights) + first);
  const LaneMask<R> last{0, runs.last_lanes};
  for_each_run(runs, (1 + Products) * (K + 2), [&](Index row) PDCONV_INLINE_LAMBDA {
    const R* source = in.at({row}).data;
    start(row);
    along_run(runs, last, [&](const auto& lanes) PDCONV_INLINE_LAMBDA {
      // Two chains halve the latency that the processor must look past.
      Vec<R> totals[2] = {body.start, -Vec<R>{}};
      Vec<R> input = {};
      if constexpr (Products) input = body.input(body.at.x.data, lanes);
      PDCONV_UNROLL
      for (int k = 0; k < K; ++k) {
        Vec<R> value = load(source + offsets[k], lanes);
        keep_in_register(value);
        totals[k % 2] += weights[k] * value;
        if constexpr (Products) sums[k] += input * value;
      }
      body.finish(totals[0] + totals[1], lanes);
      source += in.step;
    });
  });
  if constexpr (Products) sums.hand_back(all_sums + first);
}

template <class R, int K>
__attribute__((noinline)) void filter_some(const Runs& runs, const Taps<R>& taps, int first,
                                           Cursor<R> in, Vec<R> bias, bool relu, Cursor<R> out) {
  Filtering<R> body(bias, first > 0, relu && first + K == taps.order.count);
  gather<R, K, false>(runs, taps, first, in, nullptr, body,
                      [&](Index row) { body.out = out.at({row}); });
}

template <class R, int K, bool Affine>
__attribute__((noinline)) void backpropagate_some(const Runs& runs, const Taps<R>& taps, int first,
                                                  Cursor<R> grad, InputCursors<R> inputs,
                                                  Sums<R>& sums) {
  if (first > 0) inputs = inputs.resumed();
  Backpropagating<R, Affine> body(sums.affine);
  gather<R, K, true>(runs, taps, first, grad, sums.weights, body,
                     [&](Index row) { body.at = inputs.at({row}); });
  body.hand_back(sums.affine);
}

// Calls `body(strip, its first tap, its place)` for the grids, if they can slide. A dilated one
// makes interleaved strips. Returns how many taps that has done.
template <class R, class Body>
PDCONV_INLINE int slide_grids(const Runs& runs, const Taps<R>& taps, Cursor<R> in, int work,
                              Body&& body) {
  const TapOrder& order = taps.order;
  const bool downward = order.along.y;
  const Index step = downward ? in.row : in.step;
  const Index lines = downward ? runs.vectors : runs.rows;
  const int length = static_cast<int>(downward ? runs.rows : runs.vectors);
  if (!order.grids || taps.offsets[7] - taps.offsets[4] != order.dilations[0] * step) return 0;
  if (length < tuning::kShortestStrip * order.dilations[order.grids - 1]) return 0;
  const LaneMask<R> usual{0, runs.lanes};
  const LaneMask<R> last{0, runs.last_lanes};
  Strip<R> strip{nullptr, 0, 0, {}, {usual, usual, usual}};
  for_each_run({lines, length, 0, 0}, order.grids * work, [&](Index line) {
    if (line + 1 == lines) std::fill_n(strip.masks, 3, last);
    for (int grid = 0; grid < order.grids; ++grid) {
      const Index* offsets = taps.offsets + 9 * grid;
      const int dilation = order.dilations[grid];
      strip.step = dilation * step;
      strip.across[0] = offsets[3] - offsets[4];
      strip.across[2] = offsets[5] - offsets[4];
      for (int first = 0; first < dilation; ++first) {
        const Place place{line, first, dilation, downward};
        strip.centre = in.at(place).data + offsets[4];
        strip.count = dilation == 1 ? length : (length - first - 1) / dilation + 1;
        body(strip, 9 * grid, place);
      }
    }
  });
  return 9 * order.grids;
}

// Calls `add(chain, value, lanes)` for each vector. Several chains hide the latency of an addition.
constexpr int kChains = 4;
template <class T, class Add>
PDCONV_INLINE void add_in_chains(const Runs runs, Cursor<T> in, Add&& add) {
  using Lanes = LaneMask<RealOf<T>>;
  const Lanes lanes{0, runs.lanes};
  const Lanes last{0, runs.last_lanes};
  for_each_run(runs, 2, [&](Index row) PDCONV_INLINE_LAMBDA {
    const T* source = in.at({row}).data;
    const auto next = [&](int chain, const Lanes& mask) PDCONV_INLINE_LAMBDA {
      add(chain, load(source, mask), mask);
      source += in.step;
    };
    Index left = runs.vectors;
    for (; left > kChains; left -= kChains) {
      PDCONV_UNROLL
      for (int i = 0; i < kChains; ++i) next(i, lanes);
    }
    PDCONV_UNROLL
    for (int i = 1; i < kChains; ++i) {
      if (left > i) next(i, lanes);
    }
    next(0, last);
  });
}

template <class V>
PDCONV_INLINE V joined(const V (&chains)[kChains]) {
  return (chains[0] + chains[1]) + (chains[2] + chains[3]);
}

}  // namespace

template <class R>
void filter(const Runs& runs, const Taps<R>& taps, Cursor<R> in, Vec<R> bias, bool relu,
            Cursor<R> out) {
  const int count = taps.order.count;
  const TapOrder& order = taps.order;
  // A frame's grid that added to the last one's stores would have to wait for them.
  const bool stacked = order.grids > 1 && count == 9 * order.grids &&
                       order.dilations[0] == order.dilations[order.grids - 1];
  int first =
      slide_grids(runs, taps, in, 9, [&](const Strip<R>& strip, int tap, const Place& place) {
        if (stacked) {
          if (tap == 0)
            filter_stack(strip, order.grids, taps.offsets, taps.weights, bias, relu, out.at(place));
          return;
        }
        filter_strip(strip, taps.weights + tap, bias, tap > 0, relu && tap + 9 == count,
                     out.at(place));
      });
  for (; first < count; first += kTapsAtOnce) {
    with_count(std::min(kTapsAtOnce, count - first),
               [&](auto k) { filter_some<R, k>(runs, taps, first, in, bias, relu, out); });
  }
}

template <class R>
void backpropagate(const Runs& runs, const Taps<R>& taps, Cursor<R> grad,
                   const InputCursors<R>& inputs, Sums<R>& sums) {
  int first =
      slide_grids(runs, taps, grad, 20, [&](const Strip<R>& strip, int tap, const Place& place) {
        backpropagate_strip(strip, taps.weights + tap,
                            (tap > 0 ? inputs.resumed() : inputs).at(place), sums.weights + tap,
                            sums.affine);
      });
  for (; first < taps.order.count; first += kTapsAtOnce) {
    with_count(std::min(kTapsAtOnce, taps.order.count - first), [&](auto k) {
      sums.affine.present ? backpropagate_some<R, k, true>(runs, taps, first, grad, inputs, sums)
                          : backpropagate_some<R, k, false>(runs, taps, first, grad, inputs, sums);
    });
  }
}

template <class R>
void assign(const Runs& runs, Cursor<R> in, Cursor<R> out) {
  const LaneMask<R> last{0, runs.last_lanes};
  for_each_run(runs, 2, [&](Index row) {
    const R* source = in.at({row}).data;
    R* target = out.at({row}).data;
    along_run(runs, last, [&](const auto& lanes) PDCONV_INLINE_LAMBDA {
      store(target, in.data ? load(source, lanes) : Vec<R>{}, lanes);
      source += in.step;
      target += out.step;
    });
  });
}

template <class T>
Vec<RealOf<T>> sum(const Runs& runs, Cursor<T> in) {
  using V = Vec<RealOf<T>>;
  V sums[kChains] = {};
  add_in_chains(runs, in, [&](int chain, V value, const auto&) PDCONV_INLINE_LAMBDA {
    sums[chain] += value;
  });
  return joined(sums);
}

template <class T>
Distances<RealOf<T>> sum_distances(const Runs& runs, Cursor<T> in, Vec<RealOf<T>> centre) {
  using V = Vec<RealOf<T>>;
  V sums[kChains] = {};
  V squares[kChains] = {};
  add_in_chains(runs, in, [&](int chain, V value, const auto& lanes) PDCONV_INLINE_LAMBDA {
    const V distance = lanes.keep(value - centre);
    sums[chain] += distance;
    squares[chain] += distance * distance;
  });
  return {joined(sums), joined(squares)};
}

#define PDCONV_INSTANTIATE(R)                                                                 \
  template void filter(const Runs&, const Taps<R>&, Cursor<R>, Vec<R>, bool, Cursor<R>);      \
  template void backpropagate(const Runs&, const Taps<R>&, Cursor<R>, const InputCursors<R>&, \
                              Sums<R>&);                                                      \
  template void assign(const Runs&, Cursor<R>, Cursor<R>);                                    \
  template Vec<R> sum(const Runs&, Cursor<R>);                                                \
  template Distances<R> sum_distances(const Runs&, Cursor<R>, Vec<R>);
PDCONV_INSTANTIATE(float)
PDCONV_INSTANTIATE(double)
template Vec<float> sum(const Runs&, Cursor<BFloat16>);
template Distances<float> sum_distances(const Runs&, Cursor<BFloat16>, Vec<float>);

}  // namespace pdconv::cpu
