// Matrix products between tiles along channels, for the dense stencil and the block.
#pragma once

#include "cpu/base/gemm.h"
#include "cpu/base/operands.h"

namespace pdconv::cpu {

// Where a product's results go, and what happens to them on the way. Only `out` is required.
template <class R>
struct Epilogue {
  Tile<R> out;
  const R* bias = nullptr;
  bool relu = false;
  Tile<R> addend = {};
  Tile<R> gate = {};
  // For narrow operands, as in `Product`. With `rounded_out`, `out` has only its box.
  const R* a_scale = nullptr;
  Tile<BFloat16> rounded_out = {};
  Tile<BFloat16> rounded_addend = {};

  bool flat(Index columns) const {
    return out.flat(columns) && addend.flat(columns) && gate.flat(columns) &&
           rounded_out.flat(columns) && rounded_addend.flat(columns);
  }

  // A product with these results, for `pixels` from (t, y, x) on, each `step` columns apart.
  template <class Operand = R>
  Product<R, Operand> product(Index t, Index y, Index x, Index pixels, Index step = 1) const {
    Product<R, Operand> p;
    p.rows = pixels;
    p.columns = out.box.channels.size();
    p.bias = bias;
    p.relu = relu;
    p.a_scale = a_scale;
    const auto point = [&](const auto& tile, auto*& start, Index& row) {
      if (!tile) return;
      start = tile.at(t, y, x);
      row = step * tile.pixel;
    };
    point(out, p.c, p.c_row);
    point(rounded_out, p.rounded_c, p.c_row);
    point(addend, p.addend, p.addend_row);
    point(rounded_addend, p.rounded_addend, p.addend_row);
    point(gate, p.gate, p.gate_row);
    return p;
  }
};

// `TileAccess` for a product's output and addend. Narrow operands need no copy of those in bf16.
template <class R, class Operand>
class ProductOutput {
 public:
  explicit ProductOutput(const View& out, const View& addend = kAbsent)
      : out_(out), addend_(addend), output_(out), addends_(addend) {}

  Epilogue<R> open(const Box& box) {
    Epilogue<R> epilogue;
    epilogue.out.box = box;
    if constexpr (kIsNarrow<Operand>) {
      epilogue.rounded_out = bf16_in_place(out_, box);
      epilogue.rounded_addend = bf16_in_place(addend_, box);
    }
    if (!epilogue.rounded_out) epilogue.out = output_.open(box);
    if (!epilogue.rounded_addend) epilogue.addend = addends_.read(box);
    return epilogue;
  }

  void close() { output_.close(); }

 private:
  static constexpr View kAbsent = {};

  const View &out_, &addend_;
  TileAccess<R> output_, addends_;
};

// The same for a factor of 1x1 products. Boxes lie inside the tensor.
template <class R, class Operand>
class ProductInput {
 public:
  explicit ProductInput(const View& view) : view_(view), access_(view) {}

  // `copy`, if present, already holds the box.
  void load(const Box& box, bool relu = false, const Tile<R>& copy = {}) {
    rounded_ = kIsNarrow<Operand> && !relu ? bf16_in_place(view_, box) : Tile<BFloat16>{};
    if (rounded_) return void(tile_ = {});
    tile_ = copy && !access_.uncopied() ? copy : access_.read(box, {false, nullptr, nullptr, relu});
  }

  // What was loaded is in one of these two.
  const Tile<R>& tile() const { return tile_; }
  const Tile<BFloat16>& rounded() const { return rounded_; }

  template <class Body>
  void with_tile(Body&& body) const {
    if constexpr (kIsNarrow<Operand>) {
      if (rounded_) return body(rounded_);
    }
    body(tile_);
  }

  Tile<Operand> over_channels(const Box& band) {
    return rounded_ ? operands_.over_channels(view_, band.with_channels(rounded_.box.channels), {})
                    : operands_.over_channels(tile_, band);
  }

