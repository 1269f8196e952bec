// The backward passes of the depthwise stencil and of its statistics. Both walk the input's tiles
// and gather the output gradients around each; they differ in where those gradients come from.
#include "depthwise.h"
#include "direct.h"
#include "kernels.h"
#include "phases.h"
#include "prefetch.h"

namespace pdconv::cpu {
namespace {

template <class R>
class Backward {
 public:
  // With `branches`, the output gradients are themselves computed from a halo of the input.
  Backward(int threads, const Stencil& stencil, const DepthwiseParameters<R>& parameters,
           const BackwardTensors& tensors, int branches)
      : lanes(lanes_for<R>(tensors.x, stencil, std::max(branches, 1))),
        stencil_(stencil),
        parameters_(parameters),
        tensors_(tensors),
        reach_(stencil),
        passes_(std::max(branches, 1)),
        period_{1, stencil.stride_y, lanes == Lanes::kColumns ? 1 : stencil.stride_x},
        phases_(split_phases(stencil, period_, branches > 0)),
        tiling_(tensors.x, shape(branches ? 2 : 1), threads,
                elements(tensors.x) *
                    ((branches ? 3 * branches : 2) * stencil.count / (period_.y * 1.0 * period_.x) +
                     12) /
                    kLanes<R>),
        gradients_(tiling_.parts(), passes_, stencil.count, tensors) {
    for (const Phase& phase : phases_) {
      orders_.push_back(
          branch_orders(phase.stencil, passes_, -1, slides_down(tensors.x, lanes, stencil)));
    }
  }

  const Lanes lanes;

  // Each thread makes a `Source(arguments...)`. Its `prepare` gets the outputs that a tile gathers
  // from, and `reads` tells what that will load. Its `gradient` then gives a group's tile of them.
  template <class Source, class... Arguments>
  void run(const Arguments&... arguments) {
    const View carried = tensors_.grad_x ? tensors_.carry : View{};
    const Index sy = stencil_.stride_y, sx = stencil_.stride_x;
    const auto gathered = [&](const Box& box) {
      return divided(reach_.reversed().around(box), sy, sx);
    };
    const auto writes = [](const auto& orders) { return orders[0].count > 0; };
    const bool writes_all =
        std::count_if(orders_.begin(), orders_.end(), writes) == Index{period_.y} * period_.x;
    parallel_parts(tiling_.parts(), tiling_.size(), [&](int part, Index begin, Index end) {
      Source source(arguments...);
      Scratch spread;
      Window<R> x(tensors_.x, lanes), carry(carried, lanes), grad_x(tensors_.grad_x, lanes);
      Prefetcher prefetcher(tensors_.x);
      for (Index item = begin; item < end; ++item) {
        const Box box = tiling_[item], next = tiling_[item + 1], own = divided(box, sy, sx);
        prefetcher.plan({source.reads(gathered(next)),
                         {tensors_.x, next},
                         {carried, next},
                         {tensors_.grad_x, next}});
        Box padded = box;
        padded.frames = with_replicas(box.frames, tensors_.x.size[kTime], stencil_, reach_);
        source.prepare(gathered(padded));
        const Tiles tiles{x.read(box), carry.read(box), grad_x.open(box)};
        for_each_group<R>(lanes, box.channels, [&](const Group<R>& group) {
          for (Index t = box.frames.begin; !writes_all && tiles.grad_x && t < box.frames.end; ++t) {
            assign(group.sweep(box), group.cursor(tiles.carry, t, box),
                   group.cursor(tiles.grad_x, t, box));
          }
          for (int branch = 0; branch < passes_; ++branch) {
            Tile<R> grad = source.gradient(group, branch);
            if (tensors_.grad_bias && !own.empty())
              add_channel_sums(lanes, grad, group.narrowed(own), gradients_.bias(part));
            if (period_.x != sx) grad = with_zeros_between(grad.plane(group.channel), spread);
            const bool first = writes_all && branch == 0;
            for (size_t i = 0; i < phases_.size(); ++i) {
              gather(part, group, phases_[i], orders_[i][branch], grad,
                     {tiles.x, first ? tiles.carry : tiles.grad_x, tiles.grad_x}, padded.frames);
            }
          }
        });
        grad_x.close();
      }
    });
    gradients_.write();
  }

 private:
  struct Tiles {
    Tile<R> x, carry, grad_x;
  };

  TileShape shape(int depth) const {
    const Tap halo = reach_.halo();
    const Tap wide = {depth * halo.t, depth * halo.y, depth * halo.x};
    return depthwise_shape<R>(tensors_.x, lanes, wide, 2);
  }

