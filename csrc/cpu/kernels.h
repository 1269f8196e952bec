// The CPU entry points for stencils. pdconv/kernels/interface.py states what each one computes.
#pragma once

#include "stencil.h"
#include "view.h"

namespace pdconv::cpu {

void depthwise_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                       const View& bias, const View& out);

void depthwise_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                        const View& weight, const View& affine, const View& carry,
                        const View& grad_x, const View& grad_weight, const View& grad_bias,
                        const View& grad_affine);

void moments_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                     const View& affine, const View& moments);

void moments_backward(int threads, const Stencil& stencil, const View& grad, const View& moments,
                      const View& x, const View& weight, const View& affine, const View& carry,
                      const View& grad_x, const View& grad_weight, const View& grad_affine);

void dense_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                   const View& bias, const View& residual, bool relu_input, bool relu,
                   const View& out, const View& winners);

void dense_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                    const View& weight, bool relu_input, const View& relu_out, const View& winners,
                    const View& grad_x, const View& grad_weight, const View& grad_bias);

void block_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                   const View& hidden_bias, const View& affine, const View& pointwise,
                   const View& shortcut, const View& bias, const View& out);

void block_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                    const View& weight, const View& hidden_bias, const View& affine,
                    const View& pointwise, const View& grad_hidden, const View& grad_pointwise,
                    const View& grad_bias);

void round_forward(int threads, const View& weight, float least, float factor, const View& out);

void pool_forward(int threads, const View& x, const View& out, const View& winners);

void pool_backward(int threads, const View& grad, const View& winners, const View& grad_x);

}  // namespace pdconv::cpu
