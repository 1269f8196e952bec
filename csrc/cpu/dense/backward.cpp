// The dense stencil's backward pass.

#include "cpu/base/channel_sums.h"
#include "cpu/base/partial_sums.h"
#include "cpu/base/pool_tiles.h"
#include "cpu/base/prefetch.h"
#include "cpu/base/tile_access.h"
#include "cpu/dense/convolver.h"
#include "cpu/dense/few_channels.h"
#include "cpu/dense/gradient_loader.h"
#include "cpu/dense/wide_winograd.h"
#include "cpu/dense/winners.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

// Adds what the inputs in a band give each tap's gradient.
template <class R, class Operand>
class WeightGradient {
 public:
  WeightGradient(const Stencil& stencil, const View& outputs)
      : stencil_(stencil), outputs_(outputs) {}

  // Pairs hold two rows, so that a tap may shift them by any number of columns. A stride would part
  // those rows.
  void begin(const Tile<R>& x, const Tile<R>& grad) {
    x_ = x;
    grad_ = grad;
    if constexpr (kIsNarrow<Operand>) {
      if (!is_strided(stencil_) && !is_point(stencil_))
        paired_grad_ = grad_pairs_.over_rows(grad, grad.box, 1);
    }
  }

  // The band stands in for the frames `copies`.
  void add(const Box& band, Range copies, const Matrices<R>& sums) {
    if (is_point(stencil_)) return point_.add(x_, grad_, band, sums);
    if constexpr (kIsNarrow<Operand>) {
      if (paired_grad_) return add_pairs(band, copies, sums);
    }
    const Index sy = stencil_.stride_y;
    const Index sx = stencil_.stride_x;
    for_each_tap(band, copies, [&](int k, const Tap& tap, const Box& reached) {
      const R* inputs = x_.at(band.frames.begin, reached.rows.begin * sy + tap.y,
                              reached.columns.begin * sx + tap.x);
      correlate(x_.stepping(sy, sx), inputs, grad_, grad_.at(reached), reached.rows.size(),
                reached.columns.size(), sums, k);
    });
  }

 private:
  void add_pairs(const Box& band, Range copies, const Matrices<R>& sums) {
    const Tile<Operand> x = x_pairs_.over_rows(x_, band, 2);
    const Index top = band.rows.begin;
    for_each_tap(band, copies, [&](int k, const Tap& tap, const Box& reached) {
      const Range pairs = {(reached.rows.begin + tap.y - top) / 2,
                           ceil_div(reached.rows.end + tap.y - top, 2)};
      const Index column = reached.columns.begin;
      correlate(x, x.at(band.frames.begin, top + pairs.begin, column + tap.x),
                paired_grad_.stepping(2, 1),
                paired_grad_.at(reached.frames.begin, top + 2 * pairs.begin - tap.y, column),
                pairs.size(), reached.columns.size(), sums, k);
    });
  }

  // Calls `body(k, tap, the outputs that read the band through it)`.
  template <class Body>
  void for_each_tap(const Box& band, Range copies, Body&& body) const {
    for (Index copy = copies.begin; copy < copies.end; ++copy) {
      for (int k = 0; k < stencil_.count; ++k) {
        const Tap tap = stencil_.taps[k];
        const Box shifted = {band.n,
                             {},
                             {copy - tap.t, copy - tap.t + 1},
                             {band.rows.begin - tap.y, band.rows.end - tap.y},
                             {band.columns.begin - tap.x, band.columns.end - tap.x}};
        const Box reached = divided(shifted, stencil_.stride_y, stencil_.stride_x).within(outputs_);
        if (!reached.empty()) body(k, tap, reached);
      }
    }
  }

  const Stencil& stencil_;
  const View& outputs_;
  BandCorrelator<R, Operand> point_;
  Operands<R, Operand> x_pairs_, grad_pairs_;
  Tile<R> x_, grad_;
  Tile<Operand> paired_grad_;
};

// A 1x1 needs no border, so pairs can read its output's gradient where that lies.
template <class R, class Operand>
class PointwiseGradients {
 public:
  PointwiseGradients(const View& grad, const View& x, bool relu_input)
      : grad_(grad), x_(x), outputs_(grad.size[kChannel]), relu_input_(relu_input) {}

