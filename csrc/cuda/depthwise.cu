// The depthwise entry points: one kernel over the activations, and one that adds its partial sums.
#include "cuda/kernels.h"
#include "cuda/sums.cuh"

namespace pdconv::cuda {
namespace {

// A block adds up this many neighbouring entries, which fill a 32-byte sector.
constexpr int kEntries = 8;

// Returns the thread's entry with its total, or -1 in the threads that only helped.
template <class Sum>
__device__ __forceinline__ Index add_parts(const Partials& partials, Index entries,
                                           Sum (&total)[1]) {
  const int thread = threadIdx.x;
  const Team team{thread % kEntries, kEntries, thread / kEntries, kBlockThreads / kEntries};
  const Index entry = Index{blockIdx.x} * kEntries + team.index;
  if (entry < entries) {
#pragma unroll 4
    for (Index part = team.rank; part < partials.parts; part += team.size) {
      total[0] += static_cast<const Sum*>(partials.data)[part * entries + entry];
    }
  }
  sum_over_team(team, total);
  return team.rank == 0 && entry < entries ? entry : -1;
}

template <class Number>
__global__ void __launch_bounds__(kBlockThreads)
    finish_gradients(const __grid_constant__ Job job, Partials partials, void* grad_weight,
                     void* grad_bias, void* grad_affine) {
  Number total[1] = {};
  const Index channels = job.channels();
  const Index entry = add_parts(partials, (job.weight_sums() + kExtraSums) * channels, total);
  if (entry < 0) return;
  const Index channel = entry % channels;
  const int sum = entry / channels;
  const int extra = sum - job.weight_sums();
  const int taps = job.stencil.count;
  const auto write = [&](void* gradient, Index index, Number value) {
    if (gradient) static_cast<Number*>(gradient)[index] = value;
  };
  if (extra < 0) {
    const int branch = sum / taps;
    const int tap = sum % taps;
    write(grad_weight, (branch * channels + channel) * taps + tap,
          job.reads(branch, tap) ? total[0] : 0);
  } else if (extra == kBiasSum) {
    write(grad_bias, channel, total[0]);
  } else {
    write(grad_affine, (extra - kScaleSum) * channels + channel, total[0]);
  }
}

template <class Number>
__global__ void __launch_bounds__(kBlockThreads)
    finish_moments(Partials partials, Index entries, void* moments) {
  Spread<Number> total[1] = {};
  const Index entry = add_parts(partials, entries, total);
  if (entry < 0) return;
  static_cast<Number*>(moments)[entry] = total[0].mean;
  static_cast<Number*>(moments)[entries + entry] = total[0].squares / total[0].count;
}

Job job_for(Pass pass, const Stencil& stencil, const View& x, const View& weight,
            const View& affine) {
  Job job{pass, stencil};
  job.x = x;
  job.weight = weight;
  job.affine = affine;
  if (pass == Pass::kMoments || pass == Pass::kMomentsBackward) job.branches = weight.size[0];
  job.y = {nullptr,
           x.dtype,
           {x.size[kBatch], x.size[kChannel], stencil.output_frames(x), stencil.output_rows(x),
            stencil.output_columns(x)}};
  return job;
}

Partials run(const Context& context, const Job& job) {
  const std::optional<Partials> partials = run_tiled(context, job);
  return partials ? *partials : run_general(context, job);
}

void run_backward(const Context& context, Job& job, const View& carry, const View& grad_x,
                  const View& grad_weight, const View& grad_bias, const View& grad_affine) {
  if (grad_x) job.carry = carry;
  job.grad_x = grad_x;
  const Partials partials = run(context, job);
  if (!grad_weight && !grad_bias && !grad_affine) return;
  const bool wide = job.x.dtype == DType::kFloat64;
  launch(context, wide ? finish_gradients<double> : finish_gradients<float>,
         ceil_div((job.weight_sums() + kExtraSums) * job.channels(), kEntries), kBlockThreads,
         kTeamSumBytes<double, 1>, job, partials, grad_weight.data, grad_bias.data,
         grad_affine.data);
}

}  // namespace

void depthwise_forward(const Context& context, const Stencil& stencil, const View& x,
                       const View& weight, const View& bias, const View& out) {
  Job job = job_for(Pass::kForward, stencil, x, weight, {});
  job.bias = bias;
  job.y = out;
  run(context, job);
}

void depthwise_backward(const Context& context, const Stencil& stencil, const View& grad,
                        const View& x, const View& weight, const View& affine, const View& carry,
                        const View& grad_x, const View& grad_weight, const View& grad_bias,
                        const View& grad_affine) {
  Job job = job_for(Pass::kBackward, stencil, x, weight, affine);
  job.y = grad;
  run_backward(context, job, carry, grad_x, grad_weight, grad_bias, grad_affine);
}

void moments_forward(const Context& context, const Stencil& stencil, const View& x,
                     const View& weight, const View& affine, const View& moments) {
  const Job job = job_for(Pass::kMoments, stencil, x, weight, affine);
  const Partials partials = run(context, job);
  const Index entries = job.branches * job.channels();
  launch(context, x.dtype == DType::kFloat64 ? finish_moments<double> : finish_moments<float>,
         ceil_div(entries, kEntries), kBlockThreads, kTeamSumBytes<Spread<double>, 1>, partials,
         entries, moments.data);
}

void moments_backward(const Context& context, const Stencil& stencil, const View& grad,
                      const View& moments, const View& x, const View& weight, const View& affine,
                      const View& carry, const View& grad_x, const View& grad_weight,
                      const View& grad_affine) {
  Job job = job_for(Pass::kMomentsBackward, stencil, x, weight, affine);
  job.moments = moments;
  job.grad_moments = grad;
  run_backward(context, job, carry, grad_x, grad_weight, {}, grad_affine);
}

}  // namespace pdconv::cuda
