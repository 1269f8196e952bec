// The backward passes of the depthwise stencil and of its statistics. Both walk the input's tiles
// and gather the output gradients around each; they differ in where those gradients come from.
#include "depthwise.h"
#include "direct.h"
#include "kernels.h"
#include "prefetch.h"

namespace pdconv::cpu {
namespace {

template <class R>
class Backward {
 public:
  // `depth` is 2 where the output gradients are themselves computed from a halo of the input.
  Backward(int threads, const Stencil& stencil, const DepthwiseParameters<R>& parameters,
           const BackwardTensors& tensors, std::vector<TapOrder> orders, int depth)
      : lanes(lanes_for<R>(tensors.x, stencil, orders.size())),
        stencil_(stencil),
        parameters_(parameters),
        tensors_(tensors),
        reach_(stencil),
        orders_(std::move(orders)),
        tiling_(
            tensors.x, shape(depth), threads,
            elements(tensors.x) * ((1 + depth) * orders_.size() * stencil.count + 12) / kLanes<R>),
        gradients_(tiling_.parts(), static_cast<int>(orders_.size()), stencil.count, tensors) {}

  const Lanes lanes;

  // Each thread makes a `Source(arguments...)`. Its `prepare` gets the output positions, times the
  // stride, that a tile gathers from, and `reads` tells what that will load. Its `gradient` then
  // gives a group's tile of them.
  template <class Source, class... Arguments>
  void run(const Arguments&... arguments) {
    const View carried = tensors_.grad_x ? tensors_.carry : View{};
    parallel_parts(tiling_.parts(), tiling_.size(), [&](int part, Index begin, Index end) {
      Source source(arguments...);
      Window<R> x(tensors_.x, lanes), carry(carried, lanes), grad_x(tensors_.grad_x, lanes);
      Prefetcher prefetcher(tensors_.x);
      for (Index item = begin; item < end; ++item) {
        const Box box = tiling_[item], next = tiling_[item + 1];
        prefetcher.plan({source.reads(reach_.reversed().around(next)),
                         {tensors_.x, next},
                         {carried, next},
                         {tensors_.grad_x, next}});
        Box padded = box;
        padded.frames = with_replicas(box.frames, tensors_.x.size[kTime], stencil_, reach_);
        source.prepare(reach_.reversed().around(padded));
        const Tiles tiles{x.read(box), carry.read(box), grad_x.open(box)};
        for_each_group<R>(lanes, box.channels, [&](const Group<R>& group) {
          for (const TapOrder& order : orders_) {
            const Tile<R> grad = source.gradient(group, order.branch);
            gather(part, group, order, grad, tiles, box, padded.frames);
            if (tensors_.grad_bias)
              add_channel_sums(lanes, grad, group.narrowed(box), gradients_.bias(part));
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

  void gather(int part, const Group<R>& group, const TapOrder& order, const Tile<R>& grad,
              const Tiles& tiles, const Box& box, Range padded) {
    const Taps<R> taps(stencil_, order, grad, group, parameters_.weights);
    Sums<R> sums;
    std::fill_n(sums.weights, order.count, Vec<R>{});
    sums.affine = parameters_.affine_of(group);
    const auto visit = [&](Index t, bool first) {
      const Index real = std::clamp(t, box.frames.begin, box.frames.end - 1);
      const InputCursors<R> inputs{group.cursor(tiles.x, real, box),
                                   group.cursor(first ? tiles.carry : tiles.grad_x, real, box),
                                   group.cursor(tiles.grad_x, real, box)};
      backpropagate(group.sweep(box), taps, group.cursor(grad, t, box), inputs, sums);
    };
    for (Index t = box.frames.begin; t < box.frames.end; ++t) visit(t, order.branch == 0);
    for (Index t = padded.begin; t < padded.end; ++t) {
      if (!box.frames.contains(t)) visit(t, false);
    }
    for (int i = 0; i < order.count; ++i)
      gradients_.add_weight(part, group, order.branch, order.index[i], sums.weights[i]);
    gradients_.add_affine(part, group, sums.affine);
  }

  const Stencil& stencil_;
  const DepthwiseParameters<R>& parameters_;
  const BackwardTensors& tensors_;
  const Reach reach_;
  const std::vector<TapOrder> orders_;
  const Tiling tiling_;
  ParameterGradients<R> gradients_;
};

// The gradient that autograd hands over. With a stride, zeros go between its pixels.
template <class R>
class StoredGradient {
 public:
  StoredGradient(const Stencil& stencil, Lanes lanes, const View& grad)
      : stencil_(stencil), lanes_(lanes), grad_(grad) {}

  Prefetcher::Request reads(const Box& box) const {
    return {grad_, divided(box, stencil_.stride_y, stencil_.stride_x)};
  }

  void prepare(const Box& box) {
    tile_ = scratch_.tile<R>(box, lanes_);
    if (stencil_.stride_y == 1 && stencil_.stride_x == 1) return load_tile(grad_, tile_);
    clear_tile(tile_);
    load_inside(grad_, every_nth(tile_, stencil_.stride_y, stencil_.stride_x));
  }

  Tile<R> gradient(const Group<R>&, int) const { return tile_; }

 private:
  const Stencil& stencil_;
  const Lanes lanes_;
  const View& grad_;
  Scratch scratch_;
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
        orders_(branch_orders(stencil, line.rows() / 2, 1)) {}

  Prefetcher::Request reads(const Box& box) const { return {x_, Reach(stencil_).around(box)}; }

  void prepare(const Box& box) {
    box_ = box;
    real_ = divided(box, stencil_.stride_y, stencil_.stride_x).within(outputs_);
    if (real_.empty()) return;
    in_ =
        input_.tile<R>(Reach(stencil_).around(real_, stencil_.stride_y, stencil_.stride_x), lanes_);
    load_tile(x_, in_, parameters_.prologue(stencil_));
  }

  Tile<R> gradient(const Group<R>& group, int branch) {
    const Tile<R> tile = output_.tile<R>(group.narrowed(box_), lanes_);
    // All branches and groups write the same pixels, so the others stay zero.
    const bool first = branch == 0 && group.channel == box_.channels.begin;
    if (first && (real_.pixels() != box_.pixels() || lanes_ == Lanes::kColumns)) clear_tile(tile);
    if (real_.empty()) return tile;
    Taps<R> taps(stencil_, orders_[branch], in_, group, parameters_.weights);
    const Vec<R> slope = group.pick(line_.row(2 * branch));
    for (int i = 0; i < taps.order.count; ++i) taps.weights[i] *= slope;
    filter_box(stencil_, group, taps, in_, group.pick(line_.row(2 * branch + 1)), false,
               every_nth(tile, stencil_.stride_y, stencil_.stride_x), real_);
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
      const R *slope = line.row(0) + box.channels.begin, *offset = line.row(1) + box.channels.begin;
      const Index runs = planar ? 1 : box.columns.size();
      const Index length = planar ? box.columns.size() : box.channels.size();
      for_each_band(box, 1, [&](const Box& row) {
        const R *source = in.at(row), *addend = extra ? extra.at(row) : nullptr;
        R* target = out.at(row);
        for (Index run = 0; run < runs; ++run) {
          for (Index i = 0; i < length; i += kLanes<R>) {
            const int count = static_cast<int>(std::min<Index>(kLanes<R>, length - i));
            const Vec<R> value = load(source + i, count);
            const Vec<R> own =
                planar ? value * *slope + *offset : value * load(slope + i) + load(offset + i);
            store(target + i, addend ? own + load(addend + i, count) : own, count);
          }
          source += in.pixel, addend += extra.pixel, target += out.pixel;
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
    Backward<R> backward(threads, stencil, parameters, tensors, {TapOrder(stencil, -1, -1)}, 1);
    backward.template run<StoredGradient<R>>(stencil, backward.lanes, grad);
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
    Backward<R> backward(threads, stencil, parameters, tensors,
                         branch_orders(stencil, branches, -1), 2);
    backward.template run<StatisticsGradient<R>>(stencil, backward.lanes, x, outputs, parameters,
                                                 line);
  });
}

}  // namespace pdconv::cpu
