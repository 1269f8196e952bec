// The element types, their conversions, and wide loads and stores.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <type_traits>

#include "view.h"

namespace pdconv::cuda {

// The type of the parameters and sums that go with activations of type T.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ double widen(double value) { return value; }
__device__ __forceinline__ float widen(__half value) { return __half2float(value); }
__device__ __forceinline__ float widen(__nv_bfloat16 value) { return __bfloat162float(value); }

template <class T>
__device__ __forceinline__ T narrow(Real<T> value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

// The same for kernels that learn which 16-bit type they have at run time.
__device__ __forceinline__ float widen_bits(uint16_t bits, DType dtype) {
  return dtype == DType::kBFloat16 ? __uint_as_float(uint32_t{bits} << 16)
                                   : __half2float(__ushort_as_half(bits));
}

__device__ __forceinline__ uint16_t narrow_bits(float value, DType dtype) {
  return dtype == DType::kBFloat16 ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
                                   : __half_as_ushort(__float2half_rn(value));
}

// N neighbours that move in one instruction, or in several of 128 bits.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T lanes[N];

  __device__ __forceinline__ T& operator[](int i) { return lanes[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return lanes[i]; }
};

// The address must be aligned as the pack is.
template <int N, class T>
__device__ __forceinline__ Pack<Real<T>, N> load(const T* address) {
  const auto stored = *reinterpret_cast<const Pack<T, N>*>(address);
  Pack<Real<T>, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = widen(stored[i]);
  return values;
}

template <int N, class T>
__device__ __forceinline__ void store(T* address, const Pack<Real<T>, N>& values) {
  Pack<T, N> stored;
#pragma unroll
  for (int i = 0; i < N; ++i) stored[i] = narrow<T>(values[i]);
  *reinterpret_cast<Pack<T, N>*>(address) = stored;
}

inline int element_bytes(DType dtype) {
  if (dtype == DType::kUInt8) return 1;
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// Whether `axis` splits into whole, aligned packs of `lanes` elements. An absent tensor's does.
inline bool packs_along(const View& view, int axis, int lanes) {
  if (!view || lanes == 1) return true;
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  if (view.stride[axis] != 1 || view.size[axis] % lanes) return false;
  for (int other = 0; other < kAxes; ++other) {
    if (other != axis && view.size[other] > 1 && view.stride[other] % lanes) return false;
  }
  return address % (lanes * element_bytes(view.dtype)) == 0;
}

// Calls `body(T{})` with the activations' element type.
template <class Body>
void with_element_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat64:
      return body(double{});
    case DType::kFloat16:
      return body(__half{});
    case DType::kBFloat16:
      return body(__nv_bfloat16{});
    default:
      throw std::invalid_argument("the CUDA kernels take floating-point activations");
  }
}

}  // namespace pdconv::cuda
