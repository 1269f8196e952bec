// The statistics of a depthwise stencil's branches, whose outputs are never stored.

#include "cpu/base/prefetch.h"
#include "cpu/base/tile_access.h"
#include "cpu/depthwise/directions.h"
#include "cpu/depthwise/filter_box.h"
#include "cpu/depthwise/lag_moments.h"
#include "cpu/depthwise/parameters.h"
#include "cpu/depthwise/spread.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

// The spreads of x itself, a set for each part.
template <class T>
void spread_plainly(const Tiling& tiling, const View& x, VectorAxis vector_axis, Spread* spreads) {
  using R = RealOf<T>;
  parallel_parts(tiling.parts(), tiling.size(), [&](int part, Index begin, Index end) {
    TileAccess<T> input(x, vector_axis);
    Prefetcher prefetcher(x);
    for (Index item = begin; item < end; ++item) {
      prefetcher.plan({{x, tiling[item + 1]}});
      const Box box = tiling[item];
      const Tile<T> in = input.read(box);
      for_each_bundle<R>(vector_axis, box.channels, [&](const Bundle<R>& bundle) {
        merge_spread(bundle, in, box, spreads + part * x.size[kChannel]);
      });
    }
  });
}

// The same for each branch's outputs.
template <class R>
void spread_branches(const Tiling& tiling, const Stencil& stencil, int branches, const View& x,
                     VectorAxis vector_axis, const DepthwiseParameters<R>& parameters,
                     Spread* spreads) {
  const Reach reach(stencil);
  const std::vector<TapOrder> orders =
      branch_orders(stencil, branches, 1, slides_down(x, vector_axis, stencil));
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
          merge_spread(bundle, z, box, spreads + (part * branches + b) * x.size[kChannel]);
        }
      });
    }
  });
}

template <class R>
Path moments(int threads, const Stencil& stencil, View x, const View& weight, const View& affine,
             const View& result) {
  if (is_point(stencil)) join_planar_rows({&x});
  const VectorAxis vector_axis = vector_axis_for<R>(x, stencil, weight.size[0]);
  const DepthwiseParameters<R> parameters(weight, true, {}, affine);
  const int branches = static_cast<int>(weight.size[0]);
  const Index channels = x.size[kChannel];
  const Index count = branches * channels;
  if (const auto lags = Lags::of(stencil, branches, x, vector_axis)) {
    lag_moments_forward(threads, *lags, x, parameters, result);
    return paths::kLags;
  }
  // A plain batch norm's one weight can wait until the end.
  const bool plain = is_point(stencil) && branches == 1 && !affine;
  const Tiling tiling = output_tiling<R>(threads, stencil, x, vector_axis, branches);
  std::vector<Spread> spreads(tiling.parts() * count);
  if (plain) {
    with_tile_type<R>(vector_axis, {&x}, [&](auto element) {
      spread_plainly<decltype(element)>(tiling, x, vector_axis, spreads.data());
    });
  } else {
    spread_branches(tiling, stencil, branches, x, vector_axis, parameters, spreads.data());
  }
  merge_parts(spreads, count);
  for (Index i = 0; i < count; ++i) {
    const double w = plain ? weight.at<R>()[i] : 1;
    result.at<R>()[i] = static_cast<R>(w * spreads[i].mean);
    result.at<R>()[count + i] = static_cast<R>(w * w * spreads[i].squares / spreads[i].count);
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
