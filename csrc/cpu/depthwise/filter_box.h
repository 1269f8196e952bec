// A depthwise stencil's outputs from a tile, with any stride.
#pragma once

#include "cpu/base/copy.h"
#include "cpu/base/filter/tap_loops.h"
#include "cpu/base/vector_axis.h"

namespace pdconv::cpu {

template <class R>
Tiling output_tiling(int threads, const Stencil& stencil, const View& x, VectorAxis vector_axis,
                     int branches) {
  const View out = output_shape(stencil, x);
  const Index buffers = 1 + Index{stencil.stride_y} * stencil.stride_x;
  const double cycles = elements(out) * (branches * stencil.count + 8) / kLanes<R>;
  return {out, channelwise_shape<R>(x, vector_axis, Reach(stencil).halo(), buffers), threads,
          cycles};
}

// One bundle's outputs in `box`, from the tile `in` that surrounds them.
template <class R>
void filter_box(const Stencil& stencil, const Bundle<R>& bundle, const Taps<R>& taps,
                const Tile<R>& in, Vec<R> bias, bool relu, const Tile<R>& out, const Box& box) {
  const Index sy = stencil.stride_y;
  const Index sx = stencil.stride_x;
  if (bundle.vector_axis == VectorAxis::kColumns && sx > 1) {
    // Neighbouring lanes cannot skip columns, so all are filtered and the unwanted ones dropped.
    Box all = bundle.narrowed(box);
    all.columns = {box.columns.begin * sx, (box.columns.end - 1) * sx + 1};
    Scratch scratch;
    const Tile<R> wide = scratch.tile<R>(all, bundle.vector_axis);
    const Tile<R> plane = out.plane(bundle.channel);
    for (Index t = box.frames.begin; t < box.frames.end; ++t) {
      const Cursor<R> source = bundle.cursor(in, t, box.rows.begin * sy, all.columns.begin, sy);
      filter(bundle.runs(all), taps, source, bias, relu, bundle.cursor(wide, t, all));
      for (Index y = box.rows.begin; y < box.rows.end; ++y) {
        copy_block<R, R>({wide.at(t, y, all.columns.begin), sx, 1},
                         {plane.at(t, y, box.columns.begin), 1, 1}, box.columns.size(), 1);
      }
    }
    return;
  }
  for (Index t = box.frames.begin; t < box.frames.end; ++t) {
    const Cursor<R> source =
        bundle.cursor(in, t, box.rows.begin * sy, box.columns.begin * sx, sy, sx);
    filter(bundle.runs(box), taps, source, bias, relu, bundle.cursor(out, t, box));
  }
}

}  // namespace pdconv::cpu
