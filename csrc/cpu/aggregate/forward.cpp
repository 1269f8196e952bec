// Sums each pixel's samples in registers.
#include "cpu/aggregate/groups.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace aggregate {
namespace {

template <class R>
class Summer {
 public:
  Summer(const AggregateShape& shape, const Fields& fields, const GroupRows<R>* weights,
         const GroupRows<R>& bias, const View& out)
      : shape_(shape),
        weights_(weights),
        bias_(bias),
        out_(out),
        width_(padded_width<R>(shape)),
        locator_(shape, fields),
        sums_(Tiles(shape).largest() * width_) {}

  void run(Index image, Index group, const Range& tile, const Plane<R>& plane) {
    const Samples<R> samples = locator_.locate(image, group, tile, plane.right);
    for_each_slab<R>(width_, weights_, [&](Index c, auto vectors, auto weighted) {
      sum<vectors(), weighted()>(group, c, tile.size(), samples, plane.from_channel(c));
    });
    const Index channels = shape_.group_channels;
    write_span(out_, {image, group * channels, channels, tile.begin, tile.size()},
               Block<R>{sums_.data(), width_, 1});
  }

 private:
  static constexpr int L = kLanes<R>;

  template <int Vectors, bool Weighted>
  void sum(Index group, Index c, Index pixels, const Samples<R> samples, const Plane<R> plane) {
    const int taps = shape_.taps;
    const Index width = width_;
    const R* bias = bias_.of(group) + c;
    const R* weights = Weighted ? weights_->of(group) + c : nullptr;
    R* sums = &sums_[c];
    for (Index s = 0; s < pixels * taps; sums += width) {
      Vec<R> sum[Vectors];
      PDCONV_UNROLL
      for (int v = 0; v < Vectors; ++v) sum[v] = load(bias + v * L);
      for (int k = 0; k < taps; ++k, ++s) {
        const auto corners = plane.corners(samples, s);
        PDCONV_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          Vec<R> value = load(corners.at[0] + v * L) * samples.share[4 * s];
          PDCONV_UNROLL
          for (int i = 1; i < 4; ++i)
            value += load(corners.at[i] + v * L) * samples.share[4 * s + i];
          sum[v] += Weighted ? value * load(weights + k * width + v * L) : value;
        }
      }
      PDCONV_UNROLL
      for (int v = 0; v < Vectors; ++v) store(sums + v * L, sum[v]);
    }
  }

  const AggregateShape& shape_;
  const GroupRows<R>* weights_;
  const GroupRows<R>& bias_;
  const View& out_;
  const Index width_;
  Locator<R> locator_;
  Buffer<R> sums_;
};

}  // namespace
}  // namespace aggregate

Path aggregate_forward(int threads, const Geometry& geometry, const Window& window, const View& x,
                       const View& offset, const View& mask, const View& scale, const View& weight,
                       const View& bias, const View& out) {
  using namespace aggregate;
  const AggregateShape shape(geometry, window, x, offset);
  const Fields fields{offset, mask, scale};
  return with_real_type(x.dtype, [&](auto real) {
    using R = decltype(real);
    const GroupRows<R> weights(shape, weight ? shape.taps : 0, weight);
    const GroupRows<R> biases(shape, 1, bias);
    const GroupRows<R>* given = weight ? &weights : nullptr;
    const int parts = threads_for(threads, shape, kLanes<R>);
    if (shares_out_planes(parts, shape)) {
      visit_planes<R, Summer<R>>(parts, shape, x, reading_pitch<R>(shape), fields, given, biases,
                                 out);
      return paths::kSampledSum;
    }
    visit_tiles<R, Summer<R>>(parts, shape, x, fields, given, biases, out);
    return paths::kSharedSampledSum;
  });
}

}  // namespace pdconv::cpu
