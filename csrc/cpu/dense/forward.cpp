// The dense stencil's forward pass.

#include "cpu/base/pool_tiles.h"
#include "cpu/base/prefetch.h"
#include "cpu/base/tile_access.h"
#include "cpu/dense/convolver.h"
#include "cpu/dense/few_channels.h"
#include "cpu/dense/pooled_stem.h"
#include "cpu/dense/wide_winograd.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

// Null if `square` is given and its results are void.
template <class R, class Operand>
Path forward(int threads, const Stencil& stencil, const View& x, const View& weight,
             const View& bias, const View& residual, bool relu_input, bool relu, bool pool,
             const View& out, const View& winners, const std::optional<Square>& square = {}) {
  const Weights<Operand> weights(weight, 1, 0, threads);
  const Matrices<R> biases(bias, 1, 0);
  const Index inputs = x.size[kChannel];
  const Index outputs = out.size[kChannel];
  const Matrices<R> transformed(square ? square->points() : 0, weights.rows(), outputs);
  if constexpr (!kIsNarrow<Operand>) {
    if (square) transform_weights(*square, weights, transformed, threads);
  }
  const Index sy = stencil.stride_y;
  const Index sx = stencil.stride_x;
  const double pooled_pixels = pool ? 4 : 1;
  const Tiling tiling = dense_tiling<R>(threads, stencil, out, x, weight,
                                        {pooled_pixels * sy * sx, pooled_pixels}, square);
  const Reach reach(stencil);
  std::atomic<bool> valid = true;

  parallel_claims(tiling.parts(), tiling.size(), [&](auto&& take) {
    Scratch unpooled_output;
    Operands<R, Operand> input;
    TileAccess<R> plain_input(x);
    TileAccess<R> pooled_output(out);
    ProductOutput<R, Operand> output(out, residual);
    Convolver<R, Operand> convolver(stencil, 1, x, weights);
    std::optional<Winograd<R>> winograd;
    if (square) winograd.emplace(*square, transformed, nullptr);
    Prefetcher prefetcher(inputs > outputs ? x : out);
    const auto reads = [&](const Box& box) {
      return reach.around(pool     ? unpooled(box)
                          : square ? square->covering(box)
                                   : box,
                          sy, sx)
          .with_channels(inputs);
    };
    for (Index item; take(item);) {
      const Box box = tiling[item];
      const Box next = tiling[item + 1];
      const Box needed = reads(box);
      prefetcher.plan({{x, reads(next)}, {residual, next}, {out, next}, {winners, next}});
      const Tile<Operand> in = [&] {
        if constexpr (!kIsNarrow<Operand>) {
          if (is_point(stencil) && !relu_input) return plain_input.read(needed);
        }
        return input.over_channels(x, needed,
                                   {stencil.replicate_time, nullptr, nullptr, relu_input});
      }();
      Epilogue<R> epilogue = pool ? Epilogue<R>{pooled_output.open(box)} : output.open(box);
      epilogue.bias = biases.data();
      epilogue.relu = relu;
      if constexpr (kIsScaled<Operand>) {
        epilogue.bias = input.bias_for(weights, epilogue.bias);
        epilogue.a_scale = input.scale();
      }
      const auto convolve_band = [&](const Box& band) {
        if (!pool) return convolver.run(in, epilogue, band, band.frames);
        // In pieces that are still in the first cache when they are pooled.
        const Index length = band.columns.size();
        const Index pieces = ceil_div(length * outputs, tuning::kPooledPieceValues);
        const Index step = round_up(ceil_div(length, pieces), 3);
        for (Index i = 0; i < length; i += step) {
          Box piece = band;
          piece.columns =
              overlap(band.columns, {band.columns.begin + i, band.columns.begin + i + step});
          Epilogue<R> large = epilogue;
          large.out = unpooled_output.tile<R>(unpooled(piece));
          convolver.run(in, large, large.out.box, band.frames);
          pool_tile(large.out, epilogue.out.part(piece), winners);
        }
      };
      if constexpr (!kIsNarrow<Operand>) {
        if (winograd) winograd->run(in, box, epilogue);
      }
      if (!winograd) for_each_band(box, pool ? 1 : band_pixels<R>(inputs + outputs), convolve_band);
      pool ? pooled_output.close() : output.close();
    }
    if (winograd && !winograd->finish()) valid = false;
  });
  if (!valid) return nullptr;
  if (kIsScaled<Operand>) return paths::kInt8Products;
  if (kIsNarrow<Operand>) return paths::kBFloat16Products;
  return square ? winograd_path(*square) : paths::kMatrixProduct;
}