 private:
  const View& view_;
  TileAccess<R> access_;
  Operands<R, Operand> operands_;
  Tile<R> tile_;
  Tile<BFloat16> rounded_;
};

// Has `p` take `channels` to `outputs` through `weights`. Where those are grouped, they have
// only one group's share of the inputs, or of the outputs.
template <class R, class Operand>
void use_weights(Product<R, Operand>& p, const Matrices<Operand>& weights, Index channels,
                 Index outputs) {
  const Index inputs = operands_for<Operand>(channels);
  p.b = weights.data();
  p.b_depth = weights.pitch();
  p.depth = inputs;
  p.columns = outputs;
  if (inputs == weights.rows() && outputs == weights.columns()) return;
  p.groups = inputs * outputs / (weights.rows() * weights.columns());
  p.depth /= p.groups;
  p.columns /= p.groups;
  p.a_group = p.depth;
  p.c_group = p.columns;
  p.b_group = inputs == weights.rows() ? p.depth * weights.pitch() : p.columns;
}

// Has `p` add the products of `left` channels and `right` ones to matrix k of `sums`. Where those
// are grouped, they have only one group's share of the left.
template <class R, class Operand>
void use_sums(Product<R, Operand>& p, const Matrices<R>& sums, Index k, Index left, Index right) {
  p.groups = left / sums.rows();
  p.rows = sums.rows();
  p.columns = right / p.groups;
  p.a_group = p.rows;
  p.b_group = p.columns;
  p.c_group = p.columns;
  p.c = sums.data() + k * sums.matrix_size();
  p.c_row = sums.pitch();
  p.add_to_c();
}

// A 1x1 convolution over a box of one frame.
template <class R, class Operand>
void project(const Tile<Operand>& in, const Matrices<Operand>& weights, const Epilogue<R>& epilogue,
             const Box& box) {
  const Index t = box.frames.begin;
  const Index x = box.columns.begin;
  const Index columns = box.columns.size();
  const Index step = in.flat(columns) && epilogue.flat(columns) ? box.rows.size() : 1;
  for (Index y = box.rows.begin; y < box.rows.end; y += step) {
    auto p = epilogue.template product<Operand>(t, y, x, step * columns);
    p.a = in.at(t, y, x);
    p.a_row = in.pixel;
    use_weights(p, weights, in.box.channels.size(), p.columns);
    multiply(p);
  }
}

// Matrix k of sums[i][j] += the sum over rows x columns pixels of left[i] * right[j].
// Vectors of `right` may overhang.
template <class R, class Operand>
void correlate(const Tile<Operand>& left, const Operand* left_start, const Tile<Operand>& right,
               const Operand* right_start, Index rows, Index columns, const Matrices<R>& sums,
               Index k = 0) {
  constexpr Index kMostTerms = 64;
  if (left.flat(columns) && right.flat(columns)) {
    columns *= rows;
    rows = 1;
  }
  Term terms[kMostTerms];
  Product<R, Operand> p;
  p.depth = columns;
  p.a = left_start;
  p.a_row = 1;
  p.a_depth = left.pixel;
  p.b = right_start;
  p.b_depth = right.pixel;
  use_sums(p, sums, k, left.box.channels.size(), right.box.channels.size());
  p.terms = terms;
  for (Index y = 0; y < rows; y += kMostTerms) {
    p.term_count = std::min(kMostTerms, rows - y);
    for (Index i = 0; i < p.term_count; ++i) terms[i] = {(y + i) * left.row, (y + i) * right.row};
    multiply(p);
  }
}

// `correlate` over a band of one frame.
template <class R, class Operand>
class BandCorrelator {
 public:
  template <class Left, class Right>
  void add(const Tile<Left>& left, const Tile<Right>& right, const Box& band,
           const Matrices<R>& sums) {
    const Tile<Operand> first = left_.over_pixels(left, band);
    const Tile<Operand> second = right_.over_pixels(right, band);
    correlate(first, first.data, second, second.data, first.box.rows.size(),
              first.box.columns.size(), sums);
  }

 private:
  Operands<R, Operand> left_, right_;
};

// Enough pixels for a product to amortise its weights, and few enough to stay in the first cache.
template <class R>
Index band_pixels(Index channels) {
  return std::clamp<Index>(tuning::kBandBytes / (channels * sizeof(R)), tuning::kLeastBandPixels,
                           tuning::kMostBandPixels);
}

}  // namespace pdconv::cpu
