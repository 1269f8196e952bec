// The 3x3 footprint: windows that share their loads, so that each output takes three.
#pragma once

#include "arithmetic.h"
#include "lanes.h"
#include "stencil.h"

namespace pdconv::cpu {

// A branch's taps, with those first that make 3x3 grids about one centre, such as radial's two.
// A grid's nine run along `across` first, and then `along` the axis that it slides on.
struct TapOrder {
  static constexpr int kMostGrids = 2;
  static constexpr int kMost = kMaxTaps + 9 * kMostGrids;

  int branch;
  int direction;
  int count = 0;
  int index[kMost];  // in the stencil; -1 for a grid's missing centre
  int grids = 0;
  int dilations[kMostGrids] = {};
  Tap centre = {};
  Tap along = {};
  Tap across = {};

  // `chosen` is a branch, or -1 for all taps. `sign` is -1 to go against them. Grids slide along
  // a row or, if they do not extend that way or `downward` is set, down the rows.
  TapOrder(const Stencil& stencil, int chosen, int sign, bool downward = false);
};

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

// The output has the lanes of masks[1].
template <class T>
void filter_strip(const Strip<T>& strip, const Vec<RealOf<T>>* weights, Vec<RealOf<T>> bias,
                  bool accumulate, bool relu, Cursor<T> out);

template <class T>
void backpropagate_strip(const Strip<T>& strip, const Vec<RealOf<T>>* weights,
                         const InputCursors<T>& inputs, Vec<RealOf<T>>* weight_sums,
                         AffineSums<RealOf<T>>& affine);

}  // namespace pdconv::cpu
