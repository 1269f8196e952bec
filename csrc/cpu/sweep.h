// The depthwise arithmetic: loops over runs of vectors, whatever their lanes stand for.
#pragma once

#include "slide.h"
#include "tile.h"

namespace pdconv::cpu {

struct Sweep {
  Index rows, vectors;
  int lanes, last_lanes;  // those in use in a vector, and in the last one of a run
};

// One vector's worth of channels, or one channel along columns.
template <class R>
struct Group {
  Lanes lanes;
  Index channel;
  int channels;

  Sweep sweep(const Box& box) const {
    const Index rows = box.rows.size();
    const Index columns = box.columns.size();
    if (lanes == Lanes::kChannels) return {rows, columns, channels, channels};
    const Index vectors = ceil_div(columns, kLanes<R>);
    return {rows, vectors, kLanes<R>, static_cast<int>(columns - (vectors - 1) * kLanes<R>)};
  }

  Cursor<R> cursor(const Tile<R>& tile, Index t, Index y, Index x, Index stride_y = 1,
                   Index stride_x = 1) const {
    if (!tile) return {};
    const Index step = lanes == Lanes::kChannels ? tile.pixel * stride_x : kLanes<R>;
    return {tile.at(t, y, x) + (channel - tile.box.channels.begin) * tile.channel, step,
            tile.row * stride_y};
  }
  Cursor<R> cursor(const Tile<R>& tile, Index t, const Box& box) const {
    return cursor(tile, t, box.rows.begin, box.columns.begin);
  }

  // This group's values from a padded row of per-channel values.
  Vec<R> pick(const R* values, R otherwise = 0) const {
    if (!values) return splat(otherwise);
    return lanes == Lanes::kChannels ? load(values + channel) : splat(values[channel]);
  }

  // Adds sums that were kept by lane to per-channel totals, which are padded too.
  void add(Vec<R> sums, double* totals) const {
    if (lanes == Lanes::kColumns) return void(totals[channel] += sum_lanes<R>(sums));
    PDCONV_UNROLL
    for (int i = 0; i < kLanes<R>; ++i) totals[channel + i] += sums[i];
  }

  Box narrowed(Box box) const {
    box.channels = {channel, channel + channels};
    return box;
  }
};

template <class R, class Body>
PDCONV_INLINE void for_each_group(Lanes lanes, Range channels, Body&& body) {
  const Index step = lanes == Lanes::kChannels ? kLanes<R> : 1;
  for (Index c = channels.begin; c < channels.end; c += step) {
    body(Group<R>{lanes, c, static_cast<int>(std::min(step, channels.end - c))});
  }
}

// A branch's taps, as offsets in a tile and a group's weights.
template <class R>
struct Taps {
  const TapOrder& order;
  Index offsets[TapOrder::kMost];
  Vec<R> weights[TapOrder::kMost];

  Taps(const Stencil& stencil, const TapOrder& branch, const Tile<R>& tile, const Group<R>& group,
       const Matrices<R>& packed)
      : order(branch) {
    const R* matrix = packed.data() + order.branch * packed.matrix_size();
    for (int i = 0; i < order.count; ++i) {
      const int k = order.index[i];
      offsets[i] = order.direction * tile.offset(k < 0 ? order.centre : stencil.taps[k]);
      weights[i] = group.pick(k < 0 ? nullptr : matrix + k * packed.pitch());
    }
  }
};

// out = relu?(bias + sum over taps of weight * in[offset]).
template <class R>
void filter(const Sweep& sweep, const Taps<R>& taps, Cursor<R> in, Vec<R> bias, bool relu,
            Cursor<R> out);

template <class R>
struct Sums {
  Vec<R> weights[TapOrder::kMost];
  AffineSums<R> affine;

  Sums(int count, const AffineSums<R>& start) : affine(start) {
    std::fill_n(weights, count, Vec<R>{});
  }
};

// The backward of `filter` at its input pixels, with `taps` reversed: all gradients in one pass.
template <class R>
void backpropagate(const Sweep& sweep, const Taps<R>& taps, Cursor<R> grad,
                   const InputCursors<R>& inputs, Sums<R>& sums);

// out = in, or zero if that is absent.
template <class R>
void assign(const Sweep& sweep, Cursor<R> in, Cursor<R> out);

// By lane, the sum of the values, and that of their squared distances from `centre`.
template <class R>
Vec<R> sum(const Sweep& sweep, Cursor<R> in);
template <class R>
Vec<R> sum_of_squares(const Sweep& sweep, Cursor<R> in, Vec<R> centre);

}  // namespace pdconv::cpu