  // Neighbouring lanes cannot be in different phases, so along columns a stride of 2 is undone.
  static Tile<R> with_zeros_between(const Tile<R>& plane, Scratch& scratch) {
    const Range columns = plane.box.columns;
    Box box = plane.box;
    box.columns = {2 * columns.begin - 1, 2 * columns.end};
    const Tile<R> wide = scratch.tile<R>(box, Lanes::kColumns);
    clear_tile(wide);
    if (plane.box.empty()) return wide;
    for_each_band(plane.box, 1, [&](const Box& row) {
      R* target = wide.at(row.frames.begin, row.rows.begin, 2 * columns.begin);
      shuffle_runs<false>(plane.at(row), target, 2, 0, columns.size(), 1);
    });
    return wide;
  }

  void gather(int part, const Group<R>& group, const Phase& phase, const TapOrder& order,
              const Tile<R>& grad, Tiles tiles, Range padded) {
    for (Tile<R>* tile : {&tiles.x, &tiles.carry, &tiles.grad_x}) {
      if (*tile && is_strided(stencil_)) *tile = every_nth(*tile, period_, phase.offset);
    }
    const Box& box = tiles.x.box;
    if (order.count == 0 || box.empty()) return;
    const Taps<R> taps(phase.stencil, order, grad, group, parameters_.weights);
    Sums<R> sums(order.count, parameters_.affine_of(group));
    const auto visit = [&](Index t, const Tile<R>& addend) {
      const Index real = std::clamp(t, box.frames.begin, box.frames.end - 1);
      const InputCursors<R> inputs{group.cursor(tiles.x, real, box),
                                   group.cursor(addend, real, box),
                                   group.cursor(tiles.grad_x, real, box)};
      backpropagate(group.sweep(box), taps, group.cursor(grad, t, box), inputs, sums);
    };
    for (Index t = box.frames.begin; t < box.frames.end; ++t) visit(t, tiles.carry);
    for (Index t = padded.begin; t < padded.end; ++t) {
      if (!box.frames.contains(t)) visit(t, tiles.grad_x);
    }
    for (int i = 0; i < order.count; ++i)
      gradients_.add_weight(part, group, order.branch, order.index[i], sums.weights[i]);
    gradients_.add_affine(part, group, sums.affine);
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

// The gradient that autograd hands over.
template <class R>
class StoredGradient {
 public:
  StoredGradient(Lanes lanes, const View& grad) : reader_(grad, lanes), grad_(grad) {}

  Prefetcher::Request reads(const Box& box) const { return {grad_, box}; }
  void prepare(const Box& box) { tile_ = reader_.read(box); }
  Tile<R> gradient(const Group<R>&, int) const { return tile_; }

 private:
  Window<R> reader_;
  const View& grad_;
  Tile<R> tile_;
};

// The gradient that the statistics give a branch's output z: slope * z + offset, recomputed at the
// real output positions only.
template <class R>
class StatisticsGradient {
 public:
  StatisticsGradient(const Stencil& stencil, Lanes lanes, const View& x, const View& outputs,
                     const DepthwiseParameters<R>& parameters, const Matrices<R>& line)
      : stencil_(stencil),
        lanes_(lanes),
        x_(x),
        outputs_(outputs),
        parameters_(parameters),
        line_(line),
        orders_(branch_orders(stencil, line.rows() / 2, 1, slides_down(x, lanes, stencil))) {}

  Prefetcher::Request reads(const Box& box) const {
    return {x_, Reach(stencil_).around(box, stencil_.stride_y, stencil_.stride_x)};
  }

  void prepare(const Box& box) {
    box_ = box;
    real_ = box.within(outputs_);
    if (real_.empty()) return;
    in_ = input_.tile<R>(reads(real_).box, lanes_);
    load_tile(x_, in_, parameters_.prologue(stencil_));
  }

  Tile<R> gradient(const Group<R>& group, int branch) {
    const Tile<R> tile = output_.tile<R>(group.narrowed(box_), lanes_);
    // All branches and groups write the same pixels, so the others stay zero.
    const bool first = branch == 0 && group.channel == box_.channels.begin;
    if (first && real_.pixels() != box_.pixels()) clear_tile(tile);
    if (real_.empty()) return tile;
    Taps<R> taps(stencil_, orders_[branch], in_, group, parameters_.weights);
    const Vec<R> slope = group.pick(line_.row(2 * branch));
    for (int i = 0; i < taps.order.count; ++i) taps.weights[i] *= slope;
    filter_box(stencil_, group, taps, in_, group.pick(line_.row(2 * branch + 1)), false, tile,
               real_);
    return tile;
  }

 private:
  const Stencil& stencil_;
  const Lanes lanes_;
  const View &x_, &outputs_;
  const DepthwiseParameters<R>& parameters_;
  const Matrices<R>& line_;
  const std::vector<TapOrder> orders_;
  Scratch input_, output_;
  Box box_, real_;
  Tile<R> in_;
};

// grad_x = carry + slope * x + offset, in memory's order: all that a plain batch norm's statistics
// need.
template <class R>
void add_line(int threads, const Matrices<R>& line, const BackwardTensors& tensors) {
  const Lanes lanes = lanes_for<R>(tensors.x, {});
  const bool planar = lanes == Lanes::kColumns;
  const TileShape shape = depthwise_shape<R>(tensors.x, lanes, {}, 3, 4096);
  const Tiling tiling(tensors.x, shape, threads, elements(tensors.x) / 2);
  parallel_claims(tiling.parts(), tiling.size(), [&](auto&& take) {
    Window<R> x(tensors.x, lanes), carry(tensors.carry, lanes), grad_x(tensors.grad_x, lanes);
    for (Index item; take(item);) {
      const Box box = tiling[item];
      const Tile<R> in = x.read(box), extra = carry.read(box), out = grad_x.open(box);
      const Index runs = planar ? box.channels.size() : box.columns.size();
      const Index length = planar ? box.columns.size() : box.channels.size();
      const auto step = [&](const Tile<R>& tile) {
        return !tile ? 0 : planar ? tile.channel : tile.pixel;
      };
      const R *slope = line.row(0) + box.channels.begin, *offset = line.row(1) + box.channels.begin;
      for_each_band(box, 1, [&](const Box& row) {
        const R *source = in.at(row), *addend = extra ? extra.at(row) : nullptr;
        R* target = out.at(row);
        for (Index run = 0; run < runs; ++run) {
          for (Index i = 0; i < length; i += kLanes<R>) {
            const int count = static_cast<int>(std::min<Index>(kLanes<R>, length - i));
            const Vec<R> value = load(source + i, count);
            const Vec<R> own = planar ? value * slope[run] + offset[run]
                                      : value * load(slope + i) + load(offset + i);
            store(target + i, addend ? own + load(addend + i, count) : own, count);
          }
          source += step(in), addend += step(extra), target += step(out);
        }
      });
      grad_x.close();
    }
  });
}

}  // namespace

void depthwise_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                        const View& weight, const View& affine, const View& carry,
                        const View& grad_x, const View& grad_weight, const View& grad_bias,
                        const View& grad_affine) {
  const bool others = grad_x || grad_weight || grad_affine;
  const bool bias_apart = grad_bias && !(others && tiles_cover_outputs(stencil));
  if (bias_apart) sum_channels(threads, grad, grad_bias);
  if (!others) return;
  const View bias_here = bias_apart ? View{} : grad_bias;
  const BackwardTensors tensors{x, carry, grad_x, grad_weight, bias_here, grad_affine};
  if (try_direct_backward(threads, stencil, grad, weight, affine, tensors)) return;
  with_real_type(x.dtype, [&](auto real) {
    using R = decltype(real);
    const DepthwiseParameters<R> parameters(weight, false, {}, affine);
    Backward<R> backward(threads, stencil, parameters, tensors, 0);
    backward.template run<StoredGradient<R>>(backward.lanes, grad);
  });
}

void moments_backward(int threads, const Stencil& stencil, const View& grad, const View& moments,
                      const View& x, const View& weight, const View& affine, const View& carry,
                      const View& grad_x, const View& grad_weight, const View& grad_affine) {
  with_real_type(x.dtype, [&](auto real) {
    using R = decltype(real);
    const DepthwiseParameters<R> parameters(weight, true, {}, affine);
    const View outputs = output_shape(stencil, x);
    const Index branches = weight.size[0], channels = x.size[kChannel];
    const double count = elements(outputs) / channels;
    const Matrices<R> line(1, 2 * branches, channels);
    std::fill_n(line.data(), line.size(), R{0});
    for (Index b = 0; b < branches; ++b) {
      for (Index c = 0; c < channels; ++c) {
        const R slope = static_cast<R>(2 * grad.at<R>(1, b)[c] / count);
        line.row(2 * b)[c] = slope;
        line.row(2 * b + 1)[c] =
            static_cast<R>(grad.at<R>(0, b)[c] / count - double{slope} * moments.at<R>(0, b)[c]);
      }
    }
    const View no_bias;
    const BackwardTensors tensors{x, carry, grad_x, grad_weight, no_bias, grad_affine};
    if (is_point(stencil) && branches == 1 && !affine && !grad_weight) {
      for (Index c = 0; c < channels; ++c) {
        const R w = weight.at<R>()[c];
        line.row(0)[c] *= w * w, line.row(1)[c] *= w;
      }
      if (grad_x) add_line(threads, line, tensors);
      return;
    }
    Backward<R> backward(threads, stencil, parameters, tensors, static_cast<int>(branches));
    backward.template run<StatisticsGradient<R>>(stencil, backward.lanes, x, outputs, parameters,
                                                 line);
  });
}

}  // namespace pdconv::cpu
