// What the deformable forward and backward share. Both work on slabs of channels, copied into the
// grid of cells so that no corner needs a bounds check, and on tiles of output pixels.
#pragma once

#include "cpu/base/box.h"
#include "cpu/base/parallel.h"
#include "cpu/base/spans.h"
#include "cpu/paths.h"
#include "deform.h"

namespace pdconv::cpu {

// Pixels in a tile: a multiple of the rows and columns that the matrix product keeps in registers,
// for every instruction set.
constexpr int kTilePixels = 96;

// No pair may span two groups, of either kind. A lone group's last pair may end in a slab's
// padding, which only narrow slabs lack.
inline bool wants_pairs(const DeformShape& shape, const View& x) {
  const bool even =
      (shape.group_channels | shape.offset_group_channels | shape.group_out_channels) % 2 == 0;
  const bool lone = shape.group_channels == shape.channels && shape.offset_groups == 1;
  const bool padded = 2 * shape.channels > kLanes<float>;
  return x.dtype == DType::kBFloat16 && (even || (lone && padded)) &&
         shape.group_out_channels >= tuning::kLeastPairedDeformOutputs;
}

// Cuts each offset group's channels into slabs of whole vectors, but for its last.
template <class R>
struct Slabs {
  static constexpr Index kWidest = tuning::kMostChannelBytes / sizeof(R);
  Index group_channels, vectors, per_group, count, width;

  // The slabs of a group divide evenly among `splits`, as far as there are vectors.
  explicit Slabs(const DeformShape& shape, Index splits = 1)
      : group_channels(shape.offset_group_channels),
        vectors(ceil_div(group_channels, kLanes<R>)),
        per_group(std::min(vectors, round_up(ceil_div(group_channels, kWidest), splits))),
        count(per_group * shape.offset_groups),
        width(ceil_div(vectors, per_group) * kLanes<R>) {}

  Range channels(Index slab) const {
    const Range share = share_of(vectors, slab % per_group, per_group);
    const Index first = share.begin * kLanes<R>;
    return range_of(slab / per_group * group_channels + first,
                    std::min(share.size() * kLanes<R>, group_channels - first));
  }
};

// Calls `body(the group's channels within the slab, its output channels)` for each weight group.
template <class Body>
void for_each_weight_group(const DeformShape& shape, const Range& slab, Body&& body) {
  for (Index first = slab.begin; first < slab.end;) {
    const Index group = first / shape.group_channels;
    const Index end = std::min(slab.end, (group + 1) * shape.group_channels);
    body(Range{first, end}, range_of(group * shape.group_out_channels, shape.group_out_channels));
    first = end;
  }
}

// One tap's samples over a tile.
template <class R>
struct TapSamples {
  Index start[kTilePixels];  // of the first corner, in elements from the first cell
  R share[4][kTilePixels];
};

// Turns offsets and masks into samples, a tile at a time.
template <class R>
class Locator {
 public:
  Locator(const DeformShape& shape, const View& offset, const View& mask)
      : shape_(shape),
        offset_(offset),
        mask_(mask),
        fields_(Buffer<R>::zeros(Index{3} * shape.taps * kTilePixels)) {
    if (!mask) std::fill_n(masks(0), Index{shape.taps} * kTilePixels, R{1});
  }

  // Fills `samples[tap]`. Up to a whole vector, the places past the tile get harmless samples.
  void locate(Index image, Index group, const Range& tile, Index pitch, TapSamples<R>* samples) {
    read(image, group, tile);
    const DeformShape shape = shape_;
    for (int k = 0; k < shape.taps; ++k) {
      TapSamples<R>& tap = samples[k];
      for_each_sample(k, tile, [&](int p, const Sample<R>& sample) PDCONV_INLINE_LAMBDA {
        tap.start[p] = shape.cell(sample.y, sample.x) * pitch;
        PDCONV_UNROLL
        for (int corner = 0; corner < 4; ++corner) tap.share[corner][p] = sample.share(corner);
      });
    }
  }

  // Writes a tile of the gradients from `dots`, which is (taps, kTilePixels, 4 corners).
  void differentiate(Index image, Index group, const Range& tile, const R* dots,
                     const View& grad_offset, const View& grad_mask) {
    read(image, group, tile);
    for (int k = 0; k < shape_.taps; ++k, dots += 4 * kTilePixels) {
      R* dy = offsets(k);
      R* dx = dy + kTilePixels;
      R* mask = mask_ ? masks(k) : unused_;
      for_each_sample(k, tile, [&](int p, const Sample<R>& sample) PDCONV_INLINE_LAMBDA {
        dy[p] = sample.grad_y(dots + 4 * p);
        dx[p] = sample.grad_x(dots + 4 * p);
        mask[p] = sample.grad_mask(dots + 4 * p);
      });
    }
    if (grad_offset) write_span(grad_offset, span(image, group, tile, 2), block(offsets(0)));
    if (grad_mask) write_span(grad_mask, span(image, group, tile, 1), block(masks(0)));
  }

 private:
  R* offsets(Index tap) const { return &fields_[2 * tap * kTilePixels]; }
  R* masks(Index tap) const { return offsets(shape_.taps) + tap * kTilePixels; }
  static Block<R> block(R* data) { return {data, 1, kTilePixels}; }

  PixelSpan span(Index image, Index group, const Range& tile, Index per_tap) const {
    const Index channels = per_tap * shape_.taps;
    return {image, group * channels, channels, tile.begin, tile.size()};
  }

  void read(Index image, Index group, const Range& tile) {
    read_span(offset_, span(image, group, tile, 2), block(offsets(0)));
    if (mask_) read_span(mask_, span(image, group, tile, 1), block(masks(0)));
    int row = tile.begin / shape_.out_width;
    int column = tile.begin % shape_.out_width;
    for (int p = 0; p < tile.size(); ++p) {
      rows_[p] = row;
      columns_[p] = column;
      if (++column == shape_.out_width) {
        column = 0;
        ++row;
      }
    }
  }

  template <class Visit>
  PDCONV_INLINE void for_each_sample(int tap, const Range& tile, Visit visit) const {
    const DeformShape shape = shape_;
    const int tap_row = tap / shape.kernel_width;
    const int tap_column = tap % shape.kernel_width;
    const R* dy = offsets(tap);
    const R* dx = dy + kTilePixels;
    const R* mask = masks(tap);
    const int count = round_up(tile.size(), kLanes<R>);
    PDCONV_INDEPENDENT
    for (int p = 0; p < count; ++p) {
      visit(p, shape.locate(rows_[p], columns_[p], tap_row, tap_column, dy[p], dx[p], mask[p]));
    }
  }

  DeformShape shape_;
  View offset_, mask_;
  Buffer<R> fields_;
  int rows_[kTilePixels] = {};
  int columns_[kTilePixels] = {};
  R unused_[kTilePixels];
};

// One sample's corners in a slab's cells.
template <class R>
struct Corners {
  Index at[4];
  Vec<R> share[4];

  PDCONV_INLINE Corners(const TapSamples<R>& tap, Index p, Index right, Index down)
      : at{tap.start[p], tap.start[p] + right, tap.start[p] + down, tap.start[p] + down + right},
        share{splat(tap.share[0][p]), splat(tap.share[1][p]), splat(tap.share[2][p]),
              splat(tap.share[3][p])} {}

  PDCONV_INLINE Vec<R> value(const R* cells) const {
    return load(cells + at[0]) * share[0] + load(cells + at[1]) * share[1] +
           load(cells + at[2]) * share[2] + load(cells + at[3]) * share[3];
  }
};

}  // namespace pdconv::cpu
