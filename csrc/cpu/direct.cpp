#include "direct.h"

#include <optional>

#include "prefetch.h"
#include "strips.h"

namespace pdconv::cpu {
namespace {

// The lanes that all the tensors can be read along, if the stencil suits strips.
template <class R>
std::optional<Lanes> direct_lanes(const Stencil& stencil,
                                  std::initializer_list<const View*> views) {
  const View& first = **views.begin();
  const TapOrder order(stencil, -1, 1);
  // A second grid adds to what the first one stored, which 16 bits would have rounded.
  const bool exact = first.dtype == DType::kFloat32 || first.dtype == DType::kFloat64;
  if (!suits_strips(stencil, order) || (order.grids > 1 && !exact)) return {};
  const auto all_along = [&](Axis axis) {
    return std::all_of(views.begin(), views.end(), [&](const View* view) {
      return !*view || view->stride[axis] == 1 || view->size[axis] == 1;
    });
  };
  // Rows of under half a vector are worth a transposition, given the channels to fill one.
  // So are any under two grids, while they are in cache.
  const Index least = order.grids > 1 && !worth_prefetching(first) ? 6 * kLanes<R> : kLanes<R> / 2;
  const bool rows_suit = first.size[kColumn] >= std::min<Index>(first.size[kChannel], least);
  if (all_along(kColumn) && rows_suit) return Lanes::kColumns;
  if (all_along(kChannel) && lanes_for<R>(first, stencil) == Lanes::kChannels)
    return Lanes::kChannels;
  return {};
}

// Nothing is held in cache but three rows, so tiles only share out the work, and need no halo.
template <class R>
Tiling direct_tiling(int threads, const View& x, Lanes lanes, int work) {
  constexpr Index kMostChannels = 2048;
  constexpr Index kSmallPlanes = 4096;
  const Index plane = x.size[kTime] * x.size[kRow] * x.size[kColumn];
  const bool planar = lanes == Lanes::kColumns;
  const Index channels = planar ? std::clamp<Index>(kSmallPlanes / plane, 1, 64) : kMostChannels;
  const Index bytes = std::min(channels, x.size[kChannel]) * sizeof(R);
  const TileShape shape{channels, bytes, {}, {1, 1, planar ? kLanes<R> : 1}, planar};
  return {x, shape, threads, elements(x) * work / kLanes<R>};
}

template <class T>
void forward(int threads, const TapOrder& order, Lanes lanes, const View& x, const View& weight,
             const View& bias, const View& out) {
  using R = RealOf<T>;
  const DepthwiseParameters<R> parameters(weight, false, bias, {});
  const Tiling tiling = direct_tiling<R>(threads, x, lanes, 8 * order.grids);

  parallel_parts(tiling.parts(), tiling.size(), [&](int, Index begin, Index end) {
    Groups<R> groups(lanes, order, parameters);
    const Strips<T> strips(lanes, x, order, worth_prefetching(x));
    for (Index item = begin; item < end; ++item) {
      const Box box = tiling[item];
      if (!groups.hold(box.channels)) groups.prepare(box.channels);
      strips.cover(box, [&](const Strip<T>& strip, const auto& start, Index group) {
        const GroupState<R>& state = groups.begin()[group];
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
void backward(int threads, const Stencil& stencil, const TapOrder& order, Lanes lanes,
              const View& grad, const View& weight, const View& affine,
              const BackwardTensors& tensors) {
  using R = RealOf<T>;
  const DepthwiseParameters<R> parameters(weight, false, {}, affine);
  const Tiling tiling = direct_tiling<R>(threads, tensors.x, lanes, 16 * order.grids);

  ParameterGradients<R> gradients(tiling.parts(), 1, stencil.count, tensors);
  const View carry = tensors.grad_x ? tensors.carry : View{};
  parallel_parts(tiling.parts(), tiling.size(), [&](int part, Index begin, Index end) {
    Groups<R> groups(lanes, order, parameters);
    const Strips<T> strips(lanes, grad, order, worth_prefetching(grad));
    Index pixels = 0;
    for (Index item = begin; item < end; ++item) {
      const Box box = tiling[item];
      if (pixels == 0) groups.prepare(box.channels);
      strips.cover(box, [&](const Strip<T>& strip, const auto& start, Index group) {
        GroupState<R>& state = groups.begin()[group];
        const InputCursors<T> inputs{start.in(tensors.x), start.in(carry),
                                     start.in(tensors.grad_x)};
        const int tap = 9 * start.grid;
        backpropagate_strip(strip, state.weights + tap, tap ? inputs.resumed() : inputs,
                            state.weight_sums + tap, state.affine);
        if (tensors.grad_bias && tap == 0) state.bias += sum_strip(strip);
      });
      // Sums move on to fp64 before they grow long enough to lose digits.
      pixels += box.pixels();
      if (pixels < 1024 && item + 1 < end && groups.hold(tiling[item + 1].channels)) continue;
      pixels = 0;
      for (const GroupState<R>& state : groups) {
        for (int k = 0; k < order.count; ++k)
          gradients.add_weight(part, state.group, 0, order.index[k], state.weight_sums[k]);
        gradients.add_affine(part, state.group, state.affine);
        if (tensors.grad_bias) state.group.add(state.bias, gradients.bias(part));
      }
    }
  });
  gradients.write();
}

// Calls `body(T{}, order, lanes)` if the direct kernels apply.
template <class Body>
bool if_direct(const Stencil& stencil, int direction, std::initializer_list<const View*> views,
               Body&& body) {
  const View& first = **views.begin();
  std::optional<Lanes> lanes;
  with_real_type(first.dtype, [&](auto real) {
    using R = decltype(real);
    lanes = direct_lanes<R>(stencil, views);
    if (!lanes) return;
    const TapOrder order(stencil, -1, direction, slides_down(first, *lanes, stencil));
    with_storage_type<R>(first.dtype, [&](auto element) { body(element, order, *lanes); });
  });
  return lanes.has_value();
}

}  // namespace

bool try_direct_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                        const View& bias, const View& out) {
  return if_direct(stencil, 1, {&x, &out}, [&](auto element, const TapOrder& order, Lanes lanes) {
    forward<decltype(element)>(threads, order, lanes, x, weight, bias, out);
  });
}

bool try_direct_backward(int threads, const Stencil& stencil, const View& grad, const View& weight,
                         const View& affine, const BackwardTensors& tensors) {
  const auto run = [&](auto element, const TapOrder& order, Lanes lanes) {
    backward<decltype(element)>(threads, stencil, order, lanes, grad, weight, affine, tensors);
  };
  return if_direct(stencil, -1, {&tensors.x, &grad, &tensors.carry, &tensors.grad_x}, run);
}

}  // namespace pdconv::cpu
