// The deformable backward pass through one slab of channels.
#pragma once

#include "cpu/base/gemm.h"
#include "cpu/base/lane_sums.h"
#include "cpu/base/operands.h"
#include "cpu/deform/sampling.h"

namespace pdconv::cpu {

struct Wanted {
  bool x, dots, weight;
};

// What the products of a slab read. It must not outlive its thread's turn, as no scratch may.
template <class R, class Operand>
struct SlabOperands {
  Operands<R, Operand> for_weights, for_grads, for_grad_pixels, for_columns;
  Tile<Operand> weights;             // (tap, output within its group, 1, channel)
  Tile<Operand> grads, grad_pixels;  // for a product over outputs, and for one over pixels
};

// Holds a slab's weights, one image's cells, and the gradients of both, which all stay in cache.
template <class R>
class SlabBackward {
 public:
  SlabBackward(const DeformShape& shape, Index pitch, const Wanted& wanted)
      : shape_(shape),
        wanted_(wanted),
        pitch_(pitch),
        tap_size_(pitch * shape.group_out_channels),
        grad_pitch_(pitch_for<R>(most_outputs())),
        cells_(reads() ? shape.cells() * pitch : 0),
        grad_cells_(wanted.x ? shape.cells() * pitch : 0),
        weights_(Buffer<R>::zeros(shape.taps * tap_size_ + L)),
        grad_weights_(shape.taps * tap_size_),
        grads_(Buffer<R>::zeros(kTilePixels * grad_pitch_)),
        columns_(Buffer<R>::zeros(kTilePixels * pitch + L)) {}

  // The weight's gradient goes on from `partial`, or from zero if that is absent.
  template <class Operand>
  void begin_slab(const Range& slab, const View& weight, const View& partial,
                  SlabOperands<R, Operand>& operands) {
    // Lanes past the slab's end are multiplied by zero, so they must hold nothing infinite.
    if (reads() && slab.size() != slab_.size()) zero(cells_, shape_.cells() * pitch_);
    slab_ = slab;
    if (wanted_.x || wanted_.dots) move_weights(read_span<R>, weight, weights_);
    const Box all = {0, {0, pitch_}, {0, shape_.taps}, {0, shape_.group_out_channels}, {0, 1}};
    operands.weights =
        operands.for_weights.over_rows({weights_.data(), tap_size_, pitch_, pitch_, all}, all, 2);
    zero(grad_weights_, shape_.taps * tap_size_);
    if (partial) move_weights(read_span<R>, partial, grad_weights_);
  }

  void end_slab(const View& grad_weight) {
    if (wanted_.weight) move_weights(write_span<R>, grad_weight, grad_weights_);
  }

  void begin_image(const View& x, Index image) {
    if (reads()) move_image(read_span<R>, x, image, cells_);
    if (wanted_.x) zero(grad_cells_, shape_.cells() * pitch_);
  }

  void end_image(const View& grad_x, Index image) {
    if (wanted_.x) move_image(write_span<R>, grad_x, image, grad_cells_);
  }

  // Adds to `dots`, which is (taps, kTilePixels, 4 corners).
  template <class Operand>
  void add_tile(const View& grad, Index image, const Range& tile, const TapSamples<R>* samples,
                R* dots, SlabOperands<R, Operand>& operands) {
    const Index first = slab_.begin / shape_.group_channels * shape_.group_out_channels;
    const Index end = ceil_div(slab_.end, shape_.group_channels) * shape_.group_out_channels;
    read_span(grad, {image, first, end - first, tile.begin, tile.size()},
              Block<R>{grads_.data(), grad_pitch_, 1});
    const Tile<R> grads = as_row(grads_, grad_pitch_, end - first, tile.size());
    if (wanted_.x || wanted_.dots)
      operands.grads = operands.for_grads.over_channels(grads, grads.box);
    if (wanted_.weight)
      operands.grad_pixels = operands.for_grad_pixels.over_pixels(grads, grads.box);
    for (int k = 0; k < shape_.taps; ++k, dots += 4 * kTilePixels) {
      if (wanted_.x || wanted_.dots) multiply_tap(k, first, tile.size(), false, operands);
      visit_tap(samples[k], tile.size(), dots);
      if (wanted_.weight) multiply_tap(k, first, tile.size(), true, operands);
    }
  }

 private:
  static constexpr int L = kLanes<R>;
  using Move = void (*)(const View&, const PixelSpan&, const Block<R>&);

  bool reads() const { return wanted_.dots || wanted_.weight; }
  static void zero(const Buffer<R>& buffer, Index count) { std::fill_n(buffer.data(), count, R{}); }

  static Tile<R> as_row(const Buffer<R>& buffer, Index pitch, Index channels, Index pixels) {
    return {buffer.data(), 0, 0, pitch, {0, {0, channels}, {0, 1}, {0, 1}, {0, pixels}}};
  }

