// Compares each pixel of a bundle with those that lie some lags away, in a tile of that bundle
// alone.
#pragma once

#include "cpu/base/filter/bundle.h"
#include "cpu/base/filter/loop_bodies.h"

namespace pdconv::cpu {

// The loops take lags in multiples of this. Spare ones have the offset 0.
constexpr int kLagMultiple = 4;

// Neighbours in a row that `backpropagate_bends` takes at once.
constexpr int kBendPixels = kRegisters / 4;

template <class R>
struct LagSums {
  Index count;
  const Index* offsets;
  Vec<R>* sums;  // overwritten, by lane
};

// Sums (in[offset] - in)^2.
template <class R>
void square_differences(const Runs& runs, const LagSums<R>& lags, Cursor<R> in);

// Values for the pixels outside `rows` or `columns`, which count from the first pixel.
template <class R>
struct Margin {
  Cursor<R> values;
  Range rows, columns;
};

// With the bend in[offset] - 2 * in + in[-offset], it sums in * bend. `weights` has one for each
// lag, then a slope and an offset. The gradient that goes to `inputs`, through the affine, is slope
// * in + offset + the sum over lags of weight * bend + the margin.
template <class T, class R>
void backpropagate_bends(const Runs& runs, const LagSums<R>& lags, const Vec<R>* weights,
                         Cursor<R> in, const Margin<R>& margin, const InputCursors<T>& inputs,
                         AffineSums<R>& affine);

}  // namespace pdconv::cpu
