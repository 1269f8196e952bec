// The depthwise stencil's forward passes: its outputs, or only its branches' statistics.
#include "depthwise.h"

#include "direct.h"
#include "kernels.h"
#include "prefetch.h"

namespace pdconv::cpu {
namespace {

template <class R>
Tiling output_tiling(int threads, const Stencil& stencil, const View& x, Lanes lanes,
                     int branches) {
  const View out = output_shape(stencil, x);
  const Index buffers = 1 + Index{stencil.stride_y} * stencil.stride_x;
  const double cycles = elements(out) * (branches * stencil.count + 8) / kLanes<R>;
  return {out, depthwise_shape<R>(x, lanes, Reach(stencil).halo(), buffers), threads, cycles};
}

// Calls `body` with the part of the box in the rows and columns of `interior`, and with those
// around it.
template <class Body>
void for_each_piece(const Box& box, const Box& interior, Body&& body) {
  const Range rows = overlap(box.rows, interior.rows);
  const Range columns = overlap(box.columns, interior.columns);
  if (rows.empty() || 2 * columns.size() < box.columns.size()) return body(box);
  const auto visit = [&](Range piece_rows, Range piece_columns) {
    const Box piece{box.n, box.channels, box.frames, piece_rows, piece_columns};
    if (!piece.empty()) body(piece);
  };
  visit({box.rows.begin, rows.begin}, box.columns);
  visit(rows, columns);
  visit(rows, {box.columns.begin, columns.begin});
  visit(rows, {columns.end, box.columns.end});
  visit({rows.end, box.rows.end}, box.columns);
}

template <class R>
void forward(int threads, const Stencil& stencil, const View& x, const View& weight,
             const View& bias, const View& out) {
  const Lanes lanes = lanes_for<R>(x, stencil);
  const DepthwiseParameters<R> parameters(weight, false, bias, {});
  const Reach reach(stencil);
  const Tiling tiling = output_tiling<R>(threads, stencil, x, lanes, 1);
  const TapOrder order(stencil, -1, 1, slides_down(x, lanes, stencil));
  const Index sy = stencil.stride_y;
  const Index sx = stencil.stride_x;
  const Box interior = divided({0,
                                {},
                                {},
                                {-reach.low.y, x.size[kRow] - reach.high.y},
                                {-reach.low.x, x.size[kColumn] - reach.high.x}},
                               sy, sx);
  parallel_claims(tiling.parts(), tiling.size(), [&](auto&& take) {
    Window<R> input(x, lanes);
    Window<R> output(out, lanes);
    Prefetcher prefetcher(x);
    for (Index item; take(item);) {
      const Box box = tiling[item];
      const Box next = tiling[item + 1];
      prefetcher.plan({{x, reach.around(next, sy, sx)}, {out, next}});
      const Tile<R> result = output.open(box);
      const auto filter_piece = [&](const Box& piece) {
        const Tile<R> in = input.read(reach.around(piece, sy, sx), parameters.prologue(stencil));
        for_each_group<R>(lanes, box.channels, [&](const Group<R>& group) {
          const Taps<R> taps(stencil, order, in, group, parameters.weights);
          filter_box(stencil, group, taps, in, group.pick(parameters.bias.data()), false, result,
                     piece);
        });
      };
      // With a stride, copying all the inputs would cost more than filtering them.
      const bool in_place = input.direct() && lanes == Lanes::kChannels && is_strided(stencil);
      in_place ? for_each_piece(box, interior, filter_piece) : filter_piece(box);
      output.close();
    }
  });
}

// Each tile's values are centred on their own mean, and tiles merge in fp64 (Chan et al., 1979), so
// a large mean cannot cancel the variance.
struct Spread {
  double count = 0;
  double mean = 0;
  double squares = 0;

