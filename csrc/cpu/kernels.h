// The CPU entry points. pdconv/kernels/interface.py states what each one computes.
// Each returns the name of the path that it took.
#pragma once

#include <tuple>
#include <vector>

#include "aggregate.h"
#include "cpu/paths.h"
#include "deform.h"
#include "fold.h"
#include "stencil.h"
#include "view.h"

namespace pdconv::cpu {

Path depthwise_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                       const View& bias, const View& out);

Path depthwise_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                        const View& weight, const View& affine, const View& carry,
                        const View& grad_x, const View& grad_weight, const View& grad_bias,
                        const View& grad_affine);

Path moments_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                     const View& affine, const View& moments);

Path moments_backward(int threads, const Stencil& stencil, const View& grad, const View& moments,
                      const View& x, const View& weight, const View& affine, const View& carry,
                      const View& grad_x, const View& grad_weight, const View& grad_affine);

Path dense_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                   const View& bias, const View& residual, bool relu_input, bool relu,
                   const View& out, const View& winners);

Path dense_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                    const View& weight, bool relu_input, const View& relu_out, const View& winners,
                    const View& grad_x, const View& grad_weight, const View& grad_bias);

Path narrow_dense_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                          const View& bias, const View& residual, bool relu_input, bool relu,
                          bool pool, const View& out);

Path block_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                   const View& hidden_bias, const View& affine, const View& pointwise,
                   const View& shortcut, const View& bias, const View& out);

Path block_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                    const View& weight, const View& hidden_bias, const View& affine,
                    const View& pointwise, const View& grad_hidden, const View& grad_pointwise,
                    const View& grad_bias);

// A block's stencil, weight, hidden bias, affine, pointwise layer, shortcut and bias.
using BlockTensors = std::tuple<Stencil, View, View, View, View, View, View>;

Path stage_forward(int threads, const std::vector<BlockTensors>& blocks, const View& x, bool pool,
                   const View& out);

Path gate_forward(int threads, const View& x, const View& squeeze, const View& squeeze_bias,
                  const View& score, const View& out);

// A level's features, gate and weight.
using LevelTensors = std::tuple<View, View, View>;

Path top_down_forward(int threads, const std::vector<LevelTensors>& levels, const View& shift,
                      const View& out);

Path join_forward(int threads, const View& finer, const View& coarser, const View& gate,
                  const View& out);

Path fold_forward(int threads, const Fold& fold, bool apart, const Vector& out,
                  const Vector& out_bias, const Vector& used);

Path fold_backward(int threads, const Fold& fold, bool apart, const Vector& used,
                   const Vector& grad, const Vector& grad_out_bias, const FoldGradients& grads);

Path mix_forward(int threads, const Fold& fold, const std::vector<int>& owners, bool interleaved,
                 const std::vector<View>& stored, const View& out, const Vector& used);

Path mix_backward(int threads, const Fold& fold, const std::vector<int>& owners, bool interleaved,
                  const std::vector<View>& stored, const Vector& used, const View& grad,
                  const std::vector<View>& grad_stored, const FoldGradients& grads);

Path round_forward(int threads, const View& weight, float least, float factor, const View& out);

Path pool_forward(int threads, const View& x, const View& out, const View& winners);

Path pool_backward(int threads, const View& grad, const View& winners, const View& grad_x);

Path deform_forward(int threads, const Geometry& geometry, const View& x, const View& offset,
                    const View& mask, const View& weight, const View& bias, const View& out);

Path deform_backward(int threads, const Geometry& geometry, const View& grad, const View& x,
                     const View& offset, const View& mask, const View& weight, const View& grad_x,
                     const View& grad_offset, const View& grad_mask, const View& grad_weight);

Path aggregate_forward(int threads, const Geometry& geometry, const Window& window, const View& x,
                       const View& offset, const View& mask, const View& scale, const View& weight,
                       const View& bias, const View& out);

Path aggregate_backward(int threads, const Geometry& geometry, const Window& window,
                        const View& grad, const View& x, const View& offset, const View& mask,
                        const View& scale, const View& weight, const View& grad_x,
                        const View& grad_offset, const View& grad_mask, const View& grad_weight);

// Whether the products of bf16 tensors are made in bf16 on this processor.
bool multiplies_bf16();

// Whether `stage_forward` runs on this processor.
bool multiplies_int8();

// Whether the dense kernels use Winograd's method for this layer, given enough pixels.
bool suits_winograd(const Stencil& stencil, Index group_inputs, Index group_outputs);

// Whether both passes of an ungrouped layer take the wide form of that method on these images.
bool suits_wide_winograd(const Stencil& stencil, Index images, Index rows, Index columns,
                         Index inputs, Index outputs);

}  // namespace pdconv::cpu
