// The backward pass of the branches' statistics.

#include "cpu/base/lane_masks.h"
#include "cpu/depthwise/filter_box.h"
#include "cpu/depthwise/lag_moments.h"
#include "cpu/depthwise/tiled_backward.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

// The gradient that the statistics give a branch's output z: slope * z + offset, recomputed at the
// real output positions only.
template <class R>
class StatisticsGradient {
 public:
  StatisticsGradient(const Stencil& stencil, VectorAxis vector_axis, const View& x,
                     const View& outputs, const DepthwiseParameters<R>& parameters,
                     const Matrices<R>& line)
      : stencil_(stencil),
        vector_axis_(vector_axis),
        x_(x),
        outputs_(outputs),
        parameters_(parameters),
        line_(line),
        orders_(branch_orders(stencil, line.rows() / 2, 1, slides_down(x, vector_axis, stencil))) {}

  Prefetcher::Request reads(const Box& box) const {
    return {x_, Reach(stencil_).around(box, stencil_.stride_y, stencil_.stride_x)};
  }

  void prepare(const Box& box) {
    box_ = box;
    real_ = box.within(outputs_);
    if (real_.empty()) return;
    in_ = input_.tile<R>(reads(real_).box, vector_axis_);
    load_tile(x_, in_, parameters_.prologue(stencil_));
  }

  Tile<R> gradient(const Bundle<R>& bundle, int branch) {
    const Tile<R> tile = output_.tile<R>(bundle.narrowed(box_), vector_axis_);
    // All branches and bundles write the same pixels, so the others stay zero.
    const bool first = branch == 0 && bundle.channel == box_.channels.begin;
    if (first && real_.pixels() != box_.pixels()) clear_tile(tile);
    if (real_.empty()) return tile;
    Taps<R> taps(stencil_, orders_[branch], in_, bundle, parameters_.weights);
    const Vec<R> slope = bundle.pick(line_.row(2 * branch));
    for (int i = 0; i < taps.order.count; ++i) taps.weights[i] *= slope;
    filter_box(stencil_, bundle, taps, in_, bundle.pick(line_.row(2 * branch + 1)), false, tile,
               real_);
    return tile;
  }

 private:
  const Stencil& stencil_;
  const VectorAxis vector_axis_;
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
template <class T, class R>
void add_line(int threads, VectorAxis vector_axis, const Matrices<R>& line, const View& input,
              const View& carried, const View& result) {
  const bool planar = vector_axis == VectorAxis::kColumns;
  const TileShape shape =
      channelwise_shape<R>(input, vector_axis, {}, 3, tuning::kMostStreamedChannelBytes);
  const Tiling tiling(input, shape, threads, elements(input) / 2);
  parallel_claims(tiling.parts(), tiling.size(), [&](auto&& take) {
    TileAccess<T> x(input, vector_axis);
    TileAccess<T> carry(carried, vector_axis);
    TileAccess<T> grad_x(result, vector_axis);
    for (Index item; take(item);) {
      const Box box = tiling[item];
      const Tile<T> in = x.read(box);
      const Tile<T> extra = carry.read(box);
      const Tile<T> out = grad_x.open(box);
      const Index runs = planar ? box.channels.size() : box.columns.size();
      const Index length = planar ? box.columns.size() : box.channels.size();
      const auto step = [&](const Tile<T>& tile) {
        return !tile ? 0 : planar ? tile.channel : tile.pixel;
      };
      const Index whole = length / kLanes<R> * kLanes<R>;
      const LaneMask<R> last{0, static_cast<int>(length - whole)};
      const R* slope = line.row(0) + box.channels.begin;
      const R* offset = line.row(1) + box.channels.begin;
      for_each_band(box, 1, [&](const Box& row) {
        for (Index run = 0; run < runs; ++run) {
          const T* source = in.at(row) + run * step(in);
          const T* addend = extra ? extra.at(row) + run * step(extra) : nullptr;
          T* target = out.at(row) + run * step(out);
          const auto visit = [&](Index i, const auto& lanes) PDCONV_INLINE_LAMBDA {
            const Vec<R> value = load(source + i, lanes);
            const Vec<R> own = planar ? value * slope[run] + offset[run]
                                      : value * load(slope + i) + load(offset + i);
            store(target + i, addend ? own + load(addend + i, lanes) : own, lanes);
          };
          for (Index i = 0; i < whole; i += kLanes<R>) visit(i, AllLanes{});
          if (whole < length) visit(whole, last);
        }
      });
      grad_x.close();
    }
  });
}

template <class R>
void scale_and_shift(int threads, const Matrices<R>& line, View x, View carry, View grad_x) {
  join_planar_rows({&x, &carry, &grad_x});
  const VectorAxis vector_axis = vector_axis_for<R>(x, {});
  with_tile_type<R>(vector_axis, {&x, &carry, &grad_x}, [&](auto element) {
    add_line<decltype(element)>(threads, vector_axis, line, x, carry, grad_x);
  });
}

}  // namespace

Path moments_backward(int threads, const Stencil& stencil, const View& grad, const View& moments,
                      const View& x, const View& weight, const View& affine, const View& carry,
                      const View& grad_x, const View& grad_weight, const View& grad_affine) {
  return with_real_type(x.dtype, [&](auto real) {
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
      if (grad_x) scale_and_shift(threads, line, x, carry, grad_x);
      return paths::kScaleAndShift;
    }
    if (const auto lags =
            Lags::of(stencil, branches, x, vector_axis_for<R>(x, stencil, branches))) {
      lag_moments_backward(threads, *lags, parameters, grad, line, tensors);
      return paths::kLags;
    }
    Backward<R> backward(threads, stencil, parameters, tensors, static_cast<int>(branches));
    return backward.template run<StatisticsGradient<R>>(stencil, backward.vector_axis, x, outputs,
                                                        parameters, line);
  });
}

}  // namespace pdconv::cpu
