// The dense stencil with vectors along columns, for groups whose channels would not fill one.
#pragma once

#include "stencil.h"
#include "view.h"

namespace pdconv::cpu {

// Whether these should beat the kernels along channels. `y` is the output, or its gradient.
bool few_channels_forward_wins(const Stencil& stencil, const View& x, const View& y,
                               const View& weight);
bool few_channels_backward_wins(const Stencil& stencil, const View& x, const View& y,
                                const View& weight, bool wants_x, bool wants_weight);

// As `dense_forward` and `dense_backward` with no pool. With a stride there is no `grad_bias`.
void few_channels_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                          const View& bias, const View& residual, bool relu_input, bool relu,
                          const View& out);
void few_channels_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                           const View& weight, bool relu_input, const View& relu_out,
                           const View& grad_x, const View& grad_weight, const View& grad_bias);

}  // namespace pdconv::cpu
