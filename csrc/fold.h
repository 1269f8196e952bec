// The fold of branches into one stencil, which pdconv/ops/fold.py defines: its arguments, and each
// channel's maths. The products with the matrix are left to the devices.
#pragma once

#include <cmath>

#include "stencil.h"
#include "view.h"

namespace pdconv {

// A tensor of one axis, or a contiguous one of any number.
struct Vector {
  void* data = nullptr;  // null for an absent tensor
  Index stride = 1;

  PDCONV_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class T>
  PDCONV_HOST_DEVICE T& at(Index i) const {
    return static_cast<T*>(data)[i * stride];
  }

  template <class T>
  PDCONV_HOST_DEVICE T at_or(Index i, T absent) const {
    return data ? at<T>(i) : absent;
  }

  template <class T>
  PDCONV_HOST_DEVICE void set_if_wanted(Index i, T value) const {
    if (data) at<T>(i) = value;
  }
};

// A branch's weights, as (outputs, inputs, count). Absent, they are a single one.
struct BranchWeights {
  void* data = nullptr;
  int count = 1;
  Index inputs = 1;
  Index output_stride = 0;
  Index input_stride = 0;
  Index stride = 0;

  PDCONV_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class R>
  PDCONV_HOST_DEVICE R* row(Index output, Index input) const {
    return static_cast<R*>(data) + output * output_stride + input * input_stride;
  }

  template <class R>
  PDCONV_HOST_DEVICE R value(Index output, Index input, int j) const {
    return data ? row<R>(output, input)[j * stride] : R{1};
  }
};

struct Fold {
  int branches = 0;
  bool has_norms = false;
  unsigned frozen = 0;  // bit b is set where norm b uses its running statistics
  Index outputs = 0;
  Index count = 0;  // of the values that the batch's statistics are over
  View matrix;      // (the weights of all branches, taps), contiguous
  View statistics;  // (2, branches, outputs)
  Vector logits, bias, pooled_count;
  BranchWeights weights[kMaxBranches];
  Vector gains[kMaxBranches], shifts[kMaxBranches];
  Vector means[kMaxBranches], variances[kMaxBranches], steps[kMaxBranches];
  double eps[kMaxBranches], momenta[kMaxBranches];

  PDCONV_HOST_DEVICE Index inputs() const { return weights[0].inputs; }
  PDCONV_HOST_DEVICE int taps() const { return static_cast<int>(matrix.size[1]); }
  PDCONV_HOST_DEVICE bool is_frozen(int b) const { return frozen >> b & 1 || !statistics; }

  // The place of a mean (0) or a variance (1) in a contiguous (2, branches, outputs).
  PDCONV_HOST_DEVICE Index place(int moment, int b, Index output) const {
    return (moment * branches + b) * outputs + output;
  }
};

// Those that are absent are not wanted. `statistics` is contiguous.
struct FoldGradients {
  Vector logits, bias, statistics;
  BranchWeights weights[kMaxBranches];
  Vector gains[kMaxBranches], shifts[kMaxBranches];
};

// softmax(logits)[b], or 1 without logits.
template <class R>
PDCONV_HOST_DEVICE R share_of(const Fold& fold, int b) {
  if (!fold.logits) return 1;
  R largest = fold.logits.at<R>(0);
  for (int i = 1; i < fold.branches; ++i) largest = std::fmax(largest, fold.logits.at<R>(i));
  R total = 0;
  for (int i = 0; i < fold.branches; ++i) total += std::exp(fold.logits.at<R>(i) - largest);
  return std::exp(fold.logits.at<R>(b) - largest) / total;
}

// What a norm does to one channel: z * scale + offset. Without norms, nothing.
template <class R>
struct ChannelNorm {
  R mean = 0;
  R variance = 0;
  R inverse_deviation = 1;
  R scale = 1;
  R offset = 0;

