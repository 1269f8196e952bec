// Weights, packed for the kernels.
#pragma once

#include "cpu/base/parallel.h"
#include "cpu/base/scratch.h"
#include "cpu/base/tile_copy.h"

namespace pdconv::cpu {

// A parameter as an image whose channels are the matrices' columns, and whose columns their depth.
inline View as_image_of_matrices(const View& parameter, int row_axis, int column_axis) {
  const int depth_axis = 3 - row_axis - column_axis;
  const Index* size = parameter.size;
  const Index* stride = parameter.stride;
  return {parameter.data,
          parameter.dtype,
          {1, size[column_axis], 1, size[row_axis], size[depth_axis]},
          {0, stride[column_axis], 0, stride[row_axis], stride[depth_axis]}};
}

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
      const View image = as_image_of_matrices(parameter, row_axis, column_axis);
      for_each_share(threads, [&](const Tile<R>& share) { load_inside(image, share); });
    } else {
      data_ = nullptr;
    }
  }

  void store(const View& parameter, int row_axis, int column_axis, int threads) const {
    const View image = as_image_of_matrices(parameter, row_axis, column_axis);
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

  Index depth_, rows_, columns_, pitch_;
  Scratch scratch_;
  R* data_;
};

}  // namespace pdconv::cpu
