#include "cpu/base/filter/grid_loops.h"

#include <algorithm>

namespace pdconv::cpu {
namespace {

// Loads each line of three vectors once. It is the last line of one window, the middle of the next
// and the first of the one after. With `Filters`, `body` finishes each window's weighted sum. With
// `Products`, `sums` get each tap's value times the body's input.
template <bool Filters, bool Products, class T, class LaneSet, class Body>
PDCONV_INLINE void slide(const Strip<T>& strip, const LaneSet (&all_masks)[3],
                         const Vec<RealOf<T>>* all_weights, Vec<RealOf<T>>* all_sums, Body& body) {
  using V = Vec<RealOf<T>>;
  const LaneSet masks[3] = {all_masks[0], all_masks[1], all_masks[2]};
  Held<9, V> weights(all_weights);
  Held<9, V> sums(Products ? all_sums : all_weights);
  const Index step = strip.step;
  const Index across[3] = {strip.across[0], 0, strip.across[2]};
  const Index ahead = Filters ? strip.ahead : 0;
  const Index lead = ahead + std::max(across[2], step) - 2 * step;
  const T* line = strip.centre - step;
  Cursor<T> x;
  if constexpr (Products) x = body.at.x;
  // Of the windows of which the line is the first, and so on.
  V totals[3] = {};
  V inputs[3] = {};
  const auto visit = [&](int first, int end, bool present) PDCONV_INLINE_LAMBDA {
    totals[2] = totals[1];
    totals[1] = totals[0];
    totals[0] = body.start;
    if constexpr (Products) {
      inputs[2] = inputs[1];
      inputs[1] = inputs[0];
      if (first == 0) {
        inputs[0] = body.input(x.data, masks[1]);
        x.data += x.step;
      }
    }
    PDCONV_UNROLL
    for (int j = 0; j < 3; ++j) {
      if (!present) break;
      V value = body.tap(line + across[j], masks[j]);
      keep_in_register(value);
      PDCONV_UNROLL
      for (int i = first; i < end; ++i) {
        if constexpr (Filters) totals[i] += weights[3 * i + j] * value;
        if constexpr (Products) sums[3 * i + j] += inputs[i] * value;
      }
    }
    line += step;
    if (!Filters || end < 3) return;
    if (ahead) {
      prefetch(line, lead);
      body.prefetch_ahead(ahead);
    }
    body.finish(totals[2], masks[1]);
  };
  visit(0, 1, strip.has_before);
  if (strip.count == 1) {
    visit(1, 2, true);
  } else {
    visit(0, 2, true);
    _Pragma("GCC unroll 2") for (Index left = strip.count - 2; left > 0; --left) visit(0, 3, true);
    visit(1, 3, true);
  }
  visit(2, 3, strip.has_after);
  if constexpr (Products) sums.hand_back(all_sums);
}

// Without mask registers, a mask costs a vector register and a slower load. So whole vectors get a
// function of their own.
template <class T, class Body>
PDCONV_INLINE void with_masks(const Strip<T>& strip, Body&& body) {
#if !PDCONV_MASK_REGISTERS
  constexpr AllLanes kAll[3] = {};
  if (strip.masks[0].all && strip.masks[1].all && strip.masks[2].all) return body(kAll);
#endif
  body(strip.masks);
}

template <class T, bool Affine>
struct FilteringThrough : Filtering<T> {
  using Filtering<T>::Filtering;
  Vec<RealOf<T>> scale, shift;

