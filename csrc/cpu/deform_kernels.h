// The CPU entry points for deformable convolution. pdconv/ops/deform.py states their contract.
#pragma once

#include "deform.h"

namespace pdconv::cpu {

void deform_forward(int threads, const Geometry& geometry, const View& x, const View& offset,
                    const View& mask, const View& weight, const View& bias, const View& out);

void deform_backward(int threads, const Geometry& geometry, const View& grad, const View& x,
                     const View& offset, const View& mask, const View& weight, const View& grad_x,
                     const View& grad_offset, const View& grad_mask, const View& grad_weight);

}  // namespace pdconv::cpu
