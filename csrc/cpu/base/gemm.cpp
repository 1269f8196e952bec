#include "cpu/base/gemm.h"

#include <algorithm>

#include "cpu/base/prefetch.h"

namespace pdconv::cpu {
namespace {

// AVX2 multiplies quads in two steps, which take two more registers.
template <class Operand>
constexpr int kSpareRegisters = kIsScaled<Operand> && kRegisters == 16 ? 3 : 1;
template <class Operand>
constexpr int kMaxVectors = kRegisters == 32     ? 4
                            : kIsScaled<Operand> ? 2
                                                 : 3;

// The most rows whose sums fit in registers beside a row of B and a value of A.
template <class Operand>
constexpr int rows_for(int vectors) {
  return std::min(8, (kRegisters - kSpareRegisters<Operand> - vectors) / vectors);
}

// Words travel in vectors of R, which only move their bits.
template <class R, class Operand>
PDCONV_INLINE Vec<R> broadcast(const Operand* operand) {
  if constexpr (kIsNarrow<Operand>) {
    return (Vec<R>)(Words{} + operand->bits);
  } else {
    return splat(*operand);
  }
}

#ifdef __AVX512F__
PDCONV_INLINE Vec<float> load_half_twice(const void* values) {
  return _mm512_maskz_broadcast_f32x8(0xffff, _mm256_loadu_ps(static_cast<const float*>(values)));
}
PDCONV_INLINE Vec<float> join_halves(Vec<float> low, Vec<float> high) {
  return _mm512_mask_blend_ps(0xff00, low, high);
}
PDCONV_INLINE Vec<float> swap_halves(Vec<float> v) {
  return _mm512_maskz_shuffle_f32x4(0xffff, v, v, 0x4e);
}
#endif

// With `Shared`, the last vector is at most half full, so two rows share one. That saves a quarter
// of the multiplications at the decoders' width of 24.
template <class R, class Operand, int Rows, int Vectors, bool Shared>
PDCONV_INLINE void multiply_in_registers(const Product<R, Operand>& p, Index row, Index column) {
  constexpr int L = kLanes<R>;
  constexpr int kWhole = Vectors - Shared;
  const Index a_row = p.a_row;
  const Index a_depth = p.a_depth;
  const Index b_depth = p.b_depth;
  const Index depth = p.depth - kIsScaled<Operand>;
  const auto load_vector = [](const auto* values, int v) PDCONV_INLINE_LAMBDA {
    if constexpr (Shared) {
      if (v == kWhole) return load_half_twice(values + v * L);
    }
    return load(reinterpret_cast<const R*>(values) + v * L);
  };
  Vec<R> sum[Rows][Vectors];
  PDCONV_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const Vec<R> bias = p.bias && !kIsScaled<Operand> ? load_vector(p.bias + column, v) : Vec<R>{};
    PDCONV_UNROLL
    for (int r = 0; r < Rows; ++r) sum[r][v] = bias;
  }
  for (Index term = 0; term < p.term_count; ++term) {
    const Operand* a = p.a + p.terms[term].a + row * a_row;
    const Operand* b = p.b + p.terms[term].b + column;
#pragma GCC unroll 2
    for (Index k = depth; k > 0; --k, a += a_depth, b += b_depth) {
      Vec<R> weights[Vectors];
      Vec<R> even_row = {};
      PDCONV_UNROLL
      for (int v = 0; v < Vectors; ++v) weights[v] = load_vector(b, v);
      PDCONV_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec<R> value = broadcast<R>(a + r * a_row);
        PDCONV_UNROLL
        for (int v = 0; v < kWhole; ++v)
          sum[r][v] = multiply_add<Operand>(sum[r][v], value, weights[v]);
        if constexpr (Shared) {
          if (r % 2 == 0) even_row = value;
          if (r % 2 || r == Rows - 1) {
            Vec<R>& both = sum[r & ~1][kWhole];
            both = multiply_add<Operand>(both, join_halves(even_row, value), weights[kWhole]);
          }
        }
      }
    }
  }
  if constexpr (Shared) {
    PDCONV_UNROLL
    for (int r = 1; r < Rows; r += 2) sum[r][kWhole] = swap_halves(sum[r - 1][kWhole]);
  }
  const auto for_each_sum = [&](auto&& visit) PDCONV_INLINE_LAMBDA {
    PDCONV_UNROLL
    for (int r = 0; r < Rows; ++r) {
      PDCONV_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(sum[r][v], r, v);
    }
  };
  if constexpr (kIsScaled<Operand>) {
    const Operand* row_scales = p.a_scale ? reinterpret_cast<const Operand*>(p.a_scale)
                                          : p.a + row * a_row + depth * a_depth;
    const Index scale_row = p.a_scale ? 0 : a_row;
    PDCONV_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec<R> scales = load_vector(p.b + depth * b_depth + column, v);
      const Vec<R> bias = p.bias ? load_vector(p.bias + column, v) : Vec<R>{};
      PDCONV_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec<R> total = __builtin_convertvector((Mask<R>)sum[r][v], Vec<R>);
        sum[r][v] = total * scales * broadcast<R>(row_scales + r * scale_row) + bias;
      }
    }
  }
  const int last = static_cast<int>(std::min<Index>(L, p.columns - column - (Vectors - 1) * L));
  if (p.relu) {
    for_each_sum([](Vec<R>& value, int, int) PDCONV_INLINE_LAMBDA { value = relu(value); });
  }
  const auto combine = [&](const auto* other, Index other_row, auto&& with) PDCONV_INLINE_LAMBDA {
    other += row * other_row + column;
    for_each_sum([&](Vec<R>& value, int r, int v) PDCONV_INLINE_LAMBDA {
      const auto* source = other + r * other_row + v * L;
      value = with(value, v == Vectors - 1 ? load(source, last) : load(source));
    });
  };
  const auto add = [](Vec<R> a, Vec<R> b) { return a + b; };
  const auto write = [&](auto* c) PDCONV_INLINE_LAMBDA {
    const Index c_row = p.c_row;
    c += row * c_row + column;
    for_each_sum([&](Vec<R>& value, int r, int v) PDCONV_INLINE_LAMBDA {
      store_sum<Operand>(c + r * c_row + v * L, value, v == Vectors - 1 ? last : L);
    });
  };
  if (p.addend) combine(p.addend, p.addend_row, add);
  if constexpr (kIsNarrow<Operand>) {
    if (p.rounded_addend) combine(p.rounded_addend, p.addend_row, add);
  }
  if (p.gate) combine(p.gate, p.gate_row, [](Vec<R> a, Vec<R> b) { return relu_gradient(a, b); });
  if constexpr (kIsNarrow<Operand>) {
    if (p.rounded_c) return write(p.rounded_c);
  }
  write(p.c);
}