  Index most_outputs() const {
    const Index groups = ceil_div(pitch_, shape_.group_channels) + 1;
    return std::min(shape_.out_channels, groups * shape_.group_out_channels);
  }

  // `packed` is (tap, output channel within its group, channel of the slab).
  void move_weights(Move move, const View& weight, const Buffer<R>& packed) const {
    for_each_weight_group(shape_, slab_, [&](const Range& channels, const Range& outputs) {
      const Index within = channels.begin % shape_.group_channels;
      for (Index o = 0; o < outputs.size(); ++o) {
        move(weight, {outputs.begin + o, within, channels.size(), 0, shape_.taps},
             {&packed[o * pitch_ + channels.begin - slab_.begin], tap_size_, 1});
      }
    });
  }

  void move_image(Move move, const View& tensor, Index image, const Buffer<R>& cells) const {
    for (int y = 0; y < shape_.height; ++y) {
      move(tensor, {image, slab_.begin, slab_.size(), Index{y} * shape_.width, shape_.width},
           {&cells[shape_.cell(y, 0) * pitch_], pitch_, 1});
    }
  }

  // Either columns = grads @ weights, or the weights' gradient += grads^T @ columns.
  template <class Operand>
  void multiply_tap(int tap, Index first_output, Index pixels, bool for_weights,
                    SlabOperands<R, Operand>& operands) {
    const Tile<R> columns = as_row(columns_, pitch_, slab_.size(), pixels);
    const Tile<Operand> right =
        for_weights ? operands.for_columns.over_pixels(columns, columns.box) : operands.weights;
    for_each_weight_group(shape_, slab_, [&](const Range& channels, const Range& outputs) {
      const Index lane = channels.begin - slab_.begin;
      const Index output = outputs.begin - first_output;
      Product<R, Operand> product;
      product.columns = channels.size();
      product.b_depth = right.pixel;
      product.c_row = pitch_;
      if (for_weights) {
        product.rows = outputs.size();
        product.depth = right.box.columns.size();
        product.a = operands.grad_pixels.data + output;
        product.a_row = 1;
        product.a_depth = operands.grad_pixels.pixel;
        product.b = right.data + lane;
        product.c = &grad_weights_[tap * tap_size_ + lane];
        product.add_to_c();
      } else {
        product.rows = pixels;
        product.depth = operands_for<Operand>(outputs.size());
        product.a = operands.grads.data + operands_for<Operand>(output);
        product.a_row = operands.grads.pixel;
        product.b = right.at(tap, 0, 0) + lane;
        product.c = &columns_[lane];
      }
      multiply(product);
    });
  }

  void visit_tap(const TapSamples<R>& samples, Index pixels, R* dots) {
    if (!wanted_.x) return visit_samples<true, false>(samples, pixels, dots);
    if (!reads()) return visit_samples<false, true>(samples, pixels, dots);
    visit_samples<true, true>(samples, pixels, dots);
  }

  // The one pass over the corners. It replaces each column's gradient by the column itself.
  template <bool Reads, bool Scatters>
  void visit_samples(const TapSamples<R>& samples, Index pixels, R* dots) {
    const Index pitch = pitch_;
    const Index down = pitch * shape_.cell_row();
    const Index last = (slab_.size() - 1) / L * L;
    const Mask<R> last_lanes = first_lanes<R>(static_cast<int>(slab_.size() - last));
    const R* cells = cells_.data();
    R* grad_cells = grad_cells_.data();
    R* row = columns_.data();
    for (Index p = 0; p < pixels; ++p, row += pitch) {
      const Corners<R> corners(samples, p, pitch, down);
      Vec<R> dot[4] = {};
      const auto visit = [&](Index c, bool ragged) PDCONV_INLINE_LAMBDA {
        Vec<R> grad = load(row + c);
        if (ragged) grad = last_lanes ? grad : Vec<R>{};
        if constexpr (Reads) {
          const Vec<R> value = corners.value(cells + c);
          PDCONV_UNROLL
          for (int i = 0; i < 4; ++i) dot[i] += grad * load(cells + c + corners.at[i]);
          store(row + c, value);
        }
        if constexpr (Scatters) {
          PDCONV_UNROLL
          for (int i = 0; i < 4; ++i) {
            R* target = grad_cells + c + corners.at[i];
            store(target, load(target) + grad * corners.share[i]);
          }
        }
      };
      for (Index c = 0; c < last; c += L) visit(c, false);
      visit(last, true);
      if constexpr (Reads) add_lane_sums<R>(dot, dots + 4 * p);
    }
  }

  const DeformShape& shape_;
  const Wanted wanted_;
  const Index pitch_, tap_size_, grad_pitch_;
  Range slab_ = {0, 0};
  Buffer<R> cells_, grad_cells_, weights_, grad_weights_, grads_, columns_;
};

}  // namespace pdconv::cpu
