// A tensor as the kernels see it. Python has checked every shape, dtype and device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PDCONV_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define PDCONV_HOST_DEVICE inline
#endif

namespace pdconv {

using Index = int64_t;

enum class DType { kFloat32, kFloat64, kFloat16, kBFloat16, kUInt8 };

// Activations are clips. An image has one frame; a parameter keeps its axes and ends in ones.
enum Axis { kBatch, kChannel, kTime, kRow, kColumn, kAxes };

struct View {
  void* data = nullptr;  // null for an absent tensor
  DType dtype = DType::kFloat32;
  Index size[kAxes] = {1, 1, 1, 1, 1};
  Index stride[kAxes] = {};  // in elements

  PDCONV_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class T>
  PDCONV_HOST_DEVICE T* at(Index n = 0, Index c = 0, Index t = 0, Index y = 0, Index x = 0) const {
    return static_cast<T*>(data) + n * stride[kBatch] + c * stride[kChannel] + t * stride[kTime] +
           y * stride[kRow] + x * stride[kColumn];
  }
};

PDCONV_HOST_DEVICE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
PDCONV_HOST_DEVICE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

}  // namespace pdconv
