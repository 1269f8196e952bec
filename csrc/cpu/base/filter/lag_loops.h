// Compares each pixel of a bundle with those that lie some lags away. The loops use whole vectors.
#pragma once

#include "cpu/base/filter/bundle.h"

namespace pdconv::cpu {

// The loops take lags in multiples of this. Spare ones have the offset 0.
constexpr int kLagMultiple = 4;

template <class R>
struct LagSums {
  Index count;
  const Index* offsets;
  Vec<R>* sums;  // overwritten, by lane
};

// Sums (in[offset] - in)^2.
template <class R>
void square_differences(const Runs& runs, const LagSums<R>& lags, Cursor<R> in);

// With the bend in[offset] - 2 * in + in[-offset], it sums in * bend, and writes
// out = slope * in + offset + the sum over lags of weight * bend.
template <class R>
void filter_bends(const Runs& runs, const LagSums<R>& lags, const Vec<R>* weights, Vec<R> slope,
                  Vec<R> offset, Cursor<R> in, Cursor<R> out);

}  // namespace pdconv::cpu
