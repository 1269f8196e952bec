#include "cpu/base/pool_tiles.h"

#include "cpu/base/shuffle.h"

namespace pdconv::cpu {
namespace {

template <class R>
using Bytes = typename VectorOf<uint8_t, kLanes<R>>::type;

// Before AVX-512, GCC would convert lane by lane.
template <class R>
PDCONV_INLINE Bytes<R> to_bytes(Mask<R> values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (kLanes<R> == 8) {
    const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                          _mm256_extracti128_si256((__m256i)values, 1));
    return (Bytes<R>)_mm_cvtsi128_si64(_mm_packus_epi16(words, words));
  }
#endif
  return __builtin_convertvector(values, Bytes<R>);
}

template <class R>
PDCONV_INLINE Mask<R> from_bytes(Bytes<R> bytes) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (kLanes<R> == 8)
    return (Mask<R>)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes));
#endif
  return __builtin_convertvector(bytes, Mask<R>);
}

template <class R>
PDCONV_INLINE void store_bytes(uint8_t* target, Index stride, Mask<R> values, int count) {
  const Bytes<R> bytes = to_bytes<R>(values);
#if PDCONV_MASK_REGISTERS
  if constexpr (sizeof bytes == 16) {
    if (stride == 1) return _mm_mask_storeu_epi8(target, (1u << count) - 1, (__m128i)bytes);
  }
#endif
  if (stride == 1 && count == kLanes<R>) return void(std::memcpy(target, &bytes, sizeof bytes));
  for (int i = 0; i < count; ++i) target[i * stride] = bytes[i];
}

template <class R>
PDCONV_INLINE Mask<R> load_bytes(const uint8_t* source, Index stride, int count) {
#if PDCONV_MASK_REGISTERS
  if constexpr (kLanes<R> == 16) {
    const unsigned lanes = (1u << count) - 1;
    if (stride == 1)
      return (Mask<R>)_mm512_maskz_cvtepu8_epi32(lanes, _mm_maskz_loadu_epi8(lanes, source));
  }
#endif
  Bytes<R> bytes = {};
  if (stride == 1 && count == kLanes<R>) {
    std::memcpy(&bytes, source, sizeof bytes);
  } else {
    for (int i = 0; i < count; ++i) bytes[i] = source[i * stride];
  }
  return from_bytes<R>(bytes);
}

// The four values of a vector's worth of windows, which follow each other along `Along`.
template <class T, VectorAxis Along>
struct Windows {
  using R = RealOf<T>;
  static constexpr int L = kLanes<R>;
  T* corner;
  Index row, pixel;
  int count;

  PDCONV_INLINE void read(Vec<R> (&values)[4]) const {
    PDCONV_UNROLL
    for (int y = 0; y < 2; ++y) {
      Vec<R> pair[2] = {load(place(y, 0), lanes(0)), load(place(y, 1), lanes(1))};
      if constexpr (Along == VectorAxis::kColumns) deinterleave<R>(pair);
      values[2 * y] = pair[0];
      values[2 * y + 1] = pair[1];
    }
  }

  PDCONV_INLINE void write(const Vec<R> (&values)[4]) const {
    PDCONV_UNROLL
    for (int y = 0; y < 2; ++y) {
      Vec<R> pair[2] = {values[2 * y], values[2 * y + 1]};
      if constexpr (Along == VectorAxis::kColumns) interleave<R>(pair);
      store(place(y, 0), pair[0], lanes(0));
      store(place(y, 1), pair[1], lanes(1));
    }
  }

  PDCONV_INLINE T* place(int y, int half) const {
    return corner + y * row + half * (Along == VectorAxis::kColumns ? L : pixel);
  }
  PDCONV_INLINE int lanes(int half) const {
    return Along == VectorAxis::kColumns ? std::clamp(2 * count - half * L, 0, L) : count;
  }
};

