#include "cpu/base/operands.h"

#include <cmath>
#include <limits>

namespace pdconv::cpu {
namespace {

constexpr int L = kLanes<float>;
using V = Vec<float>;

PDCONV_INLINE Words larger_magnitude(Words largest, V values) {
  return larger(largest, (Words)values & kMagnitudeBits);
}

template <int Count = L>
PDCONV_INLINE uint32_t largest_lane(typename VectorOf<uint32_t, Count>::type v) {
  if constexpr (Count == 2) {
    return std::max(v[0], v[1]);
  } else {
    typename VectorOf<uint32_t, Count / 2>::type halves[2];
    std::memcpy(halves, &v, sizeof v);
    return largest_lane<Count / 2>(halves[0] > halves[1] ? halves[0] : halves[1]);
  }
}

constexpr uint32_t kInfinityBits = 0x7f800000;

// `values` are one vector of columns, as (row, matrix). They go to `column` of each matrix.
[[maybe_unused]] void pack(float* values, Index rows, Index depth, const Matrices<Pair>& packed,
                           Index column) {
  constexpr float kSpacing = 0x1p-7f;
  constexpr float kFactor = (1 + kSpacing) * kSpacing / std::numeric_limits<float>::epsilon();
  const Index row = depth * L;
  for (Index r = 0; r < rows; r += 2, values += 2 * row) {
    const bool both = r + 1 < rows;
    for (int i = 0; depth > 1 && i <= both; ++i)
      round_keeping_sum(values + i * row, depth, L, std::numeric_limits<float>::min(), kFactor);
    for (Index k = 0; k < depth; ++k) {
      store_words(packed.row(r / 2) + k * packed.matrix_size() + column,
                  pair_lanes(load(values + k * L), both ? load(values + row + k * L) : V{}));
    }
  }
}

[[maybe_unused]] void pack(float* values, Index rows, Index depth, const Matrices<Quad>& packed,
                           Index column) {
  Words largest = Words{} + kLeastMagnitude;
  for (Index i = 0; i < rows * depth; ++i)
    largest = larger_magnitude(largest, load(values + i * L));
  const V factor = kLargestRightByte / (V)largest;
  V total = {};
  for (Index r = 0; r < rows; r += 4) {
    V lost[4] = {};  // by rounding, which the next matrix makes up
    for (Index k = 0; k < depth; ++k) {
      Words quads = {};
      PDCONV_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (r + i >= rows) break;
        const V exact = load(values + ((r + i) * depth + k) * L) * factor + lost[i];
        const V rounded = nearest_integers(exact);
        lost[i] = exact - rounded;
        total += rounded;
        quads |= nearest_bytes(exact) << 8 * i;
      }
      store_words(packed.row(r / 4) + k * packed.matrix_size() + column, quads);
    }
  }
  Quad* const last = packed.row(packed.rows() - 1) + column;
  // It takes over the left's constant, whose scale is then the value of its largest byte.
  store_words(last, (Words)((V)largest / (kLargestRightByte * kLargestLeftByte)));
  if (depth > 1) store_words(last + packed.matrix_size(), (Words)(total / factor));
}

// A pixel's channels, `Count` vectors at a time. The last turn has zeros past the channels.
template <int Count, bool Relu>
class ChannelReader {
 public:
  explicit ChannelReader(Index channels) : last_((channels - 1) / (Count * L) * (Count * L)) {
    for (int i = 0; i < Count; ++i)
      lanes_[i] = static_cast<int>(std::clamp<Index>(channels - last_ - i * L, 0, L));
  }

  // Calls `body(first channel, values)`.
  template <class T, class Body>
  PDCONV_INLINE void read(const T* pixel, Body&& body) const {
    const auto turn = [&](Index c, bool ragged) PDCONV_INLINE_LAMBDA {
      V values[Count];
      PDCONV_UNROLL
      for (int i = 0; i < Count; ++i) {
        values[i] = ragged ? load(pixel + c + i * L, lanes_[i]) : load(pixel + c + i * L);
        if constexpr (Relu) values[i] = relu(values[i]);
      }
      body(c, values);
    };
    for (Index c = 0; c < last_; c += Count * L) turn(c, false);
    turn(last_, true);
  }

