// Pixels lie with no gaps, so a pair may span two of them and no half of one is wasted on an odd
// channel. A window's four sums are pooled in their registers.
#include "cpu/dense/pooled_stem.h"

#include "cpu/base/pool_tiles.h"
#include "cpu/base/prefetch.h"
#include "cpu/dense/convolver.h"

#if PDCONV_PAIRS
namespace pdconv::cpu {
namespace {

constexpr int L = kLanes<float>;
constexpr int kMostVectors = 4;
using V = Vec<float>;

// For each run of adjacent taps, a row for each pair of the values that it reads.
class RunWeights : public Matrices<Pair> {
 public:
  RunWeights(const View& weight, Index run)
      : Matrices(1, weight.size[2] / run * operands_for<Pair>(run * weight.size[1]),
                 weight.size[0]) {
    const NarrowMatrices<Pair> by_tap(weight, 1, 0);
    const Index inputs = weight.size[1];
    std::fill_n(data(), size(), Pair{});
    for (Index k = 0; k < weight.size[2]; ++k) {
      for (Index c = 0; c < inputs; ++c) {
        const Index place = k / run * round_up(run * inputs, 2) + k % run * inputs + c;
        const Pair* from = by_tap.row(c / 2) + k * by_tap.matrix_size();
        Pair* to = row(place / 2);
        for (Index o = 0; o < columns(); ++o)
          to[o].bits |= (from[o].bits >> c % 2 * 16 & 0xffff) << place % 2 * 16;
      }
    }
  }
};

// One row of windows, for the outputs from `first` on.
struct Windows {
  const BFloat16* corner;
  Index pixel, row, count;
  const std::vector<Index>& offsets;  // of the pairs from a window's corner
  const RunWeights& weights;
  const float* bias;
  Index first;
};

template <int Vectors = kMostVectors, class T>
void pool_products(const Windows& windows, T* out, Index step) {
  const Index outputs = windows.weights.columns() - windows.first;
  if constexpr (Vectors > 1) {
    if (outputs <= (Vectors - 1) * L) return pool_products<Vectors - 1>(windows, out, step);
  }
  const int last = static_cast<int>(std::min<Index>(L, outputs - (Vectors - 1) * L));
  const Index places[4] = {0, windows.pixel, windows.row, windows.row + windows.pixel};
  const Index pitch = windows.weights.pitch();
  const BFloat16* corner = windows.corner;
  Prefetcher* const prefetcher = Prefetcher::current();
  out += windows.first;
  for (Index left = windows.count; left > 0; --left, corner += 2 * places[1], out += step) {
    if (prefetcher) prefetcher->advance(4 * Vectors * windows.weights.rows());
    V sums[4][Vectors] = {};
    const float* row = reinterpret_cast<const float*>(windows.weights.data()) + windows.first;
    for (const Index offset : windows.offsets) {
      V weights[Vectors];
      PDCONV_UNROLL
      for (int v = 0; v < Vectors; ++v) weights[v] = load(row + v * L);
      row += pitch;
      PDCONV_UNROLL
      for (int i = 0; i < 4; ++i) {
        uint32_t pair;
        std::memcpy(&pair, corner + offset + places[i], sizeof pair);
        PDCONV_UNROLL
        for (int v = 0; v < Vectors; ++v)
          sums[i][v] = multiply_add<Pair>(sums[i][v], (V)(Words{} + pair), weights[v]);
      }
    }
    PDCONV_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      V best = window_maximum(sums[0][v], sums[1][v], sums[2][v], sums[3][v]);
      if (windows.bias) best += load(windows.bias + windows.first + v * L);
      store_sum<Pair>(out + v * L, best, v == Vectors - 1 ? last : L);
    }
  }
}

}  // namespace

bool suits_pooled_stem(const Stencil& stencil, const View& x, const View& weight) {
  const Index inputs = x.size[kChannel];
  return multiplies_pairs() && x.dtype != DType::kFloat64 && !is_strided(stencil) &&
         inputs == weight.size[1] && inputs <= tuning::kMostStemChannels &&
         !Reach(stencil).halo().t && stencil.taps[0].t == 0;
}

void pooled_stem_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                         const View& bias, bool relu_input, const View& out) {
  const int run = adjacent_taps(stencil);
  const Index inputs = x.size[kChannel];
  const RunWeights weights(weight, run);
  const Matrices<float> biases(bias, 1, 0);
  const Tiling tiling = dense_tiling<float>(threads, stencil, out, x, weight, {1, 1}, {});
  const Reach reach(stencil);
  parallel_claims(tiling.parts(), tiling.size(), [&](auto&& take) {
    Scratch values, rounded;
    ProductOutput<float, Pair> output(out);
    Prefetcher prefetcher(out);
    std::vector<Index> offsets;
    const auto reads = [&](const Box& box) {
      return reach.around(unpooled(box)).with_channels(inputs);
    };
    for (Index item; take(item);) {
      const Box box = tiling[item];
      prefetcher.plan({{x, reads(tiling[item + 1])}, {out, tiling[item + 1]}});
      const Tile<float> wide = values.tile<float>(reads(box), inputs);
      load_tile(x, wide, {false, nullptr, nullptr, relu_input});
      // A run of an odd length reads one value past its end, which must be finite.
      BFloat16* const in = rounded.reserve<BFloat16>(wide.frame + L);
      for (Index i = 0; i <= wide.frame; i += L) {
        const int count = static_cast<int>(std::min<Index>(L, wide.frame - i));
        store_sum<Pair>(in + i, load(wide.data + i, count), L);
      }
      offsets.clear();
      for (int k = 0; k < stencil.count; k += run) {
        for (Index i = 0; i < run * inputs; i += 2)
          offsets.push_back(wide.offset(stencil.taps[k]) - wide.offset(reach.low) + i);
      }
      const Epilogue<float> results = output.open(box);
      for (Index y = box.rows.begin; y < box.rows.end; ++y) {
        const BFloat16* corner = in + 2 * (y - box.rows.begin) * wide.row;
        for (Index first = 0; first < weights.columns(); first += kMostVectors * L) {
          const Windows windows{corner,  inputs,  wide.row,      box.columns.size(),
                                offsets, weights, biases.data(), first};
          const auto fill = [&](const auto& tile) {
            pool_products(windows, tile.at(0, y, box.columns.begin), tile.pixel);
          };
          results.rounded_out ? fill(results.rounded_out) : fill(results.out);
        }
      }
      output.close();
    }
  });
}

}  // namespace pdconv::cpu
#endif
