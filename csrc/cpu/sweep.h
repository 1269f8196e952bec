// The depthwise arithmetic: loops over runs of vectors, whatever their lanes stand for.
#pragma once

#include "tile.h"

namespace pdconv::cpu {

// The next vector is `step` on, and the next run starts `row` after this one.
template <class R>
struct Cursor {
  R* data = nullptr;
  Index step = 0, row = 0;
};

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
    const Index rows = box.rows.size(), columns = box.columns.size();
    if (lanes == Lanes::kChannels) return {rows, columns, channels, channels};
    const Index vectors = ceil_div(columns, kLanes<R>);
    return {rows, vectors, kLanes<R>, static_cast<int>(columns - (vectors - 1) * kLanes<R>)};
  }

  Cursor<R> cursor(const Tile<R>& tile, Index t, Index y, Index x, Index stride_y = 1,
                   Index stride_x = 1) const {
    if (!tile) return {};
    const Index step = lanes == Lanes::kChannels ? tile.pixel * stride_x : kLanes<R>;
    return {tile.at(t, y, x) + (channel - tile.box.channels.begin), step, tile.row * stride_y};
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
  for (Index c = channels.begin; c < channels.end; c += kLanes<R>) {
    body(Group<R>{lanes, c, static_cast<int>(std::min<Index>(kLanes<R>, channels.end - c))});
  }
}

// Some taps, as offsets in a tile and a group's weights.
template <class R>
struct Taps {
  int count = 0;
  int index[kMaxTaps];  // in the stencil
  Index offsets[kMaxTaps];
  Vec<R> weights[kMaxTaps];

  // The taps of one branch, or of all for -1. `direction` is -1 to go against them.
  Taps(const Stencil& stencil, int branch, int direction, const Tile<R>& tile,
       const Group<R>& group, const Matrices<R>& packed) {
    const R* matrix = packed.data() + std::max(branch, 0) * packed.matrix_size();
    for (int k = 0; k < stencil.count; ++k) {
      if (branch >= 0 && !(stencil.readers[k] >> branch & 1)) continue;
      index[count] = k;
      offsets[count] = direction * tile.offset(stencil.taps[k]);
      weights[count++] = group.pick(matrix + k * packed.pitch());
    }
  }
};

// out = relu?(bias + sum over taps of weight * in[offset]). Vectors of `in` may overhang.
template <class R>
void filter(const Sweep& sweep, const Taps<R>& taps, Cursor<R> in, Vec<R> bias, bool relu,
            Cursor<R> out);

template <class R>
struct Adjoint {
  Cursor<R> grad, x, addend, grad_x;  // the last two may be absent, or the same
  bool affine = false;
  Vec<R> scale, shift;
  // These grow: one for each tap, and then the affine's gradient.
  Vec<R> weight_sums[kMaxTaps], scale_sum = {}, shift_sum = {};
};

// The backward of `filter` at its input pixels, with `taps` reversed: all gradients in one pass.
template <class R>
void backpropagate(const Sweep& sweep, const Taps<R>& taps, Adjoint<R>& adjoint);

// By lane, the sum of the values, and that of their squared distances from `centre`.
template <class R>
Vec<R> sum(const Sweep& sweep, Cursor<R> in);
template <class R>
Vec<R> sum_of_squares(const Sweep& sweep, Cursor<R> in, Vec<R> centre);

}  // namespace pdconv::cpu
