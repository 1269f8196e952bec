// The GPU entry points. pdconv/kernels/interface.py states what each one computes.
#pragma once

#include "cuda/context.h"
#include "deform.h"
#include "fold.h"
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

void fold_forward(const Context& context, const Fold& fold, bool apart, const Vector& out,
                  const Vector& out_bias, const Vector& used);

void fold_backward(const Context& context, const Fold& fold, bool apart, const Vector& used,
                   const Vector& grad, const Vector& grad_out_bias, const FoldGradients& grads);

void round_forward(const Context& context, const View& weight, float least, float factor,
                   const View& out);

void pool_forward(const Context& context, const View& x, const View& out, const View& winners);

void pool_backward(const Context& context, const View& grad, const View& winners,
                   const View& grad_x);

// The deformable kernels. pdconv/kernels/cuda_deform.py puts them around the products.
//
// Each call takes a chunk of fewer than 2^31 samples. `x`, `out`, `grad` and `grad_x` are dense and
// channels-last, and `grad_x` is a running sum in the parameters' dtype. Only the shape of `weight`
// is read. `columns` is (pixel, weight group, tap, channel). `taps` is a depthwise weight as
// (tap, channel). `incoming` is the columns' gradient, or with `taps` the output's.

void deform_columns(const Context& context, const Geometry& geometry, const View& x,
                    const View& offset, const View& mask, const View& weight, const View& columns);

void deform_filter(const Context& context, const Geometry& geometry, const View& x,
                   const View& offset, const View& mask, const View& weight, const View& taps,
                   const View& bias, const View& out);

// `partials` is (any number of shares of the pixels, tap, channel).
void deform_filter_gradient(const Context& context, const Geometry& geometry, const View& x,
                            const View& offset, const View& mask, const View& weight,
                            const View& grad, const View& partials);

// The input, offset and mask gradients in one pass. It also fills `columns`, if that is given,
// which may be `incoming` itself. `wide` allows four channels to a thread.
void deform_differentiate(const Context& context, const Geometry& geometry, const View& x,
                          const View& offset, const View& mask, const View& weight,
                          const View& incoming, const View& taps, bool wide, const View& columns,
                          const View& grad_x, const View& grad_offset, const View& grad_mask);

// An int64 for each sample, equal for those that share their four corners.
void deform_keys(const Context& context, const Geometry& geometry, const View& x,
                 const View& offset, const View& mask, const View& weight, const View& keys);

// Adds to `grad_x` without atomics. `keys` are sorted, and `order` has the sample of each.
void deform_scatter_in_order(const Context& context, const Geometry& geometry, const View& x,
                             const View& offset, const View& mask, const View& weight,
                             const View& incoming, const View& taps, const View& keys,
                             const View& order, const View& grad_x);

}  // namespace pdconv::cuda
