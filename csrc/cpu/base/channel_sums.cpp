#include "cpu/base/channel_sums.h"

#include "cpu/base/partial_sums.h"
#include "cpu/base/tile_access.h"
#include "cpu/base/vector_axis.h"

namespace pdconv::cpu {

void sum_channels(int threads, const View& grad, const View& sums) {
  with_real_type(grad.dtype, [&](auto real) {
    using R = decltype(real);
    const VectorAxis vector_axis = vector_axis_for<R>(grad, {});
    const Tiling tiling(grad, channelwise_shape<R>(grad, vector_axis, {}, 1), threads,
                        elements(grad) / 4);
    PartialChannelSums totals(tiling.parts(), 1, grad.size[kChannel]);
    parallel_parts(tiling.parts(), tiling.size(), [&](int part, Index begin, Index end) {
      TileAccess<R> window(grad, vector_axis);
      for (Index item = begin; item < end; ++item) {
        const Box box = tiling[item];
        add_channel_sums(vector_axis, window.read(box), box, totals.row(part, 0));
      }
    });
    totals.write(0, grad.size[kChannel], sums.at<R>());
  });
}

}  // namespace pdconv::cpu
