#include "cpu/hidden_bytes.h"

#include "cpu/base/shuffle.h"

namespace pdconv::cpu {
namespace {

constexpr int L = kLanes<float>;
constexpr int P = HiddenFilter::kPixels;
using V = Vec<float>;

Index farthest(const Reach& reach) {
  return std::max({0, -reach.low.y, -reach.low.x, reach.high.y, reach.high.x});
}

// Adds `count` runs of taps that lie `Gap` apart to the sums of P pixels.
template <int Gap>
PDCONV_INLINE void add_runs(V (&sums)[P], int count, const float* const*& sources, Index offset,
                            Index pixel, const float*& weights) {
  constexpr int kTaps = Gap ? 3 : 1;
  for (; count > 0; --count, weights += kTaps * L) {
    const float* source = *sources++ + offset;
    V taps[kTaps];
    PDCONV_UNROLL
    for (int k = 0; k < kTaps; ++k) taps[k] = load(weights + k * L);
    PDCONV_UNROLL
    for (int i = 0; i < P + 2 * Gap; ++i) {
      V value = load(source + i * pixel);
      if (Gap) keep_in_register(value);
      PDCONV_UNROLL
      for (int k = 0; k < kTaps; ++k) {
        if (i >= k * Gap && i - k * Gap < P) sums[i - k * Gap] += taps[k] * value;
      }
    }
  }
}

// P pixels between the filter and their rounding.
struct Waiting {
  float* values;
  float largest[std::max(P, L)], factors[std::max(P, L)];
};

PDCONV_INLINE void round_pixels(const Waiting& waiting, Index pitch, Quad* target, Index words) {
  for (int i = 0; i < P; ++i, target += words) {
    const V factor = splat(waiting.factors[i]);
    for (Index c = 0; c < pitch; c += 4 * L) {
      Words bytes[4];
      PDCONV_UNROLL
      for (int v = 0; v < 4; ++v)
        bytes[v] = nearest_bytes(load(waiting.values + i * pitch + c + v * L) * factor);
      store_words(target + c / 4, quad_neighbours(bytes));
    }
    std::memcpy(target + words - 1, waiting.largest + i, sizeof(Quad));
  }
}

}  // namespace

HiddenFilter::HiddenFilter(const Stencil& stencil, const View& weight, const View& bias,
                           const View& affine)
    : halo(farthest(Reach(stencil))),
      stencil_(stencil),
      channels_(weight.size[0]),
      given_(weight, false, bias, affine) {
  find_runs();
  weights_ = scratch_.reserve<float>(round_up(channels_, L) * (stencil.count + 1));
  float* next = weights_;
  for_each_bundle<float>(VectorAxis::kChannels, {0, channels_}, [&](const Bundle<float>& bundle) {
    const V scale = bundle.pick(given_.affine.row(0), 1);
    const V shift = bundle.pick(given_.affine.row(1));
    V start = bundle.pick(given_.bias.data());
    float* const first = next;
    for (int k : order_) {
      const V tap = bundle.pick(given_.weights.row(k));
      store(next += L, tap * scale);
      start += tap * shift;
    }
    store(first, start);
    next += L;
  });
}

void HiddenFilter::find_runs() {
  std::vector<bool> used(stencil_.count);
  const auto unused_at = [&](int y, int x) {
    for (int k = 0; k < stencil_.count; ++k) {
      if (!used[k] && stencil_.taps[k].y == y && stencil_.taps[k].x == x) return k;
    }
    return -1;
  };
  for (int gap : {1, 2, 0}) {
    for (int k = 0; k < stencil_.count; ++k) {
      const Tap tap = stencil_.taps[k];
      const int run[3] = {k, unused_at(tap.y, tap.x + gap), unused_at(tap.y, tap.x + 2 * gap)};
      if (used[k] || std::min(run[1], run[2]) < 0) continue;
      for (int i = 0; i < (gap ? 3 : 1); ++i) {
        used[run[i]] = true;
        order_.push_back(run[i]);
      }
      runs_.push_back(tap);
      ++run_counts_[gap];
    }
  }
}

// What the folded shift adds to P pixels through taps outside the image. Null if there is none.
const float* HiddenBytes::rim_corrections(Index y, Index x, Index pitch) {
  const Index halo = filter_.halo;
  const Range rows = Range{-y, image_.size[kRow] - y};
  const Range columns = Range{-x, image_.size[kColumn] - x};
  const Margins margins = {std::min(-rows.begin, halo), std::min(rows.end - 1, halo),
                           std::min(-columns.begin, halo), std::min(columns.end - P, halo)};
  if (margins == Margins{halo, halo, halo, halo}) return nullptr;
  Rim& rim = rims_[margins[2] < halo ? 0 : margins[3] < halo ? 1 : 2];
  if (rim.corrections && rim.margins == margins) return rim.corrections;
  rim.margins = margins;
  rim.corrections = rim.scratch.reserve<float>(P * pitch);
  std::fill_n(rim.corrections, P * pitch, 0.f);
  const float* shifts = filter_.given_.affine.row(1);
  for (int k = 0; k < filter_.stencil_.count; ++k) {
    const Tap tap = filter_.stencil_.taps[k];
    const float* weights = filter_.given_.weights.row(k);
    for (int i = 0; i < P; ++i) {
      if (rows.contains(tap.y) && columns.contains(i + tap.x)) continue;
      float* const own = rim.corrections + i * pitch;
      for (Index c = 0; c < filter_.channels_; c += L)
        store(own + c, load(own + c) + load(weights + c) * load(shifts + c));
    }
  }
  return rim.corrections;
}

Tile<Quad> HiddenBytes::make_from_sources(const Box& piece, Index pixel) {
  const Index channels = filter_.channels_;
  const Index pitch = round_up(channels, 4 * L);
  const Index y = piece.rows.begin;
  Box padded = piece;
  padded.columns = range_of(piece.columns.begin, round_up(piece.columns.size(), P));
  const Tile<Quad> words = words_.tile<Quad>(padded, operands_for<Quad>(channels));
  const auto counts = filter_.run_counts_;
  const Index last = (channels - 1) / L * L;
  const Words all_magnitudes = Words{} + kMagnitudeBits;
  const Words last_magnitudes = all_magnitudes & (Words)first_lanes<float>(channels - last);
  const bool has_shift = filter_.given_.affine.data();
  // Pixels are rounded a turn late, so that none waits for its own scale.
  Waiting turns[2];
  turns[0].values = values_.reserve<float>(2 * P * pitch);
  turns[1].values = turns[0].values + P * pitch;
  for (Waiting& turn : turns) {
    for (int i = 0; i < P; ++i) {
      for (Index c = last + L; c < pitch; c += L) store(turn.values + i * pitch + c, V{});
    }
  }
  const Index count = padded.columns.size() / P;
  for (Index turn = 0; turn <= count; ++turn) {
    const Index x = piece.columns.begin + turn * P;
    if (turn < count) {
      Waiting& waiting = turns[turn % 2];
      const float* corrections = has_shift ? rim_corrections(y, x, pitch) : nullptr;
      const float* weights = filter_.weights_;
      Words largest[P];
      PDCONV_UNROLL
      for (Words& each : largest) each = Words{} + kLeastMagnitude;
      for (Index c = 0; c <= last; c += L) {
        V sums[P];
        PDCONV_UNROLL
        for (V& sum : sums) sum = load(weights);
        weights += L;
        if (corrections) {
          PDCONV_UNROLL
          for (int i = 0; i < P; ++i) sums[i] -= load(corrections + i * pitch + c);
        }
        const float* const* sources = sources_;
        const Index offset = turn * P * pixel + c;
        add_runs<1>(sums, counts[1], sources, offset, pixel, weights);
        add_runs<2>(sums, counts[2], sources, offset, pixel, weights);
        add_runs<0>(sums, counts[0], sources, offset, pixel, weights);
        const Words kept = c == last ? last_magnitudes : all_magnitudes;
        float* const values = waiting.values + c;
        PDCONV_UNROLL
        for (int i = 0; i < P; ++i) {
          const Words value = (Words)relu(sums[i]) & kept;
          largest[i] = larger(largest[i], value);
          store(values + i * pitch, (V)value);
        }
      }
      combine_lanes_of_each<float>(largest, [](Words a, Words b) { return larger(a, b); });
      PDCONV_UNROLL
      for (int i = 0; i < P; i += L) {
        store(waiting.largest + i, (V)largest[i / L]);
        store(waiting.factors + i, kLargestLeftByte / (V)largest[i / L]);
      }
    }
    if (turn > 0) round_pixels(turns[(turn - 1) % 2], pitch, words.at(0, y, x - P), words.pixel);
  }
  return words.part(piece);
}

}  // namespace pdconv::cpu
