// The backward passes of the depthwise stencil and of its statistics. Both walk the input's tiles
// and gather the output gradients around each; they differ in where those gradients come from.
#include "depthwise.h"
#include "kernels.h"

namespace pdconv::cpu {
namespace {

struct Tensors {
  const View &x, &carry, &grad_x, &grad_weight, &grad_affine;
};

template <class R>
class Backward {
 public:
  // `depth` is 2 where the output gradients are themselves computed from a halo of the input.
  Backward(int threads, const Stencil& stencil, const DepthwiseParameters<R>& parameters,
           const Tensors& tensors, int branches, int depth)
      : lanes(lanes_for<R>(tensors.x, stencil)),
        stencil_(stencil),
        parameters_(parameters),
        tensors_(tensors),
        reach_(stencil),
        branches_(branches),
        sums_(branches * stencil.count),
        tiling_(tensors.x, shape(depth), threads,
                elements(tensors.x) * ((1 + depth) * sums_ + 12) / kLanes<R>),
        totals_(tiling_.parts(), sums_ + 3, tensors.x.size[kChannel]) {}

  const Lanes lanes;

  // Each thread makes a `Source(arguments...)`. Its `prepare` gets the output positions, times the
  // stride, that a tile gathers from; its `gradient` then gives a group's tile of them.
  template <class Source, class... Arguments>
  void run(const View& grad_bias, const Arguments&... arguments) {
    parallel_parts(tiling_.parts(), tiling_.size(), [&](int part, Index begin, Index end) {
      Source source(arguments...);
      Window<R> x(tensors_.x, lanes), grad_x(tensors_.grad_x, lanes);
      Window<R> carry(tensors_.carry, lanes);
      for (Index item = begin; item < end; ++item) {
        const Box box = tiling_[item];
        Box padded = box;
        padded.frames = with_replicas(box.frames, tensors_.x.size[kTime], stencil_, reach_);
        source.prepare(reach_.reversed().around(padded));
        const Tiles tiles{x.read(box), tensors_.grad_x ? carry.read(box) : Tile<R>{},
                          grad_x.open(box)};
        for_each_group<R>(lanes, box.channels, [&](const Group<R>& group) {
          for (int b = 0; b < branches_; ++b) {
            const Tile<R> grad = source.gradient(group, b);
            gather(part, group, Source::kBranched ? b : -1, grad, tiles, box, padded.frames);
            if (grad_bias)
              add_channel_sums(lanes, grad, group.narrowed(box), totals_.row(part, sums_ + 2));
          }
        });
        grad_x.close();
      }
    });
    write(grad_bias);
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

  void gather(int part, const Group<R>& group, int branch, const Tile<R>& grad, const Tiles& tiles,
              const Box& box, Range padded) {
    const Taps<R> taps(stencil_, branch, -1, grad, group, parameters_.weights);
    Adjoint<R> adjoint;
    adjoint.affine = parameters_.affine.data();
    adjoint.scale = group.pick(parameters_.affine.row(0));
    adjoint.shift = group.pick(parameters_.affine.row(1));
    std::fill_n(adjoint.weight_sums, taps.count, Vec<R>{});
    const auto visit = [&](Index t, bool first) {
      const Index real = std::clamp(t, box.frames.begin, box.frames.end - 1);
      adjoint.grad = group.cursor(grad, t, box);
      adjoint.x = group.cursor(tiles.x, real, box);
      adjoint.grad_x = group.cursor(tiles.grad_x, real, box);
      adjoint.addend = first ? group.cursor(tiles.carry, real, box) : adjoint.grad_x;
      backpropagate(group.sweep(box), taps, adjoint);
    };
    for (Index t = box.frames.begin; t < box.frames.end; ++t) visit(t, branch <= 0);
    for (Index t = padded.begin; t < padded.end; ++t) {
      if (!box.frames.contains(t)) visit(t, false);
    }
    for (int i = 0; tensors_.grad_weight && i < taps.count; ++i) {
      const Index row = std::max(branch, 0) * stencil_.count + taps.index[i];
      group.add(adjoint.weight_sums[i], totals_.row(part, row));
    }
    if (tensors_.grad_affine) {
      group.add(adjoint.scale_sum, totals_.row(part, sums_));
      group.add(adjoint.shift_sum, totals_.row(part, sums_ + 1));
    }
  }

  void write(const View& grad_bias) {
    const Index channels = tensors_.x.size[kChannel], taps = stencil_.count;
    for (Index row = 0; tensors_.grad_weight && row < sums_; ++row) {
      R* first = tensors_.grad_weight.template at<R>() + row / taps * channels * taps + row % taps;
      totals_.write(row, channels, first, taps);
    }
    for (Index row = 0; tensors_.grad_affine && row < 2; ++row) {
      totals_.write(sums_ + row, channels, tensors_.grad_affine.template at<R>(row));
    }
    if (grad_bias) totals_.write(sums_ + 2, channels, grad_bias.at<R>());
  }

  const Stencil& stencil_;
  const DepthwiseParameters<R>& parameters_;
  const Tensors tensors_;
  const Reach reach_;
  const int branches_;
  const Index sums_;  // the weights' rows in `totals_`; the scale's, shift's and bias's follow
  const Tiling tiling_;
  Totals totals_;
};

// The gradient that autograd hands over. With a stride, zeros go between its pixels.
template <class R>
class StoredGradient {
 public:
  static constexpr bool kBranched = false;

  StoredGradient(const Stencil& stencil, Lanes lanes, const View& grad)
      : stencil_(stencil), lanes_(lanes), grad_(grad) {}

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
  static constexpr bool kBranched = true;

  StatisticsGradient(const Stencil& stencil, Lanes lanes, const View& x, const View& outputs,
                     const DepthwiseParameters<R>& parameters, const Matrices<R>& line)
      : stencil_(stencil),
        lanes_(lanes),
        x_(x),
        outputs_(outputs),
        parameters_(parameters),
        line_(line) {}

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
    Taps<R> taps(stencil_, branch, 1, in_, group, parameters_.weights);
    const Vec<R> slope = group.pick(line_.row(2 * branch));
    for (int i = 0; i < taps.count; ++i) taps.weights[i] *= slope;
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
  Scratch input_, output_;
  Box box_, real_;
  Tile<R> in_;
};

}  // namespace

void depthwise_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                        const View& weight, const View& affine, const View& carry,
                        const View& grad_x, const View& grad_weight, const View& grad_bias,
                        const View& grad_affine) {
  const bool others = grad_x || grad_weight || grad_affine;
  const bool bias_apart = grad_bias && !(others && tiles_cover_outputs(stencil));
  if (bias_apart) sum_channels(threads, grad, grad_bias);
  if (!others) return;
  with_real_type(x.dtype, [&](auto real) {
    using R = decltype(real);
    const DepthwiseParameters<R> parameters(weight, false, {}, affine);
    Backward<R> backward(threads, stencil, parameters, {x, carry, grad_x, grad_weight, grad_affine},
                         1, 1);
    backward.template run<StoredGradient<R>>(bias_apart ? View{} : grad_bias, stencil,
                                             backward.lanes, grad);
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
    Backward<R> backward(threads, stencil, parameters, {x, carry, grad_x, grad_weight, grad_affine},
                         static_cast<int>(branches), 2);
    backward.template run<StatisticsGradient<R>>({}, stencil, backward.lanes, x, outputs,
                                                 parameters, line);
  });
}

}  // namespace pdconv::cpu
