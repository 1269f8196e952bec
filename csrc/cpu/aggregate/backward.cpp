// The samples' corners are read for the gradients of the fields and the weights, and added to for
// the input's. A thread that has whole planes does both in one pass. Otherwise the reading takes
// any tiles, and in a second pass each thread adds to some channels of some images. Every gradient
// repeats bit for bit.
#include "cpu/aggregate/groups.h"
#include "cpu/base/lane_sums.h"
#include "cpu/base/partial_sums.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace aggregate {
namespace {

template <class R>
struct Incoming {
  const Fields& fields;
  const View& grad;
  const GroupRows<R>* weights;
};

// The gradients that are wanted.
struct Outgoing {
  const View &x, &offset, &mask, &weight;
};

// With `Adds` it also sums the input's gradient, in the second half of each cell. It must then be
// given a plane's tiles in order.
template <class R, bool Adds>
class CornerReader {
 public:
  GroupRows<R> grad_weights;

  CornerReader(const AggregateShape& shape, const Incoming<R>& incoming, const Outgoing& outgoing)
      : grad_weights(shape, incoming.weights ? shape.taps : 0),
        shape_(shape),
        incoming_(incoming),
        outgoing_(outgoing),
        width_(padded_width<R>(shape)),
        locator_(shape, incoming.fields),
        grads_(Buffer<R>::zeros(Tiles(shape).largest() * width_)),
        dots_(4 * locator_.capacity()) {}

  void run(Index image, Index group, const Range& tile, const Plane<R>& plane) {
    const Samples<R> samples = locator_.locate(image, group, tile, plane.right);
    const Index channels = shape_.group_channels;
    read_span(incoming_.grad, {image, group * channels, channels, tile.begin, tile.size()},
              Block<R>{grads_.data(), width_, 1});
    std::fill_n(dots_.data(), 4 * locator_.capacity(), R{});
    const Plane<R> sums = plane.from_channel(Adds ? width_ : 0);
    for (Index cell = 0; Adds && tile.begin == 0 && cell < shape_.cells(); ++cell) {
      for (Index c = 0; c < width_; c += L) store(sums.cells + cell * sums.right + c, Vec<R>{});
    }
    for_each_slab<R>(width_, incoming_.weights, [&](Index c, auto vectors, auto weighted) {
      read<vectors(), weighted()>(group, c, tile.size(), samples, plane.from_channel(c));
    });
    if (outgoing_.offset || outgoing_.mask) {
      locator_.differentiate(dots_.data(), outgoing_.offset, outgoing_.mask);
    }
    if (!Adds || tile.end < shape_.pixels) return;
    for (Index y = 0; y < shape_.height; ++y) {
      move_row(write_span<R>, shape_, outgoing_.x, image, channels_of(shape_, group), y, sums);
    }
  }

 private:
  static constexpr int L = kLanes<R>;

  template <int Vectors, bool Weighted>
  __attribute__((noinline)) void read(Index group, Index c, Index pixels, const Samples<R> samples,
                                      const Plane<R> plane) {
    const int taps = shape_.taps;
    const Index width = width_;
    // The other lanes of a narrow group hold other pixels, which may be infinite.
    const Mask<R> own = first_lanes<R>(std::min<Index>(shape_.group_channels, L));
    const R* weights = Weighted ? incoming_.weights->of(group) + c : nullptr;
    R* sums = Weighted ? grad_weights.of(group) + c : nullptr;
    const R* grads = &grads_[c];
    R* totals = dots_.data();
    for (Index s = 0; s < pixels * taps; grads += width) {
      for (int k = 0; k < taps; ++k, ++s) {
        const auto corners = plane.corners(samples, s);
        Vec<R> dots[4], share[4];
        PDCONV_UNROLL
        for (int i = 0; i < 4; ++i) share[i] = splat(samples.share[4 * s + i]);
        PDCONV_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Index place = k * width + v * L;
          const Vec<R> incoming = load(grads + v * L);
          const Vec<R> grad = Weighted ? incoming * load(weights + place) : incoming;
          Vec<R> value = {};
          PDCONV_UNROLL
          for (int i = 0; i < 4; ++i) {
            const Vec<R> pixel = load(corners.at[i] + v * L);
            dots[i] = v > 0 ? dots[i] + grad * pixel : grad * pixel;
            if (Vectors == 1 && !Adds) dots[i] = own ? dots[i] : Vec<R>{};
            if (Weighted) value += pixel * share[i];
            R* sum = corners.at[i] + v * L + width;
            if (Adds) store(sum, load(sum) + grad * share[i]);
          }
          if (Weighted) store(sums + place, load(sums + place) + incoming * value);
        }
        add_lane_sums<R>(dots, totals + 4 * s);
      }
    }
  }

  const AggregateShape& shape_;
  const Incoming<R>& incoming_;
  const Outgoing& outgoing_;
  const Index width_;
  Locator<R> locator_;
  Buffer<R> grads_, dots_;
};

