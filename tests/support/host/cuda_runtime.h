// As much of CUDA as the kernels use, for a host compiler. fibers.cpp runs their threads.
#pragma once

#include <math.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

using std::max;
using std::min;

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorLaunchFailure,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorInsufficientDriver,
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace host {

void allow_shared(void* kernel, size_t bytes);
cudaError_t run_grid(const cudaLaunchConfig_t& config, void* kernel,
                     const std::function<void()>& thread);
int lane();
// Waits for the warp, and returns what the lane `source` offered.
uint64_t exchange(uint64_t offer, int source);

template <class To, class From>
To same_bits(From from) {
  To to{};
  std::memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
}

}  // namespace host

void* dynamic_shared();
void __syncthreads();

// Every lane that is still running must take part in a shuffle, whatever its mask.
template <class T>
T __shfl_xor_sync(unsigned, T value, int flip) {
  return host::same_bits<T>(host::exchange(host::same_bits<uint64_t>(value), host::lane() ^ flip));
}

inline int atomicExch(int* address, int value) { return std::exchange(*address, value); }
inline int atomicMax(int* address, int value) { return atomicExch(address, max(*address, value)); }

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) >> (shift & 31);
}
inline float __uint_as_float(unsigned bits) { return host::same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return host::same_bits<unsigned>(value); }

// There is one device. Any other stands for a GPU that the build has no code for.
inline cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : cudaErrorNoKernelImageForDevice;
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }

inline const char* cudaGetErrorString(cudaError_t status) {
  if (status == cudaErrorLaunchFailure) return "threads wait at different barriers";
  return status == cudaErrorInvalidConfiguration ? "invalid configuration" : "no kernel image";
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  host::allow_shared(reinterpret_cast<void*>(kernel), bytes);
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's parameters must fit in 4 KB");
  return host::run_grid(*config, reinterpret_cast<void*>(kernel), [&] { kernel(arguments...); });
}
