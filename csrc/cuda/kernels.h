// The GPU entry points for stencils. pdconv/kernels/interface.py states what each one computes.
#pragma once

#include "cuda/context.h"
#include "stencil.h"
#include "view.h"

namespace pdconv::cuda {

void depthwise_forward(const Context& context, const Stencil& stencil, const View& x,
                       const View& weight, const View& bias, const View& out);

void depthwise_backward(const Context& context, const Stencil& stencil, const View& grad,
                        const View& x, const View& weight, const View& affine, const View& carry,
                        const View& grad_x, const View& grad_weight, const View& grad_bias,
                        const View& grad_affine);

void moments_forward(const Context& context, const Stencil& stencil, const View& x,
                     const View& weight, const View& affine, const View& moments);

void moments_backward(const Context& context, const Stencil& stencil, const View& grad,
                      const View& moments, const View& x, const View& weight, const View& affine,
                      const View& carry, const View& grad_x, const View& grad_weight,
                      const View& grad_affine);

void pool_forward(const Context& context, const View& x, const View& out, const View& winners);

void pool_backward(const Context& context, const View& grad, const View& winners,
                   const View& grad_x);

}  // namespace pdconv::cuda
