// The depthwise kernels for any stencil and dtype. They read each tap from global memory.
#include "cuda/general_worker.cuh"

namespace pdconv::cuda {
namespace {

// How many taps' gradients a thread sums at once.
constexpr int kTapsAtOnce = 8;
// On a multiprocessor. Left to choose, the assembler spills to fit one block more.
constexpr int kLeastBlocks = 2;

// Writes the output or, ahead of the moments' backward, the gradient of each branch's output.
template <class Number>
__global__ void __launch_bounds__(kBlockThreads, kLeastBlocks)
    general_forward(const __grid_constant__ Job job, const __grid_constant__ Shares shares) {
  const Worker<Number> worker(job, shares);
  if (!worker.active) return;
  const int branch = worker.task;
  Number gain = 1;
  Number mean = 0;
  Number base = job.bias ? worker.parameter(job.bias, 0) : 0;
  if (job.moments) {
    mean = worker.parameter(job.moments, branch);
    base = worker.parameter(job.grad_moments, branch) / positions(job.y);
    gain = 2 * worker.parameter(job.grad_moments, job.branches + branch) / positions(job.y);
  }
  worker.for_each_position(job.y, [&](const Position& p) {
    worker.write(job.y, worker.in_branch(branch, p),
                 gain * (worker.output(p, branch) - mean) + base);
  });
}

template <class Number>
__global__ void __launch_bounds__(kBlockThreads, kLeastBlocks)
    general_moments(const __grid_constant__ Job job, const __grid_constant__ Shares shares,
                    Spread<Number>* partials) {
  const Worker<Number> worker(job, shares);
  Spread<Number> spread[1] = {};
  worker.for_each_position(
      job.y, [&](const Position& p) { spread[0] += {1, worker.output(p, worker.task), 0}; });
  sum_over_team(worker.team, spread);
  if (worker.active && worker.team.rank == 0) {
    const Index row = worker.part * job.branches + worker.task;
    partials[row * job.channels() + worker.channel] = spread[0];
  }
}

// The last task is the input's gradient. Each of the others takes some of one branch's taps.
template <class Number>
__global__ void __launch_bounds__(kBlockThreads, kLeastBlocks)
    general_backward(const __grid_constant__ Job job, const __grid_constant__ Shares shares,
                     Number* partials) {
  const Worker<Number> worker(job, shares);
  const int branch = worker.task % job.branches;
  const int first_tap = worker.task / job.branches * kTapsAtOnce;
  int first_sum = branch * job.stencil.count + first_tap;
  int count = min(kTapsAtOnce, job.stencil.count - first_tap);
  Number sums[kTapsAtOnce] = {};
  if (worker.task == shares.tasks - 1) {
    first_sum = job.weight_sums();
    count = kExtraSums;
    worker.for_each_position(job.x, [&](const Position& p) {
      Number gradient = 0;
#pragma unroll 1
      for (int b = 0; b < job.branches; ++b) gradient += worker.gathered(p, b);
      sums[kScaleSum] += gradient * worker.read(job.x, p);
      sums[kShiftSum] += gradient;
      const Number carried = job.carry ? worker.read(job.carry, p) : 0;
      if (job.grad_x) worker.write(job.grad_x, p, gradient * worker.scale + carried);
    });
    worker.for_each_position(job.y,
                             [&](const Position& p) { sums[kBiasSum] += worker.read(job.y, p); });
  } else {
    worker.for_each_position(job.y, [&](const Position& p) {
      const Number gradient = worker.read(job.y, worker.in_branch(branch, p));
      const Surroundings window = worker.window(p);
      worker.typed(job.x, [&](auto* x) {
#pragma unroll
        for (int i = 0; i < kTapsAtOnce; ++i) {
          sums[i] += gradient * worker.tapped(x, window, first_tap + min(i, count - 1));
        }
      });
    });
  }
  sum_over_team(worker.team, sums);
  if (!worker.active || worker.team.rank != 0) return;
  const Index row = worker.part * (job.weight_sums() + kExtraSums) + first_sum;
#pragma unroll
  for (int i = 0; i < kTapsAtOnce; ++i) {
    if (i < count) partials[(row + i) * job.channels() + worker.channel] = sums[i];
  }
}

// Room for the gradients of all branches' outputs, in the input's layout and the weights' dtype.
template <class Number>
View branch_gradients(const Context& context, const Job& job) {
  constexpr Axis kPlanar[] = {kColumn, kRow, kTime, kChannel, kBatch};
  constexpr Axis kInterleaved[] = {kChannel, kColumn, kRow, kTime, kBatch};
  View view = job.y;
  Index count = 1;
  for (const Axis axis : channels_are_adjacent(job.x) ? kInterleaved : kPlanar) {
    view.stride[axis] = count;
    count *= view.size[axis];
  }
  view.dtype = job.weight.dtype;
  view.data = context.scratch<Number>(count * job.branches);
  return view;
}

template <class Number>
Partials run(const Context& context, Job job) {
  if (job.pass == Pass::kMoments) {
    const Shares shares(context, job, job.branches);
    auto* partials = context.scratch<Spread<Number>>(shares.parts * job.branches * job.channels());
    launch(context, general_moments<Number>, shares.blocks(), kBlockThreads,
           kTeamSumBytes<Spread<Number>, 1>, job, shares, partials);
    return {partials, shares.parts};
  }
  if (job.pass == Pass::kMomentsBackward) job.y = branch_gradients<Number>(context, job);
  if (job.pass != Pass::kBackward) {
    const Shares shares(context, job, job.branches);
    launch(context, general_forward<Number>, shares.blocks(), kBlockThreads, 0, job, shares);
  }
  if (job.pass == Pass::kForward) return {};
  const Shares shares(context, job, job.branches * ceil_div(job.stencil.count, kTapsAtOnce) + 1);
  const Index entries = (job.weight_sums() + kExtraSums) * job.channels();
  Number* partials = context.scratch<Number>(shares.parts * entries);
  launch(context, general_backward<Number>, shares.blocks(), kBlockThreads,
         kTeamSumBytes<Number, kTapsAtOnce>, job, shares, partials);
  return {partials, shares.parts};
}

}  // namespace

Partials run_general(const Context& context, const Job& job) {
  return job.x.dtype == DType::kFloat64 ? run<double>(context, job) : run<float>(context, job);
}

}  // namespace pdconv::cuda