 private:
  Index last_;
  int lanes_[Count];
};

// Pixels that have no gaps, in the tensor or in whole words, are one long pixel.
void join_pixels(Index step, Index values_per_word, Index& pixels, Index& channels) {
  if (step == channels && channels % values_per_word == 0) channels *= std::exchange(pixels, 1);
}

// Whether a bf16 tensor's own words are the pairs of its channels.
bool holds_pairs(const View& view, Range channels) {
  Index odd = reinterpret_cast<Index>(view.data) / sizeof(BFloat16) | channels.begin | channels.end;
  for (Axis axis : {kBatch, kTime, kRow, kColumn}) odd |= view.stride[axis];
  return view.dtype == DType::kBFloat16 && view.stride[kChannel] == 1 && odd % 2 == 0;
}

// As integers, a negative NaN's bits lie above those of minus infinity, and so it passes.
PDCONV_INLINE V relu_of_pairs(V pairs) {
  using Halves = VectorOf<int16_t, 2 * L>::type;
  constexpr int16_t kMinusInfinity = -0x80;
  return (V)((Halves)pairs > kMinusInfinity ? (Halves)pairs : Halves{});
}

// These write up to a vector past the last pixel.
template <bool Relu, class T>
void narrow_pixels(const T* source, Index step, Index pixels, Index channels, Pair* target) {
  join_pixels(step, 2, pixels, channels);
  const ChannelReader<2, Relu> reader(channels);
  for (; pixels > 0; --pixels, source += step, target += operands_for<Pair>(channels)) {
    reader.read(source, [&](Index c, const V(&values)[2]) PDCONV_INLINE_LAMBDA {
      store_words(target + c / 2, pair_neighbours(values[0], values[1]));
    });
  }
}

template <bool Relu>
void copy_pairs(const float* source, Index step, Index pixels, Index words, Pair* target) {
  join_pixels(step, 1, pixels, words);
  const ChannelReader<1, false> reader(words);
  for (; pixels > 0; --pixels, source += step, target += words) {
    reader.read(source, [&](Index c, const V(&pairs)[1]) PDCONV_INLINE_LAMBDA {
      store_words(target + c, (Words)(Relu ? relu_of_pairs(pairs[0]) : pairs[0]));
    });
  }
}

template <bool Relu, class T>
void narrow_pixels(const T* source, Index step, Index pixels, Index channels, V factor, V zero,
                   Quad* target) {
  join_pixels(step, 4, pixels, channels);
  const ChannelReader<4, Relu> reader(channels);
  for (; pixels > 0; --pixels, source += step, target += ceil_div(channels, 4)) {
    reader.read(source, [&](Index c, const V(&values)[4]) PDCONV_INLINE_LAMBDA {
      Words bytes[4];
      PDCONV_UNROLL
      for (int i = 0; i < 4; ++i) bytes[i] = nearest_bytes(values[i] * factor + zero);
      store_words(target + c / 4, quad_neighbours(bytes));
    });
  }
}

// Calls `body(row, its first value or null, whether to rectify)` for each row of `box`. Only the
// `columns` are inside the interleaved `view`.
template <class Body>
void for_each_row(const View& view, const Box& box, Range columns, const Prologue<float>& prologue,
                  Body&& body) {
  const Index length = view.size[kTime];
  with_storage_type<float>(view.dtype, [&](auto element) {
    using T = decltype(element);
    for_each_band(box, 1, [&](const Box& row) {
      const Index y = row.rows.begin;
      Index t = row.frames.begin;
      if (prologue.replicate_time) t = std::clamp<Index>(t, 0, length - 1);
      const bool inside =
          Range{0, length}.contains(t) && Range{0, view.size[kRow]}.contains(y) && !columns.empty();
      const T* source =
          inside ? view.at<T>(box.n, box.channels.begin, t, y, columns.begin) : nullptr;
      prologue.relu ? body(row, source, std::true_type{}) : body(row, source, std::false_type{});
    });
  });
}

// Fills `words` from an interleaved view, by `narrow(source, pixels, rectify, target)` inside it
// and `clear(first, end)` outside.
template <class Operand, class Narrow, class Clear>
void fill_rows(const View& view, const Prologue<float>& prologue, const Tile<Operand>& words,
               Narrow&& narrow, Clear&& clear) {
  const Range columns = words.box.columns.within(view.size[kColumn]);
  for_each_row(view, words.box, columns, prologue, [&](const Box& row, auto* source, auto relu) {
    Operand* const start = words.at(row);
    if (!source) return clear(start, start + words.row);
    Operand* const target = start + (columns.begin - row.columns.begin) * words.pixel;
    clear(start, target);
    narrow(source, columns.size(), relu, target);
    clear(target + columns.size() * words.pixel, start + words.row);
  });
}

[[maybe_unused]] Rounding narrow_box(const View& view, const Prologue<float>& prologue,
                                     const Tile<Pair>& words) {
  const Index step = view.stride[kColumn];
  const bool paired = holds_pairs(view, words.box.channels);
  const auto narrow = [&](auto* source, Index pixels, auto relu, Pair* target) {
    paired ? copy_pairs<relu>(reinterpret_cast<const float*>(source), step / 2, pixels, words.pixel,
                              target)
           : narrow_pixels<relu>(source, step, pixels, words.box.channels.size(), target);
  };
  fill_rows(view, prologue, words, narrow,
            [](Pair* first, Pair* end) { std::fill(first, end, Pair{}); });
  return {};
}

// The least and the greatest of zero and a box's values. The greatest is NaN if any is not finite.
[[maybe_unused]] std::pair<float, float> extremes(const View& view, const Box& box,
                                                  const Prologue<float>& prologue) {
  const Range columns = box.columns.within(view.size[kColumn]);
  V low = {};
  V high = {};
  Words largest = {};
  for_each_row(view, box, columns, prologue, [&](const Box&, auto* source, auto relu) {
    if (!source) return;
    Index pixels = columns.size();
    Index channels = box.channels.size();
    join_pixels(view.stride[kColumn], 1, pixels, channels);
    const ChannelReader<4, relu> reader(channels);
    V row_low = low;
    V row_high = high;
    Words row_largest = largest;
    for (; pixels > 0; --pixels, source += view.stride[kColumn]) {
      reader.read(source, [&](Index, const V(&v)[4]) PDCONV_INLINE_LAMBDA {
        const auto less = [](V a, V b) { return a < b ? a : b; };
        const auto more = [](V a, V b) { return a > b ? a : b; };
        row_low = less(less(less(v[0], v[1]), less(v[2], v[3])), row_low);
        row_high = more(more(more(v[0], v[1]), more(v[2], v[3])), row_high);
        row_largest = larger_magnitude(row_largest, (v[0] + v[1]) + (v[2] + v[3]));
      });
    }
    low = row_low;
    high = row_high;
    largest = row_largest;
  });
  std::pair<float, float> found = {};
  for (int i = 0; i < L; ++i)
    found = {std::min(found.first, low[i]), std::max(found.second, high[i])};
  if (largest_lane(largest) >= kInfinityBits)
    found.second = std::numeric_limits<float>::quiet_NaN();
  return found;
}

[[maybe_unused]] Rounding narrow_box(const View& view, const Prologue<float>& prologue,
                                     const Tile<Quad>& words) {
  const auto [low, high] = extremes(view, words.box, prologue);
  // A step is spared, so that zero can have a byte of its own.
  const float factor = (kLargestLeftByte - 1) / (high - low + 0x1p-100f);
  const float zero = std::ceil(-low * factor);
  const Quad zeros = {nearest_bytes(splat(zero))[0] * 0x01010101};
  const auto narrow = [&](auto* source, Index pixels, auto relu, Quad* target) {
    narrow_pixels<relu>(source, view.stride[kColumn], pixels, words.box.channels.size(),
                        splat(factor), splat(zero), target);
  };
  fill_rows(view, prologue, words, narrow,
            [&](Quad* first, Quad* end) { std::fill(first, end, zeros); });
  return {kLargestLeftByte / factor, zero / factor};
}

}  // namespace