template <class R, class Operand, int Rows, int Vectors, bool Shared>
__attribute__((noinline)) void multiply_rows(const Product<R, Operand>& p, Index row,
                                             Index column) {
  Prefetcher* const prefetcher = Prefetcher::current();
  // Leave a remainder that steps one row shorter divide, as much shorter ones run slower.
  const Index rows = p.rows - row;
  const Index shorter = (Rows - rows % Rows) % Rows * (Rows - 1);
  for (const Index end = p.rows - std::min(shorter, rows); row < end; row += Rows) {
    if (prefetcher) prefetcher->advance(Rows * Vectors * p.depth * p.term_count);
    multiply_in_registers<R, Operand, Rows, Vectors, Shared>(p, row, column);
  }
  if constexpr (Rows > 1) {
    if (row < p.rows) multiply_rows<R, Operand, Rows - 1, Vectors, Shared>(p, row, column);
  }
}

template <class R, class Operand, int Vectors = kMaxVectors<Operand>>
void multiply_panel(const Product<R, Operand>& p, Index column, int vectors) {
  if constexpr (kLanes<R> == 16 && Vectors > 1) {
    const bool shared =
        vectors == Vectors && 2 * (p.columns - column) <= (2 * Vectors - 1) * kLanes<R>;
    if (shared)
      return multiply_rows<R, Operand, rows_for<Operand>(Vectors), Vectors, true>(p, 0, column);
  }
  if (vectors == Vectors)
    return multiply_rows<R, Operand, rows_for<Operand>(Vectors), Vectors, false>(p, 0, column);
  if constexpr (Vectors > 1) multiply_panel<R, Operand, Vectors - 1>(p, column, vectors);
}

}  // namespace

template <class R, class Operand>
void multiply(const Product<R, Operand>& p) {
  if (p.groups > 1) {
    for (Index g = 0; g < p.groups; ++g) multiply(p.group(g));
    return;
  }
  const Index vectors = ceil_div(p.columns, kLanes<R>);
  const Index panels = ceil_div(vectors, kMaxVectors<Operand>);
  for (Index panel = 0; panel < panels; ++panel) {
    const Index first = vectors * panel / panels;
    const Index end = vectors * (panel + 1) / panels;
    multiply_panel(p, first * kLanes<R>, static_cast<int>(end - first));
  }
}

template void multiply(const Product<float>&);
template void multiply(const Product<double>&);
#if PDCONV_PAIRS
template void multiply(const Product<float, Pair>&);
#endif
#if PDCONV_QUADS
template void multiply(const Product<float, Quad>&);
#endif

}  // namespace pdconv::cpu
