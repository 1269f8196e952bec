#include "sweep.h"

#include <limits>

namespace pdconv::cpu {
namespace {

// The most taps whose weights and sums stay in registers. More take another pass.
constexpr int kTapsAtOnce = 9;

template <int K = kTapsAtOnce, class Body>
PDCONV_INLINE void with_count(int count, Body&& body) {
  if (count == K) return body(std::integral_constant<int, K>{});
  if constexpr (K > 1) with_count<K - 1>(count, body);
}

// Calls `body(lanes)` for each vector of a run. Whole vectors get a loop without masks.
template <class R, class Body>
PDCONV_INLINE void along_run(const Sweep& sweep, Body&& body) {
  const Index whole = sweep.lanes < kLanes<R> ? 0 : sweep.vectors - (sweep.last_lanes < kLanes<R>);
  Index i = 0;
  for (; i < whole; ++i) body(std::integral_constant<int, kLanes<R>>{});
  for (; i < sweep.vectors; ++i) body(sweep.last_lanes);
}

template <class R, class Count>
PDCONV_INLINE Vec<R> load_lanes(const R* source, Count lanes) {
  return std::is_same_v<Count, int> ? load(source, lanes) : load(source);
}

template <class R, class Count>
PDCONV_INLINE void store_lanes(R* target, Vec<R> value, Count lanes) {
  std::is_same_v<Count, int> ? store(target, value, lanes) : store(target, value);
}

template <class R, class Count>
PDCONV_INLINE Vec<R> keep_lanes(Vec<R> value, Count lanes) {
  return std::is_same_v<Count, int> ? (first_lanes<R>(lanes) ? value : Vec<R>{}) : value;
}

template <class R, int K>
__attribute__((noinline)) void filter_some(const Sweep sweep, const Index* tap_offsets,
                                           const Vec<R>* tap_weights, const Cursor<R> in,
                                           const Vec<R> bias, bool accumulate, bool rectify,
                                           const Cursor<R> out) {
  Index offsets[K];
  Vec<R> weights[K];
  PDCONV_UNROLL
  for (int k = 0; k < K; ++k) offsets[k] = tap_offsets[k], weights[k] = tap_weights[k];
  const Vec<R> floor = splat(rectify ? R{0} : -std::numeric_limits<R>::infinity());
  for (Index row = 0; row < sweep.rows; ++row) {
    const R* source = in.data + row * in.row;
    R* target = out.data + row * out.row;
    along_run<R>(sweep, [&](auto lanes) PDCONV_INLINE_LAMBDA {
      // Two chains halve the latency that the processor must look past.
      Vec<R> sums[2] = {accumulate ? load_lanes(target, lanes) : bias, -Vec<R>{}};
      PDCONV_UNROLL
      for (int k = 0; k < K; ++k) sums[k % 2] += weights[k] * load(source + offsets[k]);
      const Vec<R> total = sums[0] + sums[1];
      store_lanes(target, floor > total ? floor : total, lanes);
      source += in.step, target += out.step;
    });
  }
}

template <class R, int K, bool Affine>
__attribute__((noinline)) void backpropagate_some(const Sweep sweep, const Taps<R>& taps, int first,
                                                  const Cursor<R> addend, Adjoint<R>& adjoint) {
  Index offsets[K];
  Vec<R> weights[K], weight_sums[K];
  PDCONV_UNROLL
  for (int k = 0; k < K; ++k) {
    offsets[k] = taps.offsets[first + k], weights[k] = taps.weights[first + k];
    weight_sums[k] = adjoint.weight_sums[first + k];
  }
  const Cursor<R> grad = adjoint.grad, x = adjoint.x, out = adjoint.grad_x;
  const Vec<R> scale = adjoint.scale, shift = adjoint.shift;
  Vec<R> scale_sum = adjoint.scale_sum, shift_sum = adjoint.shift_sum;
  for (Index row = 0; row < sweep.rows; ++row) {
    const R *source = grad.data + row * grad.row, *input = x.data + row * x.row;
    const R* extra = addend.data + row * addend.row;
    R* target = out.data + row * out.row;
    along_run<R>(sweep, [&](auto lanes) PDCONV_INLINE_LAMBDA {
      const Vec<R> raw = load_lanes(input, lanes);
      const Vec<R> value = Affine ? keep_lanes<R>(raw * scale + shift, lanes) : raw;
      Vec<R> sums[2] = {-Vec<R>{}, -Vec<R>{}};
      PDCONV_UNROLL
      for (int k = 0; k < K; ++k) {
        Vec<R> g = load(source + offsets[k]);
        keep_in_register(g);
        sums[k % 2] += weights[k] * g;
        weight_sums[k] += value * g;
      }
      Vec<R> total = sums[0] + sums[1];
      if constexpr (Affine) {
        total = keep_lanes<R>(total, lanes);
        scale_sum += total * raw, shift_sum += total;
        total *= scale;
      }
      if (extra) total += load_lanes(extra, lanes);
      if (target) store_lanes(target, total, lanes);
      source += grad.step, input += x.step, extra += addend.step, target += out.step;
    });
  }
  PDCONV_UNROLL
  for (int k = 0; k < K; ++k) adjoint.weight_sums[first + k] = weight_sums[k];
  adjoint.scale_sum = scale_sum, adjoint.shift_sum = shift_sum;
}

template <class R, class Term>
PDCONV_INLINE Vec<R> sum_terms(const Sweep& sweep, Cursor<R> in, Term&& term) {
  // Rotating through four sums hides the latency of an addition.
  Vec<R> a = {}, b = {}, c = {}, d = {};
  for (Index row = 0; row < sweep.rows; ++row) {
    const R* source = in.data + row * in.row;
    along_run<R>(sweep, [&](auto lanes) PDCONV_INLINE_LAMBDA {
      const Vec<R> next = a + keep_lanes<R>(term(load_lanes(source, lanes)), lanes);
      a = b, b = c, c = d, d = next;
      source += in.step;
    });
  }
  return (a + b) + (c + d);
}

}  // namespace

template <class R>
void filter(const Sweep& sweep, const Taps<R>& taps, Cursor<R> in, Vec<R> bias, bool relu,
            Cursor<R> out) {
  for (int first = 0; first < taps.count; first += kTapsAtOnce) {
    const int count = std::min(kTapsAtOnce, taps.count - first);
    with_count(count, [&](auto k) {
      filter_some<R, k>(sweep, taps.offsets + first, taps.weights + first, in, bias, first > 0,
                        relu && first + count == taps.count, out);
    });
  }
}

template <class R>
void backpropagate(const Sweep& sweep, const Taps<R>& taps, Adjoint<R>& adjoint) {
  for (int first = 0; first < taps.count; first += kTapsAtOnce) {
    const Cursor<R> addend = first == 0 ? adjoint.addend : adjoint.grad_x;
    with_count(std::min(kTapsAtOnce, taps.count - first), [&](auto k) {
      adjoint.affine ? backpropagate_some<R, k, true>(sweep, taps, first, addend, adjoint)
                     : backpropagate_some<R, k, false>(sweep, taps, first, addend, adjoint);
    });
  }
}

template <class R>
Vec<R> sum(const Sweep& sweep, Cursor<R> in) {
  return sum_terms(sweep, in, [](Vec<R> v) { return v; });
}

template <class R>
Vec<R> sum_of_squares(const Sweep& sweep, Cursor<R> in, Vec<R> centre) {
  return sum_terms(sweep, in, [=](Vec<R> v) { return (v - centre) * (v - centre); });
}

#define PDCONV_INSTANTIATE(R)                                                             \
  template void filter(const Sweep&, const Taps<R>&, Cursor<R>, Vec<R>, bool, Cursor<R>); \
  template void backpropagate(const Sweep&, const Taps<R>&, Adjoint<R>&);                 \
  template Vec<R> sum(const Sweep&, Cursor<R>);                                           \
  template Vec<R> sum_of_squares(const Sweep&, Cursor<R>, Vec<R>);
PDCONV_INSTANTIATE(float)
PDCONV_INSTANTIATE(double)

}  // namespace pdconv::cpu
