#pragma once

#include <cuda_runtime.h>

struct __half {
  _Float16 value;
};

inline float __half2float(__half half) { return half.value; }
inline __half __float2half_rn(float value) { return {static_cast<_Float16>(value)}; }
inline __half __ushort_as_half(uint16_t bits) { return host::same_bits<__half>(bits); }
inline uint16_t __half_as_ushort(__half half) { return host::same_bits<uint16_t>(half); }