template <class Operand>
NarrowMatrices<Operand>::NarrowMatrices(const View& parameter, int row_axis, int column_axis,
                                        int threads)
    : Matrices<Operand>(parameter.size[3 - row_axis - column_axis],
                        operands_for<Operand>(parameter.size[row_axis]),
                        parameter.size[column_axis]) {
  if (!parameter) return;
  const View image = as_image_of_matrices(parameter, row_axis, column_axis);
  const Index rows = image.size[kRow];
  const Index depth = image.size[kColumn];
  const Index vectors = ceil_div(this->columns(), L);
  const Index parts = std::min<Index>(useful_threads(threads, elements(image)), vectors);
  parallel_parts(static_cast<int>(parts), vectors, [&](int, Index begin, Index end) {
    Scratch scratch;
    for (Index v = begin; v < end; ++v) {
      const Range columns = range_of(v * L, L).within(this->columns());
      const Tile<float> tile = scratch.tile<float>({0, columns, {0, 1}, {0, rows}, {0, depth}}, L);
      // Read across its rows, a weight outruns the processor's own prefetching.
      const Index column = image.stride[kChannel];
      if (column == rows * depth) {
        const Range ahead =
            Range{(v + (v > begin)) * L, std::min(v + 2, end) * L}.within(this->columns());
        for (Index i = ahead.begin * column; i < ahead.end * column;
             i += kCacheLine / sizeof(float))
          prefetch(image.at<float>(), i);
      }
      load_inside(image, tile);
      pack(tile.data, rows, depth, *this, v * L);
    }
  });
}

