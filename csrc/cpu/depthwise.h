// What the depthwise stencil, its statistics and the block share.
#pragma once

#include <vector>

#include "copy.h"
#include "sweep.h"

namespace pdconv::cpu {

inline bool is_planar(const View& x) {
  return x.stride[kColumn] == 1 && (x.stride[kChannel] != 1 || x.size[kChannel] == 1);
}

// Vectors run along columns if there are too few channels to fill one. They also do for a planar
// tensor with long rows and too little arithmetic, in `passes` over a tile, to pay for a
// transposition.
template <class R>
Lanes lanes_for(const View& x, const Stencil& stencil, Index passes = 1) {
  constexpr Index L = kLanes<R>;
  const Index channels = x.size[kChannel];
  const Index columns = x.size[kColumn];
  const bool planar = is_planar(x);
  const bool few_channels = planar ? 2 * channels < std::min(columns, L)
                                   : channels <= std::min<Index>(kMostShuffledChannels, L / 2) &&
                                         4 * channels * stencil.stride_x <= columns;
  const bool light =
      planar && columns >= 6 * L && passes * stencil.count <= 9 && !is_strided(stencil);
  return (few_channels || light) && stencil.stride_x <= 2 ? Lanes::kColumns : Lanes::kChannels;
}

// Whether a grid should slide down the rows: they are short, or hold the lanes.
inline bool slides_down(const View& x, Lanes lanes, const Stencil& stencil) {
  const Tap halo = Reach(stencil).halo();
  const bool tall = x.size[kColumn] < 12 + halo.x && x.size[kRow] > 2 * x.size[kColumn];
  return lanes == Lanes::kColumns || (tall && halo.y > 0);
}

// For a kernel that keeps `buffers` values in cache for each of a tile's elements, and
// takes up to `most_bytes` of a pixel at a time.
template <class R>
TileShape depthwise_shape(const View& x, Lanes lanes, Tap halo, Index buffers,
                          Index most_bytes = 256) {
  constexpr Index L = kLanes<R>;
  constexpr Index kSize = sizeof(R);
  // One plane is contiguous however small it is cut, so it may as well fit the first-level cache.
  if (lanes == Lanes::kColumns) {
    const Index planes = is_planar(x) ? 1 : x.size[kChannel];
    return {planes, 4 * planes * buffers * kSize, halo, {1, 1, L}, true};
  }
  const bool planar = x.stride[kChannel] != 1;
  const Index most = planar ? L : most_bytes / kSize;
  const Index channels = x.size[kChannel];
  const Index chunk = round_up(ceil_div(channels, ceil_div(channels, most)), L);
  return {chunk, buffers * pitch_for<R>(chunk) * kSize, halo, {1, 1, 1}, planar};
}

// A depthwise stencil's tensors, with channels along each row.
template <class R>
struct DepthwiseParameters {
  Matrices<R> weights, bias, affine;

  // `weight` is (C, K) or, with `branched`, (B, C, K).
  DepthwiseParameters(const View& weight, bool branched, const View& bias_view,
                      const View& affine_view)
      : weights(weight, 1 + branched, branched), bias(bias_view, 1, 0), affine(affine_view, 0, 1) {}

  AffineSums<R> affine_of(const Group<R>& group) const {
    return {affine.data() != nullptr, group.pick(affine.row(0)), group.pick(affine.row(1))};
  }

  Prologue<R> prologue(const Stencil& stencil) const {
    return {stencil.replicate_time, affine.row(0), affine.row(1)};
  }
};

// Calls `body` with each run of the box's rows that has about `pixels` pixels.
template <class Body>
PDCONV_INLINE void for_each_band(const Box& box, Index pixels, Body&& body) {
  const Index step =
      ceil_div(box.rows.size(), ceil_div(box.rows.size() * box.columns.size(), pixels));
  Box band = box;
  for (Index t = box.frames.begin; t < box.frames.end; ++t) {
    band.frames = {t, t + 1};
    for (Index y = box.rows.begin; y < box.rows.end; y += step) {
      band.rows = {y, std::min(y + step, box.rows.end)};
      body(band);
    }
  }
}

// One group's outputs in `box`, from the tile `in` that surrounds them.
template <class R>
void filter_box(const Stencil& stencil, const Group<R>& group, const Taps<R>& taps,
                const Tile<R>& in, Vec<R> bias, bool relu, const Tile<R>& out, const Box& box) {
  const Index sy = stencil.stride_y;
  const Index sx = stencil.stride_x;
  if (group.lanes == Lanes::kColumns && sx > 1) {
    // Neighbouring lanes cannot skip columns, so all are filtered and the unwanted ones dropped.
    Box all = group.narrowed(box);
    all.columns = {box.columns.begin * sx, (box.columns.end - 1) * sx + 1};
    Scratch scratch;
    const Tile<R> wide = scratch.tile<R>(all, group.lanes);
    const Tile<R> plane = out.plane(group.channel);
    for (Index t = box.frames.begin; t < box.frames.end; ++t) {
      const Cursor<R> source = group.cursor(in, t, box.rows.begin * sy, all.columns.begin, sy);
      filter(group.sweep(all), taps, source, bias, relu, group.cursor(wide, t, all));
      for (Index y = box.rows.begin; y < box.rows.end; ++y) {
        copy_block<R, R>({wide.at(t, y, all.columns.begin), sx, 1},
                         {plane.at(t, y, box.columns.begin), 1, 1}, box.columns.size(), 1);
      }
    }
    return;
  }
  for (Index t = box.frames.begin; t < box.frames.end; ++t) {
    const Cursor<R> source =
        group.cursor(in, t, box.rows.begin * sy, box.columns.begin * sx, sy, sx);
    filter(group.sweep(box), taps, source, bias, relu, group.cursor(out, t, box));
  }
}

// Rows of per-channel sums, a set for each part, added in a fixed order.
class Totals {
 public:
  Totals(int parts, Index rows, Index channels)
      : parts_(parts),
        rows_(rows),
        pitch_(round_up(channels, 16) + 16),
        values_(parts * rows * pitch_) {}

