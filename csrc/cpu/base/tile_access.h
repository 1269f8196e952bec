// Reads and writes a tensor a tile at a time, copying only where it must.
#pragma once

#include "cpu/base/scratch.h"
#include "cpu/base/tile_copy.h"

namespace pdconv::cpu {

// A box of a tensor: its own memory where that can serve as a tile, and a copy otherwise.
// Vectors must not overhang it.
template <class R>
class TileAccess {
 public:
  explicit TileAccess(const View& view, VectorAxis vector_axis = VectorAxis::kChannels)
      : view_(view), vector_axis_(vector_axis) {
    const Axis along = vector_axis == VectorAxis::kChannels ? kChannel : kColumn;
    const bool same_type = view.dtype == DType::kFloat32 || view.dtype == DType::kFloat64;
    uncopied_ = same_type && (view.stride[along] == 1 || view.size[along] == 1);
  }

  bool uncopied() const { return uncopied_; }

  // An absent tensor gives an absent tile.
  Tile<R> open(const Box& box) {
    if (!view_) return {};
    if (!uncopied_) return tile_ = spare(box, true);
    R* data =
        view_.at<R>(box.n, box.channels.begin, box.frames.begin, box.rows.begin, box.columns.begin);
    const bool planar = vector_axis_ == VectorAxis::kColumns;
    const Index pixel = planar ? 1 : view_.stride[kColumn];
    const Index channel = planar ? view_.stride[kChannel] : 1;
    return tile_ = {data,    view_.stride[kTime], view_.stride[kRow], pixel, box,
                    channel, vector_axis_};
  }

  // The box may reach past the edges.
  Tile<R> read(const Box& box, const Prologue<R>& prologue = {}) {
    const bool as_stored =
        !prologue.scale && !prologue.relu && box.within(view_).pixels() == box.pixels();
    if (!view_ || (uncopied_ && as_stored && !box.empty())) return open(box);
    tile_ = spare(box, !prologue.scale);
    load_tile(view_, tile_, prologue);
    return tile_;
  }

  // Completes the writes to the tile that `open` gave.
  void close() {
    if (tile_ && !uncopied_) store_tile(view_, tile_, tile_.box);
  }

 private:
  // Pixels that have no gaps in the tensor are copied fastest into a tile with none.
  Tile<R> spare(const Box& box, bool may_pack) {
    const bool packs = may_pack && vector_axis_ == VectorAxis::kChannels &&
                       view_.stride[kColumn] == box.channels.size();
    return packs ? scratch_.packed_tile<R>(box) : scratch_.tile<R>(box, vector_axis_);
  }

  const View& view_;
  VectorAxis vector_axis_;
  bool uncopied_;
  Scratch scratch_;
  Tile<R> tile_;
};

}  // namespace pdconv::cpu
