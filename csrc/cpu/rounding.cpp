// Rounds each row of taps to 16 bits, keeping its sum. pdconv/ops/rounding.py has the method.

#include "cpu/base/narrow.h"
#include "cpu/base/parallel.h"
#include "cpu/base/scratch.h"
#include "cpu/base/tile_copy.h"
#include "cpu/base/tiling.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {

Path round_forward(int threads, const View& weight, float least, float factor, const View& out) {
  // As an image whose channels are the taps.
  const auto as_image = [](const View& view) {
    const Index* size = view.size;
    const Index* stride = view.stride;
    return View{view.data,
                view.dtype,
                {1, size[2], 1, size[0], size[1]},
                {0, stride[2], 0, stride[0], stride[1]}};
  };
  const View source = as_image(weight);
  const View target = as_image(out);
  const Index taps = source.size[kChannel];
  const Tiling tiling(source, {taps, 64 * taps}, threads, elements(source));
  parallel_parts(tiling.parts(), tiling.size(), [&](int, Index begin, Index end) {
    Scratch scratch;
    for (Index item = begin; item < end; ++item) {
      const Box box = tiling[item];
      const Tile<float> tile = scratch.planes<float>(box, box.columns.size());
      load_inside(source, tile);
      for (float* values = tile.data; values < tile.data + tile.frame; values += kLanes<float>)
        round_keeping_sum(values, taps, tile.channel, least, factor);
      store_tile(target, tile, box);
    }
  });
  return paths::kTiledColumns;
}

}  // namespace pdconv::cpu
