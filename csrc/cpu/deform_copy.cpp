#include "deform_copy.h"

#include <algorithm>

#include "simd.h"

namespace pdconv::cpu {
namespace {

// Copies `count` runs of `length` neighbours.
template <class From, class To>
void copy_runs(const From* from, Index from_step, To* to, Index to_step, Index count,
               Index length) {
  constexpr int L = kLanes<RealOf<To>>;
  const int rest = static_cast<int>(length % L);
  const Index whole = length - rest;
  for (; count > 0; --count, from += from_step, to += to_step) {
    for (Index i = 0; i < whole; i += L) store(to + i, load(from + i));
    if (rest) store(to + whole, load(from + whole, rest), rest);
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
      const int runs = std::min<Index>(L, count - run), places = std::min<Index>(L, length - place);
      runs == L&& places == L ? turn(L, L) : turn(runs, places);
    }
  }
}

template <class From, class To>
void copy_block(const Block<From>& from, const Block<To>& to, Index pixels, Index channels) {
  const auto [source, from_pixel, from_channel] = from;
  const auto [target, to_pixel, to_channel] = to;
  if (from_channel == 1 && to_channel == 1) {
    copy_runs(source, from_pixel, target, to_pixel, pixels, channels);
  } else if (from_pixel == 1 && to_pixel == 1) {
    copy_runs(source, from_channel, target, to_channel, channels, pixels);
  } else if (from_pixel == 1 && to_channel == 1) {
    transpose_runs(source, from_channel, target, to_pixel, channels, pixels);
  } else if (from_channel == 1 && to_pixel == 1) {
    transpose_runs(source, from_pixel, target, to_channel, pixels, channels);
  } else {
    for (Index p = 0; p < pixels; ++p) {
      for (Index c = 0; c < channels; ++c) {
        store_scalar(target + p * to_pixel + c * to_channel,
                     load_scalar(source + p * from_pixel + c * from_channel));
      }
    }
  }
}

// Calls `copy(in the tensor, in the block, pixels)` for each evenly spaced run of the patch.
template <class R, class Copy>
void for_each_run(const View& tensor, const Patch& patch, const Block<R>& block, Copy copy) {
  const Index width = tensor.size[kColumn], step = tensor.stride[width == 1 ? kRow : kColumn];
  const bool rows_join = tensor.stride[kRow] == width * step;
  with_storage_type<R>(tensor.dtype, [&](auto element) {
    using T = decltype(element);
    for (Index done = 0; done < patch.pixels;) {
      const Index y = (patch.first_pixel + done) / width, x = (patch.first_pixel + done) % width;
      const Index run = rows_join ? patch.pixels : std::min(patch.pixels - done, width - x);
      T* start = tensor.at<T>(patch.image, patch.first_channel, 0, y, x);
      copy(Block<T>{start, step, tensor.stride[kChannel]},
           Block<R>{block.data + done * block.pixel_stride, block.pixel_stride,
                    block.channel_stride},
           run);
      done += run;
    }
  });
}

}  // namespace

template <class R>
void read_patch(const View& tensor, const Patch& patch, const Block<R>& block) {
  for_each_run(tensor, patch, block, [&](auto stored, auto scratch, Index pixels) {
    copy_block(stored, scratch, pixels, patch.channels);
  });
}

template <class R>
void write_patch(const View& tensor, const Patch& patch, const Block<R>& block) {
  for_each_run(tensor, patch, block, [&](auto stored, auto scratch, Index pixels) {
    copy_block(scratch, stored, pixels, patch.channels);
  });
}

template void read_patch(const View&, const Patch&, const Block<float>&);
template void read_patch(const View&, const Patch&, const Block<double>&);
template void write_patch(const View&, const Patch&, const Block<float>&);
template void write_patch(const View&, const Patch&, const Block<double>&);

}  // namespace pdconv::cpu