  double* row(int part, Index r) { return values_.data() + (part * rows_ + r) * pitch_; }

  // Writes the total of row r to target[channel * stride].
  template <class R>
  void write(Index r, Index channels, R* target, Index stride = 1) {
    for (Index c = 0; c < channels; ++c) {
      double total = 0;
      for (int part = 0; part < parts_; ++part) total += row(part, r)[c];
      target[c * stride] = static_cast<R>(total);
    }
  }

 private:
  int parts_;
  Index rows_, pitch_;
  std::vector<double> values_;
};

struct BackwardTensors {
  const View &x, &carry, &grad_x, &grad_weight, &grad_bias, &grad_affine;
};

// Gathers the gradients of a depthwise stencil's parameters from its parts.
template <class R>
class ParameterGradients {
 public:
  ParameterGradients(int parts, int branches, int taps, const BackwardTensors& tensors)
      : taps_(taps),
        weights_(branches * taps),
        tensors_(tensors),
        totals_(parts, weights_ + 3, tensors.x.size[kChannel]) {}

  void add_weight(int part, const Group<R>& group, int branch, int tap, Vec<R> sums) {
    if (tensors_.grad_weight && tap >= 0) group.add(sums, totals_.row(part, branch * taps_ + tap));
  }

  void add_affine(int part, const Group<R>& group, const AffineSums<R>& sums) {
    if (!tensors_.grad_affine) return;
    group.add(sums.scale_sum, totals_.row(part, weights_));
    group.add(sums.shift_sum, totals_.row(part, weights_ + 1));
  }

  double* bias(int part) { return totals_.row(part, weights_ + 2); }

  void write() {
    const Index channels = tensors_.x.size[kChannel];
    for (Index row = 0; tensors_.grad_weight && row < weights_; ++row) {
      R* branch = tensors_.grad_weight.template at<R>() + row / taps_ * channels * taps_;
      totals_.write(row, channels, branch + row % taps_, taps_);
    }
    for (Index row = 0; tensors_.grad_affine && row < 2; ++row) {
      totals_.write(weights_ + row, channels, tensors_.grad_affine.template at<R>(row));
    }
    if (tensors_.grad_bias)
      totals_.write(weights_ + 2, channels, tensors_.grad_bias.template at<R>());
  }

 private:
  const Index taps_, weights_;
  const BackwardTensors& tensors_;
  Totals totals_;
};

inline std::vector<TapOrder> branch_orders(const Stencil& stencil, Index branches, int sign,
                                           bool downward) {
  std::vector<TapOrder> orders;
  for (int b = 0; b < branches; ++b) orders.emplace_back(stencil, b, sign, downward);
  return orders;
}

// Adds each channel's sum over `box` to `totals`.
template <class R>
void add_channel_sums(Lanes lanes, const Tile<R>& tile, const Box& box, double* totals) {
  for_each_group<R>(lanes, box.channels, [&](const Group<R>& group) {
    Vec<R> sums = {};
    for (Index t = box.frames.begin; t < box.frames.end; ++t) {
      sums += sum(group.sweep(box), group.cursor(tile, t, box));
    }
    group.add(sums, totals);
  });
}

// Whether a backward pass over the input's tiles sees each output's gradient at its own position.
inline bool tiles_cover_outputs(const Stencil& stencil) {
  const Reach reach(stencil);
  const Tap low = reach.low;
  const Tap high = reach.high;
  const Tap shrink = stencil.shrink;
  return std::max({low.t, low.y, low.x}) <= 0 &&
         std::min({high.t, high.y, high.x, shrink.t, shrink.y, shrink.x}) >= 0;
}

// The bias's gradient in a pass of its own, for stencils whose tiles do not cover the outputs.
void sum_channels(int threads, const View& grad, const View& sums);

}  // namespace pdconv::cpu
