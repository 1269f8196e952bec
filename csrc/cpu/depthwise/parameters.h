// A depthwise stencil's weights, bias and affine, packed for its loops.
#pragma once

#include "cpu/base/filter/tap_loops.h"

namespace pdconv::cpu {

// A depthwise stencil's tensors, with channels along each row.
template <class R>
struct DepthwiseParameters {
  Matrices<R> weights, bias, affine;

  // `weight` is (C, K) or, with `branched`, (B, C, K).
  DepthwiseParameters(const View& weight, bool branched, const View& bias_view,
                      const View& affine_view)
      : weights(weight, 1 + branched, branched), bias(bias_view, 1, 0), affine(affine_view, 0, 1) {}

  AffineSums<R> affine_of(const Bundle<R>& bundle) const {
    return {affine.data() != nullptr, bundle.pick(affine.row(0)), bundle.pick(affine.row(1))};
  }

  Prologue<R> prologue(const Stencil& stencil) const {
    return {stencil.replicate_time, affine.row(0), affine.row(1)};
  }
};

}  // namespace pdconv::cpu
