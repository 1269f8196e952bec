// The input's gradient is gathered, not scattered. Each sample joins a list of those that share its
// four corners, and each input pixel then walks the four lists around it.
#include "cuda/kernels.h"
#include "cuda/sampler.cuh"

namespace pdconv::cuda {
namespace sampling {

// The gradients of the samples' values, in one image.
template <class T>
struct Incoming {
  ValueLayout layout;
  const T* grad;
  const Real<T>* weights;
  Index image_step, channels;

  Incoming(const AggregateShape& shape, int run, const View& grad, const View& taps)
      : layout(shape, run),
        grad(grad.at<T>()),
        weights(taps.at<Real<T>>()),
        image_step(shape.pixels * layout.pixel_step),
        channels(shape.channels) {}

  template <int N>
  __device__ __forceinline__ Pack<Real<T>, N> at(unsigned image, unsigned pixel, unsigned tap,
                                                 unsigned c) const {
    const T* first = grad + (image * image_step + layout.place(c));
    auto values = load<N>(first + (uint64_t{pixel} * layout.pixel_step + tap * layout.tap_step));
    if (weights) {
      const auto weight = load<N>(weights + (tap * channels + c));
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] *= weight[i];
    }
    return values;
  }
};

template <class R>
struct Lists {
  int* heads;
  int* nexts;
  Pack<R, 4>* shares;
  bool narrow_shares;
  Index per_cell, cells, samples;

  Lists(const AggregateShape& shape, const View& heads, const View& nexts, const View& shares)
      : heads(heads.at<int>()),
        nexts(nexts.at<int>()),
        shares(shares.at<Pack<R, 4>>()),
        narrow_shares(element_bytes(shares.dtype) == 2),
        per_cell(heads.size[kRow]),
        cells((shape.height + 1) * shape.cell_row()),
        samples(counted(shape.pixels * shape.groups * shape.taps)) {}

  __device__ __forceinline__ int* heads_of(Index plane, unsigned tap) const {
    return heads + (per_cell > 1 ? plane * per_cell + tap : plane) * cells;
  }
};

// Every slot keeps the largest sample that reaches it, and hands the smaller one on to that one's
// own slot. So the list ends up sorted, whichever thread comes first.
__device__ __forceinline__ void insert_in_order(int* slot, int* nexts, int sample) {
  for (int found; (found = atomicMax(slot, sample)) != kNoSample;) {
    slot = nexts + max(found, sample);
    sample = min(found, sample);
  }
}

// A team of 2^team_bits threads takes one sample.
template <class T, int N>
static __global__ void __launch_bounds__(kThreads, kLeastBlocks<T>)
    differentiate_kernel(Sampler<T> s, ImageBlocks blocks, int team_bits, Incoming<T> incoming,
                         Field<T> grad_offset, Field<T> grad_mask, bool ordered,
                         Lists<Real<T>> lists) {
  using R = Real<T>;
  const unsigned member = threadIdx.x % (1u << team_bits);
  const auto [image, number] = blocks.find(threadIdx.x >> team_bits);
  if (number >= blocks.items) return;
  const auto [site_number, tap] = s.by_taps(number);
  const auto [pixel, group] = s.by_groups(site_number);
  const Site site = s.site(image, pixel, group);
  const Sample<R> sample = s.sample_at(s.origin(site), tap);
  const Corners<R> corners = s.corners(sample);
  const bool touches = sample.y < s.height;

  if (lists.heads && touches && member == 0) {
    int* head = lists.heads_of(Index{image} * s.groups + group, tap) + s.cell(sample.y, sample.x);
    int* nexts = lists.nexts + image * lists.samples;
    const Index place = image * lists.samples + number;
    if (sizeof(T) == 2 && lists.narrow_shares) {
      store<4>(reinterpret_cast<T*>(lists.shares) + 4 * place, corners.share);
    } else {
      lists.shares[place] = corners.share;
    }
    if (ordered) {
      insert_in_order(head, nexts, number);
    } else {
      nexts[number] = atomicExch(head, static_cast<int>(number));
    }
  }
  if (!grad_offset && !grad_mask) return;

  R dots[4] = {};
  const unsigned group_channels = s.group_channels;
#pragma unroll 1
  for (unsigned c = member * N; touches && c < group_channels; c += N << team_bits) {
    const unsigned channel = group * group_channels + c;
    const auto grad = incoming.template at<N>(image, pixel, tap, channel);
    const auto add = [&](int corner, const Pack<R, N>& pack) {
#pragma unroll
      for (int i = 0; i < N; ++i) dots[corner] += grad[i] * pack[i];
    };
    s.template for_each_corner<N>(s.input(image, channel), corners.pixel, add);
  }
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    if (!s.has_row(sample.y + corner / 2) || !s.has_column(sample.x + corner % 2)) dots[corner] = 0;
  }
  R dy = sample.grad_y(dots) * s.scale_value();
  R dx = sample.grad_x(dots) * s.scale_value();
  R weight = sample.grad_mask(dots);
  for (int flip = (1 << team_bits) / 2; flip > 0; flip /= 2) {
    dy += __shfl_xor_sync(kAllLanes, dy, flip);
    dx += __shfl_xor_sync(kAllLanes, dx, flip);
    weight += __shfl_xor_sync(kAllLanes, weight, flip);
  }
  if (member != 0) return;
  if (grad_offset) {
    const Index pair = grad_offset.place(site) + grad_offset.taps(tap);
    grad_offset.write(pair, s.columns_first ? dx : dy);
    grad_offset.write(pair + grad_offset.channel(), s.columns_first ? dy : dx);
  }
  if (grad_mask) grad_mask.write(grad_mask.place(site) + grad_mask.taps(tap), weight);
}

