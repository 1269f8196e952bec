// Moves tiles between global and shared memory. Layout, strides, dtype and borders end here.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/numbers.cuh"
#include "cuda/tiles.cuh"

namespace pdconv::cuda {

__device__ __forceinline__ float* tile_memory() { return static_cast<float*>(dynamic_shared()); }

struct Tile {
  int batch, plane, first_lane;
  int row, column;  // the coordinates of its corner
};

// One instruction, where signed or wider factors would take five.
__device__ __forceinline__ uint64_t bytes_to(uint32_t index, uint32_t stride) {
  return uint64_t{index} * stride;
}

// Names the packs in which a transfer moves.
template <class T, int N>
struct Stored {
  using Element = T;
  static constexpr int kCount = N;
  // Loads that a thread issues before it waits for the first.
  static constexpr int kInFlight = N * sizeof(T) == 16 ? 4 : 6;
};

// One of a thread's packs in each row of a region, from `first_row` on.
struct PackColumn {
  int first_row;
  float* shared;  // in the region's row `first_row`
  char* global;   // in the tensor's row 0
  uint32_t rows;  // the tensor's, or none if the pack lies outside it
};

template <class T, class Body>
__device__ __forceinline__ void with_pack(int pack, const PackColumn& packs, Body& body) {
  if (pack == 4) return body(Stored<T, 4>{}, packs);
  if constexpr (sizeof(T) == 2) {
    if (pack == 8) return body(Stored<T, 8>{}, packs);
  }
  body(Stored<T, 1>{}, packs);
}

// Calls `body(Stored{}, packs)` for the thread's share of a transfer. Choosing the dtype here, at
// run time, lets one compiled kernel serve all three.
template <class Body>
__device__ __forceinline__ void for_each_pack_column(const Plan& plan, const Transfer& transfer,
                                                     const Tile& tile, Body body) {
  const uint64_t image =
      tile.batch * transfer.batch_stride + bytes_to(tile.plane, transfer.plane_stride);
#pragma unroll 1
  for (int i = threadIdx.x; i < transfer.row_packs.value * transfer.rows_at_once;
       i += kBlockThreads) {
    PackColumn packs{i};
    int outer = transfer.row_packs.take(packs.first_row);
    packs.shared = tile_memory() + transfer.region.start + packs.first_row * transfer.region.pitch +
                   outer * transfer.pack;
    const int inner = transfer.adjacent_packs.take(outer) * transfer.pack;
    const int lane = tile.first_lane + (plan.interleaved ? inner : outer);
    const int across = (plan.interleaved ? outer : inner) - transfer.region.left;
    const uint32_t column = transfer.columns.index(tile.column + across * plan.column_dilation);
    const bool inside = (lane < plan.lane_count) & (column < transfer.columns.size);
    const uint64_t offset =
        image + bytes_to(lane, transfer.lane_stride) + bytes_to(column, transfer.columns.stride);
    packs.global = static_cast<char*>(transfer.data) + (inside ? offset : 0);
    packs.rows = inside ? transfer.rows.size : 0;
    if (plan.dtype == DType::kFloat32) {
      with_pack<float>(transfer.pack, packs, body);
    } else if (plan.dtype == DType::kBFloat16) {
      with_pack<__nv_bfloat16>(transfer.pack, packs, body);
    } else {
      with_pack<__half>(transfer.pack, packs, body);
    }
  }
}

// Fills the plan's source regions, with zeros or the nearest frame outside the tensors.
__device__ __forceinline__ void load_tile(const Plan& plan, const Tile& tile) {
#pragma unroll 1
  for (int source = 0; source < plan.source_count; ++source) {
    const Transfer& transfer = plan.sources[source];
    const int count = transfer.region.rows;
    const int step = transfer.rows_at_once;
    const int top = tile.row - transfer.region.top * plan.row_dilation - transfer.rows.origin;
    for_each_pack_column(plan, transfer, tile, [&](auto kind, const PackColumn& packs) {
      using Kind = decltype(kind);
      using T = typename Kind::Element;
      float* shared = packs.shared;
#pragma unroll 1
      for (int first = packs.first_row; first < count; first += Kind::kInFlight * step) {
        Words<T, Kind::kCount> loaded[Kind::kInFlight] = {};
#pragma unroll
        for (int i = 0; i < Kind::kInFlight; ++i) {
          const int row = first + i * step;
          const int offset_rows = top + row * plan.row_dilation;
          const uint32_t index = transfer.rows.index_of_offset(
              min(max(offset_rows, transfer.lowest_row), transfer.highest_row));
          const uint64_t offset = bytes_to(index, transfer.rows.stride);
          if ((row < count) & (index < packs.rows))
            loaded[i] = fetch<Kind::kCount>(reinterpret_cast<const T*>(packs.global + offset));
        }
#pragma unroll
        for (int i = 0; i < Kind::kInFlight; ++i) {
          if (first + i * step >= count) break;
          store<Kind::kCount>(shared, widened<T, Kind::kCount>(loaded[i]));
          shared += step * transfer.region.pitch;
        }
      }
    });
  }
}

__device__ __forceinline__ void store_tile(const Plan& plan, const Tile& tile) {
  const Transfer& transfer = plan.result;
  const int step = transfer.rows_at_once;
  for_each_pack_column(plan, transfer, tile, [&](auto kind, const PackColumn& packs) {
    using T = typename decltype(kind)::Element;
    constexpr int N = decltype(kind)::kCount;
    const float* shared = packs.shared;
#pragma unroll 1
    for (int row = packs.first_row; row < plan.rows; row += step, shared += step * kBlockThreads) {
      const uint32_t index = transfer.rows.index(tile.row + row * plan.row_dilation);
      const auto words = narrowed<T, N>(load<N>(shared));
      const uint64_t offset = bytes_to(index, transfer.rows.stride);
      if (index < packs.rows) put<N>(reinterpret_cast<T*>(packs.global + offset), words);
    }
  });
}

}  // namespace pdconv::cuda
