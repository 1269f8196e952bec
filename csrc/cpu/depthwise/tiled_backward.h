// What the backward passes of the depthwise stencil and of its statistics share. Both walk the
// input's tiles and gather the output gradients around each; they differ in where those come from.
#pragma once

#include "cpu/base/channel_sums.h"
#include "cpu/base/copy.h"
#include "cpu/base/phases.h"
#include "cpu/base/prefetch.h"
#include "cpu/base/tile_access.h"
#include "cpu/base/vector_axis.h"
#include "cpu/depthwise/directions.h"
#include "cpu/depthwise/gradients.h"
#include "cpu/depthwise/parameters.h"

namespace pdconv::cpu {

template <class R>
class Backward {
 public:
  // With `branches`, the output gradients are themselves computed from a halo of the input.
  Backward(int threads, const Stencil& stencil, const DepthwiseParameters<R>& parameters,
           const BackwardTensors& tensors, int branches)
      : vector_axis(vector_axis_for<R>(tensors.x, stencil, std::max(branches, 1))),
        stencil_(stencil),
        parameters_(parameters),
        tensors_(tensors),
        reach_(stencil),
        passes_(std::max(branches, 1)),
        period_{1, stencil.stride_y, vector_axis == VectorAxis::kColumns ? 1 : stencil.stride_x},
        phases_(split_phases(stencil, period_, branches > 0)),
        tiling_(tensors.x, shape(branches ? 2 : 1), threads,
                elements(tensors.x) *
                    ((branches ? 3 * branches : 2) * stencil.count / (period_.y * 1.0 * period_.x) +
                     12) /
                    kLanes<R>),
        gradients_(tiling_.parts(), passes_, stencil.count, tensors) {
    for (const Phase& phase : phases_) {
      orders_.push_back(
          branch_orders(phase.stencil, passes_, -1, slides_down(tensors.x, vector_axis, stencil)));
    }
  }

  const VectorAxis vector_axis;

  // Each thread makes a `Source(arguments...)`. Its `prepare` gets the outputs that a tile gathers
  // from, and `reads` tells what that will load. Its `gradient` then gives a bundle's tile of them.
  template <class Source, class... Arguments>
  Path run(const Arguments&... arguments) {
    const View carried = tensors_.grad_x ? tensors_.carry : View{};
    const Index sy = stencil_.stride_y;
    const Index sx = stencil_.stride_x;
    const auto gathered = [&](const Box& box) {
      return divided(reach_.reversed().around(box), sy, sx);
    };
    const auto writes = [](const auto& orders) { return orders[0].count > 0; };
    const bool writes_all =
        std::count_if(orders_.begin(), orders_.end(), writes) == Index{period_.y} * period_.x;
    parallel_parts(tiling_.parts(), tiling_.size(), [&](int part, Index begin, Index end) {
      Source source(arguments...);
      Scratch spread;
      TileAccess<R> x(tensors_.x, vector_axis);
      TileAccess<R> carry(carried, vector_axis);
      TileAccess<R> grad_x(tensors_.grad_x, vector_axis);
      Prefetcher prefetcher(tensors_.x);
      for (Index item = begin; item < end; ++item) {
        const Box box = tiling_[item];
        const Box next = tiling_[item + 1];
        const Box own = divided(box, sy, sx);
        prefetcher.plan({source.reads(gathered(next)),
                         {tensors_.x, next},
                         {carried, next},
                         {tensors_.grad_x, next}});
        Box padded = box;
        padded.frames = with_replicas(box.frames, tensors_.x.size[kTime], stencil_, reach_);
        source.prepare(gathered(padded));
        const Tiles tiles{x.read(box), carry.read(box), grad_x.open(box)};
        for_each_bundle<R>(vector_axis, box.channels, [&](const Bundle<R>& bundle) {
          for (Index t = box.frames.begin; !writes_all && tiles.grad_x && t < box.frames.end; ++t) {
            assign(bundle.runs(box), bundle.cursor(tiles.carry, t, box),
                   bundle.cursor(tiles.grad_x, t, box));
          }
          for (int branch = 0; branch < passes_; ++branch) {
            Tile<R> grad = source.gradient(bundle, branch);
            if (tensors_.grad_bias && !own.empty())
              add_channel_sums(vector_axis, grad, bundle.narrowed(own), gradients_.bias(part));
            if (period_.x != sx) grad = with_zeros_between(grad.plane(bundle.channel), spread);
            const bool first = writes_all && branch == 0;
            for (size_t i = 0; i < phases_.size(); ++i) {
              gather(part, bundle, phases_[i], orders_[i][branch], grad,
                     {tiles.x, first ? tiles.carry : tiles.grad_x, tiles.grad_x}, padded.frames);
            }
          }
        });
        grad_x.close();
      }
    });
    gradients_.write();
    return tiled_path(vector_axis);
  }

