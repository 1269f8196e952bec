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

template <class T>
constexpr DType kHalfType = std::is_same_v<T, __half> ? DType::kFloat16 : DType::kBFloat16;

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

// A pack as it lies in memory. Whole words keep a load in flight until it is widened.
template <class T, int N>
using Words =
    std::conditional_t<sizeof(T) == 2 && N % 2 == 0, Pack<uint32_t, (N + 1) / 2>, Pack<T, N>>;

// Addresses must be aligned as the pack is.
template <int N, class T>
__device__ __forceinline__ Words<T, N> fetch(const T* address) {
  return *reinterpret_cast<const Words<T, N>*>(address);
}

template <int N, class T>
__device__ __forceinline__ void put(T* address, const Words<T, N>& words) {
  *reinterpret_cast<Words<T, N>*>(address) = words;
}

template <class T, int N>
__device__ __forceinline__ Pack<Real<T>, N> widened(const Words<T, N>& words) {
  Pack<Real<T>, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (std::is_same_v<Words<T, N>, Pack<T, N>>) {
      values[i] = widen(words[i]);
    } else {
      values[i] = widen_bits(words[i / 2] >> i % 2 * 16, kHalfType<T>);
    }
  }
  return values;
}

template <class T, int N>
__device__ __forceinline__ Words<T, N> narrowed(const Pack<Real<T>, N>& values) {
  Words<T, N> words = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (std::is_same_v<Words<T, N>, Pack<T, N>>) {
      words[i] = narrow<T>(values[i]);
    } else {
      words[i / 2] |= uint32_t{narrow_bits(values[i], kHalfType<T>)} << i % 2 * 16;
    }
  }
  return words;
}

template <int N, class T>
__device__ __forceinline__ Pack<Real<T>, N> load(const T* address) {
  return widened<T, N>(fetch<N>(address));
}

template <int N, class T>
__device__ __forceinline__ void store(T* address, const Pack<Real<T>, N>& values) {
  put<N>(address, narrowed<T, N>(values));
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
