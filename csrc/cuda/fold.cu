// The fold. It moves little memory, so what counts is that it takes few launches.
#include "cuda/kernels.h"
#include "cuda/sums.cuh"
#include "fold.h"

namespace pdconv::cuda {
namespace {

// A thread for each tap of each row. That of a channel's first tap also finishes the channel: the
// running statistics that it moves are read by no other, as their norm uses the batch's.
template <class R>
__global__ void fold_forward_kernel(const __grid_constant__ Fold fold, bool apart, Vector out,
                                    Vector out_bias, Vector used) {
  const int taps = fold.taps();
  const Index per_output = fold.inputs() * taps;
  const Index count = fold.outputs * per_output;
  const Index step = Index{gridDim.x} * blockDim.x;
  for (Index item = Index{blockIdx.x} * blockDim.x + threadIdx.x; item < count; item += step) {
    const Index output = item / per_output;
    const Index input = item % per_output / taps;
    const R* column = fold.matrix.at<R>() + item % taps;
    R total = 0;
    for (int b = 0; b < fold.branches; ++b) {
      const BranchWeights& weights = fold.weights[b];
      R sum = 0;
      for (int j = 0; j < weights.count; ++j, column += taps) {
        sum += weights.value<R>(output, input, j) * *column;
      }
      if (apart) out.at<R>(b * count + item) = sum;
      total += sum * (share_of<R>(fold, b) * ChannelNorm<R>(fold, b, output).scale);
    }
    if (!apart) out.at<R>(item) = total;
    if (fold.has_norms && item % per_output == 0) {
      finish_channel<R>(fold, output, [&](int b) { return share_of<R>(fold, b); }, out_bias, used);
    }
  }
}

// A team of threads for each output. It leaves its part of the shares' gradients in `grad_shares`.
template <class R>
__global__ void __launch_bounds__(kBlockThreads)
    fold_backward_kernel(const __grid_constant__ Fold fold, bool apart, Vector used, Vector grad,
                         Vector grad_out_bias, const __grid_constant__ FoldGradients grads,
                         int team_size, R* grad_shares) {
  const int thread = threadIdx.x;
  const Team team{thread / team_size, kBlockThreads / team_size, thread % team_size, team_size};
  const Index output = Index{blockIdx.x} * team.teams + team.index;
  const bool is_inside = output < fold.outputs;
  const int taps = fold.taps();
  const R* matrix = fold.matrix.at<R>();
  for (int b = 0; b < fold.branches; ++b) {
    const BranchWeights& weights = fold.weights[b];
    const BranchWeights& wanted = grads.weights[b];
    const ChannelNorm<R> norm(fold, b, is_inside ? output : 0, used);
    const R share = share_of<R>(fold, b);
    const Index first_row = ((apart ? b : 0) * fold.outputs + output) * fold.inputs();
    R grad_factor[1] = {};
    const Index count = is_inside ? fold.inputs() * weights.count : 0;
    for (Index item = team.rank; item < count; item += team.size) {
      const Index input = item / weights.count;
      const int j = static_cast<int>(item % weights.count);
      const R* row = &grad.at<R>((first_row + input) * taps);
      R sum = 0;
      for (int tap = 0; tap < taps; ++tap) sum += row[tap] * matrix[j * taps + tap];
      grad_factor[0] += sum * weights.value<R>(output, input, j);
      if (wanted) wanted.row<R>(output, input)[j * wanted.stride] = sum * (share * norm.scale);
    }
    matrix += weights.count * taps;
    if (!fold.has_norms && !grad_shares) continue;
    sum_over_team(team, grad_factor);
    if (!is_inside || team.rank != 0) continue;
    const R grad_share = differentiate_channel(fold, b, output, norm, share, grad_factor[0],
                                               grad_out_bias.at_or(output, R{0}), grads);
    if (grad_shares) grad_shares[b * fold.outputs + output] = grad_share;
  }
}

// One warp, which adds up the outputs' parts in a fixed order.
template <class R>
__global__ void fold_logits_kernel(const __grid_constant__ Fold fold, const R* grad_shares,
                                   Vector grad_logits) {
  R* totals = static_cast<R*>(dynamic_shared());
  for (int b = 0; b < fold.branches; ++b) {
    R sum = 0;
    for (Index output = threadIdx.x; output < fold.outputs; output += kWarp) {
      sum += grad_shares[b * fold.outputs + output];
    }
    for (int flip = kWarp / 2; flip > 0; flip /= 2) sum += __shfl_xor_sync(kAllLanes, sum, flip);
    if (threadIdx.x == 0) totals[b] = sum;
  }
  if (threadIdx.x == 0) differentiate_logits<R>(fold, totals, grad_logits);
}

template <class Body>
void with_real_type(DType dtype, Body&& body) {
  dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

}  // namespace

void fold_forward(const Context& context, const Fold& fold, bool apart, const Vector& out,
                  const Vector& out_bias, const Vector& used) {
  constexpr int kThreads = 128;
  const Index blocks = blocks_for(context, fold.outputs * fold.inputs() * fold.taps(), kThreads);
  with_real_type(fold.matrix.dtype, [&](auto real) {
    launch(context, fold_forward_kernel<decltype(real)>, blocks, kThreads, 0, fold, apart, out,
           out_bias, used);
  });
}

void fold_backward(const Context& context, const Fold& fold, bool apart, const Vector& used,
                   const Vector& grad, const Vector& grad_out_bias, const FoldGradients& grads) {
  int team_size = 1;
  while (team_size < kBlockThreads && 2 * team_size <= fold.inputs() * fold.weights[0].count) {
    team_size *= 2;
  }
  with_real_type(fold.matrix.dtype, [&](auto real) {
    using R = decltype(real);
    R* grad_shares = grads.logits ? context.scratch<R>(fold.branches * fold.outputs) : nullptr;
    launch(context, fold_backward_kernel<R>, ceil_div(fold.outputs, kBlockThreads / team_size),
           kBlockThreads, kTeamSumBytes<R, 1>, fold, apart, used, grad, grad_out_bias, grads,
           team_size, grad_shares);
    if (!grad_shares) return;
    launch(context, fold_logits_kernel<R>, 1, kWarp, kMaxBranches * sizeof(R), fold,
           static_cast<const R*>(grad_shares), grads.logits);
  });
}

}  // namespace pdconv::cuda
