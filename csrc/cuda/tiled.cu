// The depthwise kernels for the common footprints, on tiles in shared memory.
#include "cuda/tile_plan.cuh"
#include "cuda/tile_worker.cuh"

namespace pdconv::cuda {
namespace {

// How many blocks a multiprocessor should hold, given the floats that a thread keeps throughout.
template <class Footprint>
constexpr int resident_blocks(Pass pass) {
  const int slots = Footprint::kSlots;
  const int branches = Footprint::kBranches * Footprint::Core::kSlots;
  const int kept = pass == Pass::kForward    ? slots
                   : pass == Pass::kBackward ? 2 * slots
                   : pass == Pass::kMoments  ? branches
                                             : branches + slots;
  return kept <= 9 ? 4 : kept <= 30 ? 3 : kept <= 90 ? 2 : 1;
}

template <class Footprint>
__global__ void __launch_bounds__(kBlockThreads, resident_blocks<Footprint>(Pass::kForward))
    tiled_forward(const __grid_constant__ Plan plan) {
  TileWorker<Pass::kForward, Footprint::kReach> worker(plan);
  float weights[Footprint::kSlots];
  worker.load_weights(0, weights);
  const float bias = plan.bias ? worker.parameter(plan.bias, 0) : 0;
  worker.for_each_tile([&] {
    worker.for_each_strip([&](int row) {
      float sums[kStrip] = {};
      Window<Footprint>(worker.x(row), worker.kXPitch, plan.x.column_step).filter(weights, sums);
#pragma unroll
      for (int i = 0; i < kStrip; ++i) *worker.y(row + i) = sums[i] + bias;
    });
    __syncthreads();
    store_tile(plan, worker.tile);
  });
}

// Leaves the block's sums for one branch, and for the first also the extra ones, in the partials.
template <class Worker, int N>
__device__ __forceinline__ void publish(const Worker& worker, int branch,
                                        const float (&weight_sums)[N],
                                        const float (&extra_sums)[kExtraSums]) {
  const Plan& plan = worker.plan;
  float sums[N + kExtraSums];
#pragma unroll
  for (int k = 0; k < N; ++k) sums[k] = weight_sums[k];
#pragma unroll
  for (int k = 0; k < kExtraSums; ++k) sums[N + k] = extra_sums[k];
  if (!worker.total(sums)) return;
  const int first_extra = plan.branches * plan.taps;
  float* partials =
      static_cast<float*>(plan.partials) + worker.entry(worker.part() * (first_extra + kExtraSums));
#pragma unroll
  for (int k = 0; k < N; ++k) {
    if (plan.tap[k] >= 0)
      partials[Index{branch * plan.taps + plan.tap[k]} * plan.channels] = sums[k];
  }
#pragma unroll
  for (int k = 0; k < kExtraSums; ++k) {
    if (branch == 0) partials[Index{first_extra + k} * plan.channels] = sums[N + k];
  }
}

template <class Footprint>
__global__ void __launch_bounds__(kBlockThreads, resident_blocks<Footprint>(Pass::kBackward))
    tiled_backward(const __grid_constant__ Plan plan) {
  TileWorker<Pass::kBackward, Footprint::kReach> worker(plan);
  float weights[Footprint::kSlots];
  float weight_sums[Footprint::kSlots] = {};
  float extra_sums[kExtraSums] = {};
  worker.load_weights(0, weights);
  worker.for_each_tile([&] {
    worker.template backpropagate<Footprint>(weights, plan.has_carry, weight_sums, extra_sums);
    __syncthreads();
    if (plan.result.data) store_tile(plan, worker.tile);
    __syncthreads();
  });
  publish(worker, 0, weight_sums, extra_sums);
}

template <class Footprint>
__global__ void __launch_bounds__(kBlockThreads, resident_blocks<Footprint>(Pass::kMoments))
    tiled_moments(const __grid_constant__ Plan plan) {
  constexpr int kBranches = Footprint::kBranches;
  constexpr int kCoreSlots = Footprint::Core::kSlots;
  TileWorker<Pass::kMoments, Footprint::kReach> worker(plan);
  float weights[kBranches][kCoreSlots];
  float far_weights[Footprint::kSlots] = {};
  Spread<float> spreads[kBranches] = {};
  float count = 0;
#pragma unroll
  for (int b = 0; b < kBranches; ++b) worker.load_weights(b, weights[b]);
  if (plan.far_branch >= 0) worker.load_weights(plan.far_branch, far_weights);
  worker.for_each_tile([&] {
    worker.for_each_strip([&](int row) {
      const float before = count;
      bool real[kStrip];
#pragma unroll
      for (int i = 0; i < kStrip; ++i) {
        real[i] = worker.is_output(row + i);
        count += real[i];
      }
      if (count == before) return;
      const float share = __fdividef(1, count);
      const auto window = worker.template input<Footprint>(row);
#pragma unroll
      for (int b = 0; b < kBranches; ++b) {
        if (b >= plan.branches) break;
        float z[kStrip] = {};
        float step = 0;
        window.template filter<0, kCoreSlots>(weights[b], z);
        if (b == plan.far_branch) window.template filter<kCoreSlots>(far_weights, z);
        // Welford's update, for a strip at a time.
#pragma unroll
        for (int i = 0; i < kStrip; ++i) step += real[i] ? z[i] - spreads[b].mean : 0;
        step *= share;
        spreads[b].mean += step;
        spreads[b].squares += before * step * step;
#pragma unroll
        for (int i = 0; i < kStrip; ++i) {
          const float deviation = z[i] - spreads[b].mean;
          if (real[i]) spreads[b].squares += deviation * deviation;
        }
      }
    });
    __syncthreads();
  });
#pragma unroll
  for (int b = 0; b < kBranches; ++b) spreads[b].count = count;
  if (!worker.total(spreads)) return;
  auto* partials = static_cast<Spread<float>*>(plan.partials);
#pragma unroll
  for (int b = 0; b < kBranches; ++b) {
    if (b < plan.branches) partials[worker.entry(worker.part() * plan.branches + b)] = spreads[b];
  }
}

// Recomputes one branch's outputs on the tile and its halo, turns them into their gradient in
// region y, and backpropagates that. `Used` is as much of the footprint as the branch reads.
template <class Used, class Worker, int N>
__device__ __forceinline__ void backpropagate_branch(const Worker& worker, int branch,
                                                     bool accumulate, float (&weight_sums)[N],
                                                     float (&extra_sums)[kExtraSums]) {
  const Plan& plan = worker.plan;
  float weights[N];
  worker.load_weights(branch, weights);
  const float mean = worker.parameter(plan.moments, branch);
  const float base = plan.share * worker.parameter(plan.grad_moments, branch);
  const float gain = 2 * plan.share * worker.parameter(plan.grad_moments, plan.branches + branch);
  const auto recompute = [&](int row, auto height) {
    float z[decltype(height)::value] = {};
    worker.template input<Used, decltype(height)::value>(row).filter(weights, z);
#pragma unroll
    for (int i = 0; i < decltype(height)::value; ++i) {
      *worker.y(row + i) = worker.is_output(row + i) ? gain * (z[i] - mean) + base : 0;
    }
  };
  if (worker.active) {
    int row = -Used::kReach;
    const int end = plan.rows + Used::kReach;
    // Beside every branch's sums, a wide window has registers for only one row.
    constexpr int kHeight = Used::kReach > 1 ? 1 : kStrip;
#pragma unroll 1
    for (; row + kHeight <= end; row += kHeight)
      recompute(row, std::integral_constant<int, kHeight>{});
    if constexpr (Used::kReach == 1) recompute(row, std::integral_constant<int, 2>{});
  }
  __syncthreads();
  worker.template backpropagate<Used>(weights, accumulate, weight_sums, extra_sums);
  __syncthreads();
}

template <class Footprint>
__global__ void __launch_bounds__(kBlockThreads, resident_blocks<Footprint>(Pass::kMomentsBackward))
    tiled_moments_backward(const __grid_constant__ Plan plan) {
  using Core = typename Footprint::Core;
  constexpr bool kHasFarBranch = Core::kSlots < Footprint::kSlots;
  constexpr int kNearBranches = Footprint::kBranches - kHasFarBranch;
  TileWorker<Pass::kMomentsBackward, Footprint::kReach> worker(plan);
  float near_sums[kNearBranches][Core::kSlots] = {};
  float far_sums[Footprint::kSlots] = {};
  float extra_sums[kExtraSums] = {};
  const auto for_each_branch = [&](auto body) {
    if constexpr (kHasFarBranch) body(Footprint{}, plan.far_branch, far_sums, true);
#pragma unroll 1
    for (int near = 0; near < kNearBranches; ++near) {
      const int branch = near + (kHasFarBranch && near >= plan.far_branch);
      if (branch < plan.branches) body(Core{}, branch, near_sums[0], !kHasFarBranch && near == 0);
      // Registers take no run-time index, so the sums rotate: the current branch's come first.
#pragma unroll
      for (int k = 0; k < Core::kSlots; ++k) {
        const float done = near_sums[0][k];
#pragma unroll
        for (int b = 1; b < kNearBranches; ++b) near_sums[b - 1][k] = near_sums[b][k];
        near_sums[kNearBranches - 1][k] = done;
      }
    }
  };
  worker.for_each_tile([&] {
    for_each_branch([&](auto used, int branch, auto& sums, bool first) {
      backpropagate_branch<decltype(used)>(worker, branch, plan.has_carry || !first, sums,
                                           extra_sums);
    });
    if (plan.result.data) store_tile(plan, worker.tile);
    __syncthreads();
  });
  for_each_branch(
      [&](auto, int branch, auto& sums, bool) { publish(worker, branch, sums, extra_sums); });
}

template <class Footprint>
std::optional<Partials> run_with(const Context& context, const Job& job, Planner& planner) {
  void (*kernel)(Plan) = nullptr;
  if (job.pass == Pass::kForward) kernel = tiled_forward<Footprint>;
  if (job.pass == Pass::kBackward) kernel = tiled_backward<Footprint>;
  if constexpr (Footprint::kBranches > 0) {
    if (job.branches > Footprint::kBranches) return {};
    if (job.pass == Pass::kMoments) kernel = tiled_moments<Footprint>;
    if (job.pass == Pass::kMomentsBackward) kernel = tiled_moments_backward<Footprint>;
  }
  if (!kernel || !planner.fits<Footprint>()) return {};
  // A block that sums ends with a reduction, so it should take several tiles.
  Plan plan = planner.plan(Footprint::kReach, resident_blocks<Footprint>(job.pass),
                           job.pass == Pass::kForward ? 12 : 2);
  const Index parts = Index{plan.parts} * (plan.lanes_are_channels ? 1 : plan.lane_bundles.value);
  size_t sum_bytes = 0;
  if (job.pass == Pass::kMoments) {
    plan.partials = context.scratch<Spread<float>>(parts * job.branches * job.channels());
    sum_bytes = kTeamSumBytes<Spread<float>, Footprint::kBranches>;
  } else if (job.pass != Pass::kForward) {
    plan.partials =
        context.scratch<float>(parts * (job.weight_sums() + kExtraSums) * job.channels());
    sum_bytes = kTeamSumBytes<float, Footprint::kSlots + kExtraSums>;
  }
  launch(context, kernel, Index{plan.parts} * plan.bundles.value, kBlockThreads,
         std::max(plan.shared_bytes, sum_bytes), plan);
  return Partials{plan.partials, parts};
}

// Runs the first of the footprints that holds the stencil.
template <class... Footprints>
std::optional<Partials> run_with_first(const Context& context, const Job& job, Planner& planner) {
  std::optional<Partials> partials;
  (void)((partials = run_with<Footprints>(context, job, planner)) || ...);
  return partials;
}

}  // namespace

std::optional<Partials> run_tiled(const Context& context, const Job& job) {
  Planner planner(context, job);
  if (!planner.suits_tiles()) return {};
  return run_with_first<Square<0>, Square<1>, Radial, Square<2>, Square<3>>(context, job, planner);
}

}  // namespace pdconv::cuda
