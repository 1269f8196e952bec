#include "direct.h"

#include <optional>

#include "prefetch.h"

namespace pdconv::cpu {
namespace {

// The lanes that all the tensors can be read along, if the stencil is a size-keeping 3x3.
template <class R>
std::optional<Lanes> direct_lanes(const Stencil& stencil, const TapOrder& order,
                                  std::initializer_list<const View*> views) {
  const Tap centre = order.centre, shrink = stencil.shrink;
  const bool moved = centre.t | centre.y | centre.x | shrink.t | shrink.y | shrink.x;
  if (order.dilations[0] != 1 || order.count != 9 || order.across.t || stencil.stride_y != 1 ||
      moved)
    return {};
  const auto all_along = [&](Axis axis) {
    return std::all_of(views.begin(), views.end(), [&](const View* view) {
      return !*view || view->stride[axis] == 1 || view->size[axis] == 1;
    });
  };
  const View& first = **views.begin();
  // Rows of under half a vector are worth a transposition, given the channels to fill one.
  const bool rows_suit =
      first.size[kColumn] >= std::min<Index>(first.size[kChannel], kLanes<R> / 2);
  if (all_along(kColumn) && rows_suit) return Lanes::kColumns;
  if (all_along(kChannel)) return Lanes::kChannels;
  return {};
}

// Cuts boxes into strips that stay in the first cache together, and that follow memory's order.
template <class T>
class Strips {
  using R = RealOf<T>;
  static constexpr int L = kLanes<R>;
  static constexpr Index kLongestStrip = 40, kBytesAhead = 8192;

 public:
  Strips(Lanes lanes, const View& source)
      : lanes_(lanes), source_(source), prefetch_(worth_prefetching(source)) {}

  struct Start {
    Index n, channel, t, y, x;
    Axis along;

    Cursor<T> in(const View& view) const {
      return view ? Cursor<T>{view.at<T>(n, channel, t, y, x), view.stride[along]} : Cursor<T>{};
    }
  };

  // Calls `body(strip, start, the group's place in the box)`.
  template <class Body>
  PDCONV_INLINE void cover(const Box& box, Body&& body) const {
    const auto visit = [&](Strip<T>& strip, const Start& start, Index group) PDCONV_INLINE_LAMBDA {
      strip.centre = start.in(source_).data;
      body(strip, start, group);
    };
    for (Index t = box.frames.begin; t < box.frames.end; ++t) {
      lanes_ == Lanes::kChannels ? along_rows(box, t, visit) : down_columns(box, t, visit);
    }
  }

 private:
  static Index piece(Range range) {
    return ceil_div(range.size(), ceil_div(range.size(), kLongestStrip));
  }

  // A multiple of the distance to the next strips that gives memory time to answer.
  Index ahead(Index next) const {
    return prefetch_ && next > 0 ? round_up(kBytesAhead / sizeof(T), next) : 0;
  }

  template <class Visit>
  PDCONV_INLINE void along_rows(const Box& box, Index t, Visit&& visit) const {
    const Index row = source_.stride[kRow], length = piece(box.columns);
    for (Index y = box.rows.begin; y < box.rows.end; ++y) {
      const bool above = y > 0, below = y + 1 < source_.size[kRow];
      for (Index x = box.columns.begin; x < box.columns.end; x += length) {
        const Index count = std::min(length, box.columns.end - x);
        Strip<T> strip{nullptr,
                       count,
                       source_.stride[kColumn],
                       {-row * above, 0, row * below},
                       {{0, L * above}, {}, {0, L * below}},
                       x > 0,
                       x + count < source_.size[kColumn],
                       ahead(row)};
        for (Index c = box.channels.begin, group = 0; c < box.channels.end; c += L, ++group) {
          if (const int lanes = static_cast<int>(box.channels.end - c); lanes < L) {
            strip.masks[0] = {0, lanes * above}, strip.masks[1] = {0, lanes},
            strip.masks[2] = {0, lanes * below};
          }
          visit(strip, Start{box.n, c, t, y, x, kColumn}, group);
        }
      }
    }
  }

  template <class Visit>
  PDCONV_INLINE void down_columns(const Box& box, Index t, Visit&& visit) const {
    const Index width = source_.size[kColumn], length = piece(box.rows);
    const auto up_to = [&](Index x) { return static_cast<int>(std::min<Index>(L, width - x)); };
    for (Index c = box.channels.begin; c < box.channels.end; ++c) {
      for (Index y = box.rows.begin; y < box.rows.end; y += length) {
        const Index count = std::min(length, box.rows.end - y);
        for (Index x = box.columns.begin; x < box.columns.end; x += L) {
          Strip<T> strip{nullptr,
                         count,
                         source_.stride[kRow],
                         {-1, 0, 1},
                         {{x == 0, up_to(x)}, {0, up_to(x)}, {0, up_to(x + 1)}},
                         y > 0,
                         y + count < source_.size[kRow],
                         ahead(length * source_.stride[kRow])};
          visit(strip, Start{box.n, c, t, y, x, kRow}, c - box.channels.begin);
        }
      }
    }
  }

  const Lanes lanes_;
  const View& source_;
  const bool prefetch_;
};

// What the strips of one group share.
template <class R>
struct GroupState {
  Group<R> group;
  Vec<R> weights[9], bias;  // in a backward pass, `bias` is its gradient
  Vec<R> weight_sums[9];
  AffineSums<R> affine;
};

template <class R>
class Groups {
 public:
  Groups(Lanes lanes, const TapOrder& order, const DepthwiseParameters<R>& parameters)
      : lanes_(lanes), order_(order), parameters_(parameters) {}

