// Reads and writes a tensor a tile at a time, copying only where it must.
#pragma once

#include "cpu/base/scratch.h"
#include "cpu/base/tile_copy.h"

namespace pdconv::cpu {

// A box of a tensor's own memory, whose elements are neighbours along `vector_axis`.
template <class T>
Tile<T> uncopied_tile(const View& view, const Box& box, VectorAxis vector_axis) {
  T* data =
      view.at<T>(box.n, box.channels.begin, box.frames.begin, box.rows.begin, box.columns.begin);
  const bool planar = vector_axis == VectorAxis::kColumns;
  const Index pixel = planar ? 1 : view.stride[kColumn];
  const Index channel = planar ? view.stride[kChannel] : 1;
  return {data, view.stride[kTime], view.stride[kRow], pixel, box, channel, vector_axis};
}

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
    return tile_ = uncopied_tile<R>(view_, box, vector_axis_);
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

// For loops that widen and round bf16 themselves. Boxes lie inside the tensor.
template <>
class TileAccess<BFloat16> {
 public:
  explicit TileAccess(const View& view, VectorAxis vector_axis = VectorAxis::kChannels)
      : view_(view), vector_axis_(vector_axis) {}

  bool uncopied() const { return true; }
  Tile<BFloat16> open(const Box& box) const {
    return view_ ? uncopied_tile<BFloat16>(view_, box, vector_axis_) : Tile<BFloat16>{};
  }
  Tile<BFloat16> read(const Box& box) const { return open(box); }
  void close() const {}

 private:
  const View& view_;
  VectorAxis vector_axis_;
};

// Calls `body(T{})` with the type of the tiles by which to access these tensors, of which the first
// is present. That is bf16 where it saves them a copy.
template <class R, class Body>
auto with_tile_type(VectorAxis vector_axis, std::initializer_list<const View*> views, Body&& body) {
  if constexpr (std::is_same_v<R, float>) {
    const Axis along = vector_axis == VectorAxis::kChannels ? kChannel : kColumn;
    const auto suits = [&](const View* view) {
      return !*view || (view->dtype == DType::kBFloat16 && view->stride[along] == 1);
    };
    if (std::all_of(views.begin(), views.end(), suits)) return body(BFloat16{});
  }
  return body(R{});
}

}  // namespace pdconv::cpu
