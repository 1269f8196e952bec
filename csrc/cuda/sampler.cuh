// Finds deformable samples and reads their corners. Neighbouring threads take neighbouring packs of
// channels, so their loads coalesce. A block works within one image, whose counts are 32-bit.
#pragma once

#include <cmath>

#include "aggregate.h"
#include "cuda/launch.cuh"
#include "cuda/numbers.cuh"

namespace pdconv::cuda::sampling {

constexpr int kThreads = 128;
// On a multiprocessor. Left to choose, the assembler spills to fit one block more.
template <class T>
constexpr int kLeastBlocks = sizeof(T) == 8 ? 3 : 6;
// Ends a list of samples.
constexpr int kNoSample = -1;

inline unsigned counted(Index count) {
  if (count > INT32_MAX - kThreads) {
    throw std::length_error("one image has 2^31 deformable samples or more: cut it into tiles");
  }
  return static_cast<unsigned>(count);
}

// A pointer moved on by `count` steps, in one instruction.
template <class T>
__device__ __forceinline__ const T* stepped(const T* first, int count, int step_bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(first) +
                                    Index{count} * step_bytes);
}

struct Division {
  unsigned quotient, rest;
};

// Divides numbers below 2^31 with a multiplication, since a division takes 20 instructions.
class Divisor {
 public:
  explicit Divisor(Index value) : value_(counted(value)) {
    while ((Index{1} << shift_) < value) ++shift_;
    factor_ = static_cast<unsigned>((((Index{1} << shift_) - value) << 32) / value + 1);
  }

  PDCONV_HOST_DEVICE unsigned value() const { return value_; }

  __device__ __forceinline__ Division operator()(unsigned n) const {
    const unsigned quotient = (__umulhi(n, factor_) + n) >> shift_;
    return {quotient, n - quotient * value_};
  }

 private:
  unsigned value_;
  unsigned factor_ = 0;
  unsigned shift_ = 0;
};

// Gives each image the blocks for its `items`.
struct ImageBlocks {
  unsigned items, per_block;
  Divisor by_blocks;

  ImageBlocks(Index items, int per_block)
      : items(counted(items)), per_block(per_block), by_blocks(ceil_div(items, per_block)) {}

  Index blocks(Index batch) const { return batch * by_blocks.value(); }

  // The image, and the number within it, which may be past the last, of one of this block's items.
  __device__ __forceinline__ Division find(unsigned item) const {
    const auto [image, block] = by_blocks(blockIdx.x);
    return {image, block * per_block + item};
  }
};

// One group at one output pixel.
struct Site {
  unsigned image, row, column, group;
};

// A sample's four pixels. One outside the image is replaced by its neighbour, with no share.
template <class R>
struct Corners {
  Pack<int, 4> pixel;  // the first is kNoSample if the value is plainly zero
  Pack<R, 4> share;

  __device__ __forceinline__ bool is_zero() const { return pixel[0] == kNoSample; }
};

// Where the samples' values, or their gradients, lie. Summed, they are (pixel, channel). Kept
// apart, they are the columns of a grouped product: (pixel, run of channels, tap, channel of the
// run).
struct ValueLayout {
  Divisor by_run;
  unsigned tap_step, run_step, pixel_step;

  ValueLayout(const AggregateShape& shape, Index run)
      : by_run(run ? run : shape.channels),
        tap_step(run),
        run_step(run * shape.taps),
        pixel_step(counted(shape.channels * (run ? shape.taps : 1))) {}

  // In an image's first pixel, for the first tap.
  __device__ __forceinline__ unsigned place(unsigned channel) const {
    const auto [run, within] = by_run(channel);
    return run * run_step + within;
  }
};

// Offsets or masks, or their gradients. They have the input's dtype, or else the parameters'.
template <class T>
class Field {
 public:
  // `step` is the channels from one group to the next, and `per_tap` those of a tap.
  Field(const View& view, Index step, int per_tap)
      : data_(static_cast<char*>(view.data)),
        is_real_(element_bytes(view.dtype) > 2),
        image_(view.stride[kBatch] * element_bytes(view.dtype)),
        channel_(view.stride[kChannel] * element_bytes(view.dtype)),
        tap_(channel_ * per_tap),
        group_(channel_ * step),
        row_(view.stride[kRow] * element_bytes(view.dtype)),
        column_(view.stride[kColumn] * element_bytes(view.dtype)) {}

