// One thread's arithmetic on tiles in shared memory. A thread keeps to one channel, so that the
// channel's weights and sums stay in its registers.
#pragma once

#include "cuda/sums.cuh"
#include "cuda/tile_traffic.cuh"

namespace pdconv::cuda {

// All that a strip of outputs can read. The compiler drops the loads that no slot uses.
template <class Footprint, int kHeight = kStrip>
struct Window {
  static constexpr int kReach = Footprint::kReach;
  static constexpr int kRows = kHeight + 2 * kReach;
  static constexpr int kColumns = 1 + 2 * kReach;
  float values[kRows][kColumns];

  // `centre` is at the strip's first row.
  __device__ __forceinline__ Window(const float* centre, int pitch, int column_step) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        values[i][j] = (centre + (j - kReach) * column_step)[(i - kReach) * pitch];
      }
    }
  }

  // Adds the slots from kFirst up to kEnd to each of the strip's sums.
  template <int kFirst = 0, int kEnd = Footprint::kSlots, int N>
  __device__ __forceinline__ void filter(const float (&weights)[N], float (&sums)[kHeight]) const {
#pragma unroll
    for (int i = 0; i < kHeight; ++i) {
#pragma unroll
      for (int k = kFirst; k < kEnd; ++k) {
        sums[i] +=
            weights[k] * values[i + kReach + Footprint::row(k)][kReach + Footprint::column(k)];
      }
    }
  }
};

template <Pass kPass, int kReach>
struct TileWorker {
  static constexpr int kXPitch = pitches(kPass, kReach).x;
  static constexpr int kYPitch = pitches(kPass, kReach).y;
  const Plan& plan;
  Tile tile;
  int lane, column, channel, first_tile;
  bool active;
  float scale = 1;
  float shift = 0;

  __device__ __forceinline__ explicit TileWorker(const Plan& plan) : plan(plan) {
    first_tile = blockIdx.x;
    tile.plane = plan.bundles.take(first_tile);
    tile.first_lane = plan.lane_bundles.take(tile.plane) * plan.lanes;
    int outer = threadIdx.x;
    const int inner = plan.adjacent_threads.take(outer);
    lane = plan.interleaved ? inner : outer;
    column = (plan.interleaved ? outer : inner) - plan.thread_halo;
    active = lane < plan.lanes && column < plan.columns + plan.thread_halo &&
             tile.first_lane + lane < plan.lane_count;
    channel = plan.lanes_are_channels ? min(tile.first_lane + lane, plan.channels - 1) : tile.plane;
    if (plan.affine) {
      scale = parameter(plan.affine, 0);
      shift = parameter(plan.affine, 1);
    }
  }

  __device__ __forceinline__ Index entry(Index row) const { return row * plan.channels + channel; }

  __device__ __forceinline__ float parameter(const float* table, int row) const {
    return __ldg(table + entry(row));
  }

  // Which of the channel's partial sums the block writes.
  __device__ __forceinline__ Index part() const {
    if (plan.lanes_are_channels) return first_tile;
    return Index{first_tile} * plan.lane_bundles.value + tile.first_lane / plan.lanes;
  }

  template <int N>
  __device__ __forceinline__ void load_weights(int branch, float (&weights)[N]) const {
    const float* taps = plan.weight + entry(branch) * plan.taps;
    const uint64_t used = plan.slots_read[branch];
#pragma unroll
    for (int k = 0; k < N; ++k) weights[k] = used >> k & 1 ? __ldg(taps + plan.tap[k]) : 0;
  }

  // Adds up the sums of the threads that share a channel. Returns whether this one has the totals.
  template <class Sum, int N>
  __device__ __forceinline__ bool total(Sum (&sums)[N]) const {
    const int rank = lane < plan.lanes ? column + plan.thread_halo : kBlockThreads;
    Team team{lane, plan.lanes, rank, plan.columns + 2 * plan.thread_halo};
    if (!plan.lanes_are_channels) team = {0, 1, static_cast<int>(threadIdx.x), kBlockThreads};
    sum_over_team(team, sums);
    return active && team.rank == 0;
  }

