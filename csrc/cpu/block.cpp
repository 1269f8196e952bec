// The block. Its hidden activations live only in cache, a band of rows at a time.

#include "cpu/base/channel_sums.h"
#include "cpu/base/partial_sums.h"
#include "cpu/base/prefetch.h"
#include "cpu/base/products.h"
#include "cpu/base/tile_access.h"
#include "cpu/base/tiling.h"
#include "cpu/depthwise/filter_box.h"
#include "cpu/depthwise/grid_walk.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

// Whether the depthwise stencil can run on the input's own memory.
template <class R, class Operand>
bool runs_untiled(const Stencil& stencil, const TapOrder& order, const View& x) {
  const bool readable = kIsNarrow<Operand> ? x.stride[kChannel] == 1 : TileAccess<R>(x).uncopied();
  return readable && suits_grid_walk(stencil, order);
}

template <class R, class Operand>
class Hidden {
  using Stored = std::conditional_t<kIsNarrow<Operand>, BFloat16, R>;  // what an untiled x holds

 public:
  Hidden(const Stencil& stencil, const TapOrder& order, bool untiled, const View& x,
         const DepthwiseParameters<R>& parameters)
      : stencil_(stencil),
        x_(x),
        parameters_(parameters),
        reach_(stencil),
        order_(order),
        untiled_(untiled),
        bundles_(VectorAxis::kChannels, order_, parameters) {
    if (untiled_) bundles_.prepare({0, x.size[kChannel]});
  }

  Prefetcher::Request reads(const Box& box) const { return {x_, reach_.around(box)}; }

  void load(const Box& box) {
    if (untiled_) return;
    in_ = input_.tile<R>(reach_.around(box));
    load_tile(x_, in_, parameters_.prologue(stencil_));
  }

  // The copy of x, if there is one that holds the loaded box itself. Taps that all lie to one side
  // do not read that.
  Tile<R> copy() const {
    const bool holds_box =
        reach_.low.y <= 0 && reach_.high.y >= 0 && reach_.low.x <= 0 && reach_.high.x >= 0;
    return holds_box && !parameters_.affine.data() ? in_ : Tile<R>{};
  }

  // The ReLU's output for a band of the loaded box.
  Tile<R> compute(const Box& band) {
    const Tile<R> hidden = output_.tile<R>(band);
    if (untiled_) {
      GridWalk<Stored>(VectorAxis::kChannels, x_, order_, true)
          .cover(band, [&](const Strip<Stored>& strip, const auto& start, Index bundle) {
            const BundleState<R>& state = bundles_.begin()[bundle];
            filter_strip(strip, state.weights + 9 * start.grid, state.bias, start.grid > 0,
                         start.grid + 1 == order_.grids,
                         state.bundle.cursor(hidden, start.t, start.y, start.x, 1, start.dilation),
                         state.affine.present ? &state.affine : nullptr);
          });
      return hidden;
    }
    for_each_bundle<R>(VectorAxis::kChannels, band.channels, [&](Bundle<R> bundle) {
      bundle.channels = kLanes<R>;  // both tiles are padded, and whole vectors need no mask
      const Taps<R> taps(stencil_, order_, in_, bundle, parameters_.weights);
      filter_box(stencil_, bundle, taps, in_, bundle.pick(parameters_.bias.data()), true, hidden,
                 band);
    });
    return hidden;
  }

 private:
  const Stencil& stencil_;
  const View& x_;
  const DepthwiseParameters<R>& parameters_;
  const Reach reach_;
  const TapOrder& order_;
  const bool untiled_;
  BundleStates<R> bundles_;
  Scratch input_, output_;
  Tile<R> in_;
};

template <class R>
Tiling block_tiling(int threads, const Stencil& stencil, const View& x, Index outputs) {
  const Index channels = x.size[kChannel];
  const Index most =
      x.stride[kChannel] == 1 ? tuning::kMostBlockPixelBytes : tuning::kMostPlanarBlockPixelBytes;
  const Index bytes = std::min<Index>(2 * pitch_for<R>(channels) * sizeof(R), most);
  const double cycles = elements(x) * (outputs + stencil.count + 8) / (2 * kLanes<R>);
  return {x, {channels, bytes, Reach(stencil).halo()}, threads, cycles};
}

// How many of a box's pixels are copied at once. Interleaved ones go by bands, whose copies then
// stay in the first cache. Planar ones need long runs.
Index copied_pixels(const View& view, const Box& box, Index band) {
  return view.stride[kChannel] == 1 ? band : box.pixels();
}

}  // namespace

