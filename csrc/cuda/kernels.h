// The GPU entry points for stencils. pdconv/kernels/interface.py states what each one computes.
#pragma once

#include "cuda/context.h"
#include "stencil.h"
#include "view.h"

namespace pdconv::cuda {

void pool_forward(const Context& context, const View& x, const View& out, const View& winners);

void pool_backward(const Context& context, const View& grad, const View& winners,
                   const View& grad_x);

}  // namespace pdconv::cuda