  // Loads each of the block's tiles and calls `body()`, which must leave them behind a barrier.
  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) {
#pragma unroll 1
    for (int index = first_tile; index < plan.tiles; index += plan.parts) {
      tile.batch = index;
      tile.column = plan.column_phases.take(tile.batch);
      tile.column += plan.column_tiles.take(tile.batch) * plan.columns * plan.column_dilation;
      tile.row = plan.row_phases.take(tile.batch);
      tile.row += plan.row_tiles.take(tile.batch) * plan.rows * plan.row_dilation;
      if (plan.lanes_are_channels) tile.plane = plan.planes.take(tile.batch);
      load_tile(plan, tile);
      __syncthreads();
      body();
    }
  }

  // Calls `body(row)` for each strip of the thread's column.
  template <int kHeight = kStrip, class Body>
  __device__ __forceinline__ void for_each_strip(Body body) const {
    if (!active) return;
#pragma unroll 1
    for (int row = 0; row < plan.rows; row += kHeight) body(row);
  }

  __device__ __forceinline__ float* cell(const Region& region, int pitch, int row) const {
    return tile_memory() + region.corner + lane * region.lane_step + column * region.column_step +
           row * pitch;
  }
  __device__ __forceinline__ float* x(int row) const { return cell(plan.x, kXPitch, row); }
  __device__ __forceinline__ float* y(int row) const { return cell(plan.y, kYPitch, row); }

  __device__ __forceinline__ int row_at(int row) const {
    return tile.row + row * plan.row_dilation;
  }

  __device__ __forceinline__ int column_at(int offset) const {
    return tile.column + (column + offset) * plan.column_dilation;
  }

  __device__ __forceinline__ bool is_output(int row) const {
    return plan.output_rows.has(row_at(row)) & plan.output_columns.has(column_at(0));
  }

  // The input around a strip, with the affine map applied to all but the padding.
  template <class Footprint, int kHeight = kStrip>
  __device__ __forceinline__ Window<Footprint, kHeight> input(int row) const {
    Window<Footprint, kHeight> window(x(row), kXPitch, plan.x.column_step);
    if (!plan.affine) return window;
#pragma unroll
    for (int i = 0; i < window.kRows; ++i) {
      const bool inside = plan.replicate | plan.input_rows.covers(row_at(row + i - window.kReach));
#pragma unroll
      for (int j = 0; j < window.kColumns; ++j) {
        const float added = plan.input_columns.covers(column_at(j - window.kReach)) ? shift : 0;
        if (inside) window.values[i][j] = window.values[i][j] * scale + added;
      }
    }
    return window;
  }

  // Turns the outputs' gradient in region y into the input's, and adds to the parameters' sums.
  // Each input gathers from the outputs that read it, so both gradients share every load.
  template <class Footprint, int N>
  __device__ __forceinline__ void backpropagate(const float (&weights)[N], bool accumulate,
                                                float (&weight_sums)[N],
                                                float (&extra_sums)[kExtraSums]) const {
    constexpr int kMiddle = Footprint::kReach;
    if (column < 0 || column >= plan.columns) return;
    const bool column_inside = plan.input_columns.covers(column_at(0));
    // `seen` is the square of gradients around the row.
    const auto gather = [&](int row, const auto* seen) {
      const bool inside = column_inside & plan.input_rows.covers(row_at(row));
      const float raw = *x(row);
      const float mapped = inside ? raw * scale + shift : 0;
      float gradient = 0;
#pragma unroll
      for (int k = 0; k < Footprint::kSlots; ++k) {
        const float incoming = seen[kMiddle - Footprint::row(k)][kMiddle - Footprint::column(k)];
        gradient += weights[k] * incoming;
        weight_sums[k] += mapped * incoming;
      }
      if (kPass == Pass::kBackward) extra_sums[kBiasSum] += seen[kMiddle][kMiddle];
      if (inside) {
        extra_sums[kScaleSum] += gradient * raw;
        extra_sums[kShiftSum] += gradient;
      }
      float& result = *cell(plan.grad_x, kBlockThreads, row);
      result = gradient * scale + (accumulate ? result : 0);
    };
    if constexpr (kReplicates<kReach>) {
      if (plan.replicate) {
        return for_each_strip([&](int row) {
          const Window<Footprint> window(y(row), kYPitch, plan.y.column_step);
#pragma unroll
          for (int i = 0; i < kStrip; ++i) {
            // The first and last frames also stand in for those beyond them.
            const uint32_t frame = tile.row + row + i;
            float seen[3][3];
#pragma unroll
            for (int j = 0; j < 3; ++j) {
              for (int t = 0; t < 3; ++t) seen[t][j] = window.values[i + t][j];
              if (i == 0 && frame == 0) seen[2][j] += seen[1][j];
              if (frame == plan.input_rows.size - 1) seen[0][j] += seen[1][j];
            }
            gather(row + i, seen);
          }
        });
      }
    }
    // The moments' sums leave a wide window the registers for only two rows.
    constexpr int kHeight = kPass == Pass::kMomentsBackward && kMiddle > 1 ? 2 : kStrip;
    for_each_strip<kHeight>([&](int row) {
      const Window<Footprint, kHeight> window(y(row), kYPitch, plan.y.column_step);
#pragma unroll
      for (int i = 0; i < kHeight; ++i) gather(row + i, window.values + i);
    });
  }
};

}  // namespace pdconv::cuda
