// Loads and stores of some of a vector's lanes, with the mask worked out once for a whole loop.
#pragma once

#include "cpu/base/simd.h"

namespace pdconv::cpu {

struct AllLanes {
  template <class V>
  PDCONV_INLINE V keep(V v) const {
    return v;
  }
};

// Lanes `begin` to `end`.
template <class R>
struct LaneMask {
  int begin = 0;
  int end = kLanes<R>;
#if PDCONV_MASK_REGISTERS
  __mmask16 bits = static_cast<__mmask16>((1u << end) - (1u << begin));

  PDCONV_INLINE Vec<R> keep(Vec<R> v) const {
    if constexpr (sizeof(R) == 4) {
      return _mm512_maskz_mov_ps(bits, v);
    } else {
      return _mm512_maskz_mov_pd(bits, v);
    }
  }
#else
  bool all = end - begin == kLanes<R>;
  Mask<R> bits = first_lanes<R>(end) & ~first_lanes<R>(begin);

  PDCONV_INLINE Vec<R> keep(Vec<R> v) const { return (Vec<R>)((Mask<R>)v & bits); }
#endif
};

template <class T>
PDCONV_INLINE Vec<RealOf<T>> load(const T* source, AllLanes) {
  return load(source);
}

template <class T>
PDCONV_INLINE void store(T* target, Vec<RealOf<T>> v, AllLanes) {
  store(target, v);
}

// The other lanes are zero, and their memory is not touched.
template <class T>
PDCONV_INLINE Vec<RealOf<T>> load(const T* source, const LaneMask<RealOf<T>>& mask) {
#if PDCONV_MASK_REGISTERS
  return detail::load_masked(source, mask.bits);
#else
#if defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  if constexpr (std::is_same_v<T, float>) return _mm256_maskload_ps(source, (__m256i)mask.bits);
#endif
  if (__builtin_expect(mask.all, true)) return load(source);
  return detail::load_lanes(source, mask.begin, mask.end);
#endif
}

// The mask starts at lane 0.
template <class T>
PDCONV_INLINE void store(T* target, Vec<RealOf<T>> v, const LaneMask<RealOf<T>>& mask) {
#if PDCONV_MASK_REGISTERS
  detail::store_masked(target, v, mask.bits);
#else
  store(target, v, mask.end);
#endif
}

}  // namespace pdconv::cpu
