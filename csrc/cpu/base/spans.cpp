#include "cpu/base/spans.h"

#include <algorithm>

namespace pdconv::cpu {
namespace {

// Calls `copy(in the tensor, in the block, pixels)` for each evenly spaced run of the span.
template <class R, class Copy>
void for_each_run(const View& tensor, const PixelSpan& span, const Block<R>& block, Copy copy) {
  const Index width = tensor.size[kColumn];
  const Index step = tensor.stride[width == 1 ? kRow : kColumn];
  const bool rows_join = tensor.stride[kRow] == width * step;
  with_storage_type<R>(tensor.dtype, [&](auto element) {
    using T = decltype(element);
    for (Index done = 0; done < span.pixels;) {
      const Index y = (span.first_pixel + done) / width;
      const Index x = (span.first_pixel + done) % width;
      const Index run = rows_join ? span.pixels : std::min(span.pixels - done, width - x);
      T* start = tensor.at<T>(span.image, span.first_channel, 0, y, x);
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
void read_span(const View& tensor, const PixelSpan& span, const Block<R>& block) {
  for_each_run(tensor, span, block, [&](auto stored, auto scratch, Index pixels) {
    copy_block(stored, scratch, pixels, span.channels);
  });
}

template <class R>
void write_span(const View& tensor, const PixelSpan& span, const Block<R>& block) {
  for_each_run(tensor, span, block, [&](auto stored, auto scratch, Index pixels) {
    copy_block(scratch, stored, pixels, span.channels);
  });
}

template void read_span(const View&, const PixelSpan&, const Block<float>&);
template void read_span(const View&, const PixelSpan&, const Block<double>&);
template void write_span(const View&, const PixelSpan&, const Block<float>&);
template void write_span(const View&, const PixelSpan&, const Block<double>&);

}  // namespace pdconv::cpu
