// The backward pass of the branches' statistics.
#include "backward.h"
#include "kernels.h"

namespace pdconv::cpu {
namespace {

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
    Window<R> x(tensors.x, lanes);
    Window<R> carry(tensors.carry, lanes);
    Window<R> grad_x(tensors.grad_x, lanes);
    for (Index item; take(item);) {
      const Box box = tiling[item];
      const Tile<R> in = x.read(box);
      const Tile<R> extra = carry.read(box);
      const Tile<R> out = grad_x.open(box);
      const Index runs = planar ? box.channels.size() : box.columns.size();
      const Index length = planar ? box.columns.size() : box.channels.size();
      const auto step = [&](const Tile<R>& tile) {
        return !tile ? 0 : planar ? tile.channel : tile.pixel;
      };
      const R* slope = line.row(0) + box.channels.begin;
      const R* offset = line.row(1) + box.channels.begin;
      for_each_band(box, 1, [&](const Box& row) {
        const R* source = in.at(row);
        const R* addend = extra ? extra.at(row) : nullptr;
        R* target = out.at(row);
        for (Index run = 0; run < runs; ++run) {
          for (Index i = 0; i < length; i += kLanes<R>) {
            const int count = static_cast<int>(std::min<Index>(kLanes<R>, length - i));
            const Vec<R> value = load(source + i, count);
            const Vec<R> own = planar ? value * slope[run] + offset[run]
                                      : value * load(slope + i) + load(offset + i);
            store(target + i, addend ? own + load(addend + i, count) : own, count);
          }
          source += step(in);
          addend += step(extra);
          target += step(out);
        }
      });
      grad_x.close();
    }
  });
}

}  // namespace

void moments_backward(int threads, const Stencil& stencil, const View& grad, const View& moments,
                      const View& x, const View& weight, const View& affine, const View& carry,
                      const View& grad_x, const View& grad_weight, const View& grad_affine) {
  with_real_type(x.dtype, [&](auto real) {
    using R = decltype(real);
    const DepthwiseParameters<R> parameters(weight, true, {}, affine);
    const View outputs = output_shape(stencil, x);
    const Index branches = weight.size[0];
    const Index channels = x.size[kChannel];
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
        line.row(0)[c] *= w * w;
        line.row(1)[c] *= w;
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
