// All of a box's tiles have the row length of the one with the halo. A frame is then one long run
// however short its rows are, and what lands between the rows is ignored.
#include "cpu/dense/few_channels.h"

#include <functional>

#include "cpu/base/channel_sums.h"
#include "cpu/base/gemm.h"
#include "cpu/base/partial_sums.h"
#include "cpu/base/phases.h"
#include "cpu/base/tiling.h"

namespace pdconv::cpu {
namespace {

// How many channels a group has, in the tensor that a pass reads and in the one that it writes.
struct Grouping {
  Index sources, results;

  // Calls `body` with each run of the sources that `channels` of the result depend on.
  template <class Body>
  void for_each_turn(Range channels, Body&& body) const {
    const Index end = ceil_div(channels.end, results) * sources;
    for (Index c = channels.begin / results * sources; c < end;
         c += tuning::kMostFewChannelsPlanes) {
      body(Range{c, std::min(c + tuning::kMostFewChannelsPlanes, end)});
    }
  }

  // Calls `body(sources, results)` with each group's share of these.
  template <class Body>
  void for_each_group(Range all_sources, Range all_results, Body&& body) const {
    for (Index g = all_sources.begin / sources; g * sources < all_sources.end; ++g) {
      body(overlap(all_sources, {g * sources, (g + 1) * sources}),
           overlap(all_results, {g * results, (g + 1) * results}));
    }
  }
};

template <class R>
Tiling few_channels_tiling(int threads, const Stencil& stencil, const View& result,
                           const View& source, const Grouping& grouping) {
  const Index channels = std::min(result.size[kChannel], tuning::kMostFewChannelsPlanes);
  const Index planes =
      2 * channels + std::min(source.size[kChannel], tuning::kMostFewChannelsPlanes) + 8;
  const TileShape shape{channels, planes * Index{sizeof(R)}, Reach(stencil).halo()};
  return {result, shape, threads,
          elements(result) * (grouping.sources * stencil.count + 8) / kLanes<R>};
}

// The values from the first of a frame of `box` to its last.
template <class R>
Index run_length(const Tile<R>& tile, const Box& box) {
  return (box.rows.size() - 1) * tile.row + box.columns.size();
}

// tile = combine(tile, other) over whole planes, for tiles of the same shape.
template <class R, class Combine>
void combine_planes(const Tile<R>& tile, const Tile<R>& other, Combine&& combine) {
  const Index count = tile.box.channels.size() * tile.channel;
  for (Index i = 0; i < count; i += kLanes<R>) {
    store(tile.data + i, combine(load(tile.data + i), load(other.data + i)));
  }
}

template <class R>
void gate(const Tile<R>& grad, const Tile<R>& relu_out) {
  combine_planes(grad, relu_out, [](Vec<R> g, Vec<R> y) { return relu_gradient(g, y); });
}

// The weights are the product's A, and the planes its B.
template <class R>
void forward(int threads, const Stencil& stencil, const View& x, const View& weight,
             const View& bias, const View& residual, bool relu_input, bool relu, const View& out) {
  const Index inputs = weight.size[1];
  const Index taps = stencil.count;
  const Grouping grouping{inputs, weight.size[0] * inputs / x.size[kChannel]};
  const Tiling tiling = few_channels_tiling<R>(threads, stencil, out, x, grouping);
  const std::vector<Phase> phases =
      split_phases(stencil, {1, stencil.stride_y, stencil.stride_x}, false);
  const Index halo = Reach(stencil).halo().x / stencil.stride_x;
  parallel_claims(tiling.parts(), tiling.size(), [&](auto&& take) {
    Scratch input, output;
    Term terms[kMaxTaps];
    for (Index item; take(item);) {
      const Box box = tiling[item];
      const Tile<R> result = output.planes<R>(box, box.columns.size() + halo);
      for (Index o = box.channels.begin; o < box.channels.end; ++o) {
        std::fill_n(result.plane(o).data, result.channel, bias ? bias.at<R>()[o] : R{0});
      }
      const auto add = [&](const Phase& phase, Range channels) {
        const Box needed = Reach(phase.stencil).around(box.with_channels(channels));
        const Tile<R> in = input.planes<R>(needed, result.row);
        load_tile(phase.of(x), in, {stencil.replicate_time, nullptr, nullptr, relu_input});
        const Tap corner = Reach(phase.stencil).low;
        Index count = 0;
        for (int k = 0; k < taps; ++k) {
          if (phase.stencil.readers[k])
            terms[count++] = {k, in.offset(phase.stencil.taps[k]) - in.offset(corner)};
        }
        grouping.for_each_group(channels, box.channels, [&](Range sources, Range results) {
          Product<R> p;
          p.rows = results.size();
          p.columns = run_length(in, box);
          p.depth = sources.size();
          p.a = weight.at<R>(results.begin, sources.begin % inputs);
          p.a_row = inputs * taps;
          p.a_depth = taps;
          p.b_depth = in.channel;
          p.c_row = result.channel;
          p.terms = terms;
          p.term_count = count;
          for (Index t = box.frames.begin; t < box.frames.end; ++t) {
            p.b = in.plane(sources.begin).data + (t - box.frames.begin) * in.frame;
            p.c = result.plane(results.begin).at(t, box.rows.begin, box.columns.begin);
            p.add_to_c();
            multiply(p);
          }
        });
      };
      grouping.for_each_turn(box.channels, [&](Range channels) {
        for (const Phase& phase : phases) add(phase, channels);
      });
      if (relu) combine_planes(result, result, [](Vec<R> y, Vec<R>) { return cpu::relu(y); });
      if (residual) {
        const Tile<R> addend = input.planes<R>(box, result.row);
        load_tile(residual, addend);
        combine_planes(result, addend, std::plus<>());
      }
      store_tile(out, result, box);
    }
  });
}

// Each pair of an output and an input channel is a channel of a depthwise stencil. It writes only
// the gradients of the phase's inputs and taps.
template <class R>
void backward(int threads, const Phase& phase, const View& grad, const View& x, const View& weight,
              bool relu_input, const View& relu_out, const View& grad_x, const View& grad_weight,
              const View& grad_bias) {
  const Stencil& stencil = phase.stencil;
  const Index outputs = weight.size[0];
  const Index inputs = weight.size[1];
  const Index pairs = outputs * inputs;
  const Grouping grouping{pairs / x.size[kChannel], inputs};
  const View by_pair{
      weight.data, weight.dtype, {pairs, stencil.count, 1, 1, 1}, {stencil.count, 1}};
  const Matrices<R> weights(by_pair, 1, 0);
  const Tiling tiling = few_channels_tiling<R>(threads, stencil, x, grad, grouping);
  const Reach reach(stencil);
  const TapOrder order(stencil, 0, -1, true);
  PartialChannelSums totals(tiling.parts(), stencil.count + 1, pairs);
  parallel_parts(tiling.parts(), tiling.size(), [&](int part, Index begin, Index end) {
    Scratch input, output, gradient, rectified;
    for (Index item = begin; item < end; ++item) {
      const Box box = tiling[item];
      Box padded = box;
      padded.frames = with_replicas(box.frames, x.size[kTime], stencil, reach);
      const Box needed = reach.reversed().around(padded);
      const Tile<R> in = input.planes<R>(box, needed.columns.size());
      const Tile<R> result = grad_x ? output.planes<R>(box, in.row) : Tile<R>{};
      load_tile(x, in, {false, nullptr, nullptr, relu_input});
      if (result) clear_tile(result);
      Box run = box;
      run.rows.end = run.rows.begin + 1;
      run.columns.end = run.columns.begin + run_length(in, box);
      const auto visit = [&](const Tile<R>& g, Index o, Index c) {
        const Bundle<R> pair{VectorAxis::kColumns, o * inputs + c % inputs, 1};
        const Bundle<R> from{VectorAxis::kColumns, o, 1};
        const Bundle<R> to{VectorAxis::kColumns, c, 1};
        const Taps<R> taps(stencil, order, g, pair, weights);
        Sums<R> sums(order.count, {});
        for (Index t = padded.frames.begin; t < padded.frames.end; ++t) {
          const Index real = std::clamp(t, box.frames.begin, box.frames.end - 1);
          const Cursor<R> total = to.cursor(result, real, box);
          backpropagate(to.runs(run), taps, from.cursor(g, t, box),
                        {to.cursor(in, real, box), total, total}, sums);
        }
        for (int i = 0; i < order.count; ++i) {
          if (order.index[i] >= 0) pair.add(sums.weights[i], totals.row(part, order.index[i]));
        }
        if (grad_bias && c % inputs == 0)
          add_channel_sums(VectorAxis::kColumns, g, from.narrowed(box),
                           totals.row(part, stencil.count));
      };
      grouping.for_each_turn(box.channels, [&](Range channels) {
        if (!phase.used) return;
        const Tile<R> g = gradient.planes<R>(needed.with_channels(channels), in.row);
        load_tile(grad, g);
        if (relu_out) {
          const Tile<R> y = rectified.planes<R>(g.box, g.row);
          load_tile(relu_out, y);
          gate(g, y);
        }
        grouping.for_each_group(channels, box.channels, [&](Range sources, Range results) {
          for (Index c = results.begin; c < results.end; ++c) {
            for (Index o = sources.begin; o < sources.end; ++o) visit(g, o, c);
          }
        });
      });
      if (result && relu_input) gate(result, in);
      if (result) store_tile(grad_x, result, box);
    }
  });
  for (int k = 0; grad_weight && k < stencil.count; ++k) {
    if (stencil.readers[k]) totals.write(k, pairs, grad_weight.at<R>() + k, stencil.count);
  }
  if (grad_bias) totals.write(stencil.count, outputs, grad_bias.at<R>());
}

}  // namespace

void few_channels_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                          const View& bias, const View& residual, bool relu_input, bool relu,
                          const View& out) {
  with_real_type(x.dtype, [&](auto real) {
    forward<decltype(real)>(threads, stencil, x, weight, bias, residual, relu_input, relu, out);
  });
}

void few_channels_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                           const View& weight, bool relu_input, const View& relu_out,
                           const View& grad_x, const View& grad_weight, const View& grad_bias) {
  const Tap period = {1, stencil.stride_y, stencil.stride_x};
  // A phase that no tap reads still has zeros to write.
  for (const Phase& phase : split_phases(stencil, period, false, bool(grad_x))) {
    with_real_type(x.dtype, [&](auto real) {
      backward<decltype(real)>(threads, phase, grad, phase.of(x), weight, relu_input, relu_out,
                               phase.of(grad_x), grad_weight, grad_bias);
    });
  }
}

}  // namespace pdconv::cpu
