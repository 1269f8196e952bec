// What a filter's loop reads and writes beside its windows, however those are loaded.
#pragma once

#include <limits>

#include "cpu/base/filter/cursor.h"
#include "cpu/base/simd.h"

namespace pdconv::cpu {

// Writes relu?(total) along a run. With `accumulate`, it adds the old value in place of the bias.
template <class T>
struct Filtering {
  using R = RealOf<T>;
  Vec<R> start, floor;
  bool accumulate;
  Cursor<T> out;

  PDCONV_INLINE Filtering(Vec<R> bias, bool adds, bool rectify)
      : start(adds ? -Vec<R>{} : bias),
        floor(splat(rectify ? R{0} : -std::numeric_limits<R>::infinity())),
        accumulate(adds) {}

  template <class LaneSet>
  PDCONV_INLINE void finish(Vec<R> total, const LaneSet& lanes) {
    if (accumulate) total += load(out.data, lanes);
    store(out.data, floor > total ? floor : total, lanes);
    out.data += out.step;
  }

  PDCONV_INLINE void prefetch_ahead(Index ahead) const { prefetch(out.data, ahead); }
};

enum class Pass { kOnly, kFirst, kSecond };

// The inputs' side of a backward pass. `addend` and `grad_x` may be absent, or the same.
template <class T>
struct InputCursors {
  Cursor<T> x, addend, grad_x;
  // Where two passes must round their total once, the first writes only to this, and the second
  // starts from it.
  Cursor<RealOf<T>> handover = {};

  InputCursors at(const Place& place) const {
    return {x.at(place), addend.at(place), grad_x.at(place)};
  }

  // For a later pass, which adds to what the first one wrote.
  InputCursors resumed() const { return {x, grad_x, grad_x}; }
};

// A bundle's per-channel affine on the input, with the sums that make its gradient.
template <class R>
struct AffineSums {
  bool present = false;
  Vec<R> scale = {};
  Vec<R> shift = {};
  Vec<R> scale_sum = {};
  Vec<R> shift_sum = {};
};

// Each input, for the weights' gradient, and what becomes of the total of the gradients around it.
template <class T, bool Affine, Pass Turn = Pass::kOnly>
struct Backpropagating {
  using R = RealOf<T>;
  const Vec<R> start = -Vec<R>{};
  AffineSums<R> affine;
  InputCursors<T> at;

  PDCONV_INLINE explicit Backpropagating(const AffineSums<R>& sums) {
    if constexpr (Affine) affine = sums;
  }

  template <class In, class LaneSet>
  PDCONV_INLINE Vec<R> tap(const In* grad, const LaneSet& lanes) const {
    return load(grad, lanes);
  }

  template <class LaneSet>
  PDCONV_INLINE Vec<R> input(const T* x, const LaneSet& lanes) const {
    const Vec<R> raw = load(x, lanes);
    return Affine ? lanes.keep(raw * affine.scale + affine.shift) : raw;
  }

  template <class LaneSet>
  PDCONV_INLINE void finish(Vec<R> total, const LaneSet& lanes) {
    if constexpr (Turn == Pass::kSecond) total += load(at.handover.data);
    Turn == Pass::kFirst ? store(at.handover.data, total) : write(total, lanes);
    if constexpr (Turn != Pass::kOnly) at.handover.data += at.handover.step;
    at.x.data += at.x.step;
    at.addend.data += at.addend.step;
    at.grad_x.data += at.grad_x.step;
  }

  template <class LaneSet>
  PDCONV_INLINE void write(Vec<R> total, const LaneSet& lanes) {
    if constexpr (Affine) {
      total = lanes.keep(total);
      affine.scale_sum += total * load(at.x.data, lanes);
      affine.shift_sum += total;
      total *= affine.scale;
    }
    if (at.addend.data) total += load(at.addend.data, lanes);
    if (at.grad_x.data) store(at.grad_x.data, total, lanes);
  }

  PDCONV_INLINE void prefetch_ahead(Index ahead) const {
    prefetch(at.x.data, ahead);
    if (at.addend.data) prefetch(at.addend.data, ahead);
    if (at.grad_x.data) prefetch(at.grad_x.data, ahead);
  }

  PDCONV_INLINE void hand_back(AffineSums<R>& sums) const {
    if constexpr (Affine) {
      sums.scale_sum = affine.scale_sum;
      sums.shift_sum = affine.shift_sum;
    }
  }
};

// Stops the compiler from keeping a pointer for each offset, for which there are too few registers.
template <class R>
PDCONV_INLINE const R* opaque(const R* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// A copy that the compiler can keep in registers.
template <int K, class V>
struct Held {
  V values[K];

  PDCONV_INLINE explicit Held(const V* source) {
    PDCONV_UNROLL
    for (int k = 0; k < K; ++k) values[k] = source[k];
  }
  PDCONV_INLINE V& operator[](int k) { return values[k]; }
  PDCONV_INLINE void hand_back(V* target) const {
    PDCONV_UNROLL
    for (int k = 0; k < K; ++k) target[k] = values[k];
  }
};

}  // namespace pdconv::cpu
