// The dense stencil as an implicit matrix product over taps, which both its passes are.
#pragma once

#include <vector>

#include "cpu/base/products.h"
#include "cpu/base/tiling.h"
#include "cpu/dense/winograd.h"

namespace pdconv::cpu {

// `pixels` are how many of x's, and of the convolution's outputs, go with one of the domain's.
template <class R>
Tiling dense_tiling(int threads, const Stencil& stencil, const View& domain, const View& x,
                    const View& weight, std::pair<double, double> pixels,
                    const std::optional<Square>& square) {
  const Index outputs = weight.size[0];
  const Index inputs = x.size[kChannel];
  const Index channels = domain.size[kChannel];
  const Index groups = inputs / weight.size[1];
  const double values = pixels.first * pitch_for<R>(inputs) + pixels.second * pitch_for<R>(outputs);
  const double products = inputs * stencil.count * ceil_div(outputs / groups, kLanes<R>);
  const double tiles = square && square->side == 4 ? tuning::kLargeCellTiles : 1;
  return {domain,
          {channels, static_cast<Index>(values * sizeof(R) / tiles), Reach(stencil).halo(),
           square ? square->period() : Tap{1, 1, 1}},
          threads,
          elements(domain) / channels * (pixels.second * products / 2 + 8)};
}

// How many taps at a time lie side by side, so that a tile with no gaps makes them one term.
inline int adjacent_taps(const Stencil& stencil) {
  const auto follows = [&](int k) {
    const Tap a = stencil.taps[k - 1];
    const Tap b = stencil.taps[k];
    return a.t == b.t && a.y == b.y && a.x + 1 == b.x;
  };
  int run = 1;
  while (run < stencil.count && follows(run)) ++run;
  for (int k = run; k < stencil.count; ++k) {
    if (k % run && !follows(k)) return 1;
  }
  return stencil.count % run ? 1 : run;
}

// Applies the taps, or with `direction` -1 their adjoint, to the tile `in` of `source`.
template <class R, class Operand = R>
class Convolver {
 public:
  Convolver(const Stencil& stencil, int direction, const View& source,
            const Matrices<Operand>& weights)
      : stencil_(stencil),
        direction_(direction),
        source_(source),
        weights_(weights),
        adjacent_(direction > 0 && !kIsScaled<Operand> ? adjacent_taps(stencil) : 1) {}

  // `copies` are the frames whose results are added into the box's one frame.
  void run(const Tile<Operand>& in, const Epilogue<R>& epilogue, const Box& box, Range copies) {
    if (is_point(stencil_)) return project(in, weights_, epilogue, box);
    // The adjoint of a stride reaches every so many columns with the same taps.
    const Index period = direction_ > 0 ? 1 : stencil_.stride_x;
    const Index t = box.frames.begin;
    const Index end = box.columns.end;
    const Index channels = in.box.channels.size();
    for (Index y = box.rows.begin; y < box.rows.end; ++y) {
      for (Index x = box.columns.begin; x < std::min(box.columns.begin + period, end); ++x) {
        auto p = epilogue.template product<Operand>(t, y, x, ceil_div(end - x, period), period);
        use_weights(p, weights_, channels, p.columns);
        const bool gapless = in.pixel == p.depth && weights_.matrix_size() == p.depth * p.b_depth;
        const int run = gapless ? adjacent_ : 1;
        find_terms(in, copies, y, x, run);
        p.depth *= run;
        p.a = in.data;
        p.a_row = in.pixel * (direction_ > 0 ? stencil_.stride_x : 1);
        p.terms = terms_.data();
        p.term_count = static_cast<Index>(terms_.size());
        multiply(p);
      }
    }
  }

 private:
  // For each `run` of taps that brings the result at (y, x) anything.
  void find_terms(const Tile<Operand>& in, Range copies, Index y, Index x, int run) {
    const Index sy = stencil_.stride_y;
    const Index sx = stencil_.stride_x;
    const bool any_frame = stencil_.replicate_time && direction_ > 0;
    terms_.clear();
    for (Index copy = copies.begin; copy < copies.end; ++copy) {
      for (int k = 0; k < stencil_.count; k += run) {
        const Tap tap = stencil_.taps[k];
        const Index frame = copy + direction_ * tap.t;
        Index row = y * sy + tap.y;
        Index column = x * sx + tap.x;
        if (direction_ < 0) {
          row = y - tap.y;
          column = x - tap.x;
          if (is_strided(stencil_)) {
            if (row % sy || column % sx) continue;
            row /= sy;
            column /= sx;
          }
        }
        const bool inside = Range{0, source_.size[kRow]}.contains(row) &&
                            (any_frame || Range{0, source_.size[kTime]}.contains(frame));
        if (!inside && !kIsScaled<Operand>) continue;  // whose zeros are not zero bytes
        terms_.push_back({in.at(frame, row, column) - in.data, k * weights_.matrix_size()});
      }
    }
  }

  const Stencil& stencil_;
  const int direction_;
  const View& source_;
  const Matrices<Operand>& weights_;
  const int adjacent_;
  std::vector<Term> terms_;
};

}  // namespace pdconv::cpu
