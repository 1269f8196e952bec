// Sums that are taken in a fixed order: of numbers, and of a sample's moments.
#pragma once

#include "cuda/job.h"
#include "cuda/launch.cuh"

namespace pdconv::cuda {

// A sample's size, its mean and its squared deviations from that mean. Unlike a sum of squares,
// these lose no digits to a large mean.
template <class Number>
struct Spread {
  Number count, mean, squares;

  __device__ __forceinline__ void operator+=(const Spread& other) {
    if (other.count == 0) return;
    const Number step = other.mean - mean;
    const Number share = other.count / (count + other.count);
    squares += other.squares + count * share * step * step;
    mean += share * step;
    count += other.count;
  }
};

// The threads of a block that sum for one channel. Those with rank >= size are idle.
struct Team {
  int index, teams, rank, size;
};

template <class Sum, int N>
constexpr size_t kTeamSumBytes = sizeof(Sum) * N * kBlockThreads / 2;

// Leaves each team's totals with its rank 0. The whole block calls it, and it overwrites
// kTeamSumBytes of shared memory.
template <class Sum, int N>
__device__ __forceinline__ void sum_over_team(const Team& team, Sum (&sums)[N]) {
  constexpr int kPitch = kBlockThreads / 2;
  Sum* mail = static_cast<Sum*>(dynamic_shared()) + team.index;
#pragma unroll 1
  for (int size = team.size; size > 1;) {
    const int kept = (size + 1) / 2;
    __syncthreads();
    if (team.rank >= kept && team.rank < size) {
#pragma unroll
      for (int i = 0; i < N; ++i) mail[i * kPitch + (team.rank - kept) * team.teams] = sums[i];
    }
    __syncthreads();
    if (team.rank < size - kept) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += mail[i * kPitch + team.rank * team.teams];
    }
    size = kept;
  }
}

}  // namespace pdconv::cuda
