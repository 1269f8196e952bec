// Matrix products between tiles along channels, for the dense stencil and the block.
#pragma once

#include <deque>

#include "tile.h"

namespace pdconv::cpu {

// Where a product's results go, and what happens to them on the way. Only `out` is required.
template <class R>
struct Epilogue {
  Tile<R> out;
  const R* bias = nullptr;
  bool relu = false;
  Tile<R> addend = {}, gate = {};

  bool flat(Index columns) const {
    return out.flat(columns) && addend.flat(columns) && gate.flat(columns);
  }

  // A product with these results, for `pixels` from (t, y, x) on.
  Product<R> product(Index t, Index y, Index x, Index pixels) const {
    Product<R> p;
    p.rows = pixels, p.columns = out.box.channels.size();
    p.c = out.at(t, y, x), p.c_row = out.pixel;
    p.bias = bias, p.relu = relu;
    if (addend) p.addend = addend.at(t, y, x), p.addend_row = addend.pixel;
    if (gate) p.gate = gate.at(t, y, x), p.gate_row = gate.pixel;
    return p;
  }
};

// A 1x1 convolution over a box of one frame.
template <class R>
void project(const Tile<R>& in, const Matrices<R>& weights, const Epilogue<R>& epilogue,
             const Box& box) {
  const Index t = box.frames.begin, x = box.columns.begin, columns = box.columns.size();
  const Index step = in.flat(columns) && epilogue.flat(columns) ? box.rows.size() : 1;
  for (Index y = box.rows.begin; y < box.rows.end; y += step) {
    Product<R> p = epilogue.product(t, y, x, step * columns);
    p.depth = in.box.channels.size();
    p.a = in.at(t, y, x), p.a_row = in.pixel;
    p.b = weights.data(), p.b_depth = weights.pitch();
    multiply(p);
  }
}

// sums[i][j] += the sum over rows x columns pixels of left[i] * right[j].
// Vectors of `right` may overhang.
template <class R>
void correlate(const Tile<R>& left, const R* left_start, const Tile<R>& right, const R* right_start,
               Index rows, Index columns, R* sums, Index pitch) {
  constexpr Index kMostTerms = 64;
  if (left.flat(columns) && right.flat(columns)) columns *= rows, rows = 1;
  Term terms[kMostTerms];
  Product<R> p;
  p.rows = left.box.channels.size(), p.columns = right.box.channels.size(), p.depth = columns;
  p.a = left_start, p.a_row = 1, p.a_depth = left.pixel;
  p.b = right_start, p.b_depth = right.pixel;
  p.addend = p.c = sums, p.addend_row = p.c_row = pitch;
  p.terms = terms;
  for (Index y = 0; y < rows; y += kMostTerms) {
    p.term_count = std::min(kMostTerms, rows - y);
    for (Index i = 0; i < p.term_count; ++i) terms[i] = {(y + i) * left.row, (y + i) * right.row};
    multiply(p);
  }
}

// A weight gradient for each part, added in a fixed order.
template <class R>
class PartialMatrices {
 public:
  PartialMatrices(int parts, Index depth, Index rows, Index columns) {
    for (int part = 0; part < parts; ++part) parts_.emplace_back(depth, rows, columns);
  }

  // The thread that will use a part clears it, and so has it in cache.
  const Matrices<R>& start(int part) const {
    std::fill_n(parts_[part].data(), parts_[part].size(), R{0});
    return parts_[part];
  }

  void write(const View& parameter, int row_axis, int column_axis) const {
    R* total = parts_[0].data();
    const Index vectors = parts_[0].size() / kLanes<R>;
    const int parts = static_cast<int>(parts_.size());
    parallel_parts(useful_threads(parts, 4.0 * vectors * (parts - 1)) > 1 ? parts : 1, vectors,
                   [&](int, Index begin, Index end) {
                     for (int part = 1; part < parts; ++part) {
                       const R* other = parts_[part].data();
                       for (Index i = begin * kLanes<R>; i < end * kLanes<R>; i += kLanes<R>) {
                         store(total + i, load(total + i) + load(other + i));
                       }
                     }
                   });
    parts_[0].store(parameter, row_axis, column_axis, parts);
  }

 private:
  std::deque<Matrices<R>> parts_;
};

// Enough pixels for a product to amortise its weights, and few enough to stay in the first cache.
template <class R>
Index band_pixels(Index channels) {
  return std::clamp<Index>(32768 / (channels * sizeof(R)), 96, 1024);
}

}  // namespace pdconv::cpu