  void merge(const Spread& other) {
    if (other.count == 0) return;
    const double gap = other.mean - mean;
    const double share = other.count / (count + other.count);
    squares += other.squares + gap * gap * count * share;
    mean += gap * share;
    count += other.count;
  }
};

template <class R>
void merge_spread(const Group<R>& group, const Tile<R>& tile, const Box& box, Spread* spreads) {
  const Sweep sweep = group.sweep(box);
  const bool planar = group.lanes == Lanes::kColumns;
  const R count = static_cast<R>(box.pixels());
  Vec<R> sums = {};
  Vec<R> squares = {};
  for (Index t = box.frames.begin; t < box.frames.end; ++t) {
    sums += sum(sweep, group.cursor(tile, t, box));
  }
  const Vec<R> mean = (planar ? splat(sum_lanes<R>(sums)) : sums) / count;
  for (Index t = box.frames.begin; t < box.frames.end; ++t) {
    squares += sum_of_squares(sweep, group.cursor(tile, t, box), mean);
  }
  if (planar) squares = splat(sum_lanes<R>(squares));
  for (int i = 0; i < group.channels; ++i) {
    spreads[group.channel + i].merge({count, mean[i], squares[i]});
  }
}

template <class R>
void moments(int threads, const Stencil& stencil, const View& x, const View& weight,
             const View& affine, const View& result) {
  const Lanes lanes = lanes_for<R>(x, stencil, weight.size[0]);
  const DepthwiseParameters<R> parameters(weight, true, {}, affine);
  const Reach reach(stencil);
  const int branches = static_cast<int>(weight.size[0]);
  const Index channels = x.size[kChannel];
  const Index count = branches * channels;
  const Tiling tiling = output_tiling<R>(threads, stencil, x, lanes, branches);
  const std::vector<TapOrder> orders =
      branch_orders(stencil, branches, 1, slides_down(x, lanes, stencil));
  std::vector<Spread> spreads(tiling.parts() * count);
  parallel_parts(tiling.parts(), tiling.size(), [&](int part, Index begin, Index end) {
    Window<R> input(x, lanes);
    Scratch output;
    Prefetcher prefetcher(x);
    for (Index item = begin; item < end; ++item) {
      prefetcher.plan({{x, reach.around(tiling[item + 1], stencil.stride_y, stencil.stride_x)}});
      const Box box = tiling[item];
      const Tile<R> in = input.read(reach.around(box, stencil.stride_y, stencil.stride_x),
                                    parameters.prologue(stencil));
      for_each_group<R>(lanes, box.channels, [&](const Group<R>& group) {
        const Tile<R> z = output.tile<R>(group.narrowed(box), lanes);
        for (int b = 0; b < branches; ++b) {
          const Taps<R> taps(stencil, orders[b], in, group, parameters.weights);
          filter_box(stencil, group, taps, in, Vec<R>{}, false, z, box);
          merge_spread(group, z, box, spreads.data() + part * count + b * channels);
        }
      });
    }
  });
  for (Index i = 0; i < count; ++i) {
    for (int part = 1; part < tiling.parts(); ++part) spreads[i].merge(spreads[part * count + i]);
    result.at<R>()[i] = static_cast<R>(spreads[i].mean);
    result.at<R>()[count + i] = static_cast<R>(spreads[i].squares / spreads[i].count);
  }
}

}  // namespace

void depthwise_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                       const View& bias, const View& out) {
  if (try_direct_forward(threads, stencil, x, weight, bias, out)) return;
  with_real_type(
      x.dtype, [&](auto real) { forward<decltype(real)>(threads, stencil, x, weight, bias, out); });
}

void moments_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                     const View& affine, const View& result) {
  with_real_type(x.dtype, [&](auto real) {
    moments<decltype(real)>(threads, stencil, x, weight, affine, result);
  });
}

void sum_channels(int threads, const View& grad, const View& sums) {
  with_real_type(grad.dtype, [&](auto real) {
    using R = decltype(real);
    const Lanes lanes = lanes_for<R>(grad, {});
    const Tiling tiling(grad, depthwise_shape<R>(grad, lanes, {}, 1), threads, elements(grad) / 4);
    Totals totals(tiling.parts(), 1, grad.size[kChannel]);
    parallel_parts(tiling.parts(), tiling.size(), [&](int part, Index begin, Index end) {
      Window<R> window(grad, lanes);
      for (Index item = begin; item < end; ++item) {
        const Box box = tiling[item];
        add_channel_sums(lanes, window.read(box), box, totals.row(part, 0));
      }
    });
    totals.write(0, grad.size[kChannel], sums.at<R>());
  });
}

}  // namespace pdconv::cpu
