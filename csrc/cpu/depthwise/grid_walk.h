// Walks size-keeping 3x3 grids, dilated or not, over a tensor's own memory. Masks stand in for the
// border.
#pragma once

#include "cpu/base/filter/grid_loops.h"
#include "cpu/depthwise/parameters.h"

namespace pdconv::cpu {

inline bool suits_grid_walk(const Stencil& stencil, const TapOrder& order) {
  const Tap centre = order.centre;
  const Tap shrink = stencil.shrink;
  const bool moved = centre.t | centre.y | centre.x | shrink.t | shrink.y | shrink.x;
  return order.count == 9 * order.grids && !Reach(stencil).halo().t && !is_strided(stencil) &&
         !moved;
}

// Cuts boxes into strips that stay in cache together, and that follow memory's order.
template <class T>
class GridWalk {
  using R = RealOf<T>;
  static constexpr int L = kLanes<R>;

 public:
  GridWalk(VectorAxis vector_axis, const View& source, const TapOrder& order, bool prefetch)
      : vector_axis_(vector_axis),
        source_(source),
        downward_(order.along.y),
        order_(order),
        prefetch_(prefetch) {}

  struct Start {
    Index n, channel, t, y, x;
    Axis along;
    Index dilation;
    int grid;

    Cursor<T> in(const View& view) const {
      return view ? Cursor<T>{view.at<T>(n, channel, t, y, x), dilation * view.stride[along]}
                  : Cursor<T>{};
    }
  };

  // Calls `body(strip, start, the bundle's place in the box)`. Each output meets the grids in
  // order.
  template <class Body>
  PDCONV_INLINE void cover(const Box& box, Body&& body) const {
    const auto visit = [&](Strip<T>& strip, const Start& start, Index bundle) PDCONV_INLINE_LAMBDA {
      strip.centre = start.in(source_).data;
      body(strip, start, bundle);
    };
    for (Index t = box.frames.begin; t < box.frames.end; ++t) {
      vector_axis_ == VectorAxis::kChannels ? by_pixels(box, t, visit) : by_planes(box, t, visit);
    }
  }

 private:
  Index piece(Range range) const {
    const bool aligned = !downward_ && source_.stride[kColumn] * sizeof(T) % kCacheLine == 0;
    const Index longest = aligned ? tuning::kLongestAlignedStrip : tuning::kLongestSharingStrip;
    return ceil_div(range.size(), ceil_div(range.size(), order_.dilations[0] * longest));
  }

  // Calls `body(first)` with `strip` set to each of the interleaved runs that cover `range` of an
  // axis.
  template <class Body>
  PDCONV_INLINE void interleave(Strip<T>& strip, Range range, Axis axis, Index d,
                                Body&& body) const {
    strip.step = d * source_.stride[axis];
    for (Index first = range.begin; first < std::min(range.begin + d, range.end); ++first) {
      strip.count = d == 1 ? range.size() : ceil_div(range.end - first, d);
      strip.has_before = first >= d;
      strip.has_after = first + strip.count * d < source_.size[axis];
      body(first);
    }
  }

  // A multiple of the distance to the next strips that gives memory time to answer.
  Index ahead(Index next) const {
    return prefetch_ && next > 0 ? round_up(tuning::kPrefetchBytesAhead / sizeof(T), next) : 0;
  }

  template <class Visit>
  PDCONV_INLINE void by_pixels(const Box& box, Index t, Visit&& visit) const {
    const Axis along = downward_ ? kRow : kColumn;
    const Axis across = downward_ ? kColumn : kRow;
    const Range runs = downward_ ? box.rows : box.columns;
    const Index length = piece(runs);
    Strip<T> strip{};
    const Index lead = ahead((downward_ ? length : 1) * source_.stride[kRow]);
    const auto cover_piece = [&](Index line, Index begin, int grid) PDCONV_INLINE_LAMBDA {
      const Index d = order_.dilations[grid];
      const Index gap = d * source_.stride[across];
      strip.ahead = grid == 0 ? lead : 0;
      const bool before = line >= d;
      const bool after = line + d < source_.size[across];
      strip.across[0] = -gap * before;
      strip.across[2] = gap * after;
      const auto use_lanes = [&](int lanes) PDCONV_INLINE_LAMBDA {
        strip.masks[0] = {0, lanes * before};
        strip.masks[2] = {0, lanes * after};
        strip.masks[1] = {0, lanes};
      };
      interleave(strip, {begin, std::min(begin + length, runs.end)}, along, d,
                 [&](Index first) PDCONV_INLINE_LAMBDA {
                   const Index y = downward_ ? first : line;
                   const Index x = downward_ ? line : first;
                   use_lanes(L);
                   Index bundle = 0;
                   for (Index c = box.channels.begin; c < box.channels.end; c += L, ++bundle) {
                     if (c + L > box.channels.end)
                       use_lanes(static_cast<int>(box.channels.end - c));
                     visit(strip, Start{box.n, c, t, y, x, along, d, grid}, bundle);
                   }
                 });
    };
    // Rows are outermost either way.
    const Index row_step = downward_ ? length : 1;
    const Index column_step = downward_ ? 1 : length;
    for (Index y = box.rows.begin; y < box.rows.end; y += row_step) {
      for (Index x = box.columns.begin; x < box.columns.end; x += column_step) {
        for (int grid = 0; grid < order_.grids; ++grid)
          cover_piece(downward_ ? x : y, downward_ ? y : x, grid);
      }
    }
  }

