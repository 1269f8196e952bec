// The transforms of Winograd's F(2, 3) and F(4, 3) (Lavin and Gray, 2016), along one axis.
#pragma once

#include "cpu/base/simd.h"

namespace pdconv::cpu {

template <class R, int Side>
struct CellTransforms;

template <class R>
struct CellTransforms<R, 2> {
  using V = Vec<R>;
  static constexpr int kSide = 2;
  static constexpr int kPoints = 4;

  static PDCONV_INLINE void source(const V* d, V* v) {
    v[0] = d[0] - d[2];
    v[1] = d[1] + d[2];
    v[2] = d[2] - d[1];
    v[3] = d[1] - d[3];
  }
  static PDCONV_INLINE void weights(const V* w, V* u) {
    const V ends = w[0] + w[2];
    u[0] = w[0];
    u[1] = (ends + w[1]) / 2;
    u[2] = (ends - w[1]) / 2;
    u[3] = w[2];
  }
  static PDCONV_INLINE void weights_adjoint(const V* u, V* w) {
    const V middle = (u[1] + u[2]) / 2;
    w[0] = u[0] + middle;
    w[1] = (u[1] - u[2]) / 2;
    w[2] = middle + u[3];
  }
  static PDCONV_INLINE void result(const V* m, V* y) {
    y[0] = m[0] + (m[1] + m[2]);
    y[1] = (m[1] - m[2]) - m[3];
  }
  static PDCONV_INLINE void result_adjoint(const V* y, V* m) {
    m[0] = y[0];
    m[1] = y[0] + y[1];
    m[2] = y[0] - y[1];
    m[3] = -y[1];
  }
};

// It interpolates at 0, a, -a, b, -b and infinity. These lose fewer digits than the usual 1 and 2.
template <class R>
struct CellTransforms<R, 4> {
  using V = Vec<R>;
  static constexpr int kSide = 4;
  static constexpr int kPoints = 6;
  static constexpr R a = 0.625;
  static constexpr R b = 1.5;
  static constexpr R aa = a * a;
  static constexpr R bb = b * b;
  // Each is 1 over the product of a point's distances from the other finite ones.
  static constexpr R kAtZero = 1 / (aa * bb);
  static constexpr R kAtA = 1 / (2 * aa * (aa - bb));
  static constexpr R kAtB = 1 / (2 * bb * (bb - aa));

  static PDCONV_INLINE void both_signs(V even, R factor, V odd, V* pair) {
    pair[0] = even + factor * odd;
    pair[1] = even - factor * odd;
  }

  static PDCONV_INLINE void source(const V* d, V* v) {
    v[0] = (d[4] - (aa + bb) * d[2]) + aa * bb * d[0];
    both_signs(d[4] - bb * d[2], a, d[3] - bb * d[1], v + 1);
    both_signs(d[4] - aa * d[2], b, d[3] - aa * d[1], v + 3);
    v[5] = (d[5] - (aa + bb) * d[3]) + aa * bb * d[1];
  }
  static PDCONV_INLINE void weights(const V* w, V* u) {
    u[0] = kAtZero * w[0];
    both_signs(kAtA * (w[0] + aa * w[2]), kAtA * a, w[1], u + 1);
    both_signs(kAtB * (w[0] + bb * w[2]), kAtB * b, w[1], u + 3);
    u[5] = w[2];
  }
  static PDCONV_INLINE void weights_adjoint(const V* u, V* w) {
    const V at_a = kAtA * (u[1] + u[2]);
    const V at_b = kAtB * (u[3] + u[4]);
    w[0] = kAtZero * u[0] + (at_a + at_b);
    w[1] = kAtA * a * (u[1] - u[2]) + kAtB * b * (u[3] - u[4]);
    w[2] = aa * at_a + (bb * at_b + u[5]);
  }
  static PDCONV_INLINE void result(const V* m, V* y) {
    const V sums[2] = {m[1] + m[2], m[3] + m[4]};
    const V gaps[2] = {m[1] - m[2], m[3] - m[4]};
    y[0] = m[0] + (sums[0] + sums[1]);
    y[1] = a * gaps[0] + b * gaps[1];
    y[2] = aa * sums[0] + bb * sums[1];
    y[3] = a * aa * gaps[0] + (b * bb * gaps[1] + m[5]);
  }
  static PDCONV_INLINE void result_adjoint(const V* y, V* m) {
    m[0] = y[0];
    both_signs(y[0] + aa * y[2], a, y[1] + aa * y[3], m + 1);
    both_signs(y[0] + bb * y[2], b, y[1] + bb * y[3], m + 3);
    m[5] = y[3];
  }
};

// Takes N x N values from `get(row, column)` to M x M for `put(row, column, value)`.
template <int N, int M, auto Transform, class Get, class Put>
PDCONV_INLINE void along_both(Get&& get, Put&& put) {
  using V = decltype(get(0, 0));
  V halfway[N][M];
  PDCONV_UNROLL
  for (int i = 0; i < N; ++i) {
    V line[N];
    PDCONV_UNROLL
    for (int j = 0; j < N; ++j) line[j] = get(i, j);
    Transform(line, halfway[i]);
  }
  PDCONV_UNROLL
  for (int j = 0; j < M; ++j) {
    V line[N], result[M];
    PDCONV_UNROLL
    for (int i = 0; i < N; ++i) line[i] = halfway[i][j];
    Transform(line, result);
    PDCONV_UNROLL
    for (int i = 0; i < M; ++i) put(i, j, result[i]);
  }
}

// Calls `body(CellTransforms{})`.
template <class R, class Body>
PDCONV_INLINE auto with_transforms(int side, Body&& body) {
  return side == 4 ? body(CellTransforms<R, 4>{}) : body(CellTransforms<R, 2>{});
}

}  // namespace pdconv::cpu
