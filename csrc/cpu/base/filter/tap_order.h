// Finds the 3x3 grids among a stencil's taps.
#pragma once

#include "stencil.h"

namespace pdconv::cpu {

// A branch's taps, with those first that make 3x3 grids about one centre, such as radial's two.
// A stencil along all three axes has a centre in each frame.
// A grid's nine run along `across` first, and then `along` the axis that it slides on.
struct TapOrder {
  static constexpr int kMostGridsInPlane = 2;
  static constexpr int kMostGrids = 3;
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

}  // namespace pdconv::cpu
