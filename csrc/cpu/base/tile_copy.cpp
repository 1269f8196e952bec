#include "cpu/base/tile_copy.h"

#include <limits>

#include "cpu/base/copy.h"
#include "cpu/base/lane_masks.h"

namespace pdconv::cpu {
namespace {

template <class R>
void zero(R* target, Index count) {
  constexpr int L = kLanes<R>;
  for (; count >= L; count -= L, target += L) store(target, Vec<R>{});
  if (count > 0) store(target, Vec<R>{}, static_cast<int>(count));
}

// The rows and columns of one frame, in a tensor and in a tile.
template <class T, class R>
struct FramePair {
  T* tensor;
  Index channel_stride, row_stride, column_stride;
  R* tile;
  Index row, pixel;
  Index channels, rows, columns;
};

// Planar memory against a tile along channels, a square of lanes at a time. A square may span rows.
template <bool Load, class T, class R>
void move_transposed(const FramePair<T, R>& p) {
  constexpr int L = kLanes<R>;
  const bool joined = p.columns == 1 ? p.row_stride == 1 : p.row_stride == p.columns;
  const Index runs = joined ? 1 : p.rows;
  const Index length = joined ? p.rows * p.columns : p.columns;
  const Index channel_stride = p.channel_stride;
  const Index columns = p.columns;
  const Index pixel = p.pixel;
  const Index wrap = p.row - columns * pixel;
  for (Index c = 0; c < p.channels; c += L) {
    const int channels = static_cast<int>(std::min<Index>(L, p.channels - c));
    for (Index run = 0; run < runs; ++run) {
      T* tensor = p.tensor + c * channel_stride + run * p.row_stride;
      Index place = c + run * p.row;
      Index column = 0;
      for (Index i = 0; i < length; i += L) {
        const int count = static_cast<int>(std::min<Index>(L, length - i));
        Vec<R> square[L];
        if constexpr (Load) {
          PDCONV_UNROLL
          for (int j = 0; j < L; ++j) {
            square[j] = j < channels ? load(tensor + j * channel_stride + i, count) : Vec<R>{};
          }
          transpose<R>(square);
        }
        PDCONV_UNROLL
        for (int j = 0; j < L; ++j) {
          if (j < count) {
            Load ? store(p.tile + place, square[j]) : void(square[j] = load(p.tile + place));
            place += pixel;
            if (++column == columns) {
              column = 0;
              place += wrap;
            }
          } else if (!Load) {
            square[j] = Vec<R>{};
          }
        }
        if constexpr (!Load) {
          transpose<R>(square);
          PDCONV_UNROLL
          for (int j = 0; j < L; ++j) {
            if (j < channels) store(tensor + j * channel_stride + i, square[j], count);
          }
        }
      }
    }
  }
}

// Calls `body(the tensor's row, the tile's)`.
template <class T, class R, class Body>
PDCONV_INLINE void for_each_row(const FramePair<T, R>& p, Body&& body) {
  for (Index y = 0; y < p.rows; ++y) body(p.tensor + y * p.row_stride, p.tile + y * p.row);
}

template <bool Load, class T, class R>
void move_rows(FramePair<T, R> p, Index tile_channel) {
  if (p.row_stride == p.columns * p.column_stride && p.row == p.columns * p.pixel) {
    p.columns *= std::exchange(p.rows, 1);
  }
  for_each_row(p, [&](T* tensor, R* tile) {
    const Block<T> stored{tensor, p.column_stride, p.channel_stride};
    const Block<R> cached{tile, p.pixel, tile_channel};
    Load ? copy_block(stored, cached, p.columns, p.channels)
         : copy_block(cached, stored, p.columns, p.channels);
  });
}

// For a tile along channels. A load also writes zeros up to a whole vector after each pixel.
template <bool Load, class T, class R>
void move(const FramePair<T, R> p) {
  const bool planar = p.column_stride == 1 || (p.columns == 1 && p.row_stride == 1);
  if (p.channel_stride == 1 || p.channels == 1) {
    const bool gapless = p.pixel == p.channels && p.column_stride == p.pixel;
    const Index runs = gapless ? 1 : p.columns;
    const Index length = p.channels * (gapless ? p.columns : 1);
    for_each_row(p, [&](T* tensor, R* tile) PDCONV_INLINE_LAMBDA {
      Load ? copy_runs<true>(tensor, p.column_stride, tile, p.pixel, runs, length)
           : copy_runs<false>(tile, p.pixel, tensor, p.column_stride, runs, length);
    });
  } else if (planar && (p.pixel != p.channels || p.pixel > tuning::kMostShuffledChannels)) {
    move_transposed<Load>(p);
  } else if (Load && p.channel_stride == 0) {
    // The gradient of a sum is one value, expanded.
    for_each_row(p, [&](T* tensor, R* tile) {
      for (Index x = 0; x < p.columns; ++x, tensor += p.column_stride, tile += p.pixel) {
        for (Index c = 0; c < p.channels; c += kLanes<R>) {
          const int count = static_cast<int>(std::min<Index>(kLanes<R>, p.channels - c));
          store(tile + c, first_lanes<R>(count) ? splat(load_scalar(tensor)) : Vec<R>{});
        }
      }
    });
  } else {
    const Index last = (p.channels - 1) / kLanes<R> * kLanes<R>;
    for_each_row(p, [&](T*, R* tile) {
      for (Index x = 0; Load && p.pixel > p.channels && x < p.columns; ++x)
        store(tile + x * p.pixel + last, Vec<R>{});
    });
    move_rows<Load>(p, 1);
  }
}

// Moves the rows and columns of `box` between frame `t` of the tile and frame `source` of the view.
template <bool Load, class R>
void move_frame(const View& view, const Tile<R>& tile, const Box& box, Index t, Index source) {
  with_storage_type<R>(view.dtype, [&](auto element) {
    using T = decltype(element);
    const Index y = box.rows.begin;
    const Index x = box.columns.begin;
    const FramePair<T, R> pair{view.at<T>(box.n, box.channels.begin, source, y, x),
                               view.stride[kChannel],
                               view.stride[kRow],
                               view.stride[kColumn],
                               tile.at(t, y, x),
                               tile.row,
                               tile.pixel,
                               box.channels.size(),
                               box.rows.size(),
                               box.columns.size()};
    tile.vector_axis == VectorAxis::kColumns ? move_rows<Load>(pair, tile.channel)
                                             : move<Load>(pair);
  });
}

// Loads interleaved pixels into padded ones, and applies the prologue on the way.
template <class R>
void load_changed(const View& view, const Tile<R>& tile, const Box& box, Index t, Index source,
                  const Prologue<R>& prologue) {
  constexpr int L = kLanes<R>;
  const Index first = box.channels.begin;
  const Index whole = (box.channels.size() - 1) / L * L;
  const LaneMask<R> last{0, static_cast<int>(box.channels.size() - whole)};
  const R* const scale = prologue.scale ? prologue.scale + first : nullptr;
  const R* const shift = prologue.scale ? prologue.shift + first : nullptr;
  const Vec<R> last_scale = scale ? load(scale + whole) : splat(R{1});
  const Vec<R> last_shift = scale ? load(shift + whole) : -Vec<R>{};
  const Vec<R> floor = splat(prologue.relu ? R{0} : -std::numeric_limits<R>::infinity());
  const auto floored = [&](Vec<R> v) PDCONV_INLINE_LAMBDA { return floor > v ? floor : v; };
  const Index from_step = view.stride[kColumn];
  const Index to_step = tile.pixel;
  with_storage_type<R>(view.dtype, [&](auto element) PDCONV_INLINE_LAMBDA {
    using T = decltype(element);
    for (Index y = box.rows.begin; y < box.rows.end; ++y) {
      const T* from = view.at<T>(box.n, first, source, y, box.columns.begin);
      R* to = tile.at(t, y, box.columns.begin);
      for (Index left = box.columns.size(); left > 0; --left, from += from_step, to += to_step) {
        for (Index c = 0; c < whole; c += L) {
          const Vec<R> value = load(from + c);
          store(to + c, floored(scale ? value * load(scale + c) + load(shift + c) : value));
        }
        store(to + whole, floored(load(from + whole, last) * last_scale + last_shift));
      }
    }
  });
}

template <class R, class Change>
PDCONV_INLINE void change_frame(const Tile<R>& tile, const Box& box, Index t, Change&& change) {
  constexpr int L = kLanes<R>;
  const Index channels = box.channels.size();
  const Index columns = box.columns.size();
  const Index pixel = tile.pixel;
  for (Index y = box.rows.begin; y < box.rows.end; ++y) {
    R* values = tile.at(t, y, box.columns.begin);
    if (pixel < L) {
      for (Index i = 0; i < columns * pixel; i += L) {
        const int count = static_cast<int>(std::min<Index>(L, columns * pixel - i));
        store(values + i, change(load(values + i), Index{-1}), count);
      }
      continue;
    }
    for (Index x = 0; x < columns; ++x, values += pixel) {
      for (Index c = 0; c < channels; c += L) store(values + c, change(load(values + c), c));
    }
  }
}

template <class R>
void apply_prologue(const Tile<R>& tile, const Box& box, Index t, const Prologue<R>& prologue) {
  if (prologue.scale) {
    const R* scale = prologue.scale + box.channels.begin;
    const R* shift = prologue.shift + box.channels.begin;
    change_frame(tile, box, t, [=](Vec<R> v, Index c) {
      return c < 0 ? v * *scale + *shift : v * load(scale + c) + load(shift + c);
    });
  }
  if (prologue.relu) change_frame(tile, box, t, [](Vec<R> v, Index) { return relu(v); });
}

// Zeroes frame `t` but for the rows and columns of `inside`.
template <class R>
void clear_around(const Tile<R>& tile, const Box& inside, Index t) {
  const Box& box = tile.box;
  const Index left = (inside.columns.begin - box.columns.begin) * tile.pixel;
  const Index right = left + inside.columns.size() * tile.pixel;
  R* row = tile.at(t, box.rows.begin, box.columns.begin);
  for (Index y = box.rows.begin; y < box.rows.end; ++y, row += tile.row) {
    if (inside.rows.contains(y)) {
      zero(row, left);
      zero(row + right, tile.row - right);
    } else {
      zero(row, tile.row);
    }
  }
}

}  // namespace

template <class R>
void load_tile(const View& view, const Tile<R>& tile, const Prologue<R>& prologue) {
  const Box& box = tile.box;
  const Box inside = box.within(view);
  const Index length = view.size[kTime];
  const bool planar = tile.vector_axis == VectorAxis::kColumns;
  const Index planes = planar ? box.channels.size() : 1;
  // Short rows are quicker to clear whole than to find the ends of.
  const bool cleared = planar && tile.row <= tuning::kMostClearedRowVectors * kLanes<R>;
  if (cleared) clear_tile(tile);
  const bool bordered = !cleared && (planar || inside.pixels() != box.pixels());
  // Values are changed while they are still in the first cache.
  const bool changes = prologue.scale || prologue.relu;
  const Index band = changes && !planar
                         ? 1 + tuning::kPrologueBandValues / std::max<Index>(tile.row, 1)
                         : box.rows.size();
  const auto plane = [&](Index i) { return planar ? tile.plane(box.channels.begin + i) : tile; };
  for (Index t = box.frames.begin; t < box.frames.end; ++t) {
    const Index source = prologue.replicate_time ? std::clamp<Index>(t, 0, length - 1) : t;
    const bool outside =
        source < 0 || source >= length || inside.rows.empty() || inside.columns.empty();
    for (Index i = 0; bordered && i < planes; ++i)
      clear_around(plane(i), outside ? Box{} : inside, t);
    if (outside) continue;
    if (changes && !planar && view.stride[kChannel] == 1 && tile.pixel >= kLanes<R>) {
      load_changed(view, tile, inside, t, source, prologue);
      continue;
    }
    for (Index y = inside.rows.begin; y < inside.rows.end; y += band) {
      Box part = inside;
      part.rows = overlap(inside.rows, {y, y + band});
      move_frame<true>(view, tile, part, t, source);
      for (Index i = 0; changes && i < planes; ++i) {
        apply_prologue(plane(i), part.with_channels(plane(i).box.channels), t, prologue);
      }
    }
  }
}

template <class R>
void load_inside(const View& view, const Tile<R>& tile) {
  const Box inside = tile.box.within(view);
  if (inside.empty()) return;
  for (Index t = inside.frames.begin; t < inside.frames.end; ++t) {
    move_frame<true>(view, tile, inside, t, t);
  }
}

template <class R>
void store_tile(const View& view, const Tile<R>& tile, const Box& box) {
  for (Index t = box.frames.begin; t < box.frames.end; ++t)
    move_frame<false>(view, tile, box, t, t);
}

template <class R>
void clear_tile(const Tile<R>& tile) {
  const bool planar = tile.vector_axis == VectorAxis::kColumns;
  zero(tile.data,
       planar ? tile.channel * tile.box.channels.size() : tile.frame * tile.box.frames.size());
}

#define PDCONV_INSTANTIATE(R)                                               \
  template void load_tile(const View&, const Tile<R>&, const Prologue<R>&); \
  template void load_inside(const View&, const Tile<R>&);                   \
  template void store_tile(const View&, const Tile<R>&, const Box&);        \
  template void clear_tile(const Tile<R>&);
PDCONV_INSTANTIATE(float)
PDCONV_INSTANTIATE(double)

}  // namespace pdconv::cpu
