#include "cpu/dense/cells.h"

#include "cpu/dense/cell_transforms.h"

namespace pdconv::cpu {
namespace {

// How many of a cell's outputs, `step` apart, lie in the box.
int count_inside(const Cell& cell, const Box& box, const Tap& step, int side) {
  const Index room = step.t   ? box.frames.end - cell.t
                     : step.y ? box.rows.end - cell.y
                              : box.columns.end - cell.x;
  const int length = step.t + step.y + step.x;
  return room >= side * length ? side : static_cast<int>(ceil_div(room, length));
}

// A cell's pixels in a tile, which may be absent.
template <class R>
struct Pixels {
  R* first;
  Index down, right;

  Pixels(const Square& square, const Tile<R>& tile, const Cell& cell)
      : first(tile ? tile.at(cell.t, cell.y, cell.x) : nullptr),
        down(tile.offset(square.down)),
        right(tile.offset(square.right)) {}

  PDCONV_INLINE R* at(int row, int column) const { return first + row * down + column * right; }
};

// One vector of each of N x N planes.
template <int N, class R>
PDCONV_INLINE auto reader(const R* first, Index plane) {
  return [=](int i, int j) PDCONV_INLINE_LAMBDA { return load(first + (i * N + j) * plane); };
}

template <int N, class R>
PDCONV_INLINE auto writer(R* first, Index plane) {
  return [=](int i, int j, Vec<R> v)
             PDCONV_INLINE_LAMBDA { store(first + (i * N + j) * plane, v); };
}

}  // namespace

template <class R>
void Cells<R>::transform_source(const Tile<R>& source, const Planes<R>& transformed) const {
  const Index channels = source.box.channels.size();
  const Index centre = source.offset(square.centre);
  const Planes<R> planes = transformed;
  with_transforms<R>(square.side, [&](auto transforms) {
    using T = decltype(transforms);
    R* target = planes.data;
    for (const Cell& cell : firsts) {
      const Pixels<R> pixels(square, source, cell);
      for (Index c = 0; c < channels; c += kLanes<R>) {
        along_both<T::kPoints, T::kPoints, T::source>(
            [&](int i, int j)
                PDCONV_INLINE_LAMBDA { return load(pixels.at(i - 1, j - 1) + centre + c); },
            writer<T::kPoints>(target + c, planes.plane));
      }
      target += planes.pitch;
    }
  });
}

template <class R>
bool Cells<R>::write_results(const Planes<R>& products, Range channels,
                             const Epilogue<R>& epilogue) const {
  const Planes<R> planes = products;
  const R* const biases = epilogue.bias;
  const bool rectify = epilogue.relu;
  return with_transforms<R>(square.side, [&](auto transforms) {
    using T = decltype(transforms);
    constexpr int kSide = T::kSide;
    const R* source = planes.data - channels.begin;
    Vec<R> zeros = {};
    for (const Cell& cell : firsts) {
      const int rows = count_inside(cell, box, square.down, kSide);
      const int columns = count_inside(cell, box, square.right, kSide);
      const Pixels<R> out(square, epilogue.out, cell);
      const Pixels<R> addend(square, epilogue.addend, cell);
      const Pixels<R> gate(square, epilogue.gate, cell);
      const auto write = [&](auto plain) PDCONV_INLINE_LAMBDA {
        for (Index c = channels.begin; c < channels.end; c += kLanes<R>) {
          const int lanes = static_cast<int>(std::min<Index>(kLanes<R>, channels.end - c));
          const Vec<R> bias = biases ? load(biases + c) : Vec<R>{};
          Vec<R> corners = {};  // which between them depend on every product
          along_both<T::kPoints, kSide, T::result>(
              reader<T::kPoints>(source + c, planes.plane),
              [&](int i, int j, Vec<R> value) PDCONV_INLINE_LAMBDA {
                if (i % (kSide - 1) == 0 && j % (kSide - 1) == 0) corners += value;
                value += bias;
                if constexpr (!plain) {
                  if (i >= rows || j >= columns) return;
                  if (rectify) value = relu(value);
                  if (addend.first) value += load(addend.at(i, j) + c, lanes);
                  if (gate.first) value = relu_gradient(value, load(gate.at(i, j) + c, lanes));
                }
                store(out.at(i, j) + c, value, lanes);
              });
          zeros += first_lanes<R>(lanes) ? corners - corners : Vec<R>{};
        }
      };
      const bool whole = rows == kSide && columns == kSide;
      whole && !rectify && !addend.first && !gate.first ? write(std::true_type{})
                                                        : write(std::false_type{});
      source += planes.pitch;
    }
    return sum_lanes<R>(zeros) == 0;
  });
}

template <class R>
void Cells<R>::spread(const Tile<R>& partner, const Planes<R>& transformed) const {
  const Index channels = partner.box.channels.size();
  const Planes<R> planes = transformed;
  with_transforms<R>(square.side, [&](auto transforms) {
    using T = decltype(transforms);
    R* target = planes.data;
    for (const Cell& cell : firsts) {
      const int rows = count_inside(cell, box, square.down, T::kSide);
      const int columns = count_inside(cell, box, square.right, T::kSide);
      const Pixels<R> pixels(square, partner, cell);
      for (Index c = 0; c < channels; c += kLanes<R>) {
        const int lanes = static_cast<int>(std::min<Index>(kLanes<R>, channels - c));
        along_both<T::kSide, T::kPoints, T::result_adjoint>(
            [&](int i, int j) PDCONV_INLINE_LAMBDA {
              return i < rows && j < columns ? load(pixels.at(i, j) + c, lanes) : Vec<R>{};
            },
            writer<T::kPoints>(target + c, planes.plane));
      }
      target += planes.pitch;
    }
  });
}

template <class R>
void transform_weights(const Square& square, const Matrices<R>& weights,
                       const Matrices<R>& transformed, int threads) {
  const Index size = weights.matrix_size();
  const Index vectors = weights.rows() * weights.pitch() / kLanes<R>;
  const int parts = useful_threads(threads, 2.5 * square.points() * vectors);
  parallel_parts(parts, vectors, [&](int, Index begin, Index end) {
    with_transforms<R>(square.side, [&](auto transforms) {
      using T = decltype(transforms);
      for (Index v = begin * kLanes<R>; v < end * kLanes<R>; v += kLanes<R>) {
        along_both<3, T::kPoints, T::weights>(
            [&](int i, int j) PDCONV_INLINE_LAMBDA {
              const int k = square.index[3 * i + j];
              return k < 0 ? Vec<R>{} : load(weights.data() + k * size + v);
            },
            writer<T::kPoints>(transformed.data() + v, size));
      }
    });
  });
}

template <class R>
void add_to_taps(const Square& square, const Matrices<R>& transformed, const Matrices<R>& sums) {
  const Index size = sums.matrix_size();
  with_transforms<R>(square.side, [&](auto transforms) {
    using T = decltype(transforms);
    for (Index v = 0; v < sums.rows() * sums.pitch(); v += kLanes<R>) {
      along_both<T::kPoints, 3, T::weights_adjoint>(
          reader<T::kPoints>(transformed.data() + v, size),
          [&](int i, int j, Vec<R> value) PDCONV_INLINE_LAMBDA {
            const int k = square.index[3 * i + j];
            if (k >= 0) store(sums.data() + k * size + v, load(sums.data() + k * size + v) + value);
          });
    }
  });
}

#define PDCONV_INSTANTIATE(R)                                                                  \
  template struct Cells<R>;                                                                    \
  template void transform_weights(const Square&, const Matrices<R>&, const Matrices<R>&, int); \
  template void add_to_taps(const Square&, const Matrices<R>&, const Matrices<R>&);
PDCONV_INSTANTIATE(float)
PDCONV_INSTANTIATE(double)

}  // namespace pdconv::cpu