  __device__ __forceinline__ explicit operator bool() const { return data_ != nullptr; }

  // A place is in bytes. From that of a site, the next three lead to others.
  __device__ __forceinline__ Index place(const Site& site) const {
    return reinterpret_cast<Index>(data_) + site.image * image_ + site.group * group_ +
           site.row * row_ + site.column * column_;
  }
  __device__ __forceinline__ Index groups(unsigned count) const { return count * group_; }
  __device__ __forceinline__ Index taps(unsigned count) const { return count * tap_; }
  __device__ __forceinline__ Index channel() const { return channel_; }

  __device__ __forceinline__ Real<T> read(Index place) const {
    return sizeof(T) > 2 || is_real_ ? __ldg(reinterpret_cast<const Real<T>*>(place))
                                     : widen(__ldg(reinterpret_cast<const T*>(place)));
  }

  __device__ __forceinline__ void write(Index place, Real<T> value) const {
    if (sizeof(T) > 2 || is_real_) {
      *reinterpret_cast<Real<T>*>(place) = value;
    } else {
      *reinterpret_cast<T*>(place) = narrow<T>(value);
    }
  }

 private:
  char* data_;
  bool is_real_;
  Index image_, channel_, tap_, group_, row_, column_;  // in bytes
};

// A tap's distance from the window's centre along one axis, which is linear in the tap's number in
// the whole window and in the number of its line. The terms may wrap around, but not their sum.
struct TapAxis {
  unsigned per_tap, per_line;
  int centre;  // from the window's corner

  TapAxis(const AggregateShape& shape, bool is_within_lines, int size, int dilation)
      : per_tap(is_within_lines ? dilation : 0),
        per_line(is_within_lines ? -per_tap * shape.line() : dilation),
        centre(dilation * (size - 1) / 2) {}

  __device__ __forceinline__ int distance(unsigned number, unsigned line) const {
    return static_cast<int>(number * per_tap + (line * per_line - centre));
  }
};

// `take_whole`, in the instructions that a GPU has for it.
template <class R>
__device__ __forceinline__ int take_floor(R& offset) {
  constexpr R kFar = 1 << 30;
  const R bounded = std::fmin(std::fmax(offset, -kFar), kFar);
  const int whole = static_cast<int>(std::floor(bounded));
  offset = offset == offset ? bounded - static_cast<R>(whole) : offset;
  return whole;
}

// All that a site's samples share.
template <class R>
struct Origin {
  Index offset, mask;  // their places
  int y, x;            // the window's centre
  R scale;
};

template <class T>
struct Sampler : AggregateShape {
  using R = Real<T>;

  const T* x;
  Field<T> offset, mask;
  const R* scale;
  int pixel_bytes;
  Divisor by_width, by_groups, by_taps, by_line;
  TapAxis rows, columns;
  unsigned skipped;  // the first tap that lies past a centre which is left out

  Sampler(const AggregateShape& shape, const View& x, const View& offset, const View& mask,
          const View& scale)
      : AggregateShape(shape),
        x(x.at<T>()),
        offset(offset, offset_step, 2),
        mask(mask, mask_step, 1),
        scale(scale.at<R>()),
        pixel_bytes(channels * sizeof(T)),
        by_width(out_width),
        by_groups(groups),
        by_taps(taps),
        by_line(line()),
        rows(shape, columns_first, kernel_height, dilation_y),
        columns(shape, !columns_first, kernel_width, dilation_x),
        skipped(skips_centre ? (taps + 1) / 2 : taps) {
    counted(cells());
    counted(channels * sizeof(R));
  }

  __device__ __forceinline__ Site site(unsigned image, unsigned pixel, unsigned group) const {
    const auto [row, column] = by_width(pixel);
    return {image, row, column, group};
  }

  __device__ __forceinline__ R scale_value() const { return scale ? __ldg(scale) : R{1}; }

