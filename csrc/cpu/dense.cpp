// The dense stencil, as an implicit matrix product over taps.
#include "depthwise.h"
#include "kernels.h"
#include "pool.h"
#include "prefetch.h"
#include "products.h"
#include "thin.h"
#include "winograd.h"

namespace pdconv::cpu {
namespace {

// `pixels` are how many of x's, and of the convolution's outputs, go with one of the domain's.
template <class R>
Tiling dense_tiling(int threads, const Stencil& stencil, const View& domain, const View& x,
                    const View& weight, std::pair<double, double> pixels,
                    const std::optional<Square>& square) {
  const Index outputs = weight.size[0], inputs = x.size[kChannel], channels = domain.size[kChannel];
  const Index groups = inputs / weight.size[1];
  const double values = pixels.first * pitch_for<R>(inputs) + pixels.second * pitch_for<R>(outputs);
  const double products = inputs * stencil.count * ceil_div(outputs / groups, kLanes<R>);
  return {domain,
          {channels, static_cast<Index>(values * sizeof(R)), Reach(stencil).halo(),
           square ? square->period() : Tap{1, 1, 1}},
          threads,
          elements(domain) / channels * (pixels.second * products / 2 + 8)};
}

// How many taps at a time lie side by side, so that a tile with no gaps makes them one term.
int adjacent_taps(const Stencil& stencil) {
  const auto follows = [&](int k) {
    const Tap a = stencil.taps[k - 1], b = stencil.taps[k];
    return a.t == b.t && a.y == b.y && a.x + 1 == b.x;
  };
  int run = 1;
  while (run < stencil.count && follows(run)) ++run;
  for (int k = run; k < stencil.count; ++k) {
    if (k % run && !follows(k)) return 1;
  }
  return stencil.count % run ? 1 : run;
}

// Applies the taps, or with `direction` -1 their adjoint, to the tile `in` of `source`.
template <class R>
class Convolver {
 public:
  Convolver(const Stencil& stencil, int direction, const View& source, const Matrices<R>& weights)
      : stencil_(stencil),
        direction_(direction),
        source_(source),
        weights_(weights),
        adjacent_(direction > 0 ? adjacent_taps(stencil) : 1) {}

  // `copies` are the frames whose results are added into the box's one frame.
  void run(const Tile<R>& in, const Epilogue<R>& epilogue, const Box& box, Range copies) {
    if (is_point(stencil_)) return project(in, weights_, epilogue, box);
    // The adjoint of a stride reaches every so many columns with the same taps.
    const Index period = direction_ > 0 ? 1 : stencil_.stride_x;
    const Index t = box.frames.begin, end = box.columns.end, channels = in.box.channels.size();
    for (Index y = box.rows.begin; y < box.rows.end; ++y) {
      for (Index x = box.columns.begin; x < std::min(box.columns.begin + period, end); ++x) {
        Product<R> p = epilogue.product(t, y, x, ceil_div(end - x, period), period);
        use_weights(p, weights_, channels, p.columns);
        const bool gapless = in.pixel == p.depth && weights_.matrix_size() == p.depth * p.b_depth;
        const int run = gapless ? adjacent_ : 1;
        find_terms(in, copies, y, x, run);
        p.depth *= run;
        p.a = in.data, p.a_row = in.pixel * (direction_ > 0 ? stencil_.stride_x : 1);
        p.terms = terms_.data(), p.term_count = static_cast<Index>(terms_.size());
        multiply(p);
      }
    }
  }

 private:
  // For each `run` of taps that brings the result at (y, x) anything.
  void find_terms(const Tile<R>& in, Range copies, Index y, Index x, int run) {
    const Index sy = stencil_.stride_y, sx = stencil_.stride_x;
    const bool any_frame = stencil_.replicate_time && direction_ > 0;
    terms_.clear();
    for (Index copy = copies.begin; copy < copies.end; ++copy) {
      for (int k = 0; k < stencil_.count; k += run) {
        const Tap tap = stencil_.taps[k];
        const Index frame = copy + direction_ * tap.t;
        Index row = y * sy + tap.y, column = x * sx + tap.x;
        if (direction_ < 0) {
          row = y - tap.y, column = x - tap.x;
          if (is_strided(stencil_)) {
            if (row % sy || column % sx) continue;
            row /= sy, column /= sx;
          }
        }
        if (!Range{0, source_.size[kRow]}.contains(row)) continue;
        if (!any_frame && !Range{0, source_.size[kTime]}.contains(frame)) continue;
        terms_.push_back({in.at(frame, row, column) - in.data, k * weights_.matrix_size()});
      }
    }
  }