Path block_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                   const View& hidden_bias, const View& affine, const View& pointwise,
                   const View& shortcut, const View& bias, const View& out) {
  return with_operand_type(x.dtype, x.dtype == DType::kBFloat16, [&](auto real, auto operand) {
    using R = decltype(real);
    using Operand = decltype(operand);
    const DepthwiseParameters<R> parameters(weight, false, hidden_bias, affine);
    const TapOrder order(stencil, -1, 1);
    const bool untiled = runs_untiled<R, Operand>(stencil, order, x);
    const Weights<Operand> mixer(pointwise, 1, 0, threads);
    const Weights<Operand> bypass(shortcut, 1, 0, threads);
    const Matrices<R> biases(bias, 1, 0);
    const Index inputs = x.size[kChannel];
    const Index outputs = out.size[kChannel];
    const Tiling tiling = block_tiling<R>(threads, stencil, x, outputs);
    parallel_claims(tiling.parts(), tiling.size(), [&](auto&& take) {
      Hidden<R, Operand> hidden(stencil, order, untiled, x, parameters);
      ProductInput<R, Operand> skip(x);
      ProductOutput<R, Operand> output(out);
      Scratch bypassed;
      Operands<R, Operand> operands;
      Prefetcher prefetcher(x);
      for (Index item; take(item);) {
        const Box box = tiling[item];
        const Box next = tiling[item + 1];
        prefetcher.plan({hidden.reads(next), {out, next.with_channels(outputs)}});
        hidden.load(box);
        for_each_band(box, copied_pixels(out, box, band_pixels<R>(outputs)), [&](const Box& piece) {
          skip.load(piece, false, hidden.copy());
          Epilogue<R> epilogue = output.open(piece.with_channels(outputs));
          epilogue.bias = biases.data();
          for_each_band(piece, band_pixels<R>(inputs), [&](const Box& band) {
            if (shortcut) {
              epilogue.addend = bypassed.tile<R>(band.with_channels(outputs));
              project<R>(skip.over_channels(band), bypass, {epilogue.addend}, band);
            } else {
              epilogue.addend = skip.tile();
              epilogue.rounded_addend = skip.rounded();
            }
            project(operands.over_channels(hidden.compute(band), band), mixer, epilogue, band);
          });
          output.close();
        });
      }
    });
    if (kIsNarrow<Operand>) return paths::kBFloat16Products;
    return untiled ? paths::kUntiledChannels : paths::kTiledChannels;
  });
}

Path block_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                    const View& weight, const View& hidden_bias, const View& affine,
                    const View& pointwise, const View& grad_hidden, const View& grad_pointwise,
                    const View& grad_bias) {
  return with_operand_type(x.dtype, x.dtype == DType::kBFloat16, [&](auto real, auto operand) {
    using R = decltype(real);
    using Operand = decltype(operand);
    const DepthwiseParameters<R> parameters(weight, false, hidden_bias, affine);
    const TapOrder order(stencil, -1, 1);
    const bool untiled = runs_untiled<R, Operand>(stencil, order, x);
    const Weights<Operand> mixer(pointwise, 0, 1, threads);
    const Index inputs = x.size[kChannel];
    const Index outputs = grad.size[kChannel];
    const Tiling tiling = block_tiling<R>(threads, stencil, x, 2 * outputs);
    const Index pixels = std::max(band_pixels<R>(inputs), tuning::kLeastBlockBackwardBandPixels);
    const PartialMatrices<R> partials(grad_pointwise ? tiling.parts() : 0, 1, outputs, inputs);
    PartialChannelSums totals(tiling.parts(), 1, outputs);
    parallel_parts(tiling.parts(), tiling.size(), [&](int part, Index begin, Index end) {
      Hidden<R, Operand> hidden(stencil, order, untiled, x, parameters);
      ProductInput<R, Operand> gradient(grad);
      ProductOutput<R, Operand> output(grad_hidden);
      const Matrices<R>* sums = grad_pointwise ? &partials.start(part) : nullptr;
      BandCorrelator<R, Operand> correlator;
      Prefetcher prefetcher(x);
      for (Index item = begin; item < end; ++item) {
        const Box box = tiling[item];
        const Box next = tiling[item + 1];
        prefetcher.plan(
            {hidden.reads(next), {grad, next.with_channels(outputs)}, {grad_hidden, next}});
        hidden.load(box);
        for_each_band(box, copied_pixels(grad_hidden, box, pixels), [&](const Box& piece) {
          gradient.load(piece.with_channels(outputs));
          Epilogue<R> epilogue = output.open(piece);
          for_each_band(piece, pixels, [&](const Box& band) {
            epilogue.gate = hidden.compute(band);
            project(gradient.over_channels(band), mixer, epilogue, band);
            gradient.with_tile([&](const auto& g) {
              if (sums) correlator.add(g, epilogue.gate, band, *sums);
              if (grad_bias)
                add_channel_sums(VectorAxis::kChannels, g, band.with_channels(outputs),
                                 totals.row(part, 0));
            });
          });
          output.close();
        });
      }
    });
    if (grad_pointwise) partials.write(grad_pointwise, 0, 1);
    if (grad_bias) totals.write(0, outputs, grad_bias.at<R>());
    if (kIsNarrow<Operand>) return paths::kBFloat16Products;
    return untiled ? paths::kUntiledChannels : paths::kTiledChannels;
  });
}

}  // namespace pdconv::cpu