  __device__ __forceinline__ Origin<R> origin(const Site& site) const {
    return {offset.place(site), mask.place(site),
            static_cast<int>(site.row) * stride_y - top + rows.centre,
            static_cast<int>(site.column) * stride_x - left + columns.centre, scale_value()};
  }

  __device__ __forceinline__ Sample<R> sample_at(const Origin<R>& origin, unsigned tap) const {
    const Index pair = origin.offset + offset.taps(tap);
    const R first = offset.read(pair);
    const R second = offset.read(pair + offset.channel());
    const R weight = mask ? mask.read(origin.mask + mask.taps(tap)) : R{1};
    const unsigned number = tap + (tap >= skipped);
    const unsigned line = by_line(number).quotient;
    const int y = rows.distance(number, line);
    const int x = columns.distance(number, line);
    R dy = origin.scale * (columns_first ? second : first) + (origin.scale - 1) * static_cast<R>(y);
    R dx = origin.scale * (columns_first ? first : second) + (origin.scale - 1) * static_cast<R>(x);
    const int row = origin.y + y + take_floor(dy);
    const int column = origin.x + x + take_floor(dx);
    return placed(row, column, dy, dx, weight);
  }

  __device__ __forceinline__ bool has_row(int y) const {
    return static_cast<unsigned>(y) < static_cast<unsigned>(height);
  }
  __device__ __forceinline__ bool has_column(int x) const {
    return static_cast<unsigned>(x) < static_cast<unsigned>(width);
  }

  __device__ __forceinline__ Corners<R> corners(const Sample<R>& sample) const {
    // Multiplying by zero keeps a NaN.
    const R by_row[] = {(1 - sample.down) * sample.mask * has_row(sample.y),
                        sample.down * sample.mask * has_row(sample.y + 1)};
    const R by_column[] = {(1 - sample.right) * has_column(sample.x),
                           sample.right * has_column(sample.x + 1)};
    Corners<R> found;
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int y = min(corner / 2 ? sample.y + 1 : max(sample.y, 0), height - 1);
      found.pixel[corner] =
          y * width + (corner % 2 ? min(sample.x + 1, width - 1) : max(sample.x, 0));
      found.share[corner] = by_row[corner / 2] * by_column[corner % 2];
    }
    if (sample.y == height && found.share[0] == 0) found.pixel[0] = kNoSample;
    return found;
  }

  __device__ __forceinline__ const T* input(unsigned image, unsigned channel) const {
    return x + (Index{image} * height * width * channels + channel);
  }

  // Calls `visit(corner, its pack)`. All four loads start before the first is needed.
  template <int N, class Visit>
  __device__ __forceinline__ void for_each_corner(const T* input, const Pack<int, 4>& pixels,
                                                  Visit visit) const {
    Words<T, N> stored[4];
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      stored[corner] = fetch<N>(stepped(input, pixels[corner], pixel_bytes));
    }
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) visit(corner, widened<T, N>(stored[corner]));
  }

  template <int N>
  __device__ __forceinline__ void add_value(const T* input, const Corners<R>& corners,
                                            Pack<R, N>& sum) const {
    for_each_corner<N>(input, corners.pixel, [&](int corner, const Pack<R, N>& pack) {
#pragma unroll
      for (int i = 0; i < N; ++i) sum[i] += pack[i] * corners.share[corner];
    });
  }
};

// Calls `body(element, lanes)`, whose types carry the template arguments. The pack is the widest
// that suits the groups, the runs and both tensors.
template <class Body>
void with_pack(const AggregateShape& shape, Index run, const View& x, const View& values,
               Body&& body) {
  const auto suits = [&](int lanes) {
    return shape.group_channels % lanes == 0 && run % lanes == 0 &&
           packs_along(x, kChannel, lanes) && packs_along(values, kChannel, lanes);
  };
  with_element_type(x.dtype, [&](auto element) {
    if constexpr (sizeof(element) == 2) {
      if (suits(8)) return body(element, std::integral_constant<int, 8>{});
    }
    if (suits(4)) return body(element, std::integral_constant<int, 4>{});
    body(element, std::integral_constant<int, 1>{});
  });
}

}  // namespace pdconv::cuda::sampling
