#include "cpu/depthwise/untiled.h"

#include <optional>

#include "cpu/base/prefetch.h"
#include "cpu/base/vector_axis.h"
#include "cpu/depthwise/directions.h"
#include "cpu/depthwise/grid_walk.h"

namespace pdconv::cpu {
namespace {

// Sums move on to fp64 before they grow long enough to lose digits.
constexpr Index kMostSummedPixels = 1024;

// The axis that all the tensors can be read along, should the stencil be one grid or two.
template <class R>
std::optional<VectorAxis> shared_axis(const Stencil& stencil, int direction,
                                      std::initializer_list<const View*> views) {
  const View& first = **views.begin();
  const bool two_grids = stencil.count > 9;
  // A second grid adds to what the first one stored, which 16 bits would have rounded. Only the
  // backward pass along channels hands that over unrounded.
  const bool rounds = two_grids && element_bytes(first) == 2;
  if (rounds && direction > 0) return {};
  const auto all_along = [&](Axis axis) {
    return std::all_of(views.begin(), views.end(), [&](const View* view) {
      return !*view || view->stride[axis] == 1 || view->size[axis] == 1;
    });
  };
  // Short rows are worth a transposition, given the channels to fill a vector. Under two grids
  // longer ones are too, while they are in cache.
  const double vectors = two_grids && !worth_prefetching(first) ? tuning::kLongRowVectors
                                                                : tuning::kLeastPlanarRowVectors;
  const Index least = static_cast<Index>(vectors * kLanes<R>);
  const bool rows_suit = first.size[kColumn] >= std::min<Index>(first.size[kChannel], least);
  if (all_along(kColumn) && rows_suit)
    return rounds ? std::nullopt : std::optional(VectorAxis::kColumns);
  if (all_along(kChannel) && vector_axis_for<R>(first, stencil) == VectorAxis::kChannels)
    return VectorAxis::kChannels;
  return {};
}

// Nothing is held in cache but three rows, so tiles only share out the work, and need no halo.
template <class R>
Tiling share_out(int threads, const View& x, VectorAxis vector_axis, int work) {
  const Index plane = x.size[kTime] * x.size[kRow] * x.size[kColumn];
  const bool planar = vector_axis == VectorAxis::kColumns;
  const Index channels =
      planar ? std::clamp<Index>(tuning::kUntiledSharePixels / plane, 1, tuning::kMostUntiledPlanes)
             : tuning::kMostUntiledChannels;
  const Index bytes = std::min(channels, x.size[kChannel]) * sizeof(R);
  const TileShape shape{channels, bytes, {}, {1, 1, planar ? kLanes<R> : 1}, planar};
  return {x, shape, threads, elements(x) * work / kLanes<R>};
}

template <class T>
void forward(int threads, const TapOrder& order, VectorAxis vector_axis, const View& x,
             const View& weight, const View& bias, const View& out) {
  using R = RealOf<T>;
  const DepthwiseParameters<R> parameters(weight, false, bias, {});
  const Tiling tiling = share_out<R>(threads, x, vector_axis, 8 * order.grids);

  parallel_parts(tiling.parts(), tiling.size(), [&](int, Index begin, Index end) {
    BundleStates<R> bundles(vector_axis, order, parameters);
    const GridWalk<T> walk(vector_axis, x, order, worth_prefetching(x));
    for (Index item = begin; item < end; ++item) {
      const Box box = tiling[item];
      if (!bundles.hold(box.channels)) bundles.prepare(box.channels);
      walk.cover(box, [&](const Strip<T>& strip, const auto& start, Index bundle) {
        const BundleState<R>& state = bundles.begin()[bundle];
        filter_strip(strip, state.weights + 9 * start.grid, state.bias, start.grid > 0, false,
                     start.in(out));
      });
    }
  });
}

template <class T>
Vec<RealOf<T>> sum_strip(const Strip<T>& strip) {
  Vec<RealOf<T>> sums[2] = {};
  for (Index i = 0; i < strip.count; ++i) {
    const auto next = sums[0] + load(strip.centre + i * strip.step, strip.masks[1]);
    sums[0] = sums[1];
    sums[1] = next;
  }
  return sums[0] + sums[1];
}

template <class T>
void backward(int threads, const Stencil& stencil, const TapOrder& order, VectorAxis vector_axis,
              const View& grad, const View& weight, const View& affine,
              const BackwardTensors& tensors) {
  using R = RealOf<T>;
  const DepthwiseParameters<R> parameters(weight, false, {}, affine);
  const Tiling tiling = share_out<R>(threads, tensors.x, vector_axis, 16 * order.grids);

  ParameterGradients<R> gradients(tiling.parts(), 1, stencil.count, tensors);
  const View carry = tensors.grad_x ? tensors.carry : View{};
  parallel_parts(tiling.parts(), tiling.size(), [&](int part, Index begin, Index end) {
    BundleStates<R> bundles(vector_axis, order, parameters);
    const GridWalk<T> walk(vector_axis, grad, order, worth_prefetching(grad));
    const bool hands_over = order.grids > 1 && sizeof(T) == 2;
    Scratch handover;
    Index pixels = 0;
    for (Index item = begin; item < end; ++item) {
      const Box box = tiling[item];
      if (pixels == 0) bundles.prepare(box.channels);
      // One line of the box for each bundle, as both grids finish a line before the next.
      const Range line = order.along.y ? box.rows : box.columns;
      const Index length = hands_over ? line.size() * kLanes<R> : 0;
      R* const lines = handover.reserve<R>(length * (bundles.end() - bundles.begin()));
      walk.cover(box, [&](const Strip<T>& strip, const auto& start, Index bundle) {
        BundleState<R>& state = bundles.begin()[bundle];
        InputCursors<T> inputs{start.in(tensors.x), start.in(carry), start.in(tensors.grad_x)};
        const int tap = 9 * start.grid;
        Pass pass = Pass::kOnly;
        if (hands_over) {
          const Index place = (order.along.y ? start.y : start.x) - line.begin;
          inputs.handover = {lines + bundle * length + place * kLanes<R>,
                             start.dilation * kLanes<R>};
          pass = tap ? Pass::kSecond : Pass::kFirst;
        } else if (tap) {
          inputs = inputs.resumed();
        }
        backpropagate_strip(strip, state.weights + tap, inputs, state.weight_sums + tap,
                            state.affine, pass);
        if (tensors.grad_bias && tap == 0) state.bias += sum_strip(strip);
      });

      pixels += box.pixels();
      if (pixels < kMostSummedPixels && item + 1 < end && bundles.hold(tiling[item + 1].channels))
        continue;
      pixels = 0;
      for (const BundleState<R>& state : bundles) {
        for (int k = 0; k < order.count; ++k)
          gradients.add_weight(part, state.bundle, 0, order.index[k], state.weight_sums[k]);
        gradients.add_affine(part, state.bundle, state.affine);
        if (tensors.grad_bias) state.bundle.add(state.bias, gradients.bias(part));
      }
    }
  });
  gradients.write();
}

// Calls `body(T{}, order, vector_axis)` if these kernels apply.
template <class Body>
Path if_untiled(const Stencil& stencil, int direction, std::initializer_list<const View*> views,
                Body&& body) {
  const View& first = **views.begin();
  return with_real_type(first.dtype, [&](auto real) -> Path {
    using R = decltype(real);
    const std::optional<VectorAxis> axis = shared_axis<R>(stencil, direction, views);
    if (!axis) return nullptr;
    const bool downward = slides_down(first, *axis, stencil);
    const TapOrder order(stencil, -1, direction, downward);
    if (!suits_grid_walk(stencil, order)) return nullptr;
    with_storage_type<R>(first.dtype, [&](auto element) { body(element, order, *axis); });
    if (*axis == VectorAxis::kColumns) return paths::kUntiledColumns;
    return downward ? paths::kUntiledChannelsDownward : paths::kUntiledChannels;
  });
}

}  // namespace

Path try_untiled_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                         const View& bias, const View& out) {
  return if_untiled(stencil, 1, {&x, &out},
                    [&](auto element, const TapOrder& order, VectorAxis vector_axis) {
                      forward<decltype(element)>(threads, order, vector_axis, x, weight, bias, out);
                    });
}

Path try_untiled_backward(int threads, const Stencil& stencil, const View& grad, const View& weight,
                          const View& affine, const BackwardTensors& tensors) {
  const auto run = [&](auto element, const TapOrder& order, VectorAxis vector_axis) {
    backward<decltype(element)>(threads, stencil, order, vector_axis, grad, weight, affine,
                                tensors);
  };
  return if_untiled(stencil, -1, {&tensors.x, &grad, &tensors.carry, &tensors.grad_x}, run);
}

}  // namespace pdconv::cpu