  bool hold(Range channels) const {
    return channels.begin == held_.begin && channels.end == held_.end;
  }

  void prepare(Range channels) {
    held_ = channels, count_ = 0;
    states_ = scratch_.reserve<GroupState<R>>(channels.size());
    for_each_group<R>(lanes_, channels, [&](const Group<R>& group) {
      GroupState<R>& state = states_[count_++];
      state.group = group;
      for (int k = 0; k < 9; ++k) {
        // Strips along columns slide down the rows, so their grid is transposed.
        const int tap = order_.index[place(k)];
        state.weights[k] = group.pick(
            tap < 0 ? nullptr : parameters_.weights.data() + tap * parameters_.weights.pitch());
        state.weight_sums[k] = Vec<R>{};
      }
      state.bias = group.pick(parameters_.bias.data());
      state.affine = parameters_.affine_of(group);
    });
  }

  int place(int k) const { return lanes_ == Lanes::kChannels ? k : k % 3 * 3 + k / 3; }
  GroupState<R>* begin() const { return states_; }
  GroupState<R>* end() const { return states_ + count_; }

 private:
  const Lanes lanes_;
  const TapOrder& order_;
  const DepthwiseParameters<R>& parameters_;
  Scratch scratch_;
  GroupState<R>* states_ = nullptr;
  Index count_ = 0;
  Range held_;
};

// Nothing is held in cache but three rows, so tiles only share out the work, and need no halo.
template <class R>
Tiling direct_tiling(int threads, const View& x, Lanes lanes, int work) {
  constexpr Index kMostChannels = 2048, kSmallPlanes = 4096;
  const Index plane = x.size[kTime] * x.size[kRow] * x.size[kColumn];
  const bool planar = lanes == Lanes::kColumns;
  const Index channels = planar ? std::clamp<Index>(kSmallPlanes / plane, 1, 64) : kMostChannels;
  const Index bytes = std::min(channels, x.size[kChannel]) * sizeof(R);
  const TileShape shape{channels, bytes, {}, planar ? kLanes<R> : 1, planar};
  return {x, shape, threads, elements(x) * work / kLanes<R>};
}

template <class T>
void forward(int threads, const TapOrder& order, Lanes lanes, const View& x, const View& weight,
             const View& bias, const View& out) {
  using R = RealOf<T>;
  const DepthwiseParameters<R> parameters(weight, false, bias, {});
  const Tiling tiling = direct_tiling<R>(threads, x, lanes, 8);

  parallel_parts(tiling.parts(), tiling.size(), [&](int, Index begin, Index end) {
    Groups<R> groups(lanes, order, parameters);
    const Strips<T> strips(lanes, x);
    for (Index item = begin; item < end; ++item) {
      const Box box = tiling[item];
      if (!groups.hold(box.channels)) groups.prepare(box.channels);
      strips.cover(box, [&](const Strip<T>& strip, const auto& start, Index group) {
        const GroupState<R>& state = groups.begin()[group];
        filter_strip(strip, state.weights, state.bias, false, false, start.in(out));
      });
    }
  });
}

template <class T>
Vec<RealOf<T>> sum_strip(const Strip<T>& strip) {
  Vec<RealOf<T>> sums[2] = {};
  for (Index i = 0; i < strip.count; ++i) {
    const auto next = sums[0] + load(strip.centre + i * strip.step, strip.masks[1]);
    sums[0] = sums[1], sums[1] = next;
  }
  return sums[0] + sums[1];
}

template <class T>
void backward(int threads, const Stencil& stencil, const TapOrder& order, Lanes lanes,
              const View& grad, const View& weight, const View& affine,
              const BackwardTensors& tensors) {
  using R = RealOf<T>;
  const DepthwiseParameters<R> parameters(weight, false, {}, affine);
  const Tiling tiling = direct_tiling<R>(threads, tensors.x, lanes, 16);

  ParameterGradients<R> gradients(tiling.parts(), 1, stencil.count, tensors);
  const View carry = tensors.grad_x ? tensors.carry : View{};
  parallel_parts(tiling.parts(), tiling.size(), [&](int part, Index begin, Index end) {
    Groups<R> groups(lanes, order, parameters);
    const Strips<T> strips(lanes, grad);
    Index pixels = 0;
    for (Index item = begin; item < end; ++item) {
      const Box box = tiling[item];
      if (pixels == 0) groups.prepare(box.channels);
      strips.cover(box, [&](const Strip<T>& strip, const auto& start, Index group) {
        GroupState<R>& state = groups.begin()[group];
        const InputCursors<T> inputs{start.in(tensors.x), start.in(carry),
                                     start.in(tensors.grad_x)};
        backpropagate_strip(strip, state.weights, inputs, state.weight_sums, state.affine);
        if (tensors.grad_bias) state.bias += sum_strip(strip);
      });
      // Sums move on to fp64 before they grow long enough to lose digits.
      pixels += box.pixels();
      if (pixels < 1024 && item + 1 < end && groups.hold(tiling[item + 1].channels)) continue;
      pixels = 0;
      for (const GroupState<R>& state : groups) {
        for (int k = 0; k < 9; ++k)
          gradients.add_weight(part, state.group, 0, order.index[groups.place(k)],
                               state.weight_sums[k]);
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
  const DType dtype = (*views.begin())->dtype;
  const TapOrder order(stencil, -1, direction);
  std::optional<Lanes> lanes;
  with_real_type(dtype, [&](auto real) {
    using R = decltype(real);
    lanes = direct_lanes<R>(stencil, order, views);
    if (lanes) with_storage_type<R>(dtype, [&](auto element) { body(element, order, *lanes); });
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