  // The input's gradient goes to `epilogue`, if that has an output. Either of the sums may be null.
  void add(const Box& box, const Matrices<Operand>& weights, Epilogue<R> epilogue,
           const Matrices<R>* weight_sums, double* bias_sums) {
    for_each_band(box, tuning::kLeastBlockBackwardBandPixels, [&](const Box& band) {
      grad_.load(band.with_channels(outputs_));
      if (relu_input_ || weight_sums) x_.load(band, relu_input_);
      if (relu_input_) epilogue.gate = x_.tile();
      if (epilogue.out || epilogue.rounded_out)
        project(grad_.over_channels(band), weights, epilogue, band);
      grad_.with_tile([&](const auto& g) {
        if (weight_sums)
          x_.with_tile([&](const auto& x) { correlator_.add(x, g, band, *weight_sums); });
        if (bias_sums) add_channel_sums(VectorAxis::kChannels, g, g.box, bias_sums);
      });
    });
  }

 private:
  ProductInput<R, Operand> grad_, x_;
  BandCorrelator<R, Operand> correlator_;
  const Index outputs_;
  const bool relu_input_;
};

// Pairs leave half a row idle in a band with an odd number of them.
template <class Body>
void for_each_even_band(const Box& box, Index pixels, Body&& body) {
  Box pairs = box;
  pairs.rows = {0, ceil_div(box.rows.size(), 2)};
  for_each_band(pairs, ceil_div(pixels, 2), [&](Box band) {
    const Index top = box.rows.begin;
    band.rows = overlap(box.rows, {top + 2 * band.rows.begin, top + 2 * band.rows.end});
    body(band);
  });
}

// One tile of the output's gradient, with its halo, serves all three gradients. Null if the results
// of Winograd's cells of `side` are void.
template <class R, class Operand>
Path backward(int threads, const Stencil& stencil, const View& grad, const View& x,
              const View& weight, bool relu_input, const View& relu_out, const View& winners,
              const View& grad_x, const View& grad_weight, const View& grad_bias, int side = 2) {
  const Index inputs = x.size[kChannel];
  const Index outputs = grad.size[kChannel];
  const Weights<Operand> weights(grad_x ? weight : View{}, 0, 1, threads);
  const View unpooled_outputs = output_shape(stencil, x);
  const auto square = kIsNarrow<Operand>
                          ? std::nullopt
                          : Square::over(stencil, -1, x, weight, inputs / weight.size[1], side);
  const Matrices<R> transformed(square && grad_x ? square->points() : 0, outputs, weight.size[1]);
  if constexpr (!kIsNarrow<Operand>) {
    if (square && grad_x) transform_weights(*square, weights, transformed, threads);
  }
  const Index sy = stencil.stride_y;
  const Index sx = stencil.stride_x;
  const Tiling tiling =
      dense_tiling<R>(threads, stencil, x, x, weight, {1, 1.0 / (sy * sx)}, square);
  const PartialMatrices<R> partials(grad_weight ? tiling.parts() : 0, stencil.count, weight.size[1],
                                    outputs);
  PartialChannelSums totals(tiling.parts(), 1, outputs);
  const Reach reach(stencil);
  const bool in_place = kIsNarrow<Operand> && is_point(stencil) && !relu_out && !winners &&
                        grad.stride[kChannel] == 1;
  std::atomic<bool> valid = true;
  parallel_parts(tiling.parts(), tiling.size(), [&](int part, Index begin, Index end) {
    GradientLoader<R> loader(grad, relu_out, winners);
    Operands<R, Operand> operands;
    WeightGradient<R, Operand> weight_gradient(stencil, unpooled_outputs);
    TileAccess<R> input(x);
    ProductOutput<R, Operand> output(grad_x);
    PointwiseGradients<R, Operand> pointwise(grad, x, relu_input);
    Convolver<R, Operand> convolver(stencil, -1, unpooled_outputs, weights);
    const Matrices<R>* sums = grad_weight ? &partials.start(part) : nullptr;
    std::optional<Winograd<R>> winograd;
    if (square) winograd.emplace(*square, transformed, sums);
    const auto replicas = [&](Range frames) {
      return with_replicas(frames, x.size[kTime], stencil, reach);
    };
    const auto gathered = [&](const Box& box) {
      return divided(reach.reversed().around(box.with_channels(outputs)), sy, sx);
    };
    Prefetcher prefetcher(inputs > outputs ? x : grad);
    for (Index item = begin; item < end; ++item) {
      const Box box = tiling[item];
      const Box next = tiling[item + 1];
      const Box around = gathered(next);
      const Box reads = winners ? pooled(around) : around;
      prefetcher.plan(
          {{grad, reads}, {winners ? winners : relu_out, reads}, {x, next}, {grad_x, next}});
      double* const bias_sums = grad_bias ? totals.row(part, 0) : nullptr;
      if (in_place) {
        pointwise.add(box, weights, output.open(box), sums, bias_sums);
        output.close();
        continue;
      }
      Box padded = square ? square->covering(box) : box;
      const Range frames = replicas(box.frames);
      padded.frames = {frames.begin, std::max(frames.end, padded.frames.end)};
      const Tile<R> g = loader.load(gathered(padded));
      const Tile<R> in = relu_input || grad_weight
                             ? input.read(box, {false, nullptr, nullptr, relu_input})
                             : Tile<R>{};
      Epilogue<R> epilogue = output.open(box);
      if (relu_input) epilogue.gate = in;
      const Tile<Operand> source = grad_x ? operands.over_channels(g, g.box) : Tile<Operand>{};
      if (sums) weight_gradient.begin(in, g);
      const auto gather = [&](const Box& band, Range copies) {
        if (copies.empty()) return;
        if (grad_x) convolver.run(source, epilogue, band, copies);
        if (sums) weight_gradient.add(band, copies, *sums);
      };
      if (winograd) {
        winograd->run(g, box, epilogue, in);
        epilogue.addend = epilogue.out;
      }
      const auto gather_band = [&](const Box& band) {
        const Range copies = replicas(band.frames);
        if (!winograd) return gather(band, copies);
        gather(band, {copies.begin, band.frames.begin});
        gather(band, {band.frames.end, copies.end});
      };
      const Index pixels = band_pixels<R>(inputs + outputs) * sy * sx;
      kIsNarrow<Operand> ? for_each_even_band(box, 2 * pixels, gather_band)
                         : for_each_band(box, pixels, gather_band);
      output.close();
      if (bias_sums)
        add_channel_sums(VectorAxis::kChannels, g, box.with_channels(outputs), bias_sums);
    }
    if (winograd && !winograd->finish()) valid = false;
  });
  if (!valid) return nullptr;
  if (grad_weight) partials.write(grad_weight, 1, 0);
  if (grad_bias) totals.write(0, outputs, grad_bias.at<R>());
  if (kIsNarrow<Operand>) return paths::kBFloat16Products;
  return square ? winograd_path(*square) : paths::kMatrixProduct;
}

