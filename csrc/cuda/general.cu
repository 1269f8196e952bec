// The depthwise kernels for any stencil and dtype. They read each tap from global memory.
#include "cuda/numbers.cuh"
#include "cuda/sums.cuh"

namespace pdconv::cuda {
namespace {

// How many taps' gradients a thread sums at once.
constexpr int kTapGroup = 8;

struct Position {
  Index n, t, y, x;
};

// A block takes `lanes` channels, one of the pass's tasks, and one part of the positions.
struct Shares {
  int lanes, tasks;
  Index groups, parts;

  Shares(const Context& context, const Job& job, int task_count) : tasks(task_count) {
    lanes = channels_are_adjacent(job.x) ? even_share(job.channels(), kWarp, 1) : 1;
    groups = ceil_div(job.channels(), lanes);
    parts = std::min(ceil_div(positions(job.y), kBlockThreads / lanes),
                     ceil_div(16 * context.multiprocessors, groups * tasks));
  }

  Index blocks() const { return groups * tasks * parts; }
};

// One thread's channel and share of the positions.
template <class Number>
struct Worker {
  const Job& job;
  Team team;
  Index channel, part, parts;
  int task;
  bool active;
  Number scale = 1, shift = 0;

  __device__ __forceinline__ Worker(const Job& job, const Shares& shares) : job(job) {
    const int thread = threadIdx.x;
    const unsigned groups = shares.groups, turn = blockIdx.x / groups;
    team = {thread % shares.lanes, shares.lanes, thread / shares.lanes,
            kBlockThreads / shares.lanes};
    channel = Index{blockIdx.x % groups} * shares.lanes + team.index;
    task = turn % shares.tasks;
    part = turn / shares.tasks;
    parts = shares.parts;
    active = channel < job.channels() && team.rank < team.size;
    if (active && job.affine) {
      scale = parameter(job.affine, 0);
      shift = parameter(job.affine, 1);
    }
  }

  __device__ __forceinline__ Number parameter(const View& view, int row) const {
    return static_cast<const Number*>(view.data)[row * job.channels() + channel];
  }

  __device__ __forceinline__ Number weight(int branch, int tap) const {
    const Index row = branch * job.channels() + channel;
    return static_cast<const Number*>(job.weight.data)[row * job.stencil.count + tap];
  }

  // The kernels are too many to compile for each 16-bit type as well.
  __device__ __forceinline__ Number read(const View& view, const Position& p) const {
    const Index offset = offset_of(view, p);
    if (std::is_same_v<Number, double> || view.dtype == DType::kFloat32) {
      return static_cast<const Number*>(view.data)[offset];
    }
    return widen_bits(static_cast<const uint16_t*>(view.data)[offset], view.dtype);
  }

  __device__ __forceinline__ void write(const View& view, const Position& p, Number value) const {
    const Index offset = offset_of(view, p);
    if (std::is_same_v<Number, double> || view.dtype == DType::kFloat32) {
      static_cast<Number*>(view.data)[offset] = value;
    } else {
      static_cast<uint16_t*>(view.data)[offset] = narrow_bits(value, view.dtype);
    }
  }

  __device__ __forceinline__ Index offset_of(const View& view, const Position& p) const {
    return p.n * view.stride[kBatch] + channel * view.stride[kChannel] + p.t * view.stride[kTime] +
           p.y * view.stride[kRow] + p.x * view.stride[kColumn];
  }

  // `job.y` holds one branch's batch after another.
  __device__ __forceinline__ Position in_branch(int branch, Position p) const {
    p.n += branch * job.x.size[kBatch];
    return p;
  }

  template <class Body>
  __device__ __forceinline__ void for_each_position(const View& view, Body body) const {
    const Index count = active ? positions(view) : 0;
#pragma unroll 1
    for (Index i = part * team.size + team.rank; i < count; i += parts * team.size) {
      const Index row = i / view.size[kColumn], frame = row / view.size[kRow];
      const Index n = frame / view.size[kTime];
      body(Position{n, frame - n * view.size[kTime], row - frame * view.size[kRow],
                    i - row * view.size[kColumn]});
    }
  }

  // What the output at `p` sees through a tap.
  __device__ __forceinline__ Number tapped(Position p, int tap) const {
    const Stencil& stencil = job.stencil;
    const Index* size = job.x.size;
    p.t += stencil.taps[tap].t;
    p.y = p.y * stencil.stride_y + stencil.taps[tap].y;
    p.x = p.x * stencil.stride_x + stencil.taps[tap].x;
    if (stencil.replicate_time) p.t = min(max(p.t, Index{0}), size[kTime] - 1);
    const bool inside = p.t >= 0 && p.t < size[kTime] && p.y >= 0 && p.y < size[kRow] && p.x >= 0 &&
                        p.x < size[kColumn];
    return inside ? read(job.x, p) * scale + shift : 0;
  }

