// The threads copy a few images into cells together, and then share out their output pixels.

#include "cpu/base/gemm.h"
#include "cpu/base/operands.h"
#include "cpu/deform/sampling.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

// Some images as (image, slab, cell, channel).
template <class R>
class Cells {
 public:
  const Slabs<R> slabs;
  // Narrow slabs are not padded: a vector then reaches into the next cells, in lanes that go
  // unused.
  const Index pitch;

  Cells(const DeformShape& shape, Index images)
      : slabs(shape),
        pitch(2 * slabs.group_channels <= kLanes<R> ? slabs.group_channels : slabs.width),
        shape_(shape),
        values_(images * slabs.count * shape.cells() * pitch) {}

  R* of(Index image, Index slab) const {
    return &values_[(image * slabs.count + slab) * shape_.cells() * pitch];
  }

  // The first call also writes the zeros, which stay.
  void fill(int threads, const View& x, const Range& images) const {
    const Index rows = shape_.height + 3;
    const Index row_length = shape_.cell_row() * pitch;
    parallel_parts(threads, images.size() * rows, [&](int, Index begin, Index end) {
      for (Index item = begin; item < end; ++item) {
        const Index image = item / rows;
        const Index y = item % rows - 1;
        for (Index slab = 0; slab < slabs.count; ++slab) {
          R* row = of(image, slab) + (y + 1) * row_length;
          if (images.begin == 0) std::fill_n(row, row_length, R{});
          if (y < 0 || y >= shape_.height) continue;
          const Range channels = slabs.channels(slab);
          read_span(x,
                    {images.begin + image, channels.begin, channels.size(), y * shape_.width,
                     shape_.width},
                    Block<R>{row + pitch, pitch, 1});
        }
      }
    });
  }

 private:
  const DeformShape& shape_;
  Buffer<R> values_;
};

// Whether the weight's memory runs (channel, tap), and not (tap, channel).
bool has_taps_inner(const DeformShape& shape, const View& weight) {
  return shape.group_channels == 1 || weight.stride[kChannel] == shape.taps;
}

// Gathers columns with pixels along the vectors. The weight is then the product's left operand,
// which needs no packing, and narrow groups or few outputs waste no lanes.
template <class R>
class DenseTile {
 public:
  DenseTile(const DeformShape& shape, const Cells<R>& cells, const View& weight, const View& bias)
      : shape_(shape),
        cells_(cells),
        weight_(weight),
        bias_(bias),
        taps_inner_(has_taps_inner(shape, weight)),
        channel_step_(taps_inner_ ? shape.taps * kRowLength : kRowLength),
        tap_step_(taps_inner_ ? kRowLength : cells.slabs.width * kRowLength),
        columns_(cells.slabs.width * shape.taps * kRowLength),
        sums_(shape.out_channels * kRowLength),
        terms_(shape.taps) {
    for (int k = 0; k < shape.taps; ++k) terms_[k] = {k * shape.group_channels, k * tap_step_};
  }

  void add(const R* cells, const Range& slab, const TapSamples<R>* samples, Index pixels) {
    for (int k = 0; k < shape_.taps; ++k) {
      gather(cells, slab.size(), samples[k], pixels, &columns_[k * tap_step_]);
    }
    for_each_weight_group(shape_, slab, [&](const Range& channels, const Range& outputs) {
      const Index within = channels.begin % shape_.group_channels;
      Product<R> product;
      product.rows = outputs.size();
      product.columns = round_up(pixels, L);
      product.a = weight_.at<R>(outputs.begin, within);
      product.a_row = weight_.stride[0];
      product.b = &columns_[(channels.begin - slab.begin) * channel_step_];
      product.b_depth = kRowLength;
      product.c_row = kRowLength;
      product.c = &sums_[outputs.begin * kRowLength];
      product.depth = channels.size() * (taps_inner_ ? shape_.taps : 1);
      if (!taps_inner_) {
        product.terms = terms_.data();
        product.term_count = shape_.taps;
      }
      if (within == 0 && bias_) start_from_bias(outputs, product.columns);
      if (within > 0 || bias_) product.add_to_c();
      multiply(product);
    });
  }

