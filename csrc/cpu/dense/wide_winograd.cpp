#include "cpu/dense/wide_winograd.h"

#include "cpu/base/channel_sums.h"
#include "cpu/base/partial_sums.h"
#include "cpu/base/tiling.h"
#include "cpu/dense/cells.h"
#include "cpu/dense/gradient_loader.h"

namespace pdconv::cpu {
namespace {

// Cuts channels into even runs of whole vectors: `least` of them, if there are enough.
template <class R>
struct Panels {
  Index channels, width;

  explicit Panels(Index count, Index least = 1) : channels(count) {
    const Index panels = std::max(ceil_div(count * sizeof(R), tuning::kMostWidePanelBytes), least);
    width = round_up(ceil_div(count, panels), kLanes<R>);
  }

  Index size() const { return ceil_div(channels, width); }
  Range operator[](Index panel) const { return range_of(panel * width, width).within(channels); }
};

// The cells that share one transform of the weights.
template <class R>
struct Round {
  std::vector<Cells<R>> boxes;
  std::vector<Index> starts;  // each box's first cell
  Index cells = 0;
  bool first = true;
};

// Calls `body(round)` until all of `domain` is done.
template <class R, class Body>
void for_each_round(const Square& square, const View& domain, Body&& body) {
  const TileShape shape{
      domain.size[kChannel], 2 * tuning::kMostWidePanelBytes, {}, square.period()};
  const Tiling tiling(domain, shape, 1, 0);
  Index total = 0;
  for (Index item = 0; item < tiling.size(); ++item) total += square.cells(tiling[item]);
  const Index enough = ceil_div(total, ceil_div(total, tuning::kWideRoundCells));
  Round<R> round;
  for (Index item = 0; item < tiling.size(); ++item) {
    Cells<R> cells{square, tiling[item], {}};
    square.for_each_cell(cells.box, [&](const Cell& cell) { cells.firsts.push_back(cell); });
    round.starts.push_back(round.cells);
    round.cells += cells.size();
    round.boxes.push_back(std::move(cells));
    if (round.cells < enough && item + 1 < tiling.size()) continue;
    body(round);
    round = {{}, {}, 0, false};
  }
}

// A round's cells at Winograd's points, with planes of their own for each panel.
template <class R>
class Transformed {
 public:
  const Panels<R> panels;

  Transformed(const Square& square, Index channels, Index least_panels = 1)
      : panels(channels, least_panels), points_(square.points()) {}

  void reserve(Index cells) {
    first_ = Planes<R>::shaped(cells, panels.width);
    first_.data = scratch_.reserve<R>(panels.size() * points_ * first_.plane);
  }

  Planes<R> operator[](Index panel) const {
    return {first_.data + panel * points_ * first_.plane, first_.pitch, first_.plane};
  }

  // Calls `body(cells, their box with a panel's channels, their planes)` for a part's share.
  template <class Body>
  void fill(const Round<R>& round, int part, int parts, Body&& body) const {
    const Range items = share_of(round.boxes.size() * panels.size(), part, parts);
    for (Index item = items.begin; item < items.end; ++item) {
      const Index i = item / panels.size();
      const Index panel = item % panels.size();
      const Cells<R>& cells = round.boxes[i];
      body(cells, cells.box.with_channels(panels[panel]), (*this)[panel].from(round.starts[i]));
    }
  }

