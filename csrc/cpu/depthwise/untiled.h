// The commonest depthwise case, a size-keeping 3x3, straight on the tensors' own memory.
#pragma once

#include "cpu/depthwise/gradients.h"
#include "cpu/paths.h"

namespace pdconv::cpu {

// Each returns null, having done nothing, if the stencil or the strides do not suit it.
Path try_untiled_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                         const View& bias, const View& out);

Path try_untiled_backward(int threads, const Stencil& stencil, const View& grad, const View& weight,
                          const View& affine, const BackwardTensors& tensors);

}  // namespace pdconv::cpu