  template <class In, class LaneSet>
  PDCONV_INLINE Vec<RealOf<T>> tap(const In* source, const LaneSet& lanes) const {
    return Affine ? lanes.keep(load(source, lanes) * scale + shift) : load(source, lanes);
  }
};

template <bool Affine, class T, class Out, class LaneSet>
__attribute__((noinline)) void filter_pass(const Strip<T>& strip, const LaneSet (&masks)[3],
                                           const Vec<RealOf<T>>* weights, Vec<RealOf<T>> bias,
                                           bool accumulate, bool relu, const Cursor<Out>& out,
                                           const AffineSums<RealOf<T>>* affine) {
  FilteringThrough<Out, Affine> body(bias, accumulate, relu);
  body.out = out;
  if constexpr (Affine) {
    body.scale = affine->scale;
    body.shift = affine->shift;
  }
  slide<true, false>(strip, masks, weights, nullptr, body);
}

template <bool Affine, Pass Turn, bool Filters, bool Products, class T, class LaneSet>
__attribute__((noinline)) void backpropagate_pass(const Strip<T>& strip, const LaneSet (&masks)[3],
                                                  const Vec<RealOf<T>>* weights,
                                                  const InputCursors<T>& inputs,
                                                  Vec<RealOf<T>>* weight_sums,
                                                  AffineSums<RealOf<T>>& affine) {
  Backpropagating<T, Affine, Turn> body(affine);
  body.at = inputs;
  slide<Filters, Products>(strip, masks, weights, weight_sums, body);
  body.hand_back(affine);
}

template <int Grids, class R, class LaneSet>
__attribute__((noinline)) void filter_stack_pass(const Strip<R>& strip, const LaneSet lanes,
                                                 const Index* offsets, const Vec<R>* weights,
                                                 Vec<R> bias, bool relu, const Cursor<R>& out) {
  Filtering<R> body(bias, false, relu);
  body.out = out;
  // The lines of each grid's first three taps.
  Index lines[3 * Grids];
  PDCONV_UNROLL
  for (int j = 0; j < 3 * Grids; ++j) lines[j] = offsets[9 * (j / 3) + j % 3];
  const R* source = strip.centre - offsets[4];
  const Index step = strip.step;
  Vec<R> totals[2] = {};
  for (Index window = -2; window < strip.count; ++window, source += step) {
    Vec<R> sums[3] = {body.start, -Vec<R>{}, -Vec<R>{}};
    PDCONV_UNROLL
    for (int j = 0; j < 3 * Grids; ++j) {
      Vec<R> value = load(source + lines[j], lanes);
      keep_in_register(value);
      PDCONV_UNROLL
      for (int i = 0; i < 3; ++i) sums[i] += weights[9 * (j / 3) + 3 * i + j % 3] * value;
    }
    if (window >= 0) body.finish(totals[1] + sums[2], lanes);
    totals[1] = totals[0] + sums[1];
    totals[0] = sums[0];
  }
}

// With few registers, the weights and their sums take turns while the strip is in the first cache.
template <bool Affine, Pass Turn, class... Arguments>
PDCONV_INLINE void backpropagate(Arguments&&... arguments) {
  constexpr bool kAtOnce = kRegisters >= 32;
  backpropagate_pass<Affine, Turn, true, kAtOnce>(arguments...);
  if constexpr (!kAtOnce) backpropagate_pass<Affine, Pass::kOnly, false, true>(arguments...);
}

}  // namespace

template <class T, class Out>
void filter_strip(const Strip<T>& strip, const Vec<RealOf<T>>* weights, Vec<RealOf<T>> bias,
                  bool accumulate, bool relu, Cursor<Out> out,
                  const AffineSums<RealOf<T>>* affine) {
  with_masks(strip, [&](const auto& masks) {
    affine ? filter_pass<true>(strip, masks, weights, bias, accumulate, relu, out, affine)
           : filter_pass<false>(strip, masks, weights, bias, accumulate, relu, out, affine);
  });
}

template <class R>
void filter_stack(const Strip<R>& strip, int grids, const Index* offsets, const Vec<R>* weights,
                  Vec<R> bias, bool relu, Cursor<R> out) {
  with_masks(strip, [&](const auto& masks) {
    grids == 2 ? filter_stack_pass<2>(strip, masks[1], offsets, weights, bias, relu, out)
               : filter_stack_pass<3>(strip, masks[1], offsets, weights, bias, relu, out);
  });
}

template <class T>
void backpropagate_strip(const Strip<T>& strip, const Vec<RealOf<T>>* weights,
                         const InputCursors<T>& inputs, Vec<RealOf<T>>* weight_sums,
                         AffineSums<RealOf<T>>& affine, Pass pass) {
  const auto run = [&](auto turn) {
    with_masks(strip, [&](const auto& masks) {
      affine.present
          ? backpropagate<true, turn>(strip, masks, weights, inputs, weight_sums, affine)
          : backpropagate<false, turn>(strip, masks, weights, inputs, weight_sums, affine);
    });
  };
  if constexpr (sizeof(T) == 2) {
    if (pass == Pass::kFirst) return run(std::integral_constant<Pass, Pass::kFirst>{});
    if (pass == Pass::kSecond) return run(std::integral_constant<Pass, Pass::kSecond>{});
  }
  run(std::integral_constant<Pass, Pass::kOnly>{});
}

#define PDCONV_INSTANTIATE(T, R)                                                            \
  template void filter_strip(const Strip<T>&, const Vec<R>*, Vec<R>, bool, bool, Cursor<T>, \
                             const AffineSums<R>*);                                         \
  template void backpropagate_strip(const Strip<T>&, const Vec<R>*, const InputCursors<T>&, \
                                    Vec<R>*, AffineSums<R>&, Pass);
PDCONV_INSTANTIATE(float, float)
PDCONV_INSTANTIATE(Half, float)
PDCONV_INSTANTIATE(BFloat16, float)
PDCONV_INSTANTIATE(double, double)
template void filter_stack(const Strip<float>&, int, const Index*, const Vec<float>*, Vec<float>,
                           bool, Cursor<float>);
template void filter_stack(const Strip<double>&, int, const Index*, const Vec<double>*, Vec<double>,
                           bool, Cursor<double>);
template void filter_strip(const Strip<BFloat16>&, const Vec<float>*, Vec<float>, bool, bool,
                           Cursor<float>, const AffineSums<float>*);

}  // namespace pdconv::cpu