  const Stencil& stencil_;
  const int direction_;
  const View& source_;
  const Matrices<R>& weights_;
  const int adjacent_;
  std::vector<Term> terms_;
};

template <class R>
void forward(int threads, const Stencil& stencil, const View& x, const View& weight,
             const View& bias, const View& residual, bool relu_input, bool relu, const View& out,
             const View& winners) {
  const Matrices<R> weights(weight, 1, 0, threads), biases(bias, 1, 0);
  const Index inputs = x.size[kChannel], outputs = out.size[kChannel];
  const auto square =
      winners ? std::nullopt : Square::of(stencil, 1, out, weight, inputs / weight.size[1]);
  const Matrices<R> transformed(square ? 16 : 0, weights.rows(), outputs);
  if (square) transform_weights(*square, weights, transformed, threads);
  const Index sy = stencil.stride_y, sx = stencil.stride_x;
  const double pooled_pixels = winners ? 4 : 1;
  const Tiling tiling = dense_tiling<R>(threads, stencil, out, x, weight,
                                        {pooled_pixels * sy * sx, pooled_pixels}, square);
  const Reach reach(stencil);
  const Index pixel = inputs < kLanes<R> ? inputs : pitch_for<R>(inputs);
  parallel_claims(tiling.parts(), tiling.size(), [&](auto&& take) {
    Scratch input, unpooled_output;
    Window<R> plain_input(x), addend(residual), output(out);
    Convolver<R> convolver(stencil, 1, x, weights);
    std::optional<Winograd<R>> winograd;
    if (square) winograd.emplace(*square, transformed, nullptr);
    Prefetcher prefetcher(inputs > outputs ? x : out);
    const auto reads = [&](const Box& box) {
      return reach.around(winners  ? unpooled(box)
                          : square ? square->covering(box)
                                   : box,
                          sy, sx)
          .with_channels(inputs);
    };
    for (Index item; take(item);) {
      const Box box = tiling[item], next = tiling[item + 1], needed = reads(box);
      prefetcher.plan({{x, reads(next)}, {residual, next}, {out, next}, {winners, next}});
      Tile<R> in;
      if (is_point(stencil) && !relu_input) {
        in = plain_input.read(needed);
      } else {
        in = input.tile<R>(needed, pixel);
        load_tile(x, in, {stencil.replicate_time, nullptr, nullptr, relu_input});
      }
      const Epilogue<R> epilogue{output.open(box), biases.data(), relu, addend.read(box)};
      const auto convolve_band = [&](const Box& band) {
        if (!winners) return convolver.run(in, epilogue, band, band.frames);
        // In pieces that are still in the first cache when they are pooled.
        const Index length = band.columns.size(), pieces = ceil_div(length * outputs, 1536);
        for (Index i = 0, step = round_up(ceil_div(length, pieces), 3); i < length; i += step) {
          Box piece = band;
          piece.columns =
              overlap(band.columns, {band.columns.begin + i, band.columns.begin + i + step});
          const Tile<R> large = unpooled_output.tile<R>(unpooled(piece));
          convolver.run(in, {large, biases.data()}, large.box, band.frames);
          pool_tile(large, epilogue.out.part(piece), winners);
        }
      };
      if (winograd) {
        winograd->run(in, box, epilogue);
      } else {
        for_each_band(box, winners ? 1 : band_pixels<R>(inputs + outputs), convolve_band);
      }
      output.close();
    }
  });
}

// Loads the gradient of the convolution itself: from before the ReLU or the pool.
template <class R>
class GradientLoader {
 public:
  GradientLoader(const View& grad, const View& relu_out, const View& winners)
      : grad_(grad), winners_(winners), pooled_(grad), relu_out_(relu_out) {}

