// Finds samples and reads their corners. Neighbouring threads take neighbouring packs of channels,
// so their loads coalesce.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/numbers.cuh"
#include "deform.h"

namespace pdconv::cuda::deform {

constexpr int kThreads = 128;
constexpr int kPack = 4;
// On a multiprocessor. Left to choose, the assembler spills to fit one block more.
constexpr int kLeastBlocks = 6;

// A tap of an offset group at one of the chunk's output pixels.
struct Site {
  unsigned pixel, image, row, column, group, tap;
};

// A sample's four pixels. `first` is where the first one lies in the input, or in its gradient.
template <class R>
struct Corners {
  Index first;
  R share[4];
  bool inside[4];
};

template <class T>
struct Sampler : DeformShape {
  using R = Real<T>;

  const T* x;
  View offset, mask;
  unsigned chunk_pixels, samples;
  Index corner_steps[4];
  // 2 to this power threads, at most a warp, share a sample's channels.
  int team_bits = 0;

  Sampler(const DeformShape& shape, const View& x, const View& offset, const View& mask, int lanes)
      : DeformShape(shape),
        x(x.at<T>()),
        offset(offset),
        mask(mask),
        chunk_pixels(static_cast<unsigned>(batch * pixels)),
        samples(static_cast<unsigned>(batch * pixels * offset_groups * taps)),
        corner_steps{0, channels, width * channels, (width + 1) * channels} {
    // Finding a sample takes more instructions than a pack does, so a team is no larger than it
    // takes to fill sectors: 32 channels.
    while ((lanes << team_bits) < std::min<Index>(offset_group_channels, kWarp)) ++team_bits;
  }

  Index team_blocks() const { return ceil_div(Index{samples} << team_bits, kThreads); }

  // This thread's team, which may be past the last sample.
  __device__ __forceinline__ unsigned team() const {
    return blockIdx.x * (kThreads >> team_bits) + (threadIdx.x >> team_bits);
  }
  __device__ __forceinline__ unsigned member() const { return threadIdx.x % (1u << team_bits); }

  // Calls `body(channel)` for this thread's packs of the site's channels.
  template <int N, class Body>
  __device__ __forceinline__ void for_own_packs(const Site& site, Body body) const {
    const unsigned count = offset_group_channels;
    const unsigned first = site.group * count;
#pragma unroll 1
    for (unsigned c = member() * N; c < count; c += N << team_bits) body(first + c);
  }

  __device__ __forceinline__ Site site_at(unsigned pixel, unsigned group, unsigned tap) const {
    const unsigned image_pixels = pixels;
    const unsigned row_pixels = out_width;
    const unsigned within = pixel % image_pixels;
    return {pixel, pixel / image_pixels, within / row_pixels, within % row_pixels, group, tap};
  }

  __device__ __forceinline__ Site site_of(unsigned sample) const {
    const unsigned groups = offset_groups;
    const unsigned window = sample / taps;
    return site_at(window / groups, window % groups, sample % taps);
  }

  __device__ __forceinline__ Sample<R> sample_at(const Site& site) const {
    const R scale = mask ? read(mask, site, 1, 0) : R{1};
    return locate<R>(site.row, site.column, site.tap / kernel_width, site.tap % kernel_width,
                     read(offset, site, 2, 0), read(offset, site, 2, 1), scale);
  }

  // Offsets, masks and their gradients have the input's dtype or the parameters'.
  __device__ __forceinline__ R read(const View& field, const Site& site, int per_tap, int i) const {
    return is_real(field) ? *element<R>(field, site, per_tap, i)
                          : widen(*element<T>(field, site, per_tap, i));
  }

  __device__ __forceinline__ void write(const View& field, const Site& site, int per_tap, int i,
                                        R value) const {
    if (is_real(field)) {
      *element<R>(field, site, per_tap, i) = value;
    } else {
      *element<T>(field, site, per_tap, i) = narrow<T>(value);
    }
  }

  __device__ __forceinline__ Corners<R> corners(const Site& site, const Sample<R>& sample) const {
    Corners<R> found{((Index{site.image} * height + sample.y) * width + sample.x) * channels};
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      found.share[corner] = sample.share(corner);
      found.inside[corner] =
          (static_cast<unsigned>(sample.y + corner / 2) < static_cast<unsigned>(height)) &
          (static_cast<unsigned>(sample.x + corner % 2) < static_cast<unsigned>(width));
    }
    return found;
  }

  __device__ __forceinline__ Corners<R> corners(const Site& site) const {
    return corners(site, sample_at(site));
  }

  // The sample's value. `visit(corner, its pixels)` sees each corner on the way.
  template <int N, class Visit>
  __device__ __forceinline__ Pack<R, N> value(const Corners<R>& corners, unsigned channel,
                                              Visit visit) const {
    // All four loads start before the first is needed.
    Words<T, N> stored[4] = {};
    const T* first = x + (corners.first + channel);
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      if (corners.inside[corner]) stored[corner] = fetch<N>(first + corner_steps[corner]);
    }
    Pack<R, N> sum = {};
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const auto pixel = widened<T, N>(stored[corner]);
      visit(corner, pixel);
#pragma unroll
      for (int i = 0; i < N; ++i) sum[i] += pixel[i] * corners.share[corner];
    }
    return sum;
  }

  template <int N>
  __device__ __forceinline__ Pack<R, N> value(const Corners<R>& corners, unsigned channel) const {
    return value<N>(corners, channel, [](int, const Pack<R, N>&) {});
  }

  __device__ __forceinline__ Index in_columns(const Site& site, unsigned channel) const {
    const unsigned count = group_channels;
    const unsigned before = channel < count ? 0 : channel / count * count;
    return uint64_t{site.pixel} * (channels * taps) + uint64_t{site.tap} * count +
           uint64_t{before} * unsigned(taps - 1) + channel;
  }

 private:
  static __device__ __forceinline__ bool is_real(const View& field) {
    return sizeof(T) > 2 || field.dtype == DType::kFloat32;
  }

  template <class U>
  __device__ __forceinline__ U* element(const View& field, const Site& site, int per_tap,
                                        int i) const {
    const Index channel = (Index{site.group} * taps + site.tap) * per_tap + i;
    return field.at<U>(site.image, channel, 0, site.row, site.column);
  }
};

// Calls `body(sampler, element, lanes)`, with the widest pack that suits the groups, the input and
// `packable`. The types of `element` and `lanes` carry the template arguments.
template <class Body>
void with_sampler(const DeformShape& shape, const View& x, const View& offset, const View& mask,
                  bool packable, Body&& body) {
  const bool packed = packable && packs_along(x, kChannel, kPack) &&
                      shape.offset_group_channels % kPack == 0 &&
                      (shape.depthwise() || shape.group_channels % kPack == 0);
  with_element_type(x.dtype, [&](auto element) {
    const Sampler<decltype(element)> sampler(shape, x, offset, mask, packed ? kPack : 1);
    if (packed) return body(sampler, element, std::integral_constant<int, kPack>{});
    body(sampler, element, std::integral_constant<int, 1>{});
  });
}

}  // namespace pdconv::cuda::deform
