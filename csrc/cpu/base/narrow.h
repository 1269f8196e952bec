// Operands narrower than their sums. A 32-bit word holds several steps of a product's depth, and
// one instruction multiplies them all. Those instructions are written in assembly, so that the
// compiler cannot use them anywhere else and no module of their own is needed.
#pragma once

#include "cpu/base/simd.h"

namespace pdconv::cpu {

// Two bf16 values, the first in the low half.
struct Pair {
  uint32_t bits;
};
// Four 8-bit integers: unsigned on the left of a product, and signed on the right. Each column on
// the right ends in a word that is its fp32 scale. So does each row on the left, unless all share
// one.
struct Quad {
  uint32_t bits;
};

template <class Operand>
constexpr bool kIsNarrow = !std::is_floating_point_v<Operand>;
template <class Operand>
constexpr bool kIsScaled = std::is_same_v<Operand, Quad>;

// How many operands hold `count` values.
template <class Operand>
constexpr Index operands_for(Index count) {
  return kIsScaled<Operand> ? ceil_div(count, 4) + 1 : ceil_div(count, 1 + kIsNarrow<Operand>);
}

// Whether this module has the code, and whether this processor gains by running it.
#if defined(__AVX512F__) || defined(__aarch64__)
#define PDCONV_PAIRS 1
#else
#define PDCONV_PAIRS 0
#endif
#if defined(__AVX2__) || defined(__aarch64__)
#define PDCONV_QUADS 1
#else
#define PDCONV_QUADS 0
#endif
bool multiplies_pairs();
bool multiplies_quads();

// The largest integer on the left. AVX2 adds two products in 16 bits, and ARM takes both sides as
// signed, so they have a bit less.
constexpr float kLargestLeftByte = kVectorBytes == 64 ? 255 : 127;
// One short of what a byte holds, as keeping a sum may round a value up by a whole step.
constexpr float kLargestRightByte = 126;
// A deeper product could overflow its 32-bit sums.
constexpr Index kMostQuadValues = 1 << 16;

using Words = detail::Words;

// Magnitudes order as their bits do, and a NaN's come last, so it reaches the scale.
constexpr uint32_t kMagnitudeBits = 0x7fffffff;
// The least that a largest magnitude counts as, so that dividing by it cannot overflow.
constexpr uint32_t kLeastMagnitude = 0x0d800000;  // 2^-100

PDCONV_INLINE Words larger(Words a, Words b) { return a > b ? a : b; }

// An instruction on three vector registers, by its encoding. The assembler refuses these by name
// unless the whole file is built for processors that have them.
#define PDCONV_ARM_INSTRUCTION(encoding)                                              \
  ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27," \
  "28,29,30,31\n.set .Lnumber_v\\n, \\n\n.endr\n"                                     \
  ".inst " #encoding " | .Lnumber_%0 | (.Lnumber_%1 << 5) | (.Lnumber_%2 << 16)"

// `sum` plus each lane's dot product. For quads, its lanes are 32-bit integers.
template <class Operand, class V>
PDCONV_INLINE V multiply_add(V sum, V left, V right) {
  if constexpr (!kIsNarrow<Operand>) {
    sum += left * right;
  } else if constexpr (!kIsScaled<Operand>) {
#if defined(__AVX512F__)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#elif defined(__aarch64__)
    asm(PDCONV_ARM_INSTRUCTION(0x6e40fc00) : "+w"(sum) : "w"(left), "w"(right));  // BFDOT
#endif
  } else {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#elif defined(__AVX2__)
    const __m256i halves = _mm256_maddubs_epi16((__m256i)left, (__m256i)right);
    sum = (V)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16(halves, _mm256_set1_epi16(1)));
    keep_in_register(sum);
#elif defined(__aarch64__)
    asm(PDCONV_ARM_INSTRUCTION(0x4e809400) : "+w"(sum) : "w"(left), "w"(right));  // SDOT
#endif
  }
  return sum;
}

// Pairs of neighbouring lanes: those of `low`, and then those of `high`.
PDCONV_INLINE Words pair_neighbours(Vec<float> low, Vec<float> high) {
  Words pairs;
#ifdef __AVX512F__
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(low), "v"(high));
#else
  const detail::Shorts halves[2] = {detail::narrow<BFloat16>(low), detail::narrow<BFloat16>(high)};
  std::memcpy(&pairs, halves, sizeof pairs);
#endif
  return pairs;
}