  Tile<R> load(const Box& box) {
    if (winners_) {
      const Box windows = pooled(box), inside = windows.within(grad_);
      const Tile<R> tile = scratch_.tile<R>(unpooled(windows));
      if (inside.pixels() != windows.pixels()) clear_tile(tile);
      if (!inside.empty()) unpool_tile(pooled_.read(inside), winners_, tile);
      return tile;
    }
    const Tile<R> tile = scratch_.tile<R>(box);
    load_tile(grad_, tile);
    const Box inside = box.within(grad_);
    if (inside.empty()) return tile;
    if (const Tile<R> gate = relu_out_.read(inside)) apply_gate(tile, gate);
    return tile;
  }

 private:
  static void apply_gate(const Tile<R> tile, const Tile<R> gate) {
    const Box& box = gate.box;
    const Index channels = box.channels.size();
    for_each_band(box, 1, [&](const Box& row) {
      R* value = tile.at(row);
      const R* out = gate.at(row);
      for (Index x = box.columns.size(); x > 0; --x, value += tile.pixel, out += gate.pixel) {
        for (Index c = 0; c < channels; c += kLanes<R>) {
          const int lanes = static_cast<int>(std::min<Index>(kLanes<R>, channels - c));
          store(value + c, relu_gradient(cpu::load(value + c), cpu::load(out + c, lanes)));
        }
      }
    });
  }

