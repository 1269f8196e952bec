// Takes tiles and weights to Winograd's points, and back.
#pragma once

#include <vector>

#include "cpu/base/products.h"
#include "cpu/dense/square.h"

namespace pdconv::cpu {

// A matrix for each point, with a row for each cell.
template <class R>
struct Planes {
  R* data;
  Index pitch, plane;

  // An odd number of cache lines apart, the planes fall in different sets.
  static Planes shaped(Index cells, Index channels) {
    constexpr Index kLine = kCacheLine / sizeof(R);
    const Index pitch = pitch_for<R>(channels);
    return {nullptr, pitch, (ceil_div(cells * pitch, kLine) | 1) * kLine};
  }

  Planes from(Index cell) const { return {data + cell * pitch, pitch, plane}; }
  R* of(int point) const { return data + point * plane; }
};

// Some of a box's cells.
template <class R>
struct Cells {
  const Square& square;
  Box box;
  std::vector<Cell> firsts;

  Index size() const { return firsts.size(); }

  // `source` must surround the cells.
  void transform_source(const Tile<R>& source, const Planes<R>& transformed) const;

  // Makes `channels` of the epilogue's tiles, counted from their first. Returns whether all were
  // finite: if not, a cell of 4x4 may have spread a NaN past its window.
  bool write_results(const Planes<R>& products, Range channels, const Epilogue<R>& epilogue) const;

  // The adjoint of that, for the weights' gradient.
  void spread(const Tile<R>& partner, const Planes<R>& transformed) const;
};

// Fills a `transformed` matrix for each point from one for each tap.
template <class R>
void transform_weights(const Square& square, const Matrices<R>& weights,
                       const Matrices<R>& transformed, int threads);

// The adjoint of that, which it adds to `sums`.
template <class R>
void add_to_taps(const Square& square, const Matrices<R>& transformed, const Matrices<R>& sums);

}  // namespace pdconv::cpu