template <class R, class Operand>
Tile<Operand> Operands<R, Operand>::reserve(const Box& box) {
  return words_.tile<Operand>(box, operands_for<Operand>(box.channels.size()) - kIsScaled<Operand>);
}

template <class R, class Operand>
Tile<Operand> Operands<R, Operand>::over_channels(const Tile<R>& tile, const Box& box) {
  const Tile<Operand> words = reserve(box.with_channels(tile.box.channels));
  const Index columns = box.columns.size();
  const Index step = tile.flat(columns) ? box.rows.size() : 1;
  for (Index t = box.frames.begin; t < box.frames.end; ++t) {
    for (Index y = box.rows.begin; y < box.rows.end; y += step) {
      narrow_pixels<false>(tile.at(t, y, box.columns.begin), tile.pixel, step * columns,
                           tile.box.channels.size(), words.at(t, y, box.columns.begin));
    }
  }
  return words;
}

template <class R, class Operand>
Tile<Operand> Operands<R, Operand>::over_channels(const View& view, const Box& box,
                                                  const Prologue<R>& prologue) {
  if constexpr (!kIsScaled<Operand>) {
    const bool as_stored = !prologue.relu && box.within(view).pixels() == box.pixels();
    if (as_stored && !box.empty() && holds_pairs(view, box.channels)) {
      const Tile<BFloat16> own = bf16_in_place(view, box);
      return {reinterpret_cast<Operand*>(own.data), own.frame / 2, own.row / 2, own.pixel / 2, box};
    }
  }
  Tile<Operand> words = reserve(box);
  if (view.stride[kChannel] == 1) {
    rounding_ = narrow_box(view, prologue, words);
    return words;
  }
  const Tile<R> tile = values_.packed_tile<R>(box);
  load_tile(view, tile, prologue);
  const View copy = {
      tile.data,
      DType::kFloat32,
      {1, box.channels.size(), box.frames.size(), box.rows.size(), box.columns.size()},
      {0, 1, tile.frame, tile.row, tile.pixel}};
  words.box = {0,
               {0, copy.size[kChannel]},
               {0, copy.size[kTime]},
               {0, copy.size[kRow]},
               {0, copy.size[kColumn]}};
  rounding_ = narrow_box(copy, {}, words);
  words.box = box;
  return words;
}

