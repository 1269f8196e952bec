// The geometry of the tiled depthwise kernels. tile_plan.cuh chooses it.
//
// A tile is a box of rows, columns and lanes. The stencil runs over the rows and columns. Lanes are
// channels, unless the axis that is adjacent in memory is one that the stencil leaves alone.
//
// Inputs and outputs share one system of coordinates, in which an output sits at the centre of its
// window. With stride s only every s-th coordinate has an output. With dilation, a tile takes
// every d-th coordinate. So the arithmetic always sees stride 1 and dilation 1.
#pragma once

#include <cuda_runtime.h>

#include "cuda/job.h"

namespace pdconv::cuda {

// A thread has one lane of one column, and takes this many rows at a time: they share their loads.
constexpr int kStrip = 4;
constexpr int kMaxSlots = 49;

// A footprint lists the offsets that a kernel is compiled for; a stencil may use any of them.
template <int kRadius>
struct Square {
  static constexpr int kReach = kRadius;
  static constexpr int kSide = 2 * kRadius + 1;
  static constexpr int kSlots = kSide * kSide;
  // The most branches whose sums fit in a thread's registers.
  static constexpr int kBranches = kRadius == 0 ? 1 : kRadius == 1 ? 5 : 0;
  using Core = Square;

  static constexpr PDCONV_HOST_DEVICE int row(int slot) { return slot / kSide - kRadius; }
  static constexpr PDCONV_HOST_DEVICE int column(int slot) { return slot % kSide - kRadius; }
};

// The 3x3, and then its ring at twice the distance.
struct Radial {
  static constexpr int kReach = 2;
  static constexpr int kSlots = 17;
  static constexpr int kBranches = 4;
  // The first slots, which are all that most branches read.
  using Core = Square<1>;

  static constexpr PDCONV_HOST_DEVICE int row(int slot) {
    return slot < 9 ? Core::row(slot) : 2 * Core::row(slot - 9 + (slot >= 13));
  }
  static constexpr PDCONV_HOST_DEVICE int column(int slot) {
    return slot < 9 ? Core::column(slot) : 2 * Core::column(slot - 9 + (slot >= 13));
  }
};

// Whether the kernels have the replicated border, which only the 3x3 on clips needs.
template <int kReach>
constexpr bool kReplicates = kReach == 1;

// Divides numbers below 2^31 with a multiplication and a shift.
struct Divisor {
  int value;
  uint32_t multiplier, shift;

  Divisor(Index divisor = 1) : value(static_cast<int>(divisor)), shift(0) {
    while (Index{1} << shift < divisor) ++shift;
    multiplier = static_cast<uint32_t>((((Index{1} << shift) - divisor) << 32) / divisor + 1);
  }

  // Divides `number` in place, and returns the remainder.
  PDCONV_HOST_DEVICE int take(int& number) const {
    const int whole = number;
    const auto high = static_cast<uint32_t>(uint64_t{multiplier} * uint32_t(whole) >> 32);
    number = static_cast<int>((high + whole) >> shift);
    return whole - number * value;
  }
};

// Where a tensor's rows, or its columns, lie among the coordinates.
struct Line {
  int origin;
  uint32_t size;
  // The coordinates between neighbours are an odd number, whose inverse modulo 2^32 this is, times
  // a power of two.
  uint32_t inverse = 1;
  uint32_t twos = 0;
  uint32_t stride = 0;  // in bytes

  Line() = default;
  Line(int first, Index count, int spacing) : origin(first), size(count) {
    for (; spacing % 2 == 0; spacing /= 2) ++twos;
    // Newton's method, which doubles the correct bits at each step.
    while (inverse * spacing != 1) inverse *= 2 - inverse * spacing;
  }

  // Divides by the spacing. Where that leaves a remainder, the result is at least `size`.
  __device__ __forceinline__ uint32_t index_of_offset(int offset) const {
    return __funnelshift_r(offset * inverse, offset * inverse, twos);
  }
  __device__ __forceinline__ uint32_t index(int coordinate) const {
    return index_of_offset(coordinate - origin);
  }
  __device__ __forceinline__ bool has(int coordinate) const { return index(coordinate) < size; }
  // `has` for the input, whose spacing is 1.
  __device__ __forceinline__ bool covers(int coordinate) const {
    return uint32_t(coordinate - origin) < size;
  }
};

// The floats from one row of a region to the next. As constants, they cost no address arithmetic.
struct Pitches {
  int x;
  int y;
  int grad_x = kBlockThreads;
};

PDCONV_HOST_DEVICE constexpr Pitches pitches(Pass pass, int reach) {
  const int plain = kBlockThreads;
  const int haloed = plain + 64 * reach;
  if (pass == Pass::kMomentsBackward && reach > 0) return {plain + 64, plain + 32};
  return pass == Pass::kBackward ? Pitches{plain, haloed} : Pitches{haloed, plain};
}

// A tile with its halo, as floats in shared memory, in the order that the tensors have.
struct Region {
  int start, pitch, top, left, rows, columns;  // the last two include the halo
  int corner, column_step, lane_step;          // `corner` is inside the halo
};

// How a tensor moves to or from a region. A thread takes one pack from every `rows_at_once`-th row.
struct Transfer {
  void* data;
  Index batch_stride;  // in bytes, as are the others
  uint32_t plane_stride, lane_stride;
  Line rows, columns;
  int lowest_row, highest_row;  // beyond which rows are replicated
  Region region;
  int pack, rows_at_once;
  Divisor row_packs, adjacent_packs;
};

struct Plan {
  DType dtype;
  bool interleaved;  // whether lanes, not columns, are adjacent
  bool lanes_are_channels, replicate, has_carry;
  int lane_count, channels, taps, branches;
  int row_dilation, column_dilation;
  Line input_rows, input_columns, output_rows, output_columns;

  // A block keeps to one bundle of lanes, and takes every `parts`-th tile.
  int lanes, rows, columns, tiles, parts;
  Divisor bundles, lane_bundles, column_phases, column_tiles, row_phases, row_tiles, planes;
  int thread_halo;  // the columns on each side of the tile that also have threads
  Divisor adjacent_threads;

  Region x, y, grad_x;
  int source_count;
  Transfer sources[3], result;
  size_t shared_bytes;

  int tap[kMaxSlots];                 // the stencil's tap in each slot of the footprint, or -1
  uint64_t slots_read[kMaxBranches];  // a bit for each slot
  int far_branch;                     // the one branch that reads past the footprint's core, or -1
  const float *weight, *bias, *affine, *moments, *grad_moments;
  float share;  // one over the number of outputs in a channel
  void* partials;
};

}  // namespace pdconv::cuda