  template <class Visit>
  PDCONV_INLINE void by_planes(const Box& box, Index t, Visit&& visit) const {
    const Index length = piece(box.rows);
    const Index lead = ahead(length * source_.stride[kRow]);
    const auto inside = [&](Index x) {
      const Range lanes = Range{-x, source_.size[kColumn] - x}.within(L);
      return LaneMask<R>{static_cast<int>(lanes.begin), static_cast<int>(lanes.end)};
    };
    Strip<T> strip{};

    for (Index c = box.channels.begin; c < box.channels.end; ++c) {
      for (Index y = box.rows.begin; y < box.rows.end; y += length) {
        for (int grid = 0; grid < order_.grids; ++grid) {
          const Index d = order_.dilations[grid];
          strip.across[0] = -d;
          strip.across[2] = d;
          strip.ahead = grid == 0 ? lead : 0;
          interleave(strip, {y, std::min(y + length, box.rows.end)}, kRow, d,
                     [&](Index first) PDCONV_INLINE_LAMBDA {
                       for (Index x = box.columns.begin; x < box.columns.end; x += L) {
                         strip.masks[0] = inside(x - d);
                         strip.masks[1] = inside(x);

                         strip.masks[2] = inside(x + d);
                         visit(strip, Start{box.n, c, t, first, x, kRow, d, grid},
                               c - box.channels.begin);
                       }
                     });
        }
      }
    }
  }

  const VectorAxis vector_axis_;
  const View& source_;
  const bool downward_;
  const TapOrder& order_;
  const bool prefetch_;
};

// What the strips of one bundle share.
template <class R>
struct BundleState {
  Bundle<R> bundle;
  Vec<R> bias;  // in a backward pass, its gradient
  Vec<R> weights[9 * TapOrder::kMostGridsInPlane], weight_sums[9 * TapOrder::kMostGridsInPlane];
  AffineSums<R> affine;
};

template <class R>
class BundleStates {
 public:
  BundleStates(VectorAxis vector_axis, const TapOrder& order,
               const DepthwiseParameters<R>& parameters)
      : vector_axis_(vector_axis), order_(order), parameters_(parameters) {}

  bool hold(Range channels) const {
    return channels.begin == held_.begin && channels.end == held_.end;
  }

  void prepare(Range channels) {
    held_ = channels;
    count_ = 0;
    states_ = scratch_.reserve<BundleState<R>>(
        ceil_div(channels.size(), vector_axis_ == VectorAxis::kChannels ? kLanes<R> : 1));
    for_each_bundle<R>(vector_axis_, channels, [&](const Bundle<R>& bundle) {
      BundleState<R>& state = states_[count_++];
      state.bundle = bundle;
      for (int k = 0; k < order_.count; ++k) {
        const int tap = order_.index[k];
        state.weights[k] = bundle.pick(
            tap < 0 ? nullptr : parameters_.weights.data() + tap * parameters_.weights.pitch());
        state.weight_sums[k] = Vec<R>{};
      }
      state.bias = bundle.pick(parameters_.bias.data());
      state.affine = parameters_.affine_of(bundle);
    });
  }

  BundleState<R>* begin() const { return states_; }
  BundleState<R>* end() const { return states_ + count_; }

 private:
  const VectorAxis vector_axis_;
  const TapOrder& order_;
  const DepthwiseParameters<R>& parameters_;
  Scratch scratch_;
  BundleState<R>* states_ = nullptr;
  Index count_ = 0;
  Range held_;
};

}  // namespace pdconv::cpu
