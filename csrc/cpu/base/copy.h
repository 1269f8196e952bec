// Copies a run of pixels between any two layouts and types.
#pragma once

#include <algorithm>

#include "cpu/base/shuffle.h"
#include "cpu/tuning.h"

namespace pdconv::cpu {

template <class T>
struct Block {
  T* data;
  Index pixel_stride, channel_stride;
};

// Copies `count` runs of `length` neighbours.
template <bool Padded, class From, class To>
PDCONV_INLINE void copy_runs(const From* from, Index from_step, To* to, Index to_step, Index count,
                             Index length) {
  constexpr int L = kLanes<RealOf<To>>;
  const int rest = static_cast<int>(length % L);
  const Index whole = length - rest;
  for (; count > 0; --count, from += from_step, to += to_step) {
    for (Index i = 0; i < whole; i += L) store(to + i, load(from + i));
    if (!rest) continue;
    const auto last = load(from + whole, rest);
    Padded ? store(to + whole, last) : store(to + whole, last, rest);
  }
}

// Turns `count` runs of `length` into `length` runs of `count`.
template <class From, class To>
void transpose_runs(const From* from, Index from_step, To* to, Index to_step, Index count,
                    Index length) {
  using R = RealOf<To>;
  constexpr int L = kLanes<R>;
  for (Index run = 0; run < count; run += L) {
    for (Index place = 0; place < length; place += L) {
      const From* source = from + run * from_step + place;
      To* target = to + place * to_step + run;
      const auto turn = [&](int runs, int places) PDCONV_INLINE_LAMBDA {
        Vec<R> square[L];
        PDCONV_UNROLL
        for (int i = 0; i < L; ++i) {
          square[i] = i < runs ? load(source + i * from_step, places) : Vec<R>{};
        }
        transpose<R>(square);
        PDCONV_UNROLL
        for (int i = 0; i < L; ++i) {
          if (i < places) store(target + i * to_step, square[i], runs);
        }
      };
      const int runs = std::min<Index>(L, count - run);
      const int places = std::min<Index>(L, length - place);
      std::min(runs, places) == L ? turn(L, L) : turn(runs, places);
    }
  }
}

// From pixels that are `stride` apart to planes or, without `Split`, back, with zeros in any gaps.
template <bool Split, int C = 2, class From, class To>
void shuffle_runs(const From* from, To* to, Index stride, Index plane, Index pixels,
                  Index channels) {
  if constexpr (C < tuning::kMostShuffledChannels) {
    if (stride > C) return shuffle_runs<Split, C + 1>(from, to, stride, plane, pixels, channels);
  }
  using R = RealOf<To>;
  constexpr int L = kLanes<R>;
  const auto turn = [&](Index first, int count, Index values) PDCONV_INLINE_LAMBDA {
    const auto lanes = [&](int j) {
      return static_cast<int>(std::clamp<Index>(values - j * L, 0, L));
    };
    Vec<R> v[C];
    PDCONV_UNROLL
    for (int j = 0; j < C; ++j) {
      v[j] = Split          ? load(from + first * C + j * L, lanes(j))
             : j < channels ? load(from + j * plane + first, count)
                            : Vec<R>{};
    }
    Split ? deinterleave<R>(v) : interleave<R>(v);
    PDCONV_UNROLL
    for (int j = 0; j < C; ++j) {
      if (!Split) store(to + first * C + j * L, v[j], lanes(j));
      if (Split && j < channels) store(to + j * plane + first, v[j], count);
    }
  };
  Index first = 0;
  for (; first + L < pixels; first += L) turn(first, L, C * L);
  turn(first, static_cast<int>(pixels - first), (pixels - first - 1) * C + channels);
}

// It writes nothing outside the block.
template <class From, class To>
void copy_block(const Block<From>& from, const Block<To>& to, Index pixels, Index channels) {
  const auto [source, from_pixel, from_channel] = from;
  const auto [target, to_pixel, to_channel] = to;
  const bool from_adjacent = from_channel == 1 || channels == 1;
  if (from_pixel == 1 && to_pixel == 1) {
    copy_runs<false>(source, from_channel, target, to_channel, channels, pixels);
  } else if (from_adjacent && to_pixel == 1 && channels <= from_pixel &&
             from_pixel <= tuning::kMostShuffledChannels) {
    shuffle_runs<true>(source, target, from_pixel, to_channel, pixels, channels);
  } else if (to_pixel == 1 && from_channel != 1 && from_pixel > 1 &&
             from_pixel <= tuning::kMostShuffledChannels) {
    // Every so many columns of each plane, as a stride reads them.
    for (Index c = 0; c < channels; ++c)
      shuffle_runs<true>(source + c * from_channel, target + c * to_channel, from_pixel, 0, pixels,
                         1);
  } else if (from_pixel == 1 && to_channel == 1 && channels == to_pixel &&
             to_pixel <= tuning::kMostShuffledChannels) {
    shuffle_runs<false>(source, target, to_pixel, from_channel, pixels, channels);
  } else if (from_channel == 1 && to_channel == 1) {
    copy_runs<false>(source, from_pixel, target, to_pixel, pixels, channels);
  } else if (from_pixel == 1 && to_channel == 1) {
    transpose_runs(source, from_channel, target, to_pixel, channels, pixels);
  } else if (from_channel == 1 && to_pixel == 1) {
    transpose_runs(source, from_pixel, target, to_channel, pixels, channels);
  } else {
    for (Index c = 0; c < channels; ++c) {
      for (Index p = 0; p < pixels; ++p) {
        store_scalar(target + p * to_pixel + c * to_channel,
                     load_scalar(source + p * from_pixel + c * from_channel));
      }
    }
  }
}

}  // namespace pdconv::cpu
