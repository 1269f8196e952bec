// The depthwise stencil's forward pass.

#include "cpu/base/prefetch.h"
#include "cpu/base/tile_access.h"
#include "cpu/depthwise/directions.h"
#include "cpu/depthwise/filter_box.h"
#include "cpu/depthwise/parameters.h"
#include "cpu/depthwise/untiled.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

// Calls `body` with the part of the box in the rows and columns of `interior`, and with those
// around it.
template <class Body>
void for_each_piece(const Box& box, const Box& interior, Body&& body) {
  const Range rows = overlap(box.rows, interior.rows);
  const Range columns = overlap(box.columns, interior.columns);
  if (rows.empty() || columns.size() < tuning::kLeastInteriorShare * box.columns.size())
    return body(box);
  const auto visit = [&](Range piece_rows, Range piece_columns) {
    const Box piece{box.n, box.channels, box.frames, piece_rows, piece_columns};
    if (!piece.empty()) body(piece);
  };
  visit({box.rows.begin, rows.begin}, box.columns);
  visit(rows, columns);
  visit(rows, {box.columns.begin, columns.begin});
  visit(rows, {columns.end, box.columns.end});
  visit({rows.end, box.rows.end}, box.columns);
}

// The order of the taps that output frame t does not spend on frames of zeros, if there are any.
TapOrder order_in_frame(Stencil stencil, const View& x, Index t, bool downward) {
  bool any = false;
  for (int k = 0; k < stencil.count; ++k) {
    stencil.readers[k] =
        stencil.replicate_time || Range{0, x.size[kTime]}.contains(t + stencil.taps[k].t);
    any |= stencil.readers[k];
  }
  return {stencil, any ? 0 : -1, 1, downward};
}

template <class R>
Path forward(int threads, const Stencil& stencil, const View& x, const View& weight,
             const View& bias, const View& out) {
  const VectorAxis vector_axis = vector_axis_for<R>(x, stencil);
  const DepthwiseParameters<R> parameters(weight, false, bias, {});
  const Reach reach(stencil);
  const Tiling tiling = output_tiling<R>(threads, stencil, x, vector_axis, 1);
  const bool downward = slides_down(x, vector_axis, stencil);
  const TapOrder order(stencil, -1, 1, downward);
  // A clip's first and last frames can leave whole grids out.
  const Index last = out.size[kTime] - 1;
  std::vector<TapOrder> ends;
  if (order.grids == TapOrder::kMostGrids) {
    ends = {order_in_frame(stencil, x, 0, downward), order_in_frame(stencil, x, last, downward)};
  }
  const Index sy = stencil.stride_y;
  const Index sx = stencil.stride_x;
  const Box interior = divided({0,
                                {},
                                {},
                                {-reach.low.y, x.size[kRow] - reach.high.y},
                                {-reach.low.x, x.size[kColumn] - reach.high.x}},
                               sy, sx);
  parallel_claims(tiling.parts(), tiling.size(), [&](auto&& take) {
    TileAccess<R> input(x, vector_axis);
    TileAccess<R> output(out, vector_axis);
    Prefetcher prefetcher(x);
    for (Index item; take(item);) {
      const Box box = tiling[item];
      const Box next = tiling[item + 1];
      prefetcher.plan({{x, reach.around(next, sy, sx)}, {out, next}});
      const Tile<R> result = output.open(box);
      const auto filter_piece = [&](const Box& piece) {
        const Tile<R> in = input.read(reach.around(piece, sy, sx), parameters.prologue(stencil));
        for_each_bundle<R>(vector_axis, box.channels, [&](const Bundle<R>& bundle) {
          const auto filter_frames = [&](const TapOrder& own, Range frames) {
            Box part = piece;
            part.frames = overlap(piece.frames, frames);
            if (part.empty()) return;
            const Taps<R> taps(stencil, own, in, bundle, parameters.weights);
            filter_box(stencil, bundle, taps, in, bundle.pick(parameters.bias.data()), false,
                       result, part);
          };
          if (ends.empty()) return filter_frames(order, piece.frames);
          filter_frames(ends[0], {0, 1});
          filter_frames(order, {1, last});
          filter_frames(ends[1], {std::max<Index>(last, 1), last + 1});
        });
      };
      // With a stride, copying all the inputs would cost more than filtering them.
      const bool by_pieces =
          input.uncopied() && vector_axis == VectorAxis::kChannels && is_strided(stencil);
      by_pieces ? for_each_piece(box, interior, filter_piece) : filter_piece(box);
      output.close();
    }
  });
  return tiled_path(vector_axis);
}

}  // namespace

Path depthwise_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                       const View& bias, const View& out) {
  if (const Path path = try_untiled_forward(threads, stencil, x, weight, bias, out)) return path;
  return with_real_type(x.dtype, [&](auto real) {
    return forward<decltype(real)>(threads, stencil, x, weight, bias, out);
  });
}

}  // namespace pdconv::cpu
