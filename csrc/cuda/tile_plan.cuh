// Decides whether the tiled kernels can take a job, and cuts it into tiles.
#pragma once

#include <numeric>
#include <utility>

#include "cuda/launch.cuh"
#include "cuda/numbers.cuh"
#include "cuda/tiles.cuh"

namespace pdconv::cuda {

// Coordinates, tile numbers and the strides within an image are 32-bit; addresses are not.
constexpr Index kMaxExtent = Index{1} << 30;
constexpr int kMaxTileRows = 32;
// The arithmetic runs at every coordinate, even where a stride leaves no output.
constexpr int kMaxSparseness = 9;

// What the stencil does along one axis.
struct Sweep {
  Axis axis;
  int Tap::* offset;
  int stride, dilation, centre;
  Index inputs, outputs;
  bool idle;

  Sweep(const Job& job, Axis along, int Tap::* member, int step)
      : axis(along),
        offset(member),
        stride(step),
        inputs(job.x.size[along]),
        outputs(job.y.size[along]) {
    const Tap* taps = job.stencil.taps;
    int low = taps[0].*offset;
    int high = low;
    int spacing = 0;
    for (int k = 1; k < job.stencil.count; ++k) {
      low = std::min(low, taps[k].*offset);
      high = std::max(high, taps[k].*offset);
      spacing = std::gcd(spacing, taps[k].*offset - taps[0].*offset);
    }
    dilation = high - low <= 2 ? 1 : spacing;
    centre = low + (high - low) / dilation / 2 * dilation;
    idle = low == 0 && high == 0 && stride == 1 && inputs == outputs;
  }

  int place(const Tap& tap) const { return (tap.*offset - centre) / dilation; }
  Line input() const { return {std::max(-centre, 0), inputs, 1}; }
  Line output() const { return {std::max(centre, 0), outputs, stride}; }

  // The coordinates that hold an input or an output.
  Index extent() const {
    return std::max(input().origin + inputs, output().origin + (outputs - 1) * stride + 1);
  }
  Index extent_of_phase() const { return ceil_div(extent(), dilation); }
};

class Planner {
 public:
  Planner(const Context& context, const Job& job)
      : context_(context),
        job_(job),
        rows_(job, kRow, &Tap::y, job.stencil.stride_y),
        columns_(job, kColumn, &Tap::x, job.stencil.stride_x),
        third_(job, kTime, &Tap::t, 1) {
    if (!third_.idle) {
      if (!rows_.idle) std::swap(rows_, columns_);
      std::swap(rows_, third_);
    }
    plan_.replicate = job.stencil.replicate_time && rows_.axis == kTime;
    plan_.lanes_are_channels = channels_are_adjacent(job.x) || third_.axis != kColumn;
    plan_.interleaved = channels_are_adjacent(job.x) || third_.axis == kColumn;
    lane_axis_ = plan_.lanes_are_channels ? kChannel : kColumn;
    plane_axis_ = plan_.lanes_are_channels ? third_.axis : kChannel;
  }

  // Whether the job is one that some footprint could take.
  bool suits_tiles() const {
    const bool plain_border =
        rows_.dilation == 1 && rows_.centre == 0 && rows_.inputs == rows_.outputs;
    const double most_tiles = double(job_.x.size[kBatch]) * third_.inputs *
                              (rows_.extent() / kStrip + 2 * rows_.dilation) *
                              (columns_.extent() + columns_.dilation);
    for (const View* view : {&job_.x, &job_.y, &job_.carry, &job_.grad_x}) {
      for (const Axis axis : {kChannel, kTime, kRow, kColumn}) {
        if (view->size[axis] > 1 && view->stride[axis] * 4 > UINT32_MAX) return false;
      }
    }
    return job_.x.dtype != DType::kFloat64 && third_.idle &&
           rows_.stride * Index{columns_.stride} <= kMaxSparseness &&
           (!plan_.replicate || plain_border) &&
           std::max({rows_.extent(), columns_.extent(), job_.channels() * third_.inputs}) <
               kMaxExtent &&
           most_tiles < kMaxExtent;
  }

  // Gives each tap its slot, if the footprint has one.
  template <class Footprint>
  bool fits() {
    std::fill_n(plan_.tap, kMaxSlots, -1);
    std::fill_n(plan_.slots_read, kMaxBranches, 0);
    plan_.far_branch = -1;
    if (job_.stencil.count > Footprint::kSlots) return false;
    if (plan_.replicate && !kReplicates<Footprint::kReach>) return false;
    for (int k = 0; k < job_.stencil.count; ++k) {
      const int row = rows_.place(job_.stencil.taps[k]);
      const int column = columns_.place(job_.stencil.taps[k]);
      int slot = 0;
      while (slot < Footprint::kSlots &&
             (Footprint::row(slot) != row || Footprint::column(slot) != column)) {
        ++slot;
      }
      if (slot == Footprint::kSlots || plan_.tap[slot] >= 0) return false;
      plan_.tap[slot] = k;
      for (int b = 0; b < job_.branches; ++b) {
        if (!job_.reads(b, k)) continue;
        plan_.slots_read[b] |= uint64_t{1} << slot;
        if (slot < Footprint::Core::kSlots) continue;
        if (plan_.far_branch >= 0 && plan_.far_branch != b) return false;
        plan_.far_branch = b;
      }
    }
    return Footprint::Core::kSlots == Footprint::kSlots || plan_.far_branch >= 0;
  }

