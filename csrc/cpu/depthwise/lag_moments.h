// The statistics of several branches and their gradient, with no branch computed inside the image.
//
// Let the outputs run on past the edges, as far as a tap still reads the zero-padded input u. Then
// every pair of taps sees the same sum D of squared differences over its lag, and a branch z with
// weights w of sum s has
//
//   the sum of z^2 = s^2 * (the sum of u^2) - the sum over pairs of taps of w * w' * D.
//
// Its gradient is one symmetric stencil for all branches. The outputs that were added form a rim,
// whose share is computed branch by branch and taken away. Differences, unlike covariances, lose no
// digits to a large mean or a smooth image.
#pragma once

#include "cpu/depthwise/gradients.h"
#include "cpu/depthwise/lags.h"
#include "cpu/depthwise/parameters.h"

namespace pdconv::cpu {

template <class R>
void lag_moments_forward(int threads, const Lags& lags, const View& x,
                         const DepthwiseParameters<R>& parameters, const View& result);

// `grad` is the statistics'. It gives branch b's output z the gradient
// line.row(2 * b) * z + line.row(2 * b + 1).
template <class R>
void lag_moments_backward(int threads, const Lags& lags, const DepthwiseParameters<R>& parameters,
                          const View& grad, const Matrices<R>& line,
                          const BackwardTensors& tensors);

}  // namespace pdconv::cpu
