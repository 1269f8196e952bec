// For kernels that treat each channel alone: which way their vectors run, and their tiles.
#pragma once

#include "cpu/base/buffer.h"
#include "cpu/base/tile.h"
#include "cpu/base/tiling.h"
#include "cpu/paths.h"
#include "cpu/tuning.h"

namespace pdconv::cpu {

inline bool is_planar(const View& x) {
  return x.stride[kColumn] == 1 && (x.stride[kChannel] != 1 || x.size[kChannel] == 1);
}

// Vectors run along columns if there are too few channels to fill one. They also do for a planar
// tensor with long rows and too little arithmetic, in `passes` over a tile, to pay for a
// transposition.
template <class R>
VectorAxis vector_axis_for(const View& x, const Stencil& stencil, Index passes = 1) {
  constexpr Index L = kLanes<R>;
  const Index channels = x.size[kChannel];
  const Index columns = x.size[kColumn];
  const bool planar = is_planar(x);
  const bool few_channels =
      planar ? tuning::kPlanarColumnsPerChannel * channels < std::min(columns, L)
             : channels <= std::min<Index>(tuning::kMostShuffledChannels, L / 2) &&
                   tuning::kInterleavedColumnsPerChannel * channels * stencil.stride_x <= columns;
  const bool light = planar && columns >= tuning::kLongRowVectors * L &&
                     passes * stencil.count <= tuning::kMostLightTaps && !is_strided(stencil);
  return (few_channels || light) && stencil.stride_x <= 2 ? VectorAxis::kColumns
                                                          : VectorAxis::kChannels;
}

// For a kernel that keeps `buffers` values in cache for each of a tile's elements, and
// takes up to `most_bytes` of a pixel at a time.
template <class R>
TileShape channelwise_shape(const View& x, VectorAxis vector_axis, Tap halo, Index buffers,
                            Index most_bytes = tuning::kMostChannelBytes) {
  constexpr Index L = kLanes<R>;
  constexpr Index kSize = sizeof(R);
  // One plane is contiguous however small it is cut, so it may as well fit the first-level cache.
  if (vector_axis == VectorAxis::kColumns) {
    const Index planes = is_planar(x) ? 1 : x.size[kChannel];
    return {planes, 4 * planes * buffers * kSize, halo, {1, 1, L}, true};
  }
  const bool planar = x.stride[kChannel] != 1;
  const Index most = planar ? L : most_bytes / kSize;
  const Index channels = x.size[kChannel];
  const Index chunk = round_up(ceil_div(channels, ceil_div(channels, most)), L);
  return {chunk, buffers * pitch_for<R>(chunk) * kSize, halo, {1, 1, 1}, planar};
}

inline Path tiled_path(VectorAxis vector_axis) {
  return vector_axis == VectorAxis::kColumns ? paths::kTiledColumns : paths::kTiledChannels;
}

}  // namespace pdconv::cpu