  // A multiprocessor holds `resident` blocks at once, and gets that many up to `waves` times.
  Plan plan(int reach, int resident, int waves) {
    reach_ = reach;
    describe_job();
    choose_width();
    choose_height(resident);
    share_tiles(resident * waves * context_.multiprocessors);
    add_source(job_.x, plan_.x, /*is_input=*/true);
    if (job_.pass == Pass::kBackward) add_source(job_.y, plan_.y, false);
    if (job_.carry) add_source(job_.carry, plan_.grad_x, true);
    if (job_.pass == Pass::kForward) plan_.result = transfer(job_.y, plan_.y, false);
    if (job_.grad_x) plan_.result = transfer(job_.grad_x, plan_.grad_x, true);
    return plan_;
  }

 private:
  void describe_job() {
    const auto floats = [](const View& view) { return static_cast<const float*>(view.data); };
    plan_.dtype = job_.x.dtype;
    plan_.has_carry = bool(job_.carry);
    plan_.lane_count = job_.x.size[lane_axis_];
    plan_.channels = job_.channels();
    plan_.taps = job_.stencil.count;
    plan_.branches = job_.branches;
    plan_.row_dilation = rows_.dilation;
    plan_.column_dilation = columns_.dilation;
    plan_.input_rows = rows_.input();
    plan_.input_columns = columns_.input();
    plan_.output_rows = rows_.output();
    plan_.output_columns = columns_.output();
    plan_.weight = floats(job_.weight);
    plan_.bias = floats(job_.bias);
    plan_.affine = floats(job_.affine);
    plan_.moments = floats(job_.moments);
    plan_.grad_moments = floats(job_.grad_moments);
    plan_.thread_halo = job_.pass == Pass::kMomentsBackward ? reach_ : 0;
    plan_.share = 1.0 / positions(job_.y);
  }

  Axis adjacent_axis() const { return plan_.interleaved ? lane_axis_ : columns_.axis; }
  int widest_pack() const { return 16 / element_bytes(job_.x.dtype); }
  Index planes() const { return plan_.lanes_are_channels ? third_.inputs : 1; }

  int x_halo() const { return job_.pass == Pass::kBackward ? 0 : reach_ + plan_.thread_halo; }
  int y_halo() const { return job_.pass == Pass::kBackward ? reach_ : plan_.thread_halo; }

  // In a plane, a halo is whole packs wide. The widest packs pay only beside a long row.
  int margin(int halo, int columns) const {
    return plan_.interleaved ? halo : round_up(halo, columns >= 64 ? widest_pack() : 4);
  }

  // Shares a block's threads between lanes and columns. Many of whichever is adjacent in memory
  // waste fewer partly used sectors, and many columns waste less on the halo.
  void choose_width() {
    const Pitches pitch = pitches(job_.pass, reach_);
    const Index width = columns_.extent_of_phase();
    const Index adjacent = job_.x.size[adjacent_axis()];
    const int grain = adjacent % widest_pack() == 0 ? widest_pack() : adjacent % 4 == 0 ? 4 : 1;
    const int arithmetic = kBlockThreads * (job_.pass == Pass::kMomentsBackward ? 4 : 1);
    Index least_cost = INT64_MAX;
    for (const int longest_run : {256, 128, 64, 32, 16}) {
      const int run = even_share(plan_.interleaved ? adjacent : width, longest_run, grain);
      const int x_margins = 2 * margin(x_halo(), run);
      const int y_margins = 2 * margin(y_halo(), run);
      const int idle = 2 * plan_.thread_halo;
      const int room = plan_.interleaved
                           ? std::min({kBlockThreads / run - idle, pitch.x / run - x_margins,
                                       pitch.y / run - y_margins})
                           : std::min({kBlockThreads / (run + idle), pitch.x / (run + x_margins),
                                       pitch.y / (run + y_margins)});
      if (room < 1) continue;
      const int runs = even_share(plan_.interleaved ? width : plan_.lane_count, room, 1);
      const int lanes = plan_.interleaved ? run : runs;
      const int columns = plan_.interleaved ? runs : run;
      const int haloed = columns + std::max(x_margins, y_margins);
      const int sector = 2 * widest_pack();
      const int traffic = lanes * haloed + sector * (plan_.interleaved ? haloed : lanes);
      const Index bundles = ceil_div(plan_.lane_count, lanes);
      const Index across = ceil_div(width, columns);
      if (bundles * across * (arithmetic + traffic) >= least_cost) continue;
      least_cost = bundles * across * (arithmetic + traffic);
      plan_.lanes = lanes;
      plan_.columns = columns;
      lane_bundles_ = bundles;
      column_tiles_ = across;
    }
    bundles_ = lane_bundles_ * (plan_.lanes_are_channels ? 1 : plan_.channels);
  }

