// The statistics of a depthwise stencil's branches, whose outputs are never stored.

#include "cpu/base/prefetch.h"
#include "cpu/base/tile_access.h"
#include "cpu/depthwise/directions.h"
#include "cpu/depthwise/filter_box.h"
#include "cpu/depthwise/parameters.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

// Each tile's values are centred on their own mean, and tiles merge in fp64 (Chan et al., 1979), so
// a large mean cannot cancel the variance.
struct Spread {
  double count = 0;
  double mean = 0;
  double squares = 0;

  void merge(const Spread& other) {
    if (other.count == 0) return;
    const double gap = other.mean - mean;
    const double share = other.count / (count + other.count);
    squares += other.squares + gap * gap * count * share;
    mean += gap * share;
    count += other.count;
  }
};

template <class R>
void merge_spread(const Bundle<R>& bundle, const Tile<R>& tile, const Box& box, Spread* spreads) {
  const Runs runs = bundle.runs(box);
  const bool planar = bundle.vector_axis == VectorAxis::kColumns;
  const R count = static_cast<R>(box.pixels());
  Vec<R> sums = {};
  Vec<R> squares = {};
  for (Index t = box.frames.begin; t < box.frames.end; ++t) {
    sums += sum(runs, bundle.cursor(tile, t, box));
  }
  const Vec<R> mean = (planar ? splat(sum_lanes<R>(sums)) : sums) / count;
  for (Index t = box.frames.begin; t < box.frames.end; ++t) {
    squares += sum_of_squares(runs, bundle.cursor(tile, t, box), mean);
  }
  if (planar) squares = splat(sum_lanes<R>(squares));
  for (int i = 0; i < bundle.channels; ++i) {
    spreads[bundle.channel + i].merge({count, mean[i], squares[i]});
  }
}

template <class R>
Path moments(int threads, const Stencil& stencil, const View& x, const View& weight,
             const View& affine, const View& result) {
  const VectorAxis vector_axis = vector_axis_for<R>(x, stencil, weight.size[0]);
  const DepthwiseParameters<R> parameters(weight, true, {}, affine);
  const Reach reach(stencil);
  const int branches = static_cast<int>(weight.size[0]);
  const Index channels = x.size[kChannel];
  const Index count = branches * channels;
  const Tiling tiling = output_tiling<R>(threads, stencil, x, vector_axis, branches);
  const std::vector<TapOrder> orders =
      branch_orders(stencil, branches, 1, slides_down(x, vector_axis, stencil));
  std::vector<Spread> spreads(tiling.parts() * count);
  parallel_parts(tiling.parts(), tiling.size(), [&](int part, Index begin, Index end) {
    TileAccess<R> input(x, vector_axis);
    Scratch output;
    Prefetcher prefetcher(x);
    for (Index item = begin; item < end; ++item) {
      prefetcher.plan({{x, reach.around(tiling[item + 1], stencil.stride_y, stencil.stride_x)}});
      const Box box = tiling[item];
      const Tile<R> in = input.read(reach.around(box, stencil.stride_y, stencil.stride_x),
                                    parameters.prologue(stencil));
      for_each_bundle<R>(vector_axis, box.channels, [&](const Bundle<R>& bundle) {
        const Tile<R> z = output.tile<R>(bundle.narrowed(box), vector_axis);
        for (int b = 0; b < branches; ++b) {
          const Taps<R> taps(stencil, orders[b], in, bundle, parameters.weights);
          filter_box(stencil, bundle, taps, in, Vec<R>{}, false, z, box);
          merge_spread(bundle, z, box, spreads.data() + part * count + b * channels);
        }
      });
    }
  });
  for (Index i = 0; i < count; ++i) {
    for (int part = 1; part < tiling.parts(); ++part) spreads[i].merge(spreads[part * count + i]);
    result.at<R>()[i] = static_cast<R>(spreads[i].mean);
    result.at<R>()[count + i] = static_cast<R>(spreads[i].squares / spreads[i].count);
  }
  return tiled_path(vector_axis);
}

}  // namespace

Path moments_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                     const View& affine, const View& result) {
  return with_real_type(x.dtype, [&](auto real) {
    return moments<decltype(real)>(threads, stencil, x, weight, affine, result);
  });
}

}  // namespace pdconv::cpu
