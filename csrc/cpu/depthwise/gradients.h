// Where a depthwise stencil's backward pass puts its results.
#pragma once

#include "cpu/base/filter/tap_loops.h"
#include "cpu/base/partial_sums.h"

namespace pdconv::cpu {

struct BackwardTensors {
  const View &x, &carry, &grad_x, &grad_weight, &grad_bias, &grad_affine;
};

// Gathers the gradients of a depthwise stencil's parameters from its parts.
template <class R>
class ParameterGradients {
 public:
  ParameterGradients(int parts, int branches, int taps, const BackwardTensors& tensors)
      : taps_(taps),
        weights_(branches * taps),
        tensors_(tensors),
        totals_(parts, weights_ + 3, tensors.x.size[kChannel]) {}

  void add_weight(int part, const Bundle<R>& bundle, int branch, int tap, Vec<R> sums) {
    if (tensors_.grad_weight && tap >= 0) bundle.add(sums, totals_.row(part, branch * taps_ + tap));
  }

  void add_affine(int part, const Bundle<R>& bundle, const AffineSums<R>& sums) {
    if (!tensors_.grad_affine) return;
    bundle.add(sums.scale_sum, totals_.row(part, weights_));
    bundle.add(sums.shift_sum, totals_.row(part, weights_ + 1));
  }

  double* bias(int part) { return totals_.row(part, weights_ + 2); }

  void write() {
    const Index channels = tensors_.x.size[kChannel];
    for (Index row = 0; tensors_.grad_weight && row < weights_; ++row) {
      R* branch = tensors_.grad_weight.template at<R>() + row / taps_ * channels * taps_;
      totals_.write(row, channels, branch + row % taps_, taps_);
    }
    for (Index row = 0; tensors_.grad_affine && row < 2; ++row) {
      totals_.write(weights_ + row, channels, tensors_.grad_affine.template at<R>(row));
    }
    if (tensors_.grad_bias)
      totals_.write(weights_ + 2, channels, tensors_.grad_bias.template at<R>());
  }

 private:
  const Index taps_, weights_;
  const BackwardTensors& tensors_;
  PartialChannelSums totals_;
};

}  // namespace pdconv::cpu
