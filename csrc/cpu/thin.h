// The dense stencil where a group has too few channels to fill a vector, which runs along columns.
#pragma once

#include "stencil.h"
#include "view.h"

namespace pdconv::cpu {

// These take the arguments of `dense_forward` and `dense_backward` but for the pool's. They do
// nothing, and return false, where vectors along channels should be faster. With a stride, there
// must be no `grad_bias`.
bool try_thin_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                      const View& bias, const View& residual, bool relu_input, bool relu,
                      const View& out);

bool try_thin_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                       const View& weight, bool relu_input, const View& relu_out,
                       const View& grad_x, const View& grad_weight, const View& grad_bias);

}  // namespace pdconv::cpu
