// The lags of a stencil: the steps from one tap to another that the same branch reads.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "cpu/base/tile.h"

namespace pdconv::cpu {

struct Lags {
  // Two different taps of a branch, and which of `steps` lies between them.
  struct Pair {
    int branch, first, second, lag;
  };

  const Stencil& stencil;
  const View& x;
  std::vector<std::vector<int>> taps;  // by branch
  std::vector<Pair> pairs;
  std::vector<Tap> steps;  // of two opposite ones, that which leads down or to the right
  Reach reach;
  Tap halo;

  // Empty unless the stencil keeps the size of zero-padded images, and its lags save work.
  static std::optional<Lags> of(const Stencil& stencil, Index branches, const View& x,
                                VectorAxis vector_axis);

  // `box` with a halo on each side.
  Box around(Box box) const;

  // `box`, reaching this much further wherever it ends at the image's edge.
  Box past_edges(Box box, Tap before, Tap after) const;

  // The part of `box` that no output outside the image reads.
  Box clear_of_rim(Box box) const;
};

// The parts of `box` above, below and beside `inside`, which is a part of it.
std::array<Box, 4> outside(const Box& box, const Box& inside);

}  // namespace pdconv::cpu