template <class R, class Reader>
void write_weight_gradient(const Workers<Reader>& readers, const View& grad_weight) {
  if (!grad_weight) return;
  const GroupRows<R>& total = readers[0]->grad_weights;
  add_parts<R>(1, readers.size(), total.size(),
               [&](int part) { return readers[part]->grad_weights.of(0); });
  total.write(grad_weight);
}

// `grads` is (pixel, the slab's channels), and `weights` has a row of `width` for each tap.
template <class R, int Vectors, bool Weighted>
void scatter(const R* grads, const R* weights, Index width, int taps, Index pixels,
             const Samples<R> samples, const Plane<R> plane) {
  constexpr int L = kLanes<R>;
  for (Index s = 0; s < pixels * taps; grads += plane.right) {
    for (int k = 0; k < taps; ++k, ++s) {
      const auto corners = plane.corners(samples, s);
      Vec<R> share[4];
      PDCONV_UNROLL
      for (int i = 0; i < 4; ++i) share[i] = splat(samples.share[4 * s + i]);
      PDCONV_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Vec<R> grad = load(grads + v * L);
        if (Weighted) grad *= load(weights + k * width + v * L);
        PDCONV_UNROLL
        for (int i = 0; i < 4; ++i) {
          store(corners.at[i] + v * L, load(corners.at[i] + v * L) + grad * share[i]);
        }
      }
    }
  }
}

template <class R>
void add_to_corners(int threads, const AggregateShape& shape, const Incoming<R>& incoming,
                    const View& grad_x) {
  constexpr int L = kLanes<R>;
  const Tiles tiles(shape);
  const Index width = padded_width<R>(shape);
  const Index planes = shape.batch * shape.groups;
  const Index splits = std::max(ceil_div(width / L, kSlabVectors), ceil_div(threads, planes));
  const Index pitch = ceil_div(width / L, splits) * L;
  const Index slabs = ceil_div(width, pitch);
  threads = std::min<Index>(threads, planes * slabs);
  parallel_parts(threads, planes * slabs, [&](int, Index begin, Index end) {
    Locator<R> locator(shape, incoming.fields);
    const auto grads = Buffer<R>::zeros(tiles.largest() * pitch);
    const Buffer<R> cells(shape.cells() * pitch);
    const Plane<R> plane{cells.data(), pitch, shape.cell_row() * pitch};
    for (Index item = begin; item < end; ++item) {
      const Index image = item / slabs / shape.groups;
      const Index group = item / slabs % shape.groups;
      const Range slab = range_of(item % slabs * pitch, pitch).within(shape.group_channels);
      const Index first = group * shape.group_channels + slab.begin;
      const R* weights = incoming.weights ? incoming.weights->of(group) + slab.begin : nullptr;
      std::fill_n(cells.data(), shape.cells() * pitch, R{});
      for (Index t = 0; t < tiles.count(); ++t) {
        const Range tile = tiles[t];
        const Samples<R> samples = locator.locate(image, group, tile, pitch);
        read_span(incoming.grad, {image, first, slab.size(), tile.begin, tile.size()},
                  Block<R>{grads.data(), pitch, 1});
        with_slab(ceil_div(slab.size(), L), weights, [&](auto vectors, auto weighted) {
          scatter<R, vectors(), weighted()>(grads.data(), weights, width, shape.taps, tile.size(),
                                            samples, plane);
        });
      }
      for (int y = 0; y < shape.height; ++y) {
        move_row(write_span<R>, shape, grad_x, image, range_of(first, slab.size()), y, plane);
      }
    }
  });
}

}  // namespace
}  // namespace aggregate

Path aggregate_backward(int threads, const Geometry& geometry, const Window& window,
                        const View& grad, const View& x, const View& offset, const View& mask,
                        const View& scale, const View& weight, const View& grad_x,
                        const View& grad_offset, const View& grad_mask, const View& grad_weight) {
  using namespace aggregate;
  const AggregateShape shape(geometry, window, x, offset);
  const Fields fields{offset, mask, scale};
  return with_real_type(x.dtype, [&](auto real) {
    using R = decltype(real);
    const GroupRows<R> weights(shape, weight ? shape.taps : 0, weight);
    const Incoming<R> incoming{fields, grad, weight ? &weights : nullptr};
    const Outgoing outgoing{grad_x, grad_offset, grad_mask, grad_weight};
    const bool reads = grad_offset || grad_mask || grad_weight;
    const int parts = threads_for(threads, shape, kLanes<R>);
    if (reads && grad_x && shares_out_planes(parts, shape)) {
      // Cells that are added to must not overlap, so narrow groups are padded too.
      const Index pitch = pitch_for<R>(2 * padded_width<R>(shape));
      write_weight_gradient<R>(
          visit_planes<R, CornerReader<R, true>>(parts, shape, x, pitch, incoming, outgoing),
          grad_weight);
      return paths::kSampledSum;
    }
    if (reads) {
      write_weight_gradient<R>(
          visit_tiles<R, CornerReader<R, false>>(parts, shape, x, incoming, outgoing), grad_weight);
    }
    if (grad_x) add_to_corners(parts, shape, incoming, grad_x);
    return paths::kSharedSampledSum;
  });
}

}  // namespace pdconv::cpu