 private:
  struct Tiles {
    Tile<R> x, carry, grad_x;
  };

  TileShape shape(int depth) const {
    const Tap halo = reach_.halo();
    const Tap wide = {depth * halo.t, depth * halo.y, depth * halo.x};
    return channelwise_shape<R>(tensors_.x, vector_axis, wide, 2);
  }

  // Neighbouring lanes cannot be in different phases, so along columns a stride of 2 is undone.
  static Tile<R> with_zeros_between(const Tile<R>& plane, Scratch& scratch) {
    const Range columns = plane.box.columns;
    Box box = plane.box;
    box.columns = {2 * columns.begin - 1, 2 * columns.end};
    const Tile<R> wide = scratch.tile<R>(box, VectorAxis::kColumns);
    clear_tile(wide);
    if (plane.box.empty()) return wide;
    for_each_band(plane.box, 1, [&](const Box& row) {
      R* target = wide.at(row.frames.begin, row.rows.begin, 2 * columns.begin);
      shuffle_runs<false>(plane.at(row), target, 2, 0, columns.size(), 1);
    });
    return wide;
  }

  void gather(int part, const Bundle<R>& bundle, const Phase& phase, const TapOrder& order,
              const Tile<R>& grad, Tiles tiles, Range padded) {
    for (Tile<R>* tile : {&tiles.x, &tiles.carry, &tiles.grad_x}) {
      if (*tile && is_strided(stencil_)) *tile = every_nth(*tile, period_, phase.offset);
    }
    const Box& box = tiles.x.box;
    if (order.count == 0 || box.empty()) return;
    const Taps<R> taps(phase.stencil, order, grad, bundle, parameters_.weights);
    Sums<R> sums(order.count, parameters_.affine_of(bundle));
    const auto visit = [&](Index t, const Tile<R>& addend) {
      const Index real = std::clamp(t, box.frames.begin, box.frames.end - 1);
      const InputCursors<R> inputs{bundle.cursor(tiles.x, real, box),
                                   bundle.cursor(addend, real, box),
                                   bundle.cursor(tiles.grad_x, real, box)};
      backpropagate(bundle.runs(box), taps, bundle.cursor(grad, t, box), inputs, sums);
    };
    for (Index t = box.frames.begin; t < box.frames.end; ++t) visit(t, tiles.carry);
    for (Index t = padded.begin; t < padded.end; ++t) {
      if (!box.frames.contains(t)) visit(t, tiles.grad_x);
    }
    for (int i = 0; i < order.count; ++i)
      gradients_.add_weight(part, bundle, order.branch, order.index[i], sums.weights[i]);
    gradients_.add_affine(part, bundle, sums.affine);
  }

  const Stencil& stencil_;
  const DepthwiseParameters<R>& parameters_;
  const BackwardTensors& tensors_;
  const Reach reach_;
  const int passes_;
  const Tap period_;
  const std::vector<Phase> phases_;
  std::vector<std::vector<TapOrder>> orders_;  // by phase and branch
  const Tiling tiling_;
  ParameterGradients<R> gradients_;
};

}  // namespace pdconv::cpu