// Calls `body(windows, the pooled values' place, the winners', their stride)` for each vector.
template <VectorAxis Along, class T, class R, class Body>
PDCONV_INLINE void for_each_window(const Tile<T> large, const Tile<R> small, const View& winners,
                                   Body&& body) {
  constexpr bool kPlanar = Along == VectorAxis::kColumns;
  const Box& box = small.box;
  const Index runs = (kPlanar ? box.channels : box.columns).size();
  const Index length = (kPlanar ? box.columns : box.channels).size();
  const Index along = winners.stride[kPlanar ? kColumn : kChannel];
  const Index across = winners.stride[kPlanar ? kChannel : kColumn];
  for (Index y = box.rows.begin; y < box.rows.end; ++y) {
    T* corner = large.at(0, 2 * y, 2 * box.columns.begin);
    R* value = small.at(0, y, box.columns.begin);
    uint8_t* winner = winners.at<uint8_t>(box.n, box.channels.begin, 0, y, box.columns.begin);
    const auto visit = [&](Index i, int lanes) PDCONV_INLINE_LAMBDA {
      const Windows<T, Along> windows{corner + (kPlanar ? 2 * i : i), large.row, large.pixel,
                                      lanes};
      body(windows, value + i, winner + i * along, along);
    };
    for (Index run = 0; run < runs; ++run) {
      Index i = 0;
      for (; i + kLanes<R> <= length; i += kLanes<R>) visit(i, kLanes<R>);
      if (i < length) visit(i, static_cast<int>(length % kLanes<R>));
      corner += kPlanar ? large.channel : 2 * large.pixel;
      value += kPlanar ? small.channel : small.pixel;
      winner += across;
    }
  }
}

template <class T, class R, class Body>
PDCONV_INLINE void for_each_window(const Tile<T>& large, const Tile<R>& small, const View& winners,
                                   Body&& body) {
  large.vector_axis == VectorAxis::kColumns
      ? for_each_window<VectorAxis::kColumns>(large, small, winners, body)
      : for_each_window<VectorAxis::kChannels>(large, small, winners, body);
}

}  // namespace

template <class T, class R>
void pool_tile(const Tile<T>& in, const Tile<R>& out, const View& winners) {
  const auto pick = [](const auto& windows, R* value, uint8_t* winner, Index stride)
                        PDCONV_INLINE_LAMBDA {
                          Vec<R> values[4];
                          windows.read(values);
                          Vec<R> best = values[0];
                          Mask<R> index = {};
                          PDCONV_UNROLL
                          for (int i = 1; i < 4; ++i) {
                            const Vec<R> next = values[i];
                            index = next > best ? Mask<R>{} + i : index;
                            best = next > best ? next : best;
                            index = next != next ? Mask<R>{} + i : index;
                            best = next != next ? next : best;
                          }
                          store(value, best, windows.count);
                          store_bytes<R>(winner, stride, index, windows.count);
                        };
  const auto largest = [](const auto& windows, R* value, uint8_t*, Index) PDCONV_INLINE_LAMBDA {
    Vec<R> values[4];
    windows.read(values);
    store(value, window_maximum(values[0], values[1], values[2], values[3]), windows.count);
  };
  winners ? for_each_window(in, out, winners, pick) : for_each_window(in, out, winners, largest);
}

template <class R>
void unpool_tile(const Tile<R>& grad, const View& winners, const Tile<R>& out) {
  const auto send = [](const auto& windows, R* value, uint8_t* winner, Index stride)
                        PDCONV_INLINE_LAMBDA {
                          const Vec<R> g = load(value, windows.count);
                          const Mask<R> index = load_bytes<R>(winner, stride, windows.count);
                          Vec<R> values[4];
                          PDCONV_UNROLL
                          for (int i = 0; i < 4; ++i) values[i] = index == i ? g : Vec<R>{};
                          windows.write(values);
                        };
  for_each_window(out, grad, winners, send);
}

void load_winners(const View& winners, const Box& box, Mask<float>* target) {
  const Index along = winners.stride[kChannel];
  const Index across = winners.stride[kColumn];
  const int count = static_cast<int>(box.channels.size());
  for (Index y = box.rows.begin; y < box.rows.end; ++y) {
    const uint8_t* winner = winners.at<uint8_t>(box.n, box.channels.begin, 0, y, box.columns.begin);
    for (Index left = box.columns.size(); left > 0; --left, winner += across)
      *target++ = load_bytes<float>(winner, along, count);
  }
}

template void pool_tile(const Tile<float>&, const Tile<float>&, const View&);
template void pool_tile(const Tile<BFloat16>&, const Tile<float>&, const View&);
template void pool_tile(const Tile<double>&, const Tile<double>&, const View&);
template void unpool_tile(const Tile<float>&, const View&, const Tile<float>&);
template void unpool_tile(const Tile<double>&, const View&, const Tile<double>&);

}  // namespace pdconv::cpu