  // As tall as shared memory allows, unless that leaves too few tiles to fill the GPU. Starting a
  // transfer takes as many instructions as several rows do.
  void choose_height(int resident) {
    const size_t room =
        std::max(kSharedBytes, context_.shared_bytes / resident - kDriverSharedBytes);
    const Index height = rows_.extent_of_phase();
    for (int tallest = kMaxTileRows;; tallest = plan_.rows - kStrip) {
      plan_.rows = even_share(height, tallest, kStrip);
      row_tiles_ = ceil_div(height, plan_.rows);
      plan_.tiles = column_tiles_ * columns_.dilation * row_tiles_ * rows_.dilation * planes() *
                    job_.x.size[kBatch];
      place_regions();
      const bool fills_gpu = plan_.tiles * bundles_ >= 2 * context_.multiprocessors;
      if (plan_.rows == kStrip || (fills_gpu && plan_.shared_bytes <= room)) return;
    }
  }

  void place_regions() {
    const Pitches pitch = pitches(job_.pass, reach_);
    int end = 0;
    const auto add = [&](int row_step, int halo) {
      const int left = margin(halo, plan_.columns);
      const int columns = plan_.columns + 2 * left;
      const int rows = plan_.rows + 2 * halo;
      const int start = std::exchange(end, end + rows * row_step);
      const int column_step = plan_.interleaved ? plan_.lanes : 1;
      const int corner = start + halo * row_step + left * column_step;
      return Region{start,  row_step,    halo,
                    left,   rows,        columns,
                    corner, column_step, plan_.interleaved ? 1 : columns};
    };
    plan_.x = add(pitch.x, x_halo());
    if (job_.pass != Pass::kMoments) plan_.y = add(pitch.y, y_halo());
    // Without a carry or a second branch to add to, the gradient overwrites the input.
    const bool adds = job_.carry || job_.pass == Pass::kMomentsBackward;
    plan_.grad_x = adds ? add(pitch.grad_x, 0) : plan_.x;
    plan_.shared_bytes = end * sizeof(float);
  }

  void share_tiles(Index most_blocks) {
    const Index tiles_per_block = ceil_div(plan_.tiles, std::max<Index>(most_blocks / bundles_, 1));
    plan_.parts = ceil_div(plan_.tiles, tiles_per_block);
    plan_.bundles = bundles_;
    plan_.lane_bundles = lane_bundles_;
    plan_.column_phases = columns_.dilation;
    plan_.column_tiles = column_tiles_;
    plan_.row_phases = rows_.dilation;
    plan_.row_tiles = row_tiles_;
    plan_.planes = planes();
    plan_.adjacent_threads =
        plan_.interleaved ? plan_.lanes : plan_.columns + 2 * plan_.thread_halo;
  }

  void add_source(const View& view, const Region& region, bool is_input) {
    plan_.sources[plan_.source_count++] = transfer(view, region, is_input);
  }

  Transfer transfer(const View& view, const Region& region, bool is_input) const {
    const auto bytes = [&](Axis axis) {
      return view.size[axis] > 1 ? view.stride[axis] * element_bytes(view.dtype) : 0;
    };
    Transfer t{view.data,
               bytes(kBatch),
               uint32_t(bytes(plane_axis_)),
               uint32_t(bytes(lane_axis_)),
               is_input ? rows_.input() : rows_.output(),
               is_input ? columns_.input() : columns_.output(),
               INT32_MIN,
               INT32_MAX,
               region};
    t.rows.stride = bytes(rows_.axis);
    t.columns.stride = bytes(columns_.axis);
    if (is_input && plan_.replicate) {
      t.lowest_row = 0;
      t.highest_row = rows_.inputs - 1;
    }
    const auto moves_in = [&](int pack) {
      if (!packs_along(view, adjacent_axis(), pack)) return false;
      if (plan_.interleaved) return plan_.lanes % pack == 0;
      return columns_.dilation == 1 && (is_input || columns_.stride == 1) &&
             t.columns.origin % pack == 0 && plan_.columns % pack == 0 && region.left % pack == 0;
    };
    t.pack = moves_in(widest_pack()) ? widest_pack() : moves_in(4) ? 4 : 1;
    t.row_packs = region.columns * plan_.lanes / t.pack;
    t.adjacent_packs = (plan_.interleaved ? plan_.lanes : region.columns) / t.pack;
    t.rows_at_once = std::clamp(kBlockThreads / t.row_packs.value, 1, region.rows);
    return t;
  }

  const Context& context_;
  const Job& job_;
  Sweep rows_, columns_, third_;
  Axis lane_axis_, plane_axis_;
  int reach_;
  Index row_tiles_, column_tiles_, lane_bundles_, bundles_;
  Plan plan_ = {};
};

}  // namespace pdconv::cuda
