// Filters a bundle's channels in a tile, each alone, by any taps.
#pragma once

#include "cpu/base/filter/bundle.h"
#include "cpu/base/filter/loop_bodies.h"
#include "cpu/base/filter/tap_order.h"
#include "cpu/base/matrices.h"

namespace pdconv::cpu {

// A branch's taps, as offsets in a tile and a bundle's weights.
template <class R>
struct Taps {
  const TapOrder& order;
  Index offsets[TapOrder::kMost];
  Vec<R> weights[TapOrder::kMost];

  Taps(const Stencil& stencil, const TapOrder& branch, const Tile<R>& tile, const Bundle<R>& bundle,
       const Matrices<R>& packed)
      : order(branch) {
    const R* matrix = packed.data() + order.branch * packed.matrix_size();
    for (int i = 0; i < order.count; ++i) {
      const int k = order.index[i];
      offsets[i] = order.direction * tile.offset(k < 0 ? order.centre : stencil.taps[k]);
      weights[i] = bundle.pick(k < 0 ? nullptr : matrix + k * packed.pitch());
    }
  }
};

// out = relu?(bias + sum over taps of weight * in[offset]).
template <class R>
void filter(const Runs& runs, const Taps<R>& taps, Cursor<R> in, Vec<R> bias, bool relu,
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
void backpropagate(const Runs& runs, const Taps<R>& taps, Cursor<R> grad,
                   const InputCursors<R>& inputs, Sums<R>& sums);

// out = in, or zero if that is absent.
template <class R>
void assign(const Runs& runs, Cursor<R> in, Cursor<R> out);

// By lane, the sum of the values.
template <class T>
Vec<RealOf<T>> sum(const Runs& runs, Cursor<T> in);

// By lane, the sum of some distances and that of their squares.
template <class R>
struct Distances {
  Vec<R> sum = {};
  Vec<R> squares = {};
};

template <class T>
Distances<RealOf<T>> sum_distances(const Runs& runs, Cursor<T> in, Vec<RealOf<T>> centre);

}  // namespace pdconv::cpu
