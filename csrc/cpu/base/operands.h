// Turns weights and tiles into the operands of a product. Those as wide as the sums need no
// turning.
#pragma once

#include "cpu/base/matrices.h"
#include "cpu/base/narrow.h"
#include "cpu/base/tile_access.h"

namespace pdconv::cpu {

// A parameter as `Matrices` lays it out, but with neighbouring rows sharing words. The matrices
// keep their sum, so a difference kernel's stays zero. As quads they share the first one's row of
// scales, and in its place the second has each column's total.
template <class Operand>
class NarrowMatrices : public Matrices<Operand> {
 public:
  NarrowMatrices(const View& parameter, int row_axis, int column_axis, int threads = 1);
};

// A product's right operand.
template <class Operand>
using Weights = std::conditional_t<kIsNarrow<Operand>, NarrowMatrices<Operand>, Matrices<Operand>>;

// Whether pairs serve a product over this many channels in each group. No pair may span two groups.
inline bool suits_pairs(Index channels, Index groups) {
  return channels >= tuning::kLeastPairedChannels && (groups == 1 || channels % 2 == 0);
}

// A box of an interleaved bf16 tensor, in its own memory. It is absent for any other.
inline Tile<BFloat16> bf16_in_place(const View& view, const Box& box) {
  if (!view || view.dtype != DType::kBFloat16 || view.stride[kChannel] != 1) return {};
  return uncopied_tile<BFloat16>(view, box, VectorAxis::kChannels);
}

// How a tile became quads: what the largest byte stands for, once the offset was added.
struct Rounding {
  float scale = 0;
  float offset = 0;
};

// A thread's memory for one operand. Each call replaces what the last one returned.
template <class R, class Operand>
class Operands {
 public:
  // Part of a tile, for a product of pairs over channels.
  Tile<Operand> over_channels(const Tile<R>& tile, const Box& box);

  // The same from a tensor, with a border of zeros. The prologue has no affine. Quads share one
  // `scale`, so that taps can be summed, and need `bias_for`.
  Tile<Operand> over_channels(const View& view, const Box& box, const Prologue<R>& prologue);

  const R* scale() const { return &rounding_.scale; }

  // `bias`, less what `weights` of several taps make of the byte that stands for zero.
  const R* bias_for(const Matrices<Operand>& weights, const R* bias);

  // Whole rows of a tile, for a product over pixels. Every `nth` row of `box` is paired with the
  // one below, or with zeros at the end of `box`. With `nth` 2, the result has half the rows.
  Tile<Operand> over_rows(const Tile<R>& tile, const Box& box, Index nth);

  // The same for a band of one frame whose pixels need no order. The result is one row of pairs.
  template <class T>
  Tile<Operand> over_pixels(const Tile<T>& tile, const Box& band);

 private:
  Tile<Operand> reserve(const Box& box);

  Scratch words_, values_, bias_;
  Rounding rounding_;
};

template <class R>
class Operands<R, R> {
 public:
  Tile<R> over_channels(const Tile<R>& tile, const Box&) { return tile; }
  Tile<R> over_rows(const Tile<R>& tile, const Box&, Index) { return tile; }
  Tile<R> over_pixels(const Tile<R>& tile, const Box& band) {
    return tile.part(band.with_channels(tile.box.channels));
  }

  Tile<R> over_channels(const View& view, const Box& box, const Prologue<R>& prologue) {
    const Tile<R> tile = values_.packed_tile<R>(box);
    load_tile(view, tile, prologue);
    return tile;
  }

 private:
  Scratch values_;
};

}  // namespace pdconv::cpu
