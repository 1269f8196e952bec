// Tiles: boxes of a tensor, copied into cache with their borders, in the type that sums use.
// Layouts, strides, dtypes and borders end here, so the arithmetic is written for one case.
#pragma once

#include "gemm.h"
#include "parallel.h"
#include "simd.h"
#include "tiling.h"

namespace pdconv::cpu {

// What a vector's lanes run along. A tile along columns holds one channel.
enum class Lanes { kChannels, kColumns };

template <class R>
struct Tile {
  R* data = nullptr;  // the box's first element; channels are adjacent
  Index frame = 0, row = 0, pixel = 0;
  Box box;

  explicit operator bool() const { return data != nullptr; }

  // In the tensor's coordinates.
  R* at(Index t, Index y, Index x) const {
    return data + (t - box.frames.begin) * frame + (y - box.rows.begin) * row +
           (x - box.columns.begin) * pixel;
  }
  R* at(const Box& part) const {
    return at(part.frames.begin, part.rows.begin, part.columns.begin);
  }
  Tile part(const Box& inner) const { return {at(inner), frame, row, pixel, inner}; }
  // For products, which take a start of their own: the same memory in longer steps.
  Tile stepping(Index rows, Index columns) const {
    return {data, frame, row * rows, pixel * columns, box};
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
    // The slack lets a row's last vector overhang.
    const Index columns = box.columns.size();
    const Index row = pixel == 1 ? round_up(columns, kLanes<R>) + kLanes<R> : columns * pixel;
    const Index frame = row * box.rows.size();
    return {reserve<R>(frame * box.frames.size()), frame, row, pixel, box};
  }

  template <class R>
  Tile<R> tile(const Box& box, Lanes lanes = Lanes::kChannels) {
    return tile<R>(box, lanes == Lanes::kColumns ? 1 : pitch_for<R>(box.channels.size()));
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

// The pixels of `tile` at multiples of the strides, as a tile in coordinates divided by them.
template <class R>
Tile<R> every_nth(const Tile<R>& tile, Index stride_y, Index stride_x) {
  const Box box = divided(tile.box, stride_y, stride_x);
  if (box.empty()) return {tile.data, 0, 0, 0, box};
  return {tile.at(box.frames.begin, box.rows.begin * stride_y, box.columns.begin * stride_x),
          tile.frame, tile.row * stride_y, tile.pixel * stride_x, box};
}

// A box inside a tensor: its own memory where that can serve as a tile, and a copy otherwise.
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
    if (!view_) return tile_ = {};
    if (!direct_) return tile_ = scratch_.tile<R>(box, lanes_);
    R* data =
        view_.at<R>(box.n, box.channels.begin, box.frames.begin, box.rows.begin, box.columns.begin);
    const Index pixel = lanes_ == Lanes::kColumns ? 1 : view_.stride[kColumn];
    return tile_ = {data, view_.stride[kTime], view_.stride[kRow], pixel, box};
  }

  Tile<R> read(const Box& box) {
    if (open(box) && !direct_) load_tile(view_, tile_);
    return tile_;
  }

  // Completes the writes to the tile that `open` gave.
  void close() {
    if (tile_ && !direct_) store_tile(view_, tile_, tile_.box);
  }

 private:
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
