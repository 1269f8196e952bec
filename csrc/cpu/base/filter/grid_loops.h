// Filters by a 3x3 grid, whose windows share their loads so that each output takes three.
#pragma once

#include "cpu/base/filter/loop_bodies.h"
#include "cpu/base/lane_masks.h"

namespace pdconv::cpu {

// A run of windows. A window's vector 3 * i + j is at centre + (i - 1) * step + across[j], in the
// lanes of masks[j]. Zeros stand for what lies before the run, or after it, unless it has that.
template <class T>
struct Strip {
  const T* centre;
  Index count, step, across[3];
  LaneMask<RealOf<T>> masks[3] = {};
  bool has_before = true;
  bool has_after = true;
  Index ahead = 0;  // if not 0, each access also prefetches this many elements further on
};

// The output has the lanes of masks[1]. `affine`, if given, applies to all but the zeros.
template <class T, class Out>
void filter_strip(const Strip<T>& strip, const Vec<RealOf<T>>* weights, Vec<RealOf<T>> bias,
                  bool accumulate, bool relu, Cursor<Out> out,
                  const AffineSums<RealOf<T>>* affine = nullptr);

// The sum of `grids` grids in one pass, in a tile. The strip is the first one's, and each has nine
// `offsets`.
template <class R>
void filter_stack(const Strip<R>& strip, int grids, const Index* offsets, const Vec<R>* weights,
                  Vec<R> bias, bool relu, Cursor<R> out);

// Only 16-bit types take two passes.
template <class T>
void backpropagate_strip(const Strip<T>& strip, const Vec<RealOf<T>>* weights,
                         const InputCursors<T>& inputs, Vec<RealOf<T>>* weight_sums,
                         AffineSums<RealOf<T>>& affine, Pass pass = Pass::kOnly);

}  // namespace pdconv::cpu
