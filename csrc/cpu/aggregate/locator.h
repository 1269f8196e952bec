// Turns one group's offsets and masks into samples, a tile of output pixels at a time.
#pragma once

#include "aggregate.h"
#include "cpu/base/box.h"
#include "cpu/base/buffer.h"
#include "cpu/base/spans.h"

namespace pdconv::cpu::aggregate {

// What says where the samples lie.
struct Fields {
  const View &offset, &mask, &scale;
};

// Cuts an output image into tiles, each of whole rows or a part of one row. So a tile's pixels
// follow each other, and lie alike in every tile.
class Tiles {
 public:
  explicit Tiles(const AggregateShape& shape)
      : pixels_(shape.pixels),
        width_(shape.out_width),
        most_(std::max<Index>(1, tuning::kAggregateTileSamples / shape.taps)),
        per_band_(ceil_div(width_, most_)),
        band_(std::max<Index>(1, most_ / width_) * width_) {}

  Index count() const { return ceil_div(pixels_, band_) * per_band_; }
  Index largest() const { return std::min(pixels_, ceil_div(band_, per_band_)); }

  Range operator[](Index tile) const {
    const Range part = share_of(band_, tile % per_band_, per_band_);
    return range_of(tile / per_band_ * band_ + part.begin, part.size()).within(pixels_);
  }

 private:
  Index pixels_, width_, most_, per_band_, band_;
};

// A tile's samples, as (pixel, tap).
template <class R>
struct Samples {
  Index* cell;  // where the first corner lies, in elements from the first cell
  R* share;     // four for each sample
};

// Its vectors run along the samples, which is the order of the fields in a channels-last tensor.
template <class R>
class Locator {
 public:
  Locator(const AggregateShape& shape, const Fields& fields)
      : shape_(shape),
        fields_(fields),
        scale_(fields.scale ? *fields.scale.at<R>() : R{1}),
        capacity_(pitch_for<R>(Tiles(shape).largest() * shape.taps)),
        places_(Buffer<int>::zeros(2 * capacity_)),
        drifts_(Buffer<R>::zeros(2 * capacity_)),
        offsets_(Buffer<R>::zeros(2 * capacity_)),
        masks_(capacity_),
        cells_(capacity_),
        shares_(4 * capacity_) {
    std::fill_n(masks_.data(), capacity_, R{1});
    const int pixels = Tiles(shape).largest();
    for (int k = 0; k < shape.taps; ++k) {
      const int number = shape.with_centre(k);
      const auto tap = shape.tap_place(number / shape.line(), number % shape.line(), scale_);
      for (int p = 0; p < pixels; ++p) {
        const Index s = Index{p} * shape.taps + k;
        places_[s] = p / shape.out_width * shape.stride_y + tap.y;
        places_[capacity_ + s] = p % shape.out_width * shape.stride_x + tap.x;
        drifts_[s] = tap.drift_y;
        drifts_[capacity_ + s] = tap.drift_x;
      }
    }
  }

  // The most samples in a tile, in whole vectors.
  Index capacity() const { return capacity_; }

  // For cells that are `pitch` apart. The result holds until the next call.
  Samples<R> locate(Index image, Index group, const Range& tile, Index pitch) {
    image_ = image;
    group_ = group;
    tile_ = tile;
    read_span(fields_.offset, offset_span(), block(offsets_, 2));
    if (fields_.mask) read_span(fields_.mask, mask_span(), block(masks_, 1));
    const Samples<R> samples{cells_.data(), shares_.data()};
    const SamplingGrid grid = shape_;
    for_each_sample([=](int s, const Sample<R>& sample) PDCONV_INLINE_LAMBDA {
      samples.cell[s] = grid.cell(sample.y, sample.x) * pitch;
      PDCONV_UNROLL
      for (int corner = 0; corner < 4; ++corner)
        samples.share[4 * s + corner] = sample.share(corner);
    });
    return samples;
  }

  // Writes the gradients of the samples last located, from their `dots`: (sample, 4 corners).
  void differentiate(const R* dots, const View& grad_offset, const View& grad_mask) {
    R* offsets = offsets_.data();
    R* masks = shares_.data();
    const R scale = scale_;
    const int first = shape_.columns_first;
    const auto visit = [=](auto swapped) {
      return [=](int s, const Sample<R>& sample) PDCONV_INLINE_LAMBDA {
        offsets[2 * s + swapped] = scale * sample.grad_y(dots + 4 * s);
        offsets[2 * s + !swapped] = scale * sample.grad_x(dots + 4 * s);
        masks[s] = sample.grad_mask(dots + 4 * s);
      };
    };
    first ? visit_samples<true>(visit(std::true_type{}))
          : visit_samples<false>(visit(std::false_type{}));
    if (grad_offset) write_span(grad_offset, offset_span(), block(offsets_, 2));
    if (grad_mask) write_span(grad_mask, mask_span(), block(shares_, 1));
  }

 private:
  PixelSpan offset_span() const {
    return {image_, group_ * shape_.offset_step, 2 * shape_.taps, tile_.begin, tile_.size()};
  }
  PixelSpan mask_span() const {
    return {image_, group_ * shape_.mask_step, shape_.taps, tile_.begin, tile_.size()};
  }
  Block<R> block(const Buffer<R>& values, Index per_tap) const {
    return {values.data(), per_tap * shape_.taps, 1};
  }

  template <class Visit>
  PDCONV_INLINE void for_each_sample(Visit visit) const {
    shape_.columns_first ? visit_samples<true>(visit) : visit_samples<false>(visit);
  }

  // `Swapped` says that an offset is (dx, dy).
  template <bool Swapped, class Visit>
  PDCONV_INLINE void visit_samples(Visit visit) const {
    const SamplingGrid grid = shape_;
    const int top = tile_.begin / grid.out_width * grid.stride_y - grid.top;
    const int left = tile_.begin % grid.out_width * grid.stride_x - grid.left;
    const R scale = scale_;
    const int* y = places_.data();
    const int* x = y + capacity_;
    const R* drift_y = drifts_.data();
    const R* drift_x = drift_y + capacity_;
    const R* offsets = offsets_.data();
    const R* masks = masks_.data();
    const int count = round_up(tile_.size() * shape_.taps, kLanes<R>);
    PDCONV_INDEPENDENT
    for (int s = 0; s < count; ++s) {
      visit(s, grid.moved(top + y[s], left + x[s], scale * offsets[2 * s + Swapped] + drift_y[s],
                          scale * offsets[2 * s + !Swapped] + drift_x[s], masks[s]));
    }
  }

  const AggregateShape& shape_;
  const Fields& fields_;
  const R scale_;
  const Index capacity_;
  Buffer<int> places_;  // from the tile's first window: all the rows, and then all the columns
  Buffer<R> drifts_, offsets_, masks_;
  Buffer<Index> cells_;
  Buffer<R> shares_;
  Index image_ = 0;
  Index group_ = 0;
  Range tile_ = {0, 0};
};

}  // namespace pdconv::cpu::aggregate
