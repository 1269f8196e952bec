// The 2x2 max-pool.

#include "cpu/base/parallel.h"
#include "cpu/base/pool_tiles.h"
#include "cpu/base/tile_access.h"
#include "cpu/base/vector_axis.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

template <class R>
VectorAxis pooled_axis(const View& pooled) {
  return is_planar(pooled) && pooled.size[kColumn] >= tuning::kLeastPlanarRowVectors * kLanes<R>
             ? VectorAxis::kColumns
             : vector_axis_for<R>(pooled, {});
}

template <class R>
Tiling pooled_tiling(int threads, const View& pooled, VectorAxis vector_axis) {
  return {pooled, channelwise_shape<R>(pooled, vector_axis, {}, 5), threads, elements(pooled)};
}

template <class R>
void clear_box(const View& view, const Box& box, VectorAxis vector_axis) {
  if (box.empty()) return;
  Scratch scratch;
  const Tile<R> zeros = scratch.tile<R>(box, vector_axis);
  clear_tile(zeros);
  store_tile(view, zeros, box);
}

}  // namespace

Path pool_forward(int threads, const View& x, const View& out, const View& winners) {
  return with_real_type(x.dtype, [&](auto real) {
    using R = decltype(real);
    const VectorAxis vector_axis = pooled_axis<R>(out);
    const Tiling tiling = pooled_tiling<R>(threads, out, vector_axis);
    parallel_parts(tiling.parts(), tiling.size(), [&](int, Index begin, Index end) {
      TileAccess<R> input(x, vector_axis);
      TileAccess<R> output(out, vector_axis);
      for (Index item = begin; item < end; ++item) {
        const Box box = tiling[item];
        pool_tile(input.read(unpooled(box)), output.open(box), winners);
        output.close();
      }
    });
    return tiled_path(vector_axis);
  });
}

Path pool_backward(int threads, const View& grad, const View& winners, const View& grad_x) {
  return with_real_type(grad.dtype, [&](auto real) {
    using R = decltype(real);
    const VectorAxis vector_axis = pooled_axis<R>(winners);
    const Tiling tiling = pooled_tiling<R>(threads, winners, vector_axis);
    parallel_parts(tiling.parts(), tiling.size(), [&](int, Index begin, Index end) {
      TileAccess<R> input(grad, vector_axis);
      TileAccess<R> output(grad_x, vector_axis);
      for (Index item = begin; item < end; ++item) {
        const Box box = tiling[item];
        Box below = unpooled(box);
        Box beside = below;
        unpool_tile(input.read(box), winners, output.open(below));
        output.close();
        // An odd last row or column is in no window.
        if (box.columns.end == grad.size[kColumn]) {
          beside.columns = {below.columns.end, grad_x.size[kColumn]};
          below.columns.end = beside.columns.end;
          clear_box<R>(grad_x, beside, vector_axis);
        }
        below.rows = {below.rows.end, grad_x.size[kRow]};
        if (box.rows.end == grad.size[kRow]) clear_box<R>(grad_x, below, vector_axis);
      }
    });
    return tiled_path(vector_axis);
  });
}

}  // namespace pdconv::cpu