// Whether 8-bit products repay finding a scale. AVX2's save less than Winograd's method does.
[[maybe_unused]] bool suits_quads(const Stencil& stencil, const View& x, const View& weight) {
  const Index inputs = x.size[kChannel];
  if (!multiplies_quads() || x.dtype == DType::kFloat64 || inputs != weight.size[1]) return false;
  if (kVectorBytes == 32 && suits_winograd(stencil, inputs, weight.size[0])) return false;
  return stencil.count >= tuning::kLeastQuadTaps && inputs >= tuning::kLeastQuadChannels &&
         inputs * stencil.count <= kMostQuadValues;
}

// With `narrow`, the operands may be narrower than x. A pool's `winners` may be absent.
Path choose(int threads, const Stencil& stencil, const View& x, const View& weight,
            const View& bias, const View& residual, bool relu_input, bool relu, bool pool,
            bool narrow, const View& out, const View& winners) {
  if (!pool && few_channels_forward_wins(stencil, x, out, weight)) {
    few_channels_forward(threads, stencil, x, weight, bias, residual, relu_input, relu, out);
    return paths::kFewChannels;
  }
#if PDCONV_PAIRS
  if (narrow && pool && suits_pooled_stem(stencil, x, weight)) {
    pooled_stem_forward(threads, stencil, x, weight, bias, relu_input, out);
    return paths::kPooledStem;
  }
#endif
#if PDCONV_QUADS
  if (narrow && suits_quads(stencil, x, weight)) {
    return forward<float, Quad>(threads, stencil, x, weight, bias, residual, relu_input, relu, pool,
                                out, winners);
  }
#endif
  const Index groups = x.size[kChannel] / weight.size[1];
  const auto cells = [&](int side) {
    return pool ? std::nullopt : Square::over(stencil, 1, out, weight, groups, side);
  };
  const auto run = [&](bool paired, const std::optional<Square>& square) {
    return with_operand_type(x.dtype, paired, [&](auto real, auto operand) {
      return forward<decltype(real), decltype(operand)>(
          threads, stencil, x, weight, bias, residual, relu_input, relu, pool, out, winners,
          kIsNarrow<decltype(operand)> ? std::nullopt : square);
    });
  };
  const bool pairs = (narrow || x.dtype == DType::kBFloat16) && suits_pairs(weight.size[1], groups);
  const bool pairs_beat_wide =
      pairs && multiplies_pairs() && weight.size[0] * weight.size[1] < tuning::kLeastWidePairs;
  if (const auto large = cells(4)) {
    if (!large->wide) {
      if (const Path path = run(false, large)) return path;
    } else if (!pairs_beat_wide && wide_forward(threads, stencil, *large, x, weight, bias, residual,
                                                relu_input, relu, out)) {
      return paths::kWideWinograd;
    }
  }
  return run(pairs, cells(2));
}

}  // namespace

Path dense_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                   const View& bias, const View& residual, bool relu_input, bool relu,
                   const View& out, const View& winners) {
  return choose(threads, stencil, x, weight, bias, residual, relu_input, relu, bool(winners), false,
                out, winners);
}

Path narrow_dense_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                          const View& bias, const View& residual, bool relu_input, bool relu,
                          bool pool, const View& out) {
  return choose(threads, stencil, x, weight, bias, residual, relu_input, relu, pool, true, out, {});
}

bool multiplies_bf16() { return multiplies_pairs(); }

bool suits_wide_winograd(const Stencil& stencil, Index images, Index rows, Index columns,
                         Index inputs, Index outputs) {
  const View x{nullptr, {}, {images, inputs, 1, rows, columns}};
  const View weight{nullptr, {}, {outputs, inputs, stencil.count, 1, 1}};
  const auto wide_over = [&](const View& domain) {
    const auto square = Square::over(stencil, 1, domain, weight, 1, 4);
    return square && square->wide;
  };
  return wide_over(x) && wide_over(output_shape(stencil, x));
}

bool suits_winograd(const Stencil& stencil, Index group_inputs, Index group_outputs) {
  return Square::of(stencil, 1, group_inputs, group_outputs).has_value();
}

}  // namespace pdconv::cpu
