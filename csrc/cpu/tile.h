// Tiles: boxes of a tensor, copied into cache with their borders, in the type that sums use.
// Layouts, strides, dtypes and borders end here, so the arithmetic is written for one case.
#pragma once

#include "gemm.h"
#include "parallel.h"
#include "simd.h"
#include "tiling.h"

namespace pdconv::cpu {

// What a vector's lanes run along. A tile along columns has a plane for each channel.
enum class Lanes { kChannels, kColumns };

template <class R>
struct Tile {
  R* data = nullptr;  // the box's first element
  Index frame = 0;
  Index row = 0;
  Index pixel = 0;
  Box box;
  Index channel = 1;
  Lanes lanes = Lanes::kChannels;

  explicit operator bool() const { return data != nullptr; }

  // In the tensor's coordinates.
  R* at(Index t, Index y, Index x) const {
    return data + (t - box.frames.begin) * frame + (y - box.rows.begin) * row +
           (x - box.columns.begin) * pixel;
  }
  R* at(const Box& part) const {
    return at(part.frames.begin, part.rows.begin, part.columns.begin);
  }
  Tile part(const Box& inner) const {
    return {at(inner), frame, row, pixel, inner, channel, lanes};
  }
  Tile plane(Index c) const {
    return {data + (c - box.channels.begin) * channel,
            frame,
            row,
            pixel,
            box.with_channels({c, c + 1}),
            channel,
            lanes};
  }
  // The same memory in longer steps.
  Tile stepping(Index rows, Index columns) const {
    return {data, frame, row * rows, pixel * columns, box, channel, lanes};
  }
  Index offset(const Tap& tap) const { return tap.t * frame + tap.y * row + tap.x * pixel; }

  // Whether rows of this many pixels follow each other with no gap.
  bool flat(Index columns) const { return !data || row == columns * pixel; }
};

// Memory that returns to its thread, so that the next call finds it mapped and in cache.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;

  // Uninitialised. It replaces what this scratch held.
  template <class R>
  R* reserve(Index count) {
    return static_cast<R*>(bytes(count * sizeof(R)));
  }

  template <class R>
  Tile<R> tile(const Box& box, Index pixel) {
    const Index row = box.columns.size() * pixel;
    const Index frame = row * box.rows.size();
    return {reserve<R>(frame * box.frames.size()), frame, row, pixel, box};
  }

  template <class R>
  Tile<R> planes(const Box& box, Index row) {
    const Index frame = row * box.rows.size();
    const Index plane = pitch_for<R>(frame * box.frames.size());
    return {reserve<R>(plane * box.channels.size()), frame, row, 1, box, plane, Lanes::kColumns};
  }

  template <class R>
  Tile<R> tile(const Box& box, Lanes lanes = Lanes::kChannels) {
    return lanes == Lanes::kColumns ? planes<R>(box, round_up(box.columns.size(), kLanes<R>))
                                    : tile<R>(box, pitch_for<R>(box.channels.size()));
  }

 private:
  void* bytes(Index count);

  Buffer<char> buffer_;
  Index capacity_ = 0;
};

// What happens to values inside the image as they are loaded.
template <class R>
struct Prologue {
  bool replicate_time = false;
  const R* scale = nullptr;  // by channel, readable up to a whole vector
  const R* shift = nullptr;
  bool relu = false;
};

// Fills the tile from its box of `view`. Borders and spare lanes become zeros.
template <class R>
void load_tile(const View& view, const Tile<R>& tile, const Prologue<R>& prologue = {});

// The same, but it leaves the borders as they are.
template <class R>
void load_inside(const View& view, const Tile<R>& tile);

// Writes `box`, which lies inside both the tile and the view.
template <class R>
void store_tile(const View& view, const Tile<R>& tile, const Box& box);

template <class R>
void clear_tile(const Tile<R>& tile);

// The pixels of `tile` that lie `phase` past multiples of `period`, in coordinates divided by that.
template <class R>
Tile<R> every_nth(Tile<R> tile, Tap period, Tap phase) {
  Box box = tile.box;
  box.rows = {box.rows.begin - phase.y, box.rows.end - phase.y};
  box.columns = {box.columns.begin - phase.x, box.columns.end - phase.x};
  box = divided(box, period.y, period.x);
  if (tile && !box.empty()) {
    tile.data = tile.at(box.frames.begin, box.rows.begin * period.y + phase.y,
                        box.columns.begin * period.x + phase.x);
  }
  tile.box = box;
  return tile.stepping(period.y, period.x);
}

// A box of a tensor: its own memory where that can serve as a tile, and a copy otherwise.
// Vectors must not overhang it.
template <class R>
class Window {
 public:
  explicit Window(const View& view, Lanes lanes = Lanes::kChannels) : view_(view), lanes_(lanes) {
    const Axis along = lanes == Lanes::kChannels ? kChannel : kColumn;
    const bool same_type = view.dtype == DType::kFloat32 || view.dtype == DType::kFloat64;
    direct_ = same_type && (view.stride[along] == 1 || view.size[along] == 1);
  }

