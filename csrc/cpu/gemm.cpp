#include "gemm.h"

#include <algorithm>

#include "prefetch.h"

namespace pdconv::cpu {
namespace {

constexpr int kMaxVectors = kRegisters == 32 ? 4 : 3;

// The most rows whose sums fit in registers beside a row of B and a value of A.
constexpr int rows_for(int vectors) { return std::min(8, (kRegisters - 1 - vectors) / vectors); }

template <class R, int Rows, int Vectors>
PDCONV_INLINE void multiply_patch(const Product<R>& p, Index row, Index column) {
  constexpr int L = kLanes<R>;
  const Index a_row = p.a_row, a_depth = p.a_depth, b_depth = p.b_depth, depth = p.depth;
  Vec<R> sum[Rows][Vectors];
  PDCONV_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const Vec<R> bias = p.bias ? load(p.bias + column + v * L) : Vec<R>{};
    PDCONV_UNROLL
    for (int r = 0; r < Rows; ++r) sum[r][v] = bias;
  }
  for (Index term = 0; term < p.term_count; ++term) {
    const R* a = p.a + p.terms[term].a + row * a_row;
    const R* b = p.b + p.terms[term].b + column;
#pragma GCC unroll 2
    for (Index k = depth; k > 0; --k, a += a_depth, b += b_depth) {
      Vec<R> weights[Vectors];
      PDCONV_UNROLL
      for (int v = 0; v < Vectors; ++v) weights[v] = load(b + v * L);
      PDCONV_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec<R> value = splat(a[r * a_row]);
        PDCONV_UNROLL
        for (int v = 0; v < Vectors; ++v) sum[r][v] += value * weights[v];
      }
    }
  }
  const auto for_each_sum = [&](auto&& visit) PDCONV_INLINE_LAMBDA {
    PDCONV_UNROLL
    for (int r = 0; r < Rows; ++r) {
      PDCONV_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(sum[r][v], r, v);
    }
  };
  const int last = static_cast<int>(std::min<Index>(L, p.columns - column - (Vectors - 1) * L));
  if (p.relu) {
    for_each_sum([](Vec<R>& value, int, int) PDCONV_INLINE_LAMBDA { value = relu(value); });
  }
  const auto combine = [&](const R* other, Index other_row, auto&& with) PDCONV_INLINE_LAMBDA {
    other += row * other_row + column;
    for_each_sum([&](Vec<R>& value, int r, int v) PDCONV_INLINE_LAMBDA {
      const R* source = other + r * other_row + v * L;
      value = with(value, v == Vectors - 1 ? load(source, last) : load(source));
    });
  };
  if (p.addend) combine(p.addend, p.addend_row, [](Vec<R> a, Vec<R> b) { return a + b; });
  if (p.gate) combine(p.gate, p.gate_row, [](Vec<R> a, Vec<R> b) { return relu_gradient(a, b); });
  const Index c_row = p.c_row;
  R* c = p.c + row * c_row + column;
  for_each_sum([&](Vec<R>& value, int r, int v) PDCONV_INLINE_LAMBDA {
    R* target = c + r * c_row + v * L;
    v == Vectors - 1 ? store(target, value, last) : store(target, value);
  });
}

template <class R, int Rows, int Vectors>
__attribute__((noinline)) void multiply_rows(const Product<R>& p, Index row, Index column) {
  Prefetcher* const prefetcher = Prefetcher::current();
  // Leave a remainder that patches one row shorter divide, as much shorter ones run slower.
  const Index rows = p.rows - row, shorter = (Rows - rows % Rows) % Rows * (Rows - 1);
  for (const Index end = p.rows - (shorter <= rows ? shorter : rows % Rows); row < end;
       row += Rows) {
    if (prefetcher) prefetcher->advance(Rows * Vectors * p.depth * p.term_count);
    multiply_patch<R, Rows, Vectors>(p, row, column);
  }
  if constexpr (Rows > 1) {
    if (row < p.rows) multiply_rows<R, Rows - 1, Vectors>(p, row, column);
  }
}

template <class R, int Vectors = kMaxVectors>
void multiply_panel(const Product<R>& p, Index column, int vectors) {
  if (vectors == Vectors) return multiply_rows<R, rows_for(Vectors), Vectors>(p, 0, column);
  if constexpr (Vectors > 1) multiply_panel<R, Vectors - 1>(p, column, vectors);
}

}  // namespace

template <class R>
void multiply(const Product<R>& p) {
  const Index vectors = ceil_div(p.columns, kLanes<R>), panels = ceil_div(vectors, kMaxVectors);
  for (Index panel = 0; panel < panels; ++panel) {
    const Index first = vectors * panel / panels, end = vectors * (panel + 1) / panels;
    multiply_panel(p, first * kLanes<R>, static_cast<int>(end - first));
  }
}

template void multiply(const Product<float>&);
template void multiply(const Product<double>&);

}  // namespace pdconv::cpu
