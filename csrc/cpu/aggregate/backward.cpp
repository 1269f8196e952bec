// Two passes, which share out their work differently. The first reads the samples' corners, for the
// gradients of the fields and the weights, and takes any tiles. The second adds to the corners, so
// each thread owns some channels of some images. Every gradient repeats bit for bit.
#include "cpu/aggregate/groups.h"
#include "cpu/base/partial_sums.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace aggregate {
namespace {

// Halves the vectors, adding lanes that are S apart, until there is one or each lane is a total.
template <class R, int S, int Count>
PDCONV_INLINE void fold_lanes(Vec<R>* v) {
  if constexpr (Count > 1 && S < kLanes<R>) {
    PDCONV_UNROLL
    for (int i = 0; i < Count / 2; ++i) {
      detail::trade_blocks<R, S>(v[2 * i], v[2 * i + 1],
                                 std::make_integer_sequence<int, kLanes<R>>{});
      v[i] = v[2 * i] + v[2 * i + 1];
    }
    fold_lanes<R, 2 * S, Count / 2>(v);
  }
}

// Adds up the lanes of each sample's four dots, for as many samples at once as fill a vector.
template <class R>
class DotTotals {
 public:
  explicit DotTotals(R* totals) : next_(totals) {}

  PDCONV_INLINE void add(Vec<R> (&dots)[4]) {
    fold_lanes<R, 1, 4>(dots);
    PDCONV_UNROLL
    for (int i = 0; i < kVectors; ++i) waiting_[count_ + i] = dots[i];
    if (++count_ == kSamples) flush();
  }

  PDCONV_INLINE void flush() {
    if (count_ == 0) return;
    Vec<R> totals[kSamples * kVectors];
    PDCONV_UNROLL
    for (int i = 0; i < kSamples * kVectors; ++i) totals[i] = waiting_[i];
    fold_lanes<R, 4, kSamples>(totals);
    PDCONV_UNROLL
    for (int i = 0; i < kVectors; ++i, next_ += L) store(next_, load(next_) + totals[i]);
    count_ = 0;
  }

 private:
  static constexpr int L = kLanes<R>;
  static constexpr int kSamples = std::max(L / 4, 1);
  static constexpr int kVectors = std::max(4 / L, 1);

  R* next_;
  int count_ = 0;
  Vec<R> waiting_[kSamples * kVectors] = {};
};

template <class R>
struct Incoming {
  const Fields& fields;
  const View& grad;
  const GroupRows<R>* weights;
};

template <class R>
class CornerReader {
 public:
  GroupRows<R> grad_weights;

  CornerReader(const AggregateShape& shape, const Incoming<R>& incoming, const View& grad_offset,
               const View& grad_mask)
      : grad_weights(shape, incoming.weights ? shape.taps : 0),
        shape_(shape),
        incoming_(incoming),
        grad_offset_(grad_offset),
        grad_mask_(grad_mask),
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
    for_each_slab<R>(width_, incoming_.weights, [&](Index c, auto vectors, auto weighted) {
      read<vectors(), weighted()>(group, c, tile.size(), samples, plane.from_channel(c));
    });
    if (grad_offset_ || grad_mask_) locator_.differentiate(dots_.data(), grad_offset_, grad_mask_);
  }

 private:
  static constexpr int L = kLanes<R>;

  template <int Vectors, bool Weighted>
  void read(Index group, Index c, Index pixels, const Samples<R> samples, const Plane<R> plane) {
    const int taps = shape_.taps;
    const Index width = width_;
    // The other lanes of a narrow group hold other pixels, which may be infinite.
    const Mask<R> own = first_lanes<R>(std::min<Index>(shape_.group_channels, L));
    const R* weights = Weighted ? incoming_.weights->of(group) + c : nullptr;
    R* sums = Weighted ? grad_weights.of(group) + c : nullptr;
    const R* grads = &grads_[c];
    DotTotals<R> totals(dots_.data());
    for (Index s = 0; s < pixels * taps; grads += width) {
      for (int k = 0; k < taps; ++k, ++s) {
        const auto corners = plane.corners(samples, s);
        Vec<R> dots[4];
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
            if (Vectors == 1) dots[i] = own ? dots[i] : Vec<R>{};
            if (Weighted) value += pixel * samples.share[i][s];
          }
          if (Weighted) store(sums + place, load(sums + place) + incoming * value);
        }
        totals.add(dots);
      }
    }
    totals.flush();
  }

  const AggregateShape& shape_;
  const Incoming<R>& incoming_;
  const View &grad_offset_, &grad_mask_;
  const Index width_;
  Locator<R> locator_;
  Buffer<R> grads_, dots_;
};

template <class R>
void read_corners(int threads, const AggregateShape& shape, const Incoming<R>& incoming,
                  const View& x, const View& grad_offset, const View& grad_mask,
                  const View& grad_weight) {
  const auto readers =
      visit_tiles<R, CornerReader<R>>(threads, shape, x, incoming, grad_offset, grad_mask);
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
      for (int i = 0; i < 4; ++i) share[i] = splat(samples.share[i][s]);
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
  threads = threads_for(threads, shape, L);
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
        write_span(grad_x, {image, first, slab.size(), Index{y} * shape.width, shape.width},
                   Block<R>{&cells[shape.cell(y, 0) * pitch], pitch, 1});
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
  with_real_type(x.dtype, [&](auto real) {
    using R = decltype(real);
    const GroupRows<R> weights(shape, weight ? shape.taps : 0, weight);
    const Incoming<R> incoming{fields, grad, weight ? &weights : nullptr};
    if (grad_offset || grad_mask || grad_weight) {
      read_corners(threads, shape, incoming, x, grad_offset, grad_mask, grad_weight);
    }
    if (grad_x) add_to_corners(threads, shape, incoming, grad_x);
  });
  return paths::kSampledSum;
}

}  // namespace pdconv::cpu