  const View &grad_, &winners_;
  Window<R> pooled_, relu_out_;
  Scratch scratch_;
};

// Adds what the inputs in `band`, standing in for the frames `copies`, give each tap's gradient.
template <class R>
void add_weight_gradient(const Stencil& stencil, const View& outputs, const Tile<R>& x,
                         const Tile<R>& grad, const Box& band, Range copies,
                         const Matrices<R>& sums) {
  const Index sy = stencil.stride_y, sx = stencil.stride_x;
  for (Index copy = copies.begin; copy < copies.end; ++copy) {
    for (int k = 0; k < stencil.count; ++k) {
      const Tap tap = stencil.taps[k];
      const Box shifted = {band.n,
                           {},
                           {copy - tap.t, copy - tap.t + 1},
                           {band.rows.begin - tap.y, band.rows.end - tap.y},
                           {band.columns.begin - tap.x, band.columns.end - tap.x}};
      const Box reached = divided(shifted, sy, sx).within(outputs);
      if (reached.empty()) continue;
      const R* inputs = x.at(band.frames.begin, reached.rows.begin * sy + tap.y,
                             reached.columns.begin * sx + tap.x);
      correlate(x.stepping(sy, sx), inputs, grad, grad.at(reached), reached.rows.size(),
                reached.columns.size(), sums, k);
    }
  }
}

// One tile of the output's gradient, with its halo, serves all three gradients.
template <class R>
void backward(int threads, const Stencil& stencil, const View& grad, const View& x,
              const View& weight, bool relu_input, const View& relu_out, const View& winners,
              const View& grad_x, const View& grad_weight, const View& grad_bias) {
  const Index inputs = x.size[kChannel], outputs = grad.size[kChannel];
  const Matrices<R> weights(grad_x ? weight : View{}, 0, 1, threads);
  const View unpooled_outputs = output_shape(stencil, x);
  const auto square = Square::of(stencil, -1, x, weight, inputs / weight.size[1]);
  const Matrices<R> transformed(square && grad_x ? 16 : 0, outputs, weight.size[1]);
  if (square && grad_x) transform_weights(*square, weights, transformed, threads);
  const Index sy = stencil.stride_y, sx = stencil.stride_x;
  const Tiling tiling =
      dense_tiling<R>(threads, stencil, x, x, weight, {1, 1.0 / (sy * sx)}, square);
  const PartialMatrices<R> partials(grad_weight ? tiling.parts() : 0, stencil.count, weight.size[1],
                                    outputs);
  Totals totals(tiling.parts(), 1, outputs);
  const Reach reach(stencil);
  parallel_parts(tiling.parts(), tiling.size(), [&](int part, Index begin, Index end) {
    GradientLoader<R> loader(grad, relu_out, winners);
    Scratch rectified;
    Window<R> input(x), output(grad_x);
    Convolver<R> convolver(stencil, -1, unpooled_outputs, weights);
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
      const Box box = tiling[item], next = tiling[item + 1];
      const Box around = gathered(next), reads = winners ? pooled(around) : around;
      prefetcher.plan(
          {{grad, reads}, {winners ? winners : relu_out, reads}, {x, next}, {grad_x, next}});
      Box padded = square ? square->covering(box) : box;
      const Range frames = replicas(box.frames);
      padded.frames = {frames.begin, std::max(frames.end, padded.frames.end)};
      const Tile<R> g = loader.load(gathered(padded));
      Tile<R> in;
      if (relu_input) {
        in = rectified.tile<R>(box);
        load_tile(x, in, {false, nullptr, nullptr, true});
      } else if (grad_weight) {
        in = input.read(box);
      }
      Epilogue<R> epilogue{output.open(box), nullptr, false, {}, relu_input ? in : Tile<R>{}};
      const auto gather = [&](const Box& band, Range copies) {
        if (copies.empty()) return;
        if (grad_x) convolver.run(g, epilogue, band, copies);
        if (sums) add_weight_gradient(stencil, unpooled_outputs, in, g, band, copies, *sums);
      };
      if (winograd) {
        winograd->run(g, box, epilogue, in);
        epilogue.addend = epilogue.out;
      }
      for_each_band(box, band_pixels<R>(inputs + outputs) * sy * sx, [&](const Box& band) {
        const Range copies = replicas(band.frames);
        if (!winograd) return gather(band, copies);
        gather(band, {copies.begin, band.frames.begin}),
            gather(band, {band.frames.end, copies.end});
      });
      output.close();
      if (grad_bias)
        add_channel_sums(Lanes::kChannels, g, box.with_channels(outputs), totals.row(part, 0));
    }
    if (winograd) winograd->finish();
  });
  if (grad_weight) partials.write(grad_weight, 1, 0);
  if (grad_bias) totals.write(0, outputs, grad_bias.at<R>());
}

// The bias's gradient alone, as that of a 1x1 whose input has the shape of the outputs.
template <class R>
void bias_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                   const View& weight, const View& relu_out, const View& winners,
                   const View& grad_bias) {
  if (!relu_out && !winners) return sum_channels(threads, grad, grad_bias);
  Stencil point;
  point.count = 1;
  backward<R>(threads, point, grad, output_shape(stencil, x), weight, false, relu_out, winners, {},
              {}, grad_bias);
}

}  // namespace

void dense_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                   const View& bias, const View& residual, bool relu_input, bool relu,
                   const View& out, const View& winners) {
  if (!winners &&
      try_thin_forward(threads, stencil, x, weight, bias, residual, relu_input, relu, out))
    return;
  with_real_type(x.dtype, [&](auto real) {
    forward<decltype(real)>(threads, stencil, x, weight, bias, residual, relu_input, relu, out,
                            winners);
  });
}

void dense_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                    const View& weight, bool relu_input, const View& relu_out, const View& winners,
                    const View& grad_x, const View& grad_weight, const View& grad_bias) {
  with_real_type(x.dtype, [&](auto real) {
    using R = decltype(real);
    const bool bias_apart = grad_bias && (is_strided(stencil) || !tiles_cover_outputs(stencil));
    if (bias_apart)
      bias_backward<R>(threads, stencil, grad, x, weight, relu_out, winners, grad_bias);
    const View& bias_here = bias_apart ? View{} : grad_bias;
    if (!grad_x && !grad_weight && !bias_here) return;
    if (!winners && try_thin_backward(threads, stencil, grad, x, weight, relu_input, relu_out,
                                      grad_x, grad_weight, bias_here))
      return;
    backward<R>(threads, stencil, grad, x, weight, relu_input, relu_out, winners, grad_x,
                grad_weight, bias_here);
  });
}

}  // namespace pdconv::cpu
