// One thread's share of the general depthwise kernels, and its reads around a position.
#pragma once

#include "cuda/numbers.cuh"
#include "cuda/sums.cuh"

namespace pdconv::cuda {

struct Position {
  Index n, t, y, x;
};

// The steps from a position that stay inside an axis. Taps are short, so 32 bits hold all that
// matter.
struct Reach {
  static constexpr Index kFar = Index{1} << 29;
  int first;
  unsigned count;

  __device__ __forceinline__ Reach(Index position, Index size)
      : first(bounded(-position)), count(bounded(size - position) - first) {}

  static __device__ __forceinline__ int bounded(Index step) { return min(max(step, -kFar), +kFar); }
  __device__ __forceinline__ int last() const { return first + static_cast<int>(count) - 1; }
  __device__ __forceinline__ bool has(int step) const { return unsigned(step - first) < count; }
};

// A position in a view, and what lies around it.
struct Surroundings {
  Index centre;
  Reach t, y, x;
};

PDCONV_HOST_DEVICE Index offset_by(const View& view, const Tap& step) {
  return step.t * view.stride[kTime] + step.y * view.stride[kRow] + step.x * view.stride[kColumn];
}

// A block takes `lanes` channels, one of the pass's tasks, and one part of the positions.
struct Shares {
  int lanes, tasks;
  Index bundles, parts;
  Index tap_offsets[kMaxTaps];  // in the input

  Shares(const Context& context, const Job& job, int task_count) : tasks(task_count) {
    lanes = channels_are_adjacent(job.x) ? even_share(job.channels(), kWarp, 1) : 1;
    bundles = ceil_div(job.channels(), lanes);
    parts = std::min(ceil_div(positions(job.y), kBlockThreads / lanes),
                     ceil_div(16 * context.multiprocessors, bundles * tasks));
    for (int k = 0; k < job.stencil.count; ++k) {
      tap_offsets[k] = offset_by(job.x, job.stencil.taps[k]);
    }
  }

  Index blocks() const { return bundles * tasks * parts; }
};

// One thread's channel and share of the positions.
template <class Number>
struct Worker {
  const Job& job;
  const Index* tap_offsets;
  Team team;
  Index channel, part, parts;
  int task;
  bool active;
  Number scale = 1;
  Number shift = 0;

  __device__ __forceinline__ Worker(const Job& job, const Shares& shares)
      : job(job), tap_offsets(shares.tap_offsets) {
    const int thread = threadIdx.x;
    const unsigned bundles = shares.bundles;
    const unsigned turn = blockIdx.x / bundles;
    team = {thread % shares.lanes, shares.lanes, thread / shares.lanes,
            kBlockThreads / shares.lanes};
    channel = Index{blockIdx.x % bundles} * shares.lanes + team.index;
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

  __device__ __forceinline__ const Number* weights(int branch) const {
    const Index row = branch * job.channels() + channel;
    return static_cast<const Number*>(job.weight.data) + row * job.stencil.count;
  }

  // Calls `body(the view's elements)`. The kernels are too many to compile for each 16-bit type.
  template <class Body>
  static __device__ __forceinline__ auto typed(const View& view, Body body) {
    if constexpr (std::is_same_v<Number, float>) {
      if (view.dtype == DType::kFloat16) return body(static_cast<__half*>(view.data));
      if (view.dtype == DType::kBFloat16) return body(static_cast<__nv_bfloat16*>(view.data));
    }
    return body(static_cast<Number*>(view.data));
  }

  __device__ __forceinline__ Number read(const View& view, const Position& p) const {
    const Index offset = offset_of(view, p);
    return typed(view, [&](auto* data) { return widen(data[offset]); });
  }

  __device__ __forceinline__ void write(const View& view, const Position& p, Number value) const {
    const Index offset = offset_of(view, p);
    typed(view, [&](auto* data) { store<1>(data + offset, {value}); });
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
      const Index row = i / view.size[kColumn];
      const Index frame = row / view.size[kRow];
      const Index n = frame / view.size[kTime];
      body(Position{n, frame - n * view.size[kTime], row - frame * view.size[kRow],
                    i - row * view.size[kColumn]});
    }
  }

  __device__ __forceinline__ Surroundings around(const View& view, const Position& p) const {
    return {offset_of(view, p),
            {p.t, view.size[kTime]},
            {p.y, view.size[kRow]},
            {p.x, view.size[kColumn]}};
  }

  // The part of the input that the output at `p` reads.
  __device__ __forceinline__ Surroundings window(const Position& p) const {
    return around(job.x, {p.n, p.t, p.y * job.stencil.stride_y, p.x * job.stencil.stride_x});
  }

  // What a window shows through a tap. It has no branch, so that several loads can be in flight.
  template <class T>
  __device__ __forceinline__ Number tapped(const T* x, const Surroundings& window, int tap) const {
    const Tap step = job.stencil.taps[tap];
    const int nearest = min(max(step.t, window.t.first), window.t.last());
    const bool inside = (job.stencil.replicate_time | (nearest == step.t)) & window.y.has(step.y) &
                        window.x.has(step.x);
    const Index offset =
        window.centre + tap_offsets[tap] + (nearest - step.t) * job.x.stride[kTime];
    const T value = inside ? x[offset] : T{};
    return widen(value) * scale + (inside ? shift : 0);
  }

  __device__ __forceinline__ Number output(const Position& p, int branch) const {
    const Surroundings seen = window(p);
    const Number* factors = weights(branch);
    Number sum = 0;
    typed(job.x, [&](auto* x) {
#pragma unroll 3
      for (int tap = 0; tap < job.stencil.count; ++tap) {
        const Number factor = factors[tap];
        const Number value = tapped(x, seen, tap);
        if (job.reads(branch, tap)) sum += factor * value;
      }
    });
    return sum;
  }

  // The gradient that reaches the input at `p` from every output of a branch that reads it.
  __device__ __forceinline__ Number gathered(const Position& p, int branch) const {
    const Stencil& stencil = job.stencil;
    const Position near{p.n, p.t, p.y / stencil.stride_y, p.x / stencil.stride_x};
    const int past_y = p.y - near.y * stencil.stride_y;
    const int past_x = p.x - near.x * stencil.stride_x;
    const Surroundings outputs = around(job.y, in_branch(branch, near));
    const bool strided = stencil.stride_y > 1 || stencil.stride_x > 1;
    // The first and last frames also stand in for those beyond them.
    const bool is_first = stencil.replicate_time && p.t == 0;
    const bool is_last = stencil.replicate_time && p.t == job.x.size[kTime] - 1;
    const Number* factors = weights(branch);
    Number sum = 0;
#pragma unroll 1
    for (int tap = 0; tap < stencil.count; ++tap) {
      const Tap back = stencil.taps[tap];
      Tap step{-back.t, past_y - back.y, past_x - back.x};
      if (strided) {
        if (step.y % stencil.stride_y || step.x % stencil.stride_x) continue;
        step.y /= stencil.stride_y;
        step.x /= stencil.stride_x;
      }
      if (!(job.reads(branch, tap) & outputs.y.has(step.y) & outputs.x.has(step.x))) continue;
      const int last = is_last ? outputs.t.last() : min(step.t, outputs.t.last());
#pragma unroll 1
      for (step.t = is_first ? outputs.t.first : max(step.t, outputs.t.first); step.t <= last;
           ++step.t) {
        const Index offset = outputs.centre + offset_by(job.y, step);
        sum += factors[tap] * typed(job.y, [&](auto* y) { return widen(y[offset]); });
      }
    }
    return sum;
  }
};

}  // namespace pdconv::cuda
