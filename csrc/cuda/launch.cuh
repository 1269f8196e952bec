// Launches kernels, and turns CUDA's error codes into exceptions.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/context.h"

namespace pdconv::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
// What a block may have on every GPU without asking.
constexpr size_t kSharedBytes = 48 * 1024;
// What the driver keeps for each block.
constexpr size_t kDriverSharedBytes = 1024;

inline const char* cure_for(cudaError_t status) {
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
      return "reinstall pdconv with this GPU's compute capability in TORCH_CUDA_ARCH_LIST";
    case cudaErrorInsufficientDriver:
      return "update the NVIDIA driver, or reinstall pdconv with an nvcc no newer than the driver";
    default:
      return "set CUDA_LAUNCH_BLOCKING=1 to find the kernel at fault, which may be an earlier one; "
             "pdconv.backend(\"reference\") avoids ours";
  }
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("a pdconv CUDA kernel failed to launch (") +
                           cudaGetErrorString(status) + "): " + cure_for(status));
}

// Runs `kernel` on the context's device and stream. Grids have one axis, as only that one is long.
template <class... Parameters, class... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), Index blocks, dim3 threads,
            size_t shared_bytes, const Arguments&... arguments) {
  if (blocks > INT32_MAX) throw std::length_error("the input is too large: split the batch");
  // This runtime is not PyTorch's, and a new thread has no device yet. Python restores the device.
  check(cudaSetDevice(context.device));
  if (shared_bytes > kSharedBytes) {
    // Always the most, or one thread could lower the limit just before another's launch.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(context.shared_bytes - kDriverSharedBytes)));
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = threads;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Enough blocks for a grid-stride loop over `items` to fill the GPU many times over.
inline Index blocks_for(const Context& context, Index items, int threads) {
  return std::min<Index>(ceil_div(items, threads), Index{64} * context.multiprocessors);
}

#ifdef __CUDACC__
// The launch's `shared_bytes`, aligned to 16.
__device__ __forceinline__ void* dynamic_shared() {
  extern __shared__ __align__(16) unsigned char shared_memory[];
  return shared_memory;
}
#endif

}  // namespace pdconv::cuda
