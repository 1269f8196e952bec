// Vectors as wide as the instruction set that this file is compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "view.h"

#define PDCONV_INLINE inline __attribute__((always_inline))
#define PDCONV_INLINE_LAMBDA __attribute__((always_inline))
#define PDCONV_UNROLL _Pragma("GCC unroll 32")
// Lets the compiler vectorise the loop that follows without proving that its arrays are apart.
#ifdef __clang__
#define PDCONV_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define PDCONV_INDEPENDENT _Pragma("GCC ivdep")
#endif
// Sanitised builds avoid masked instructions, which AddressSanitizer cannot see.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
#define PDCONV_MASK_REGISTERS 1
#else
#define PDCONV_MASK_REGISTERS 0
#endif

namespace pdconv::cpu {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
constexpr int kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16;
constexpr int kRegisters = 32;
#else
constexpr int kVectorBytes = 16;
constexpr int kRegisters = 16;
#endif

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type in which values stored as T are summed.
template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class R>
constexpr int kLanes = kVectorBytes / sizeof(R);

template <class T, int Count>
struct VectorOf {
  typedef T type __attribute__((vector_size(Count * sizeof(T))));
};
template <class R>
using Vec = typename VectorOf<R, kLanes<R>>::type;
template <class R>
using Mask = decltype(Vec<R>{} < Vec<R>{});

template <class R>
PDCONV_INLINE Vec<R> splat(R value) {
  return value - Vec<R>{};  // adding would turn -0 into +0, so it could not be optimised away
}

// All ones in the first `count` lanes.
template <class R>
PDCONV_INLINE Mask<R> first_lanes(int count) {
  Vec<R> index = {};
  PDCONV_UNROLL
  for (int i = 0; i < kLanes<R>; ++i) index[i] = i;
  return index < static_cast<R>(count);
}

// NaN passes, as in torch.relu.
template <class V>
PDCONV_INLINE V relu(V v) {
  return V{} > v ? V{} : v;
}

// The gradient of relu(input).
template <class V>
PDCONV_INLINE V relu_gradient(V grad, V input) {
  return input <= V{} ? V{} : grad;
}

template <class R, int Count = kLanes<R>>
PDCONV_INLINE R sum_lanes(typename VectorOf<R, Count>::type v) {
  if constexpr (Count == 2) {
    return v[0] + v[1];
  } else {
    typename VectorOf<R, Count / 2>::type halves[2];
    std::memcpy(halves, &v, sizeof v);
    return sum_lanes<R, Count / 2>(halves[0] + halves[1]);
  }
}

// Stops the compiler from loading `v` again for each use.
template <class V>
PDCONV_INLINE void keep_in_register([[maybe_unused]] V& v) {
#ifdef __AVX2__
  asm("" : "+v"(v));
#endif
}

namespace detail {

using Words = VectorOf<uint32_t, kLanes<float>>::type;
using Shorts = VectorOf<uint16_t, kLanes<float>>::type;

#ifdef __AVX512F__
PDCONV_INLINE Words lane_numbers() {
  return Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}
#endif

// What a vector of T looks like in memory.
template <class T>
using Stored = std::conditional_t<sizeof(T) == 2, Shorts, Vec<RealOf<T>>>;

template <class T>
PDCONV_INLINE Vec<RealOf<T>> widen(Stored<T> v) {
  if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__AVX512F__)
    const __m512i places = (__m512i)(lane_numbers() << 16);
    return (Vec<float>)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, places,
                                                      _mm512_castsi256_si512((__m256i)v));
#elif defined(__AVX2__)
    return (Vec<float>)((Words)_mm256_cvtepu16_epi32((__m128i)v) << 16);
#else
    return (Vec<float>)(__builtin_convertvector(v, Words) << 16);
#endif
  } else if constexpr (std::is_same_v<T, Half>) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, (__m256i)v);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)v);
#elif defined(__aarch64__)
    return __builtin_convertvector((VectorOf<__fp16, 4>::type)v, Vec<float>);
#else
    const Words bits = __builtin_convertvector(v, Words);
    const Words rest = bits & 0x7fff;
    const Words normal = (rest << 13) + (112 << 23);
    const Words tiny = (Words)(__builtin_convertvector(rest, Vec<float>) * 0x1p-24f);
    const Words magnitude = rest >= 0x7c00 ? normal | 0x7f800000 : rest < 0x400 ? tiny : normal;
    return (Vec<float>)(magnitude | (bits & 0x8000) << 16);
#endif
  } else {
    return v;
  }
}

