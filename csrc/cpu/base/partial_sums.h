// Sums that each thread keeps apart. They are added in a fixed order, so results repeat.
#pragma once

#include <deque>
#include <vector>

#include "cpu/base/matrices.h"

namespace pdconv::cpu {

// Adds the `count` values at each `part(i)` to those at `part(0)`.
template <class R, class Part>
void add_parts(int threads, int parts, Index count, Part&& part) {
  R* total = part(0);
  parallel_parts(threads, ceil_div(count, kLanes<R>), [&](int, Index first, Index last) {
    const Index end = std::min(last * kLanes<R>, count);
    for (int other = 1; other < parts; ++other) {
      const R* values = part(other);
      for (Index i = first * kLanes<R>; i < end; ++i) total[i] += values[i];
    }
  });
}

// Rows of per-channel sums, a set for each part.
class PartialChannelSums {
 public:
  PartialChannelSums(int parts, Index rows, Index channels)
      : parts_(parts),
        rows_(rows),
        pitch_(round_up(channels, 16) + 16),
        values_(parts * rows * pitch_) {}

  double* row(int part, Index r) { return values_.data() + (part * rows_ + r) * pitch_; }

  // Writes the total of row r to target[channel * stride].
  template <class R>
  void write(Index r, Index channels, R* target, Index stride = 1) {
    for (Index c = 0; c < channels; ++c) {
      double total = 0;
      for (int part = 0; part < parts_; ++part) total += row(part, r)[c];
      target[c * stride] = static_cast<R>(total);
    }
  }

 private:
  int parts_;
  Index rows_, pitch_;
  std::vector<double> values_;
};

// A weight gradient for each part.
template <class R>
class PartialMatrices {
 public:
  PartialMatrices(int parts, Index depth, Index rows, Index columns) {
    for (int part = 0; part < parts; ++part) parts_.emplace_back(depth, rows, columns);
  }

  // The thread that will use a part clears it, and so has it in cache.
  const Matrices<R>& start(int part) const {
    std::fill_n(parts_[part].data(), parts_[part].size(), R{0});
    return parts_[part];
  }

  void write(const View& parameter, int row_axis, int column_axis) const {
    const Index size = parts_[0].size();
    const int parts = static_cast<int>(parts_.size());
    const bool shared = useful_threads(parts, 4.0 * (size / kLanes<R>)*(parts - 1)) > 1;
    add_parts<R>(shared ? parts : 1, parts, size, [&](int part) { return parts_[part].data(); });
    parts_[0].store(parameter, row_axis, column_axis, parts);
  }

 private:
  std::deque<Matrices<R>> parts_;
};

}  // namespace pdconv::cpu