  bool direct() const { return direct_; }

  // An absent tensor gives an absent tile.
  Tile<R> open(const Box& box) {
    if (!view_) return {};
    if (!direct_) return tile_ = spare(box, true);
    R* data =
        view_.at<R>(box.n, box.channels.begin, box.frames.begin, box.rows.begin, box.columns.begin);
    const bool planar = lanes_ == Lanes::kColumns;
    const Index pixel = planar ? 1 : view_.stride[kColumn];
    const Index channel = planar ? view_.stride[kChannel] : 1;
    return tile_ = {data, view_.stride[kTime], view_.stride[kRow], pixel, box, channel, lanes_};
  }

  // The box may reach past the edges.
  Tile<R> read(const Box& box, const Prologue<R>& prologue = {}) {
    const bool as_stored =
        !prologue.scale && !prologue.relu && box.within(view_).pixels() == box.pixels();
    if (!view_ || (direct_ && as_stored && !box.empty())) return open(box);
    tile_ = spare(box, !prologue.scale);
    load_tile(view_, tile_, prologue);
    return tile_;
  }

  // Completes the writes to the tile that `open` gave.
  void close() {
    if (tile_ && !direct_) store_tile(view_, tile_, tile_.box);
  }

 private:
  // Pixels narrower than a vector are copied fastest with no gaps between them.
  Tile<R> spare(const Box& box, bool may_pack) {
    const Index channels = box.channels.size();
    const bool packs = may_pack && lanes_ == Lanes::kChannels && channels < kLanes<R> &&
                       view_.stride[kColumn] == channels;
    return packs ? scratch_.tile<R>(box, channels) : scratch_.tile<R>(box, lanes_);
  }

  const View& view_;
  Lanes lanes_;
  bool direct_;
  Scratch scratch_;
  Tile<R> tile_;
};

// A parameter (rows, columns, depth) laid out as `depth` matrices with padded rows.
template <class R>
class Matrices {
 public:
  Matrices(Index depth, Index rows, Index columns)
      : depth_(depth), rows_(rows), columns_(columns), pitch_(pitch_for<R>(columns)) {
    data_ = scratch_.reserve<R>(size());
  }

  // Matrix k's element (r, c) is that of `parameter` with r along `row_axis`, c along
  // `column_axis` and k along the remaining one of its first three axes.
  Matrices(const View& parameter, int row_axis, int column_axis, int threads = 1)
      : Matrices(parameter.size[3 - row_axis - column_axis], parameter.size[row_axis],
                 parameter.size[column_axis]) {
    if (parameter) {
      const View image = as_image(parameter, row_axis, column_axis);
      for_each_share(threads, [&](const Tile<R>& share) { load_inside(image, share); });
    } else {
      data_ = nullptr;
    }
  }

  void store(const View& parameter, int row_axis, int column_axis, int threads) const {
    const View image = as_image(parameter, row_axis, column_axis);
    for_each_share(threads, [&](const Tile<R>& share) { store_tile(image, share, share.box); });
  }

  R* data() const { return data_; }
  R* row(Index r) const { return data_ ? data_ + r * pitch_ : nullptr; }
  Index rows() const { return rows_; }
  Index columns() const { return columns_; }
  Index pitch() const { return pitch_; }
  // A spare line keeps the matrices from sharing the cache's sets.
  Index matrix_size() const {
    const Index size = rows_ * pitch_;
    return size * sizeof(R) % 2048 ? size : size + kCacheLine / sizeof(R);
  }
  Index size() const { return depth_ * matrix_size(); }

 private:
  // Shares out whole vectors of rows, as tiles whose channels are the columns.
  template <class Body>
  void for_each_share(int threads, Body&& body) const {
    const Index blocks = ceil_div(rows_, kLanes<R>);
    const int parts =
        static_cast<int>(std::min<Index>(useful_threads(threads, 2.0 * size()), blocks));
    parallel_parts(parts, blocks, [&](int, Index begin, Index end) {
      const Range rows = Range{begin * kLanes<R>, end * kLanes<R>}.within(rows_);
      body(Tile<R>{row(rows.begin),
                   0,
                   pitch_,
                   matrix_size(),
                   {0, {0, columns_}, {0, 1}, rows, {0, depth_}}});
    });
  }

  View as_image(const View& parameter, int row_axis, int column_axis) const {
    const Index* stride = parameter.stride;
    return {parameter.data,
            parameter.dtype,
            {1, columns_, 1, rows_, depth_},
            {0, stride[column_axis], 0, stride[row_axis], stride[3 - row_axis - column_axis]}};
  }

  Index depth_, rows_, columns_, pitch_;
  Scratch scratch_;
  R* data_;
};

}  // namespace pdconv::cpu
