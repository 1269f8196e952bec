// What the depthwise stencil computes from one window of K vectors, however it was loaded.
#pragma once

#include <limits>

#include "simd.h"

namespace pdconv::cpu {

// Every `nth` vector of a run from `first` on or, `downward`, that vector of every `nth` run.
struct Place {
  Index line, first = 0, nth = 1;
  bool downward = false;
};

// The next vector is `step` on, and the next run starts `row` after this one.
template <class T>
struct Cursor {
  T* data = nullptr;
  Index step = 0, row = 0;

  Cursor at(const Place& place) const {
    const Index along = place.downward ? row : step, across = place.downward ? step : row;
    return {data + place.line * across + place.first * along, along * place.nth, across};
  }
};

template <int K, class V>
PDCONV_INLINE V weighted_sum(const V (&weights)[K], const V (&window)[K], V start) {
  // Two chains halve the latency that the processor must look past.
  V sums[2] = {start, -V{}};
  PDCONV_UNROLL
  for (int k = 0; k < K; ++k) sums[k % 2] += weights[k] * window[k];
  return sums[0] + sums[1];
}

// Writes relu?(bias + weights . window) along a run. With `accumulate`, the old value is the bias.
template <class T, int K>
struct Filtering {
  using R = RealOf<T>;
  Vec<R> weights[K], bias, floor;
  bool accumulate;
  Cursor<T> out;

  PDCONV_INLINE Filtering(const Vec<R>* all_weights, Vec<R> start, bool adds, bool rectify)
      : bias(start),
        floor(splat(rectify ? R{0} : -std::numeric_limits<R>::infinity())),
        accumulate(adds) {
    PDCONV_UNROLL
    for (int k = 0; k < K; ++k) weights[k] = all_weights[k];
  }

  template <class Lanes>
  PDCONV_INLINE void operator()(const Vec<R> (&window)[K], const Lanes& lanes) {
    const Vec<R> total = weighted_sum(weights, window, accumulate ? load(out.data, lanes) : bias);
    store(out.data, floor > total ? floor : total, lanes);
    out.data += out.step;
  }

  PDCONV_INLINE void prefetch_ahead(Index ahead) const { prefetch(out.data, ahead); }
};

// The inputs' side of a backward pass. `addend` and `grad_x` may be absent, or the same.
template <class T>
struct InputCursors {
  Cursor<T> x, addend, grad_x;

  InputCursors at(const Place& place) const {
    return {x.at(place), addend.at(place), grad_x.at(place)};
  }

  // For a later pass, which adds to what the first one wrote.
  InputCursors resumed() const { return {x, grad_x, grad_x}; }
};

// A group's per-channel affine on the input, with the sums that make its gradient.
template <class R>
struct AffineSums {
  bool present = false;
  Vec<R> scale = {}, shift = {}, scale_sum = {}, shift_sum = {};
};

// From the window of output gradients around each input: all the gradients at once.
template <class T, int K, bool Affine>
struct Backpropagating {
  using R = RealOf<T>;
  Vec<R> weights[K], weight_sums[K];
  AffineSums<R> affine;
  InputCursors<T> at;

  PDCONV_INLINE Backpropagating(const Vec<R>* all_weights, const Vec<R>* sums,
                                const AffineSums<R>& start) {
    PDCONV_UNROLL
    for (int k = 0; k < K; ++k) weights[k] = all_weights[k], weight_sums[k] = sums[k];
    if constexpr (Affine) affine = start;
  }

  template <class Lanes>
  PDCONV_INLINE void operator()(const Vec<R> (&window)[K], const Lanes& lanes) {
    const Vec<R> raw = load(at.x.data, lanes);
    const Vec<R> value = Affine ? lanes.keep(raw * affine.scale + affine.shift) : raw;
    PDCONV_UNROLL
    for (int k = 0; k < K; ++k) weight_sums[k] += value * window[k];
    Vec<R> total = weighted_sum(weights, window, -Vec<R>{});
    if constexpr (Affine) {
      total = lanes.keep(total);
      affine.scale_sum += total * raw, affine.shift_sum += total;
      total *= affine.scale;
    }
    if (at.addend.data) total += load(at.addend.data, lanes);
    if (at.grad_x.data) store(at.grad_x.data, total, lanes);
    at.x.data += at.x.step, at.addend.data += at.addend.step, at.grad_x.data += at.grad_x.step;
  }

  PDCONV_INLINE void prefetch_ahead(Index ahead) const {
    prefetch(at.x.data, ahead);
    if (at.addend.data) prefetch(at.addend.data, ahead);
    if (at.grad_x.data) prefetch(at.grad_x.data, ahead);
  }

  PDCONV_INLINE void finish(Vec<R>* sums, AffineSums<R>& end) const {
    PDCONV_UNROLL
    for (int k = 0; k < K; ++k) sums[k] = weight_sums[k];
    if constexpr (Affine) end.scale_sum = affine.scale_sum, end.shift_sum = affine.shift_sum;
  }
};

}  // namespace pdconv::cpu
