// Winograd's 4x4 cells for layers whose weights outgrow the cache. Threads share a round of cells,
// and each transforms one block of the weights at a time, just before it is used.
#pragma once

#include "cpu/dense/square.h"

namespace pdconv::cpu {

// Both return false, with void results, if they met a value that is not finite.
bool wide_forward(int threads, const Stencil& stencil, const Square& square, const View& x,
                  const View& weight, const View& bias, const View& residual, bool relu_input,
                  bool relu, const View& out);

bool wide_backward(int threads, const Stencil& stencil, const Square& square, const View& grad,
                   const View& x, const View& weight, bool relu_input, const View& relu_out,
                   const View& grad_x, const View& grad_weight, const View& grad_bias);

}  // namespace pdconv::cpu