  Block<R> result() const { return {sums_.data(), 1, kRowLength}; }

 private:
  static constexpr int L = kLanes<R>;
  static constexpr Index kRowLength = pitch_for<R>(kTilePixels);

  void start_from_bias(const Range& outputs, Index pixels) {
    for (Index o = outputs.begin; o < outputs.end; ++o) {
      std::fill_n(&sums_[o * kRowLength], pixels, *bias_.at<R>(o));
    }
  }

  void gather(const R* cells, Index channels, const TapSamples<R>& tap, Index pixels, R* columns) {
    const Index right = cells_.pitch;
    const Index down = right * shape_.cell_row();
    const Index step = channel_step_;
    for (Index p = 0; p < pixels; p += L) {
      for (Index c = 0; c < channels; c += L) {
        Vec<R> square[L];
        PDCONV_UNROLL
        for (int i = 0; i < L; ++i)
          square[i] = Corners<R>(tap, p + i, right, down).value(cells + c);
        transpose<R>(square);
        PDCONV_UNROLL
        for (int i = 0; i < L; ++i) store(columns + (c + i) * step + p, square[i]);
      }
    }
  }

  const DeformShape& shape_;
  const Cells<R>& cells_;
  const View &weight_, &bias_;
  // The columns' rows follow the weight's memory: (channel, tap), or else (tap, channel).
  const bool taps_inner_;
  const Index channel_step_, tap_step_;
  Buffer<R> columns_, sums_;
  Buffer<Term> terms_;
};

// Gathers pairs of channels for each pixel, which as the product's left operand need no
// transposing.
template <class R>
class PairedTile {
 public:
  PairedTile(const DeformShape& shape, const Cells<R>& cells, const Weights<Pair>& weights,
             const View& bias)
      : shape_(shape),
        cells_(cells),
        weights_(weights),
        tap_step_(cells.slabs.width / 2),
        pitch_(pitch_for<R>(shape.out_channels)),
        bias_(Buffer<R>::zeros(pitch_)),
        sums_(kTilePixels * pitch_),
        columns_(kTilePixels * shape.taps * tap_step_),
        terms_(shape.taps) {
    if (bias) std::copy_n(bias.at<R>(), shape.out_channels, bias_.data());
    for (int k = 0; k < shape.taps; ++k) terms_[k] = {k * tap_step_, k * weights.matrix_size()};
  }

  void add(const R* cells, const Range& slab, const TapSamples<R>* samples, Index pixels) {
    gather(cells, slab.size(), samples, pixels);
    for_each_weight_group(shape_, slab, [&](const Range& channels, const Range& outputs) {
      const Index within = channels.begin % shape_.group_channels;
      Product<R, Pair> product;
      product.rows = pixels;
      product.columns = outputs.size();
      product.depth = operands_for<Pair>(channels.size());
      product.a = &columns_[(channels.begin - slab.begin) / 2];
      product.a_row = shape_.taps * tap_step_;
      product.b = weights_.row(within / 2) + outputs.begin;
      product.b_depth = weights_.pitch();
      product.c = &sums_[outputs.begin];
      product.c_row = pitch_;
      product.terms = terms_.data();
      product.term_count = shape_.taps;
      if (within == 0) product.bias = &bias_[outputs.begin];
      if (within > 0) product.add_to_c();
      multiply(product);
    });
  }

  Block<R> result() const { return {sums_.data(), pitch_, 1}; }

 private:
  static constexpr int L = kLanes<R>;