// Writes `count` lanes of a product's sums. A processor that multiplies pairs rounds them quicker.
template <class Operand, class T>
PDCONV_INLINE void store_sum(T* target, Vec<RealOf<T>> sums, int count) {
#if PDCONV_MASK_REGISTERS
  if constexpr (std::is_same_v<Operand, Pair> && std::is_same_v<T, BFloat16>) {
    __m256i rounded;
    asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(sums));
    return _mm256_mask_storeu_epi16(target, (1u << count) - 1, rounded);
  }
#endif
  __builtin_constant_p(count) && count == kLanes<RealOf<T>> ? store(target, sums)
                                                            : store(target, sums, count);
}

// Pairs of the same lane of both.
PDCONV_INLINE Words pair_lanes(Vec<float> first, Vec<float> second) {
#ifdef __AVX512F__
  const __m512i places = (__m512i)(detail::lane_numbers() * 0x10001 + 0x100000);
  return (Words)_mm512_maskz_permutexvar_epi16(~0u, places,
                                               (__m512i)pair_neighbours(first, second));
#else
  return __builtin_convertvector(detail::narrow<BFloat16>(first), Words) |
         __builtin_convertvector(detail::narrow<BFloat16>(second), Words) << 16;
#endif
}

// Adding this leaves a small value's nearest integer in the last bits, in two's complement.
constexpr float kIntegerRounder = 0x1.8p23f;

PDCONV_INLINE Vec<float> nearest_integers(Vec<float> values) {
  return values + kIntegerRounder - kIntegerRounder;
}

PDCONV_INLINE Words nearest_bytes(Vec<float> values) {
  return (Words)(values + kIntegerRounder) & 0xff;
}

// Quads of neighbouring lanes, through all four vectors of bytes.
PDCONV_INLINE Words quad_neighbours(const Words (&bytes)[4]) {
#if defined(__AVX512F__)
  const __m512i packed =
      _mm512_packus_epi16(_mm512_packus_epi32((__m512i)bytes[0], (__m512i)bytes[1]),
                          _mm512_packus_epi32((__m512i)bytes[2], (__m512i)bytes[3]));
  const Words places = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return (Words)_mm512_maskz_permutexvar_epi32(0xffff, (__m512i)places, packed);
#elif defined(__AVX2__)
  const __m256i packed =
      _mm256_packus_epi16(_mm256_packus_epi32((__m256i)bytes[0], (__m256i)bytes[1]),
                          _mm256_packus_epi32((__m256i)bytes[2], (__m256i)bytes[3]));
  return (Words)_mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#else
  VectorOf<uint32_t, 4 * kLanes<float>>::type all;
  std::memcpy(&all, bytes, sizeof all);
  return (Words) __builtin_convertvector(all, VectorOf<uint8_t, kVectorBytes>::type);
#endif
}

template <class Operand>
PDCONV_INLINE void store_words(Operand* target, Words words) {
  typedef Words Unaligned __attribute__((aligned(4)));
  *reinterpret_cast<Unaligned*>(target) = words;
}

// Rounds `count` vectors, `step` apart, so that their sum is kept. pdconv/ops/rounding.py has the
// method, and derives `least` and `factor` from the dtype.
PDCONV_INLINE void round_keeping_sum(float* values, Index count, Index step, float least,
                                     float factor) {
  Vec<float> largest = splat(least);
  for (Index k = 0; k < count; ++k) {
    const Vec<float> value = load(values + k * step);
    const Vec<float> size = value < 0 ? -value : value;
    largest = size > largest ? size : largest;
  }
  // Rounded by way of memory, lest the compiler add the exact product.
  const volatile Vec<float> stored = largest * factor;
  const Vec<float> offset = stored;
  Vec<float> previous = offset;
  Vec<float> sum = {};
  for (Index k = 0; k < count; ++k) {
    sum += load(values + k * step);
    const Vec<float> next = sum + offset;
    store(values + k * step, next - previous);
    previous = next;
  }
}

// Calls `body(Pair{})` if pairs are wanted and this processor has them, and else `body(R{})`.
template <class R, class Body>
auto with_pairs_or(bool pairs, Body&& body) {
  if constexpr (PDCONV_PAIRS && std::is_same_v<R, float>) {
    if (pairs && multiplies_pairs()) return body(Pair{});
  }
  return body(R{});
}

// The same as `body(R{}, Operand{})`, with the type R in which `dtype` is summed.
template <class Body>
auto with_operand_type(DType dtype, bool pairs, Body&& body) {
  return with_real_type(dtype, [&](auto real) {
    return with_pairs_or<decltype(real)>(pairs, [&](auto operand) { return body(real, operand); });
  });
}

}  // namespace pdconv::cpu
