// The GPU entry points. pdconv/kernels/interface.py states what each one computes.
#pragma once

#include "aggregate.h"
#include "cuda/context.h"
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

// The deformable kernels, which pdconv/kernels/cuda_aggregate.py and cuda_deform.py put together.
//
// `x`, `out`, `grad` and `grad_x` are dense and channels-last. `taps` is a depthwise weight as
// (tap, channel). With a `run` of channels other than 0 the samples are not summed, and `out` and
// `grad` are the columns of a grouped product: (pixel, run, tap, channel of the run).
//
// An image's samples are numbered by (output pixel, group, tap). Those whose first corner is the
// same cell form a list. `heads` is (image, group, 1 or tap, cell), where the cells are the image
// and a row and a column before it, and holds each list's first sample. `nexts` is (image, sample).
// Both are int32, and -1 ends a list. `shares` is (image, sample, corner), in the parameters'
// dtype or, unless `sample_gather` reads it, in the input's.

void sample_forward(const Context& context, const Geometry& geometry, const Window& window,
                    const View& x, const View& offset, const View& mask, const View& scale,
                    const View& taps, const View& bias, int run, const View& out);

// The gradients of the offsets and the mask, and the lists, each if it is given. `heads` arrives
// full of -1. So does `nexts` for `ordered` lists, which are the same in every run.
void sample_differentiate(const Context& context, const Geometry& geometry, const Window& window,
                          const View& x, const View& offset, const View& mask, const View& scale,
                          const View& taps, int run, const View& grad, const View& grad_offset,
                          const View& grad_mask, bool ordered, const View& heads, const View& nexts,
                          const View& shares);

// It takes one list for each cell. Only the shape of `offset` is read.
void sample_gather(const Context& context, const Geometry& geometry, const Window& window,
                   const View& offset, const View& taps, int run, const View& grad,
                   const View& heads, const View& nexts, const View& shares, const View& grad_x);

// `partials` is (image, any number of parts of its pixels, tap, channel).
void sample_weight_gradient(const Context& context, const Geometry& geometry, const Window& window,
                            const View& x, const View& offset, const View& mask, const View& scale,
                            const View& grad, const View& partials);

}  // namespace pdconv::cuda
