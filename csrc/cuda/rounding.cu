// Rounds each row of taps to 16 bits, keeping its sum. pdconv/ops/rounding.py has the method.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/numbers.cuh"

namespace pdconv::cuda {
namespace {

__global__ void round_kernel(View weight, float least, float factor, View out) {
  const Index inputs = weight.size[1];
  const Index taps = weight.size[2];
  const Index step = Index{gridDim.x} * blockDim.x;
  for (Index row = Index{blockIdx.x} * blockDim.x + threadIdx.x; row < weight.size[0] * inputs;
       row += step) {
    const float* source = weight.at<float>(row / inputs, row % inputs);
    uint16_t* target = out.at<uint16_t>(row / inputs, row % inputs);
    float largest = least;
    for (Index k = 0; k < taps; ++k) largest = fmaxf(largest, fabsf(source[k * weight.stride[2]]));
    const float offset = __fmul_rn(largest, factor);  // which no addition may be fused with
    float sum = 0;
    float previous = offset;
    for (Index k = 0; k < taps; ++k) {
      sum += source[k * weight.stride[2]];
      const float next = sum + offset;
      target[k * out.stride[2]] = narrow_bits(next - previous, out.dtype);
      previous = next;
    }
  }
}

}  // namespace

void round_forward(const Context& context, const View& weight, float least, float factor,
                   const View& out) {
  constexpr int kThreads = 128;
  launch(context, round_kernel, blocks_for(context, weight.size[0] * weight.size[1], kThreads),
         kThreads, 0, weight, least, factor, out);
}

}  // namespace pdconv::cuda