// How the threads of `gather_kernel` find their packs, and a sample its pixel and tap.
struct GatherPlan {
  ImageBlocks blocks;
  Divisor by_packs, by_group_channels, by_width, by_pixel_samples;
};

// A thread sums one pack of one input pixel.
template <class T, int N>
static __global__ void __launch_bounds__(kThreads, kLeastBlocks<T>)
    gather_kernel(AggregateShape shape, GatherPlan plan, Incoming<T> incoming, Lists<Real<T>> lists,
                  T* grad_x) {
  using R = Real<T>;
  const auto [image, item] = plan.blocks.find(threadIdx.x);
  if (item >= plan.blocks.items) return;
  const auto [pixel, pack] = plan.by_packs(item);
  const auto [y, x] = plan.by_width(pixel);
  const unsigned group = plan.by_group_channels(pack * N).quotient;
  const int* heads = lists.heads_of(Index{image} * shape.groups + group, 0);
  const int* nexts = lists.nexts + image * lists.samples;
  const R* shares = reinterpret_cast<const R*>(lists.shares + image * lists.samples);
  Pack<R, N> sum = {};
#pragma unroll 1
  for (int corner = 0; corner < 4; ++corner) {
    int next =
        heads[shape.cell(static_cast<int>(y) - corner / 2, static_cast<int>(x) - corner % 2)];
    while (next != kNoSample) {
      const unsigned sample = next;
      next = nexts[sample];
      const R share = shares[uint64_t{sample} * 4 + corner];
      const auto [source, rest] = plan.by_pixel_samples(sample);
      const auto grad = incoming.template at<N>(image, source, rest - group * shape.taps, pack * N);
#pragma unroll
      for (int i = 0; i < N; ++i) sum[i] += grad[i] * share;
    }
  }
  store<N>(grad_x + (Index{image} * plan.blocks.items + item) * N, sum);
}