  // A store may spill into the next tap's pairs, which are written later.
  void gather(const R* cells, Index channels, const TapSamples<R>* samples, Index pixels) {
    const Index right = cells_.pitch;
    const Index down = right * shape_.cell_row();
    const Index step = tap_step_;
    const int taps = shape_.taps;
    Pair* target = columns_.data();
    for (Index p = 0; p < pixels; ++p) {
      for (int k = 0; k < taps; ++k, target += step) {
        const Corners<R> corners(samples[k], p, right, down);
        for (Index c = 0; c < channels; c += 2 * L) {
          const Vec<R> high = c + L < channels ? corners.value(cells + c + L) : Vec<R>{};
          store_words(target + c / 2, pair_neighbours(corners.value(cells + c), high));
        }
      }
    }
  }

  const DeformShape& shape_;
  const Cells<R>& cells_;
  const Weights<Pair>& weights_;
  const Index tap_step_, pitch_;
  Buffer<R> bias_, sums_;
  Buffer<Pair> columns_;
  Buffer<Term> terms_;
};

template <class R, class Tile, class Weight>
void forward(int threads, const DeformShape& shape, const View& x, const View& offset,
             const View& mask, const Weight& weight, const View& bias, const View& out) {
  constexpr int L = kLanes<R>;
  const Index vectors = ceil_div(shape.pixels, L);  // in one output image
  const double cycles =
      1.0 * vectors * shape.taps * shape.channels * (8 + shape.group_out_channels);
  threads = std::min<Index>(useful_threads(threads, cycles * shape.batch), vectors * shape.batch);
  const Index staged = std::max(shape.pixels, shape.cells());
  const Index round =
      std::min(shape.batch, ceil_div(threads * tuning::kDeformForwardRoundPixels, staged));
  const Cells<R> cells(shape, round);
  for (Index first = 0; first < shape.batch; first += round) {
    const Index images = std::min(round, shape.batch - first);
    cells.fill(threads, x, range_of(first, images));
    parallel_parts(threads, images * vectors, [&](int, Index item, Index end) {
      Locator<R> locator(shape, offset, mask);
      Buffer<TapSamples<R>> samples(shape.taps);
      Tile sums(shape, cells, weight, bias);
      while (item < end) {
        const Index image = item / vectors;
        const Index start = item % vectors * L;
        const Index left = std::min(end, (image + 1) * vectors) - item;
        const Index taken = ceil_div(left, ceil_div(left, kTilePixels / L));
        const Range tile{start, std::min(start + taken * L, shape.pixels)};
        for (Index slab = 0; slab < cells.slabs.count; ++slab) {
          if (const Index per_group = cells.slabs.per_group; slab % per_group == 0) {
            locator.locate(first + image, slab / per_group, tile, cells.pitch, samples.data());
          }
          sums.add(cells.of(image, slab), cells.slabs.channels(slab), samples.data(), tile.size());
        }
        write_span(out, {first + image, 0, shape.out_channels, start, tile.size()}, sums.result());
        item += taken;
      }
    });
  }
}

}  // namespace

Path deform_forward(int threads, const Geometry& geometry, const View& x, const View& offset,
                    const View& mask, const View& weight, const View& bias, const View& out) {
  const DeformShape shape(geometry, x, offset, weight);
  return with_operand_type(x.dtype, wants_pairs(shape, x), [&](auto real, auto operand) {
    using R = decltype(real);
    if constexpr (kIsNarrow<decltype(operand)>) {
      const Index tap_stride = has_taps_inner(shape, weight) ? 1 : shape.group_channels;
      const View flat = {weight.data,
                         weight.dtype,
                         {shape.out_channels, shape.group_channels, shape.taps, 1, 1},
                         {weight.stride[0], weight.stride[kChannel], tap_stride}};
      forward<R, PairedTile<R>>(threads, shape, x, offset, mask, Weights<Pair>(flat, 1, 0, threads),
                                bias, out);
      return paths::kBFloat16Products;
    } else {
      forward<R, DenseTile<R>>(threads, shape, x, offset, mask, weight, bias, out);
      return paths::kSampledProduct;
    }
  });
}

}  // namespace pdconv::cpu