  __device__ __forceinline__ Number output(const Position& p, int branch) const {
    Number sum = 0;
#pragma unroll 1
    for (int tap = 0; tap < job.stencil.count; ++tap) {
      if (job.reads(branch, tap)) sum += weight(branch, tap) * tapped(p, tap);
    }
    return sum;
  }

  // The gradient that reaches the input at `p` from every output that reads it.
  __device__ __forceinline__ Number gathered(const Position& p) const {
    const Stencil& stencil = job.stencil;
    const Index frames = job.y.size[kTime];
    Number sum = 0;
#pragma unroll 1
    for (int tap = 0; tap < stencil.count; ++tap) {
      const Tap offset = stencil.taps[tap];
      const Index y = undo_stride(p.y - offset.y, stencil.stride_y);
      const Index x = undo_stride(p.x - offset.x, stencil.stride_x);
      if (y < 0 || y >= job.y.size[kRow] || x < 0 || x >= job.y.size[kColumn]) continue;
      Index first = max(p.t - offset.t, Index{0}), last = min(p.t - offset.t, frames - 1);
      if (stencil.replicate_time && p.t == 0) first = 0;
      if (stencil.replicate_time && p.t == job.x.size[kTime] - 1) last = frames - 1;
#pragma unroll 1
      for (int branch = 0; branch < job.branches; ++branch) {
        if (!job.reads(branch, tap)) continue;
#pragma unroll 1
        for (Index t = first; t <= last; ++t) {
          sum += weight(branch, tap) * read(job.y, in_branch(branch, {p.n, t, y, x}));
        }
      }
    }
    return sum;
  }

  static __device__ __forceinline__ Index undo_stride(Index position, int stride) {
    if (stride == 1) return position;
    const Index output = position / stride;
    return output * stride == position ? output : -1;
  }
};

// Writes the output or, ahead of the moments' backward, the gradient of each branch's output.
template <class Number>
__global__ void __launch_bounds__(kBlockThreads)
    general_forward(const __grid_constant__ Job job, Shares shares) {
  const Worker<Number> worker(job, shares);
  if (!worker.active) return;
  const int branch = worker.task;
  Number gain = 1, mean = 0, base = job.bias ? worker.parameter(job.bias, 0) : 0;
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
__global__ void __launch_bounds__(kBlockThreads)
    general_moments(const __grid_constant__ Job job, Shares shares, Spread<Number>* partials) {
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

// The last task is the input's gradient. Each of the others is a group of one branch's taps.
template <class Number>
__global__ void __launch_bounds__(kBlockThreads)
    general_backward(const __grid_constant__ Job job, Shares shares, Number* partials) {
  const Worker<Number> worker(job, shares);
  const int branch = worker.task % job.branches, first_tap = worker.task / job.branches * kTapGroup;
  int first_sum = branch * job.stencil.count + first_tap;
  int count = min(kTapGroup, job.stencil.count - first_tap);
  Number sums[kTapGroup] = {};
  if (worker.task == shares.tasks - 1) {
    first_sum = job.weight_sums();
    count = kExtraSums;
    worker.for_each_position(job.x, [&](const Position& p) {
      const Number gradient = worker.gathered(p);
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
#pragma unroll
      for (int i = 0; i < kTapGroup; ++i) {
        if (i < count) sums[i] += gradient * worker.tapped(p, first_tap + i);
      }
    });
  }
  sum_over_team(worker.team, sums);
  if (!worker.active || worker.team.rank != 0) return;
  const Index row = worker.part * (job.weight_sums() + kExtraSums) + first_sum;
#pragma unroll
  for (int i = 0; i < kTapGroup; ++i) {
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
  const Shares shares(context, job, job.branches * ceil_div(job.stencil.count, kTapGroup) + 1);
  const Index entries = (job.weight_sums() + kExtraSums) * job.channels();
  Number* partials = context.scratch<Number>(shares.parts * entries);
  launch(context, general_backward<Number>, shares.blocks(), kBlockThreads,
         kTeamSumBytes<Number, kTapGroup>, job, shares, partials);
  return {partials, shares.parts};
}

}  // namespace

Partials run_general(const Context& context, const Job& job) {
  return job.x.dtype == DType::kFloat64 ? run<double>(context, job) : run<float>(context, job);
}

}  // namespace pdconv::cuda