// A thread sums one pack of one tap over every `parts`-th pixel of an image.
template <class T, int N>
static __global__ void __launch_bounds__(kThreads, kLeastBlocks<T>)
    weight_gradient_kernel(Sampler<T> s, ImageBlocks blocks, Divisor by_packs, unsigned parts,
                           const T* grad, Real<T>* partials) {
  const auto [image, item] = blocks.find(threadIdx.x);
  if (item >= blocks.items) return;
  const auto [row, pack] = by_packs(item);
  const auto [part, tap] = s.by_taps(row);
  const unsigned group = pack * N / static_cast<unsigned>(s.group_channels);
  const T* input = s.input(image, pack * N);
  Pack<Real<T>, N> sum = {};
#pragma unroll 1
  for (unsigned pixel = part; pixel < s.pixels; pixel += parts) {
    Pack<Real<T>, N> value = {};
    const auto corners = s.corners(s.sample_at(s.origin(s.site(image, pixel, group)), tap));
    if (!corners.is_zero()) s.add_value(input, corners, value);
    const auto incoming = load<N>(grad + ((image * s.pixels + pixel) * s.channels + pack * N));
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += value[i] * incoming[i];
  }
  store<N>(partials + (Index{image} * blocks.items + item) * N, sum);
}

}  // namespace sampling

void sample_differentiate(const Context& context, const Geometry& geometry, const Window& window,
                          const View& x, const View& offset, const View& mask, const View& scale,
                          const View& taps, int run, const View& grad, const View& grad_offset,
                          const View& grad_mask, bool ordered, const View& heads, const View& nexts,
                          const View& shares) {
  using namespace sampling;
  const AggregateShape shape(geometry, window, x, offset);
  with_pack(shape, run, x, grad, [&](auto element, auto lanes) {
    using T = decltype(element);
    constexpr int N = decltype(lanes)::value;
    // Every member finds the sample, so each should have a few packs to read. Eight fill a line.
    int team_bits = 0;
    const Index packs = grad_offset || grad_mask ? shape.group_channels / N : 0;
    while (team_bits < 3 && (4 << team_bits) <= packs) ++team_bits;
    const Lists<Real<T>> lists(shape, heads, nexts, shares);
    const ImageBlocks blocks(lists.samples, kThreads >> team_bits);
    launch(context, differentiate_kernel<T, N>, blocks.blocks(shape.batch), kThreads, 0,
           Sampler<T>(shape, x, offset, mask, scale), blocks, team_bits,
           Incoming<T>(shape, run, grad, taps), Field<T>(grad_offset, shape.offset_step, 2),
           Field<T>(grad_mask, shape.mask_step, 1), ordered, lists);
  });
}

void sample_gather(const Context& context, const Geometry& geometry, const Window& window,
                   const View& offset, const View& taps, int run, const View& grad,
                   const View& heads, const View& nexts, const View& shares, const View& grad_x) {
  using namespace sampling;
  const AggregateShape shape(geometry, window, grad_x, offset);
  with_pack(shape, run, grad_x, grad, [&](auto element, auto lanes) {
    using T = decltype(element);
    constexpr int N = decltype(lanes)::value;
    const Index packs = shape.channels / N;
    const GatherPlan plan{ImageBlocks(packs * shape.height * shape.width, kThreads), Divisor(packs),
                          Divisor(shape.group_channels), Divisor(shape.width),
                          Divisor(Index{shape.groups} * shape.taps)};
    launch(context, gather_kernel<T, N>, plan.blocks.blocks(shape.batch), kThreads, 0, shape, plan,
           Incoming<T>(shape, run, grad, taps), Lists<Real<T>>(shape, heads, nexts, shares),
           grad_x.at<T>());
  });
}

void sample_weight_gradient(const Context& context, const Geometry& geometry, const Window& window,
                            const View& x, const View& offset, const View& mask, const View& scale,
                            const View& grad, const View& partials) {
  using namespace sampling;
  const AggregateShape shape(geometry, window, x, offset);
  with_pack(shape, 0, x, grad, [&](auto element, auto lanes) {
    using T = decltype(element);
    constexpr int N = decltype(lanes)::value;
    const Index parts = partials.size[1];
    const ImageBlocks blocks(parts * shape.taps * shape.channels / N, kThreads);
    launch(context, weight_gradient_kernel<T, N>, blocks.blocks(shape.batch), kThreads, 0,
           Sampler<T>(shape, x, offset, mask, scale), blocks, Divisor(shape.channels / N),
           static_cast<unsigned>(parts), grad.at<T>(), partials.at<Real<T>>());
  });
}

}  // namespace pdconv::cuda