// The bias's gradient alone, as that of a 1x1 whose input has the shape of the outputs.
template <class R>
void bias_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                   const View& weight, const View& relu_out, const View& winners,
                   const View& grad_bias) {
  if (!relu_out && !winners) return sum_channels(threads, grad, grad_bias);
  Stencil point;
  point.count = 1;
  backward<R, R>(threads, point, grad, output_shape(stencil, x), weight, false, relu_out, winners,
                 {}, {}, grad_bias);
}

}  // namespace

Path dense_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                    const View& weight, bool relu_input, const View& relu_out, const View& winners,
                    const View& grad_x, const View& grad_weight, const View& grad_bias) {
  if (winners && grad_weight && !grad_x &&
      try_winners_backward(threads, stencil, grad, x, relu_input, winners, grad_weight, grad_bias))
    return paths::kWinners;
  const Index groups = x.size[kChannel] / weight.size[1];
  const bool pairs = x.dtype == DType::kBFloat16 && suits_pairs(weight.size[0] / groups, groups);
  return with_operand_type(x.dtype, pairs, [&](auto real, auto operand) {
    using R = decltype(real);
    const bool bias_apart = grad_bias && (is_strided(stencil) || !tiles_cover_outputs(stencil));
    if (bias_apart)
      bias_backward<R>(threads, stencil, grad, x, weight, relu_out, winners, grad_bias);
    const View& bias_here = bias_apart ? View{} : grad_bias;
    if (!grad_x && !grad_weight && !bias_here) return paths::kChannelSums;
    if (!winners &&
        few_channels_backward_wins(stencil, x, grad, weight, bool(grad_x), bool(grad_weight))) {
      few_channels_backward(threads, stencil, grad, x, weight, relu_input, relu_out, grad_x,
                            grad_weight, bias_here);
      return paths::kFewChannels;
    }
    if (const auto large = Square::over(stencil, -1, x, weight, groups, 4)) {
      if (winners || !large->wide) {
        const Path path = backward<R, R>(threads, stencil, grad, x, weight, relu_input, relu_out,
                                         winners, grad_x, grad_weight, bias_here, 4);
        if (path) return path;
      } else if (wide_backward(threads, stencil, *large, grad, x, weight, relu_input, relu_out,
                               grad_x, grad_weight, bias_here)) {
        return paths::kWideWinograd;
      }
    }
    return backward<R, decltype(operand)>(threads, stencil, grad, x, weight, relu_input, relu_out,
                                          winners, grad_x, grad_weight, bias_here);
  });
}

}  // namespace pdconv::cpu
