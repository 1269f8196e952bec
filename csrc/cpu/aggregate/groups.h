// A group's channels in whole vectors: its weights, and its pixels in the grid of cells.
#pragma once

#include <optional>
#include <vector>

#include "cpu/aggregate/locator.h"
#include "cpu/base/parallel.h"

namespace pdconv::cpu::aggregate {

// The vectors of channels that one walk over the samples takes.
constexpr int kSlabVectors = 4;

template <class R>
Index padded_width(const AggregateShape& shape) {
  return round_up(shape.group_channels, kLanes<R>);
}

// Calls `body(vectors, weighted)`, whose types carry the values.
template <int Vectors = kSlabVectors, class Body>
void with_slab(Index vectors, bool weighted, Body&& body) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return with_slab<Vectors - 1>(vectors, weighted, body);
  }
  constexpr std::integral_constant<int, Vectors> count;
  weighted ? body(count, std::true_type{}) : body(count, std::false_type{});
}

// Calls `body(first channel, vectors, weighted)` for each slab of a group.
template <class R, class Body>
void for_each_slab(Index width, bool weighted, Body&& body) {
  for (Index c = 0; c < width; c += kSlabVectors * kLanes<R>) {
    with_slab((width - c) / kLanes<R>, weighted, [&](auto... kind) { body(c, kind...); });
  }
}

// A parameter of (channel, row) as (group, row, channel of the group), padded with zeros.
template <class R>
class GroupRows {
 public:
  GroupRows(const AggregateShape& shape, Index rows, const View& parameter = {})
      : shape_(shape),
        rows_(rows),
        width_(padded_width<R>(shape)),
        values_(Buffer<R>::zeros(size())) {
    if (parameter) pair_with(parameter, [](R& ours, R theirs) { ours = theirs; });
  }

  Index size() const { return shape_.groups * rows_ * width_; }
  R* of(Index group) const { return &values_[group * rows_ * width_]; }

  void write(const View& parameter) const {
    pair_with(parameter, [](R ours, R& theirs) { theirs = ours; });
  }

 private:
  template <class Visit>
  void pair_with(const View& parameter, Visit visit) const {
    R* next = parameter.at<R>();
    for (Index group = 0; group < shape_.groups; ++group) {
      for (Index c = 0; c < shape_.group_channels; ++c) {
        for (Index row = 0; row < rows_; ++row) visit(of(group)[row * width_ + c], *next++);
      }
    }
  }

  const AggregateShape& shape_;
  Index rows_, width_;
  Buffer<R> values_;
};

// One group of one image, in the grid of cells.
template <class R>
struct Plane {
  R* cells;
  Index right, down;

  // The corners of sample s, at one channel.
  struct Corners {
    R* at[4];
  };
  PDCONV_INLINE Corners corners(const Samples<R>& samples, Index s) const {
    R* first = cells + samples.cell[s];
    return {{first, first + right, first + down, first + down + right}};
  }

  Plane from_channel(Index c) const { return {cells + c, right, down}; }
};

inline int threads_for(int threads, const AggregateShape& shape, int lanes) {
  const double vectors = 1.0 * shape.groups * ceil_div(shape.group_channels, lanes);
  return useful_threads(
      threads, tuning::kAggregateSampleCycles * vectors * shape.batch * shape.pixels * shape.taps);
}

// Narrow groups are not padded: a vector then reaches into the next cells.
template <class R>
Index reading_pitch(const AggregateShape& shape) {
  const Index channels = shape.group_channels;
  return 2 * channels <= kLanes<R> ? channels : pitch_for<R>(channels);
}

// Calls `move(tensor, span, block)` for some channels of row y.
template <class R, class Move>
void move_row(Move move, const AggregateShape& shape, const View& tensor, Index image,
              const Range& channels, Index y, const Plane<R>& plane) {
  move(tensor, {image, channels.begin, channels.size(), y * shape.width, shape.width},
       Block<R>{plane.cells + shape.cell(y, 0) * plane.right, plane.right, 1});
}

