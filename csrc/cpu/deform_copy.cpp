#include "deform_copy.h"

#include <algorithm>

namespace pdconv::cpu {
namespace {

// Calls `copy(in the tensor, in the block, pixels)` for each evenly spaced run of the patch.
template <class R, class Copy>
void for_each_run(const View& tensor, const Patch& patch, const Block<R>& block, Copy copy) {
  const Index width = tensor.size[kColumn];
  const Index step = tensor.stride[width == 1 ? kRow : kColumn];
  const bool rows_join = tensor.stride[kRow] == width * step;
  with_storage_type<R>(tensor.dtype, [&](auto element) {
    using T = decltype(element);
    for (Index done = 0; done < patch.pixels;) {
      const Index y = (patch.first_pixel + done) / width;
      const Index x = (patch.first_pixel + done) % width;
      const Index run = rows_join ? patch.pixels : std::min(patch.pixels - done, width - x);
      T* start = tensor.at<T>(patch.image, patch.first_channel, 0, y, x);
      copy(Block<T>{start, step, tensor.stride[kChannel]},
           Block<R>{block.data + done * block.pixel_stride, block.pixel_stride,
                    block.channel_stride},
           run);
      done += run;
    }
  });
}

}  // namespace

template <class R>
void read_patch(const View& tensor, const Patch& patch, const Block<R>& block) {
  for_each_run(tensor, patch, block, [&](auto stored, auto scratch, Index pixels) {
    copy_block(stored, scratch, pixels, patch.channels);
  });
}

template <class R>
void write_patch(const View& tensor, const Patch& patch, const Block<R>& block) {
  for_each_run(tensor, patch, block, [&](auto stored, auto scratch, Index pixels) {
    copy_block(scratch, stored, pixels, patch.channels);
  });
}

template void read_patch(const View&, const Patch&, const Block<float>&);
template void read_patch(const View&, const Patch&, const Block<double>&);
template void write_patch(const View&, const Patch&, const Block<float>&);
template void write_patch(const View&, const Patch&, const Block<double>&);

}  // namespace pdconv::cpu