  // `used` has the forward's statistics, and is absent in the forward itself.
  PDCONV_HOST_DEVICE ChannelNorm(const Fold& fold, int b, Index output, const Vector& used = {}) {
    if (!fold.has_norms) return;
    if (used) {
      mean = used.at<R>(fold.place(0, b, output));
      variance = used.at<R>(fold.place(1, b, output));
    } else if (fold.is_frozen(b)) {
      mean = fold.means[b].at_or(output, R{0});
      variance = fold.variances[b].at_or(output, R{0});
    } else {
      mean = *fold.statistics.at<R>(0, b, output);
      variance = *fold.statistics.at<R>(1, b, output);
    }
    inverse_deviation = 1 / std::sqrt(variance + static_cast<R>(fold.eps[b]));
    scale = inverse_deviation * fold.gains[b].at_or(output, R{1});
    offset = fold.shifts[b].at_or(output, R{0}) - mean * scale;
  }
};

// Moves a channel's running statistics as nn.BatchNorm2d does. Channel 0 counts the batch.
template <class R>
PDCONV_HOST_DEVICE void track(const Fold& fold, int b, Index output, const ChannelNorm<R>& norm) {
  if (fold.is_frozen(b) || !fold.steps[b] || !fold.means[b] || !fold.variances[b]) return;
  if (output == 0) ++fold.steps[b].at<int64_t>(0);
  const R count = fold.pooled_count.at_or(0, static_cast<R>(fold.count));
  if (count == 0) return;
  const R unbiased = norm.variance * (count / std::fmax(count - 1, R{1}));
  const R momentum = static_cast<R>(fold.momenta[b]);
  R& mean = fold.means[b].at<R>(output);
  R& variance = fold.variances[b].at<R>(output);
  mean = (1 - momentum) * mean + momentum * norm.mean;
  variance = (1 - momentum) * variance + momentum * unbiased;
}

// All that the forward does for a channel with norms, but for its weights. `share(b)` is b's.
template <class R, class Share>
PDCONV_HOST_DEVICE void finish_channel(const Fold& fold, Index output, Share share,
                                       const Vector& out_bias, const Vector& used) {
  R bias = fold.bias.at_or(output, R{0});
  for (int b = 0; b < fold.branches; ++b) {
    const ChannelNorm<R> norm(fold, b, output);
    bias += share(b) * norm.offset;
    used.at<R>(fold.place(0, b, output)) = norm.mean;
    used.at<R>(fold.place(1, b, output)) = norm.variance;
    track(fold, b, output, norm);
  }
  out_bias.at<R>(output) = bias;
}

// Writes the gradients of branch b's norm at one channel, and returns that of the branch's share.
// `grad_factor` is the gradient of share * scale, which multiplies the branch's weights.
template <class R>
PDCONV_HOST_DEVICE R differentiate_channel(const Fold& fold, int b, Index output,
                                           const ChannelNorm<R>& norm, R share, R grad_factor,
                                           R grad_bias, const FoldGradients& grads) {
  const R grad_scale = share * (grad_factor - grad_bias * norm.mean);
  grads.gains[b].set_if_wanted(output, grad_scale * norm.inverse_deviation);
  grads.shifts[b].set_if_wanted(output, share * grad_bias);
  if (b == 0) grads.bias.set_if_wanted(output, grad_bias);
  const R grad_mean = -grad_bias * share * norm.scale;
  const R grad_variance =
      -grad_scale * norm.scale * norm.inverse_deviation * norm.inverse_deviation / 2;
  const bool frozen = fold.is_frozen(b);
  grads.statistics.set_if_wanted(fold.place(0, b, output), frozen ? R{0} : grad_mean);
  grads.statistics.set_if_wanted(fold.place(1, b, output), frozen ? R{0} : grad_variance);
  return grad_factor * norm.scale + grad_bias * norm.offset;
}

// The softmax's backward, from the gradients of the shares.
template <class R, class Sum>
PDCONV_HOST_DEVICE void differentiate_logits(const Fold& fold, const Sum* grad_shares,
                                             const Vector& grad_logits) {
  Sum expected = 0;
  for (int b = 0; b < fold.branches; ++b) expected += share_of<R>(fold, b) * grad_shares[b];
  for (int b = 0; b < fold.branches; ++b) {
    grad_logits.at<R>(b) = static_cast<R>(share_of<R>(fold, b) * (grad_shares[b] - expected));
  }
}

}  // namespace pdconv
