// The commonest depthwise case, a size-keeping 3x3, straight on the tensors' own memory.
#pragma once

#include "depthwise.h"

namespace pdconv::cpu {

// Each returns false, having done nothing, if the stencil or the strides do not suit it.
bool try_direct_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                        const View& bias, const View& out);

bool try_direct_backward(int threads, const Stencil& stencil, const View& grad, const View& weight,
                         const View& affine, const BackwardTensors& tensors);

}  // namespace pdconv::cpu
