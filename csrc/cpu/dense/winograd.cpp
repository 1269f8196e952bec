#include "cpu/dense/winograd.h"

namespace pdconv::cpu {

template <class R>
Winograd<R>::Winograd(const Square& square, const Matrices<R>& weights, const Matrices<R>* sums)
    : square_(square),
      weights_(weights),
      sums_(sums),
      gradient_(square.points(), sums ? sums->rows() : 0, sums ? sums->columns() : 0),
      cells_{square, {}, {}} {
  if (sums) std::fill_n(gradient_.data(), gradient_.size(), R{0});
}

template <class R>
void Winograd<R>::run(const Tile<R>& source, const Box& box, const Epilogue<R>& epilogue,
                      const Tile<R>& partner) {
  const Index depth = source.box.channels.size();
  const Index count = square_.cells(box);
  const Index batch = round_up(ceil_div(count, ceil_div(count, tuning::kMostWinogradCells)), 2);
  const auto flush = [&] {
    const Planes<R> transformed = planes(source_, depth);
    cells_.transform_source(source, transformed);
    if (epilogue.out) convolve(transformed, depth, epilogue);
    if (sums_) accumulate(transformed, depth, partner);
    cells_.firsts.clear();
  };
  cells_.box = box;
  square_.for_each_cell(box, [&](const Cell& cell) {
    cells_.firsts.push_back(cell);
    if (cells_.size() == batch) flush();
  });
  if (cells_.size() > 0) flush();
}

template <class R>
Planes<R> Winograd<R>::planes(Scratch& scratch, Index channels) const {
  Planes<R> result = Planes<R>::shaped(cells_.size(), channels);
  result.data = scratch.reserve<R>(square_.points() * result.plane);
  return result;
}

template <class R>
void Winograd<R>::convolve(const Planes<R>& transformed, Index depth, const Epilogue<R>& epilogue) {
  constexpr Index kMostColumns = tuning::kMostChannelBytes / sizeof(R);
  Product<R> p;
  use_weights(p, weights_, depth, epilogue.out.box.channels.size());
  const Index channels = p.columns;
  const Index groups = std::exchange(p.groups, 1);
  const Index panel = round_up(ceil_div(channels, ceil_div(channels, kMostColumns)), kLanes<R>);
  const Index panels = ceil_div(channels, panel);
  const Planes<R> products = planes(other_, panel);
  p.rows = cells_.size();
  p.a_row = transformed.pitch;
  p.c_row = products.pitch;
  for (Index item = 0; item < groups * panels; ++item) {
    const Index group = item / panels;
    const Index column = item % panels * panel;
    p.columns = std::min(panel, channels - column);
    for (int k = 0; k < square_.points(); ++k) {
      p.a = transformed.of(k) + group * p.a_group;
      p.b = weights_.data() + k * weights_.matrix_size() + group * p.b_group + column;
      p.c = products.of(k);
      multiply(p);
    }
    finite_ &=
        cells_.write_results(products, range_of(group * channels + column, p.columns), epilogue);
  }
}

template <class R>
void Winograd<R>::accumulate(const Planes<R>& transformed, Index depth, const Tile<R>& partner) {
  const Index channels = partner.box.channels.size();
  const Planes<R> spread = planes(other_, channels);
  cells_.spread(partner, spread);
  Product<R> p;
  p.depth = cells_.size();
  p.a_row = 1;
  p.a_depth = spread.pitch;
  p.b_depth = transformed.pitch;
  for (int k = 0; k < square_.points(); ++k) {
    p.a = spread.of(k);
    p.b = transformed.of(k);
    use_sums(p, gradient_, k, channels, depth);
    multiply(p);
  }
}

template <class R>
bool Winograd<R>::finish() const {
  if (sums_) add_to_taps(square_, gradient_, *sums_);
  return finite_ || square_.side == 2;
}

template class Winograd<float>;
template class Winograd<double>;

}  // namespace pdconv::cpu
