// Transpositions in registers.
#pragma once

#include "cpu/base/simd.h"

namespace pdconv::cpu {

namespace detail {

// Lane i of the result is lane I[i] of a and b together.
template <class R, int... I>
PDCONV_INLINE Vec<R> shuffle(Vec<R> a, Vec<R> b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, Mask<R>{I...});
#endif
}

// Trades the off-diagonal blocks, S lanes wide, between two rows.
template <class R, int S, int... I>
PDCONV_INLINE void trade_blocks(Vec<R>& a, Vec<R>& b, std::integer_sequence<int, I...>) {
  constexpr int L = kLanes<R>;
  const Vec<R> low = shuffle<R, (I & S ? L + I - S : I)...>(a, b);
  b = shuffle<R, (I & S ? L + I : I + S)...>(a, b);
  a = low;
}

// Reads the vectors as a matrix with rows of W values. Returns vector J of its transpose, of which
// `partial` has what lies before vector S.
template <class R, int W, int J, int S = 1, int C, int... I>
PDCONV_INLINE Vec<R> transposed_part(const Vec<R> (&v)[C], Vec<R> partial,
                                     std::integer_sequence<int, I...> lanes) {
  constexpr int L = kLanes<R>;
  constexpr int H = C * L / W;
  constexpr auto lane = [](int i) {
    const int from = (J * L + i) % H * W + (J * L + i) / H;
    return from / L == S ? L + from % L : S == 1 && from < L ? from : i;
  };
  partial = shuffle<R, lane(I)...>(partial, v[S]);
  if constexpr (S + 1 < C) return transposed_part<R, W, J, S + 1>(v, partial, lanes);
  return partial;
}

template <class R, int W, int C, int... J>
PDCONV_INLINE void transpose_narrow(Vec<R> (&v)[C], std::integer_sequence<int, J...>) {
  const Vec<R> parts[C] = {
      transposed_part<R, W, J>(v, v[0], std::make_integer_sequence<int, kLanes<R>>{})...};
  ((v[J] = parts[J]), ...);
}

}  // namespace detail

template <class R, int S = 1>
PDCONV_INLINE void transpose(Vec<R> (&rows)[kLanes<R>]) {
  PDCONV_UNROLL
  for (int i = 0; i < kLanes<R>; ++i) {
    if (i & S) continue;
    detail::trade_blocks<R, S>(rows[i], rows[i + S], std::make_integer_sequence<int, kLanes<R>>{});
  }
  if constexpr (2 * S < kLanes<R>) transpose<R, 2 * S>(rows);
}

// Combines all the lanes of vector i, and leaves that in lane i of the first vectors.
template <class R, int Left = 0, int S = 1, class V, int Count, class Combine>
PDCONV_INLINE void combine_lanes_of_each(V (&vectors)[Count], Combine&& combine) {
  if constexpr (S < kLanes<R>) {
    constexpr int kLeft = Left ? Left : Count;
    PDCONV_UNROLL
    for (int i = 0; i < kLeft; i += 2) {
      Vec<R> first = (Vec<R>)vectors[i];
      Vec<R> second = (Vec<R>)vectors[kLeft > 1 ? i + 1 : i];
      detail::trade_blocks<R, S>(first, second, std::make_integer_sequence<int, kLanes<R>>{});
      vectors[i / 2] = combine((V)first, (V)second);
    }
    combine_lanes_of_each<R, (kLeft + 1) / 2, 2 * S>(vectors, combine);
  }
}

// From pixels of C channels each to a vector for each channel, and back.
template <class R, int C>
PDCONV_INLINE void deinterleave(Vec<R> (&v)[C]) {
  detail::transpose_narrow<R, C>(v, std::make_integer_sequence<int, C>{});
}

template <class R, int C>
PDCONV_INLINE void interleave(Vec<R> (&v)[C]) {
  detail::transpose_narrow<R, kLanes<R>>(v, std::make_integer_sequence<int, C>{});
}

}  // namespace pdconv::cpu