template <class R, class Operand>
const R* Operands<R, Operand>::bias_for(const Matrices<Operand>& weights, const R* bias) {
  const R* totals =
      reinterpret_cast<const R*>(weights.row(weights.rows() - 1) + weights.matrix_size());
  R* const result = bias_.reserve<R>(weights.pitch());
  for (Index c = 0; c < weights.columns(); c += L)
    store(result + c, (bias ? load(bias + c) : V{}) - rounding_.offset * load(totals + c));
  return result;
}

template <class R, class Operand>
Tile<Operand> Operands<R, Operand>::over_rows(const Tile<R>& tile, const Box& box, Index nth) {
  Box paired = box.with_channels(tile.box.channels);
  paired.rows = range_of(box.rows.begin, ceil_div(box.rows.size(), nth));
  const Tile<Operand> words = words_.tile<Operand>(paired, tile.pixel);
  const Index length = words.row;
  for_each_band(paired, 1, [&](const Box& row) {
    const Index y = box.rows.begin + (row.rows.begin - box.rows.begin) * nth;
    const R* upper = tile.at(row.frames.begin, y, box.columns.begin);
    const R* lower = y + 1 < box.rows.end ? upper + tile.row : nullptr;
    Operand* target = words.at(row);
    for (Index i = 0; i < length; i += L)
      store_words(target + i, pair_lanes(load(upper + i), lower ? load(lower + i) : V{}));
  });
  return words;
}

template <class R, class Operand>
template <class T>
Tile<Operand> Operands<R, Operand>::over_pixels(const Tile<T>& tile, const Box& band) {
  const Index columns = band.columns.size();
  const Index pairs = ceil_div(columns, 2);
  const Index channels = tile.box.channels.size();
  const Tile<Operand> words = words_.tile<Operand>(
      {band.n, tile.box.channels, {0, 1}, {0, 1}, {0, pairs * band.rows.size()}});
  const auto pair_of = [](V first, V second) PDCONV_INLINE_LAMBDA {
    return std::is_same_v<T, BFloat16> ? (Words)first >> 16 | (Words)second
                                       : pair_lanes(first, second);
  };
  const int rest = static_cast<int>(channels % L);
  const Index whole = channels - rest;
  const Index step = tile.pixel;
  const Index pitch = words.pixel;
  Operand* target = words.data;
  for (Index y = band.rows.begin; y < band.rows.end; ++y) {
    const T* source = tile.at(band.frames.begin, y, band.columns.begin);
    for (Index x = 0; x < columns; x += 2, source += 2 * step, target += pitch) {
      const T* next = x + 1 < columns ? source + step : nullptr;
      for (Index c = 0; c < whole; c += L)
        store_words(target + c, pair_of(load(source + c), next ? load(next + c) : V{}));
      if (rest) {
        const V second = next ? load(next + whole, rest) : V{};
        store_words(target + whole, pair_of(load(source + whole, rest), second));
      }
    }
  }
  return words;
}

#if PDCONV_PAIRS
template class NarrowMatrices<Pair>;
template class Operands<float, Pair>;
template Tile<Pair> Operands<float, Pair>::over_pixels(const Tile<float>&, const Box&);
template Tile<Pair> Operands<float, Pair>::over_pixels(const Tile<BFloat16>&, const Box&);
#endif
#if PDCONV_QUADS
template class NarrowMatrices<Quad>;
template Tile<Quad> Operands<float, Quad>::over_channels(const View&, const Box&,
                                                         const Prologue<float>&);
template const float* Operands<float, Quad>::bias_for(const Matrices<Quad>&, const float*);
#endif

}  // namespace pdconv::cpu