// Rounds to nearest, ties to even.
template <class T>
PDCONV_INLINE Stored<T> narrow(Vec<RealOf<T>> v) {
  if constexpr (std::is_same_v<T, BFloat16>) {
#ifdef __AVX512F__
    // A NaN keeps its upper half, which holds the quiet bit.
    const __m512i bits = (__m512i)v;
    const __m512i half =
        _mm512_mask_blend_epi32(_mm512_test_epi32_mask(bits, _mm512_set1_epi32(1 << 16)),
                                _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
    const __m512i rounded =
        _mm512_mask_add_epi32(bits, _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q), bits, half);
    const __m512i upper_halves = (__m512i)(lane_numbers() * 0x40004 + 0x30001);
    Shorts result;
    const __m512i packed = _mm512_maskz_permutexvar_epi16(~0u, upper_halves, rounded);
    std::memcpy(&result, &packed, sizeof result);
    return result;
#else
    const Words bits = (Words)v;
    const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(v == v ? rounded : Words{} + 0x7fc0, Shorts);
#endif
  } else if constexpr (std::is_same_v<T, Half>) {
#if defined(__AVX512F__)
    return (Shorts)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    return (Shorts)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
    return (Shorts) __builtin_convertvector(v, VectorOf<__fp16, 4>::type);
#else
    const Words bits = (Words)v;
    const Words rest = bits & 0x7fffffff;
    const Words normal = (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    const Words tiny = (Words)((Vec<float>)rest + 0.5f) - 0x3f000000;
    const Words huge = rest > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    const Words magnitude = rest >= 0x47800000 ? huge : rest < 0x38800000 ? tiny : normal;
    return __builtin_convertvector(magnitude | (bits >> 16 & 0x8000), Shorts);
#endif
  } else {
    return v;
  }
}

#if PDCONV_MASK_REGISTERS
template <class T>
PDCONV_INLINE Vec<RealOf<T>> load_masked(const T* source, __mmask16 lanes) {
  if constexpr (sizeof(T) == 2) {
    return widen<T>((Shorts)_mm256_maskz_loadu_epi16(lanes, source));
  } else if constexpr (sizeof(T) == 4) {
    return _mm512_maskz_loadu_ps(lanes, source);
  } else {
    return _mm512_maskz_loadu_pd(lanes, source);
  }
}

template <class T>
PDCONV_INLINE void store_masked(T* target, Vec<RealOf<T>> v, __mmask16 lanes) {
  if constexpr (sizeof(T) == 2) {
    _mm256_mask_storeu_epi16(target, lanes, (__m256i)narrow<T>(v));
  } else if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(target, lanes, v);
  } else {
    _mm512_mask_storeu_pd(target, lanes, v);
  }
}
#endif

template <class T>
PDCONV_INLINE Vec<RealOf<T>> load_lanes(const T* source, int begin, int end) {
  Stored<T> v = {};
  PDCONV_UNROLL
  for (int i = 0; i < kLanes<RealOf<T>>; ++i) {
    if (i < begin || i >= end) continue;
    if constexpr (sizeof(T) == 2) {
      v[i] = source[i].bits;
    } else {
      v[i] = source[i];
    }
  }
  return widen<T>(v);
}

}  // namespace detail

template <class T>
PDCONV_INLINE Vec<RealOf<T>> load(const T* source) {
  detail::Stored<T> v;
  std::memcpy(&v, source, sizeof v);
  return detail::widen<T>(v);
}

template <class T>
PDCONV_INLINE void store(T* target, Vec<RealOf<T>> v) {
  // A typed store, unlike memcpy, lets the compiler keep indices and pointers in registers.
  typedef detail::Stored<T> Unaligned __attribute__((aligned(sizeof(T))));
  if constexpr (sizeof(T) == 2) {
    const detail::Shorts bits = detail::narrow<T>(v);
    std::memcpy(static_cast<void*>(target), &bits, sizeof bits);
  } else {
    *reinterpret_cast<Unaligned*>(target) = v;
  }
}

// Reads `count` elements, 0 to kLanes, and fills the other lanes with zero.
template <class T>
PDCONV_INLINE Vec<RealOf<T>> load(const T* source, int count) {
#if PDCONV_MASK_REGISTERS
  return detail::load_masked(source, (1u << count) - 1);
#else
  if (count == kLanes<RealOf<T>>) return load(source);
#if defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  if constexpr (std::is_same_v<T, float>) {
    return _mm256_maskload_ps(source, (__m256i)first_lanes<float>(count));
  }
#endif
  return detail::load_lanes(source, 0, count);
#endif
}

// Writes the first `count` lanes.
template <class T>
PDCONV_INLINE void store(T* target, Vec<RealOf<T>> v, int count) {
#if PDCONV_MASK_REGISTERS
  detail::store_masked(target, v, (1u << count) - 1);
#else
  if (count == kLanes<RealOf<T>>) return store(target, v);
  // Copies of fixed sizes compile to plain moves; masked stores are slow before AVX-512.
  const detail::Stored<T> stored = detail::narrow<T>(v);
  const T* from = reinterpret_cast<const T*>(&stored);
  PDCONV_UNROLL
  for (int piece = kLanes<RealOf<T>> / 2; piece > 0; piece /= 2) {
    if (!(count & piece)) continue;
    std::memcpy(static_cast<void*>(target), from, piece * sizeof(T));
    target += piece;
    from += piece;
  }
#endif
}

// Into the second-level cache. The address need not be valid.
template <class T>
PDCONV_INLINE void prefetch(const T* base, Index offset) {
  __builtin_prefetch(base + offset, 0, 2);
}

template <class T>
PDCONV_INLINE RealOf<T> load_scalar(const T* source) {
  if constexpr (sizeof(T) == 2) {
    return detail::widen<T>(detail::Shorts{source->bits})[0];
  } else {
    return *source;
  }
}

template <class T>
PDCONV_INLINE void store_scalar(T* target, RealOf<T> value) {
  if constexpr (sizeof(T) == 2) {
    target->bits = detail::narrow<T>(splat(value))[0];
  } else {
    *target = value;
  }
}

// Calls `body(T{})` with the type T that `dtype` names, among those that are summed as R.
template <class R, class Body>
PDCONV_INLINE void with_storage_type(DType dtype, Body&& body) {
  if constexpr (std::is_same_v<R, float>) {
    if (dtype == DType::kFloat16) return body(Half{});
    if (dtype == DType::kBFloat16) return body(BFloat16{});
  }
  body(R{});
}

// Calls `body(R{})` with the type R in which `dtype` is summed.
template <class Body>
auto with_real_type(DType dtype, Body&& body) {
  return dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

}  // namespace pdconv::cpu
