// Finds deformable samples and reads their corners. Neighbouring threads take neighbouring packs of
// channels, so their loads coalesce. A block works within one image, whose counts are 32-bit.
#pragma once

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
  // `step` is the channels from one group to the next.
  Field(const View& view, Index step)
      : data_(static_cast<char*>(view.data)),
        is_real_(element_bytes(view.dtype) > 2),
        image_(view.stride[kBatch] * element_bytes(view.dtype)),
        channel_(view.stride[kChannel] * element_bytes(view.dtype)),
        group_(channel_ * step),
        row_(view.stride[kRow] * element_bytes(view.dtype)),
        column_(view.stride[kColumn] * element_bytes(view.dtype)) {}

  __device__ __forceinline__ explicit operator bool() const { return data_ != nullptr; }

  __device__ __forceinline__ Real<T> read(const Site& site, unsigned channel) const {
    const char* place = at(site, channel);
    return sizeof(T) > 2 || is_real_ ? __ldg(reinterpret_cast<const Real<T>*>(place))
                                     : widen(*reinterpret_cast<const T*>(place));
  }

  __device__ __forceinline__ void write(const Site& site, unsigned channel, Real<T> value) const {
    if (sizeof(T) > 2 || is_real_) {
      *reinterpret_cast<Real<T>*>(at(site, channel)) = value;
    } else {
      *reinterpret_cast<T*>(at(site, channel)) = narrow<T>(value);
    }
  }

 private:
  __device__ __forceinline__ char* at(const Site& site, unsigned channel) const {
    return data_ +
           (site.image * image_ + site.group * group_ + site.row * row_ + site.column * column_) +
           channel * channel_;
  }

  char* data_;
  bool is_real_;
  Index image_, channel_, group_, row_, column_;  // in bytes
};

template <class T>
struct Sampler : AggregateShape {
  using R = Real<T>;

  const T* x;
  Field<T> offset, mask;
  const R* scale;
  int pixel_bytes;
  Divisor by_width, by_groups, by_taps, by_line;

  Sampler(const AggregateShape& shape, const View& x, const View& offset, const View& mask,
          const View& scale)
      : AggregateShape(shape),
        x(x.at<T>()),
        offset(offset, offset_step),
        mask(mask, mask_step),
        scale(scale.at<R>()),
        pixel_bytes(channels * sizeof(T)),
        by_width(out_width),
        by_groups(groups),
        by_taps(taps),
        by_line(line()) {
    counted(cells());
    counted(channels * sizeof(R));
  }

  __device__ __forceinline__ Site site(unsigned image, unsigned pixel, unsigned group) const {
    const auto [row, column] = by_width(pixel);
    return {image, row, column, group};
  }

  __device__ __forceinline__ R scale_value() const { return scale ? __ldg(scale) : R{1}; }

  __device__ __forceinline__ Sample<R> sample_at(const Site& site, unsigned tap) const {
    const R dy = offset.read(site, 2 * tap + columns_first);
    const R dx = offset.read(site, 2 * tap + !columns_first);
    const R weight = mask ? mask.read(site, tap) : R{1};
    const R factor = scale_value();
    const auto [line, within] = by_line(with_centre(tap));
    const auto place = tap_place<R>(line, within, factor);
    return moved<R>(static_cast<int>(site.row) * stride_y - top + place.y,
                    static_cast<int>(site.column) * stride_x - left + place.x,
                    factor * dy + place.drift_y, factor * dx + place.drift_x, weight);
  }

  __device__ __forceinline__ bool has_row(int y) const {
    return static_cast<unsigned>(y) < static_cast<unsigned>(height);
  }
  __device__ __forceinline__ bool has_column(int x) const {
    return static_cast<unsigned>(x) < static_cast<unsigned>(width);
  }

  __device__ __forceinline__ Corners<R> corners(const Sample<R>& sample) const {
    // Multiplying by zero keeps a NaN.
    const R rows[] = {(1 - sample.down) * sample.mask * has_row(sample.y),
                      sample.down * sample.mask * has_row(sample.y + 1)};
    const R columns[] = {(1 - sample.right) * has_column(sample.x),
                         sample.right * has_column(sample.x + 1)};
    Corners<R> found;
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int y = min(corner / 2 ? sample.y + 1 : max(sample.y, 0), height - 1);
      found.pixel[corner] =
          y * width + (corner % 2 ? min(sample.x + 1, width - 1) : max(sample.x, 0));
      found.share[corner] = rows[corner / 2] * columns[corner % 2];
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