 private:
  const int points_;
  Scratch scratch_;
  Planes<R> first_;
};

template <class R>
View block_of(View weight, Range outputs, Range inputs) {
  weight.data = weight.at<R>(outputs.begin, inputs.begin);
  weight.size[0] = outputs.size();
  weight.size[1] = inputs.size();
  return weight;
}

// Sums the products that make the channels `made`, along the weight's `axis`, and has
// `write(cells, their box with those channels, their products)` finish them.
template <class R, class Write>
void convolve(const Square& square, const Round<R>& round, const Transformed<R>& source,
              const View& weight, int axis, Range made, Write&& write) {
  Scratch scratch;
  Planes<R> products = Planes<R>::shaped(round.cells, made.size());
  products.data = scratch.reserve<R>(square.points() * products.plane);
  for (Index panel = 0; panel < source.panels.size(); ++panel) {
    const Range read = source.panels[panel];
    const View block =
        axis == 0 ? block_of<R>(weight, made, read) : block_of<R>(weight, read, made);
    const Matrices<R> taps(block, 1 - axis, axis);
    const Matrices<R> weights(square.points(), read.size(), made.size());
    transform_weights(square, taps, weights, 1);
    const Planes<R> values = source[panel];
    for (int k = 0; k < square.points(); ++k) {
      Product<R> p;
      use_weights(p, weights, read.size(), made.size());
      p.rows = round.cells;
      p.a = values.of(k);
      p.a_row = values.pitch;
      p.b += k * weights.matrix_size();
      p.c = products.of(k);
      p.c_row = products.pitch;
      if (panel > 0) p.add_to_c();
      multiply(p);
    }
  }
  for (size_t i = 0; i < round.boxes.size(); ++i) {
    const Cells<R>& cells = round.boxes[i];
    write(cells, cells.box.with_channels(made), products.from(round.starts[i]));
  }
}

// Adds a round's share to a block of the weights' gradient.
template <class R>
void add_weight_gradient(const Square& square, const Round<R>& round, const Planes<R>& inputs,
                         const Planes<R>& grads, const View& block) {
  const Matrices<R> gradient(square.points(), block.size[1], block.size[0]);
  for (int k = 0; k < square.points(); ++k) {
    Product<R> p;
    use_sums(p, gradient, k, block.size[1], block.size[0]);
    p.addend = nullptr;
    p.depth = round.cells;
    p.a = inputs.of(k);
    p.a_row = 1;
    p.a_depth = inputs.pitch;
    p.b = grads.of(k);
    p.b_depth = grads.pitch;
    multiply(p);
  }
  const Matrices<R> sums = round.first ? Matrices<R>(block.size[2], block.size[1], block.size[0])
                                       : Matrices<R>(block, 1, 0);
  if (round.first) std::fill_n(sums.data(), sums.size(), R{0});
  add_to_taps(square, gradient, sums);
  sums.store(block, 1, 0, 1);
}

}  // namespace

bool wide_forward(int threads, const Stencil& stencil, const Square& square, const View& x,
                  const View& weight, const View& bias, const View& residual, bool relu_input,
                  bool relu, const View& out) {
  std::atomic<bool> finite = true;
  with_real_type(x.dtype, [&](auto real) {
    using R = decltype(real);
    const Matrices<R> biases(bias, 1, 0);
    const Reach reach(stencil);
    const Panels<R> outputs(out.size[kChannel], threads);
    Transformed<R> inputs(square, x.size[kChannel]);
    for_each_round<R>(square, out, [&](const Round<R>& round) {
      inputs.reserve(round.cells);
      parallel_parts(threads, threads, [&](int part, Index, Index) {
        Scratch scratch;
        inputs.fill(round, part, threads, [&](const Cells<R>& cells, Box box, Planes<R> planes) {
          const Tile<R> tile = scratch.tile<R>(reach.around(square.covering(box)));
          load_tile(x, tile, {false, nullptr, nullptr, relu_input});
          cells.transform_source(tile, planes);
        });
      });
      parallel_claims(std::min<int>(threads, outputs.size()), outputs.size(), [&](auto&& take) {
        TileAccess<R> addend(residual);
        TileAccess<R> output(out);
        const auto write = [&](const Cells<R>& cells, Box box, Planes<R> products) {
          const R* own = bias ? biases.data() + box.channels.begin : nullptr;
          const Epilogue<R> epilogue{output.open(box), own, relu, addend.read(box)};
          if (!cells.write_results(products, {0, box.channels.size()}, epilogue)) finite = false;
          output.close();
        };
        for (Index panel; take(panel);)
          convolve(square, round, inputs, weight, 0, outputs[panel], write);
      });
    });
  });
  return finite;
}

bool wide_backward(int threads, const Stencil& stencil, const Square& square, const View& grad,
                   const View& x, const View& weight, bool relu_input, const View& relu_out,
                   const View& grad_x, const View& grad_weight, const View& grad_bias) {
  std::atomic<bool> finite = true;
  with_real_type(x.dtype, [&](auto real) {
    using R = decltype(real);
    const View none;
    const Reach reach = Reach(stencil).reversed();
    Transformed<R> inputs(square, x.size[kChannel], threads / 2);
    Transformed<R> grads(square, grad.size[kChannel]);
    PartialChannelSums totals(threads, 1, grad.size[kChannel]);
    // Panels of the input's gradient, and then blocks of the weights'.
    const Index panels = grad_x ? inputs.panels.size() : 0;
    const Index blocks = grad_weight ? inputs.panels.size() * grads.panels.size() : 0;
    for_each_round<R>(square, x, [&](const Round<R>& round) {
      inputs.reserve(grad_weight ? round.cells : 0);
      grads.reserve(round.cells);
      parallel_parts(threads, threads, [&](int part, Index, Index) {
        GradientLoader<R> loader(grad, relu_out, none);
        grads.fill(round, part, threads, [&](const Cells<R>& cells, Box box, Planes<R> planes) {
          const Tile<R> tile = loader.load(reach.around(square.covering(box)));
          cells.transform_source(tile, planes);
          if (grad_bias) add_channel_sums(VectorAxis::kChannels, tile, box, totals.row(part, 0));
        });
        if (!grad_weight) return;
        TileAccess<R> input(x);
        inputs.fill(round, part, threads, [&](const Cells<R>& cells, Box box, Planes<R> planes) {
          cells.spread(input.read(box, {false, nullptr, nullptr, relu_input}), planes);
        });
      });
      std::atomic<Index> next = 0;
      parallel_parts(threads, threads, [&](int, Index, Index) {
        TileAccess<R> gate(relu_input ? x : none);
        TileAccess<R> output(grad_x);
        const auto write = [&](const Cells<R>& cells, Box box, Planes<R> products) {
          const Epilogue<R> epilogue{output.open(box), nullptr, false, {}, gate.read(box)};
          if (!cells.write_results(products, {0, box.channels.size()}, epilogue)) finite = false;
          output.close();
        };
        for (Index item; (item = next++) < panels + blocks;) {
          if (item < panels) {
            convolve(square, round, grads, weight, 1, inputs.panels[item], write);
            continue;
          }
          const Index i = (item - panels) % inputs.panels.size();
          const Index o = (item - panels) / inputs.panels.size();
          add_weight_gradient(square, round, inputs[i], grads[o],
                              block_of<R>(grad_weight, grads.panels[o], inputs.panels[i]));
        }
      });
    });
    if (grad_bias) totals.write(0, grad.size[kChannel], grad_bias.at<R>());
  });
  return finite;
}

}  // namespace pdconv::cpu