inline Range channels_of(const AggregateShape& shape, Index group) {
  return range_of(group * shape.group_channels, shape.group_channels);
}

// Whether there are enough planes for each thread to take whole ones.
inline bool shares_out_planes(int threads, const AggregateShape& shape) {
  const Index planes = shape.batch * shape.groups;
  return round_up(planes, threads) <= tuning::kMostAggregateImbalance * planes;
}

// In both ways to share out the work, each thread makes its own `Worker(shape, shared...)`, and
// calls its `run(image, group, tile, plane)`.
template <class Worker>
using Workers = std::vector<std::optional<Worker>>;

// Each thread copies one plane at a time into cells that stay in its cache, and runs all its tiles
// in order.
template <class R, class Worker, class... Shared>
Workers<Worker> visit_planes(int threads, const AggregateShape& shape, const View& x, Index pitch,
                             const Shared&... shared) {
  const Tiles tiles(shape);
  Workers<Worker> workers(threads);
  parallel_parts(threads, shape.batch * shape.groups, [&](int part, Index begin, Index end) {
    Worker& worker = workers[part].emplace(shape, shared...);
    const auto cells = Buffer<R>::zeros(shape.cells() * pitch);
    const Plane<R> plane{cells.data(), pitch, shape.cell_row() * pitch};
    for (Index item = begin; item < end; ++item) {
      const Index image = item / shape.groups;
      const Index group = item % shape.groups;
      for (Index y = 0; y < shape.height; ++y) {
        move_row(read_span<R>, shape, x, image, channels_of(shape, group), y, plane);
      }
      for (Index t = 0; t < tiles.count(); ++t) worker.run(image, group, tiles[t], plane);
    }
  });
  return workers;
}

// The threads copy a few images into cells together, and then share out their tiles.
template <class R, class Worker, class... Shared>
Workers<Worker> visit_tiles(int threads, const AggregateShape& shape, const View& x,
                            const Shared&... shared) {
  const Tiles tiles(shape);
  threads = std::min<Index>(threads, tiles.count() * shape.batch);
  const Index pitch = reading_pitch<R>(shape);
  const Index row_length = shape.cell_row() * pitch;
  const Index rows = shape.height + 3;
  const Index image_size = shape.groups * rows * row_length;
  const Index round = std::clamp<Index>(
      threads * tuning::kAggregateRoundBytes / (image_size * sizeof(R)), 1, shape.batch);
  const Buffer<R> cells(round * image_size);
  const auto plane = [&](Index image, Index group) {
    return Plane<R>{&cells[image * image_size + group * rows * row_length], pitch, row_length};
  };

  Workers<Worker> workers(threads);
  for (Index first = 0; first < shape.batch; first += round) {
    const Index images = std::min(round, shape.batch - first);
    parallel_parts(threads, images * rows, [&](int, Index begin, Index end) {
      for (Index item = begin; item < end; ++item) {
        const Index y = item % rows - 1;
        for (Index group = 0; group < shape.groups; ++group) {
          const Plane<R> own = plane(item / rows, group);
          // The zeros stay.
          if (first == 0) std::fill_n(own.cells + (y + 1) * row_length, row_length, R{});
          if (y < 0 || y >= shape.height) continue;
          move_row(read_span<R>, shape, x, first + item / rows, channels_of(shape, group), y, own);
        }
      }
    });
    parallel_parts(threads, images * tiles.count(), [&](int part, Index begin, Index end) {
      auto& worker = workers[part];
      if (!worker) worker.emplace(shape, shared...);
      for (Index item = begin; item < end; ++item) {
        const Index image = item / tiles.count();
        for (Index group = 0; group < shape.groups; ++group) {
          worker->run(first + image, group, tiles[item % tiles.count()], plane(image, group));
        }
      }
    });
  }
  return workers;
}

}  // namespace pdconv::cpu::aggregate
