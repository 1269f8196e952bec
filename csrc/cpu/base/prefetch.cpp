#include "cpu/base/prefetch.h"

#include "cpu/tuning.h"

namespace pdconv::cpu {
namespace {

thread_local Prefetcher* current_prefetcher = nullptr;

}  // namespace

bool worth_prefetching(const View& view) {
  return elements(view) * element_bytes(view) >= tuning::kLeastPrefetchedBytes;
}

Prefetcher::Prefetcher(const View& input) : active_(worth_prefetching(input)) {
  if (active_) current_prefetcher = this;
}

Prefetcher::~Prefetcher() { current_prefetcher = nullptr; }

Prefetcher* Prefetcher::current() { return current_prefetcher; }

void Prefetcher::plan(std::initializer_list<Request> requests) {
  if (!active_) return;
  count_ = 0;
  stream_ = 0;
  next_ = 0;
  end_ = 0;
  Index lines = 0;
  for (const Request& request : requests) {
    const View& view = request.view;
    const Box box = request.box.within(view);
    if (!view || box.empty() || box.n >= view.size[kBatch]) continue;
    const Index size = element_bytes(view);
    const Range ranges[kAxes] = {
        {box.n, box.n + 1}, box.channels, box.frames, box.rows, box.columns};
    Stream stream = {reinterpret_cast<Index>(view.data), size, 0, {}, {}, {}};
    for (int axis = 0; axis < kAxes; ++axis)
      stream.start += ranges[axis].begin * view.stride[axis] * size;
    const bool planar = view.stride[kChannel] != 1;
    Index runs = 1;
    for (int i = 0; i < 4; ++i) {
      const int axis = planar ? kColumn - i : i == 0 ? kChannel : kAxes - i;
      const Index count = ranges[axis].size();
      const Index stride = view.stride[axis] * size;
      if (count == 1 || stride == 0) continue;
      if (stream.axes == 0 && stride == stream.bytes) {
        stream.bytes *= count;
      } else {
        stream.counts[stream.axes] = count;
        stream.strides[stream.axes++] = stride;
        runs *= count;
      }
    }
    if (stream.bytes < kCacheLine / 2) continue;
    lines += runs * (stream.bytes / kCacheLine + 1);
    streams_[count_++] = stream;
  }
  // Aim to finish a little early, as tiles differ.
  rate_ = work_ ? (lines << kRateBits) * 9 / (8 * work_) : 1 << (kRateBits - 4);
  work_ = 0;
}

bool Prefetcher::next_run() {
  if (stream_ == count_) return false;
  Stream& stream = streams_[stream_];
  next_ = stream.start & -kCacheLine;
  end_ = stream.start + stream.bytes;
  for (int axis = 0; axis < stream.axes; ++axis) {
    stream.start += stream.strides[axis];
    if (++stream.place[axis] < stream.counts[axis]) return true;
    stream.start -= stream.counts[axis] * stream.strides[axis];
    stream.place[axis] = 0;
  }
  ++stream_;
  return true;
}

}  // namespace pdconv::cpu
