#include "cpu/dense/winograd.h"

namespace pdconv::cpu {
namespace {

// Applies a one-dimensional transform from N values to M along both axes of a square.
template <int N, int M, class V, class Transform>
PDCONV_INLINE void along_both(const V (&in)[N * N], V (&out)[M * M], Transform&& transform) {
  V halfway[M * N];
  PDCONV_UNROLL
  for (int j = 0; j < N; ++j) transform(in + j, halfway + j, N);
  PDCONV_UNROLL
  for (int i = 0; i < M; ++i) transform(halfway + i * N, out + i * M, 1);
}

// The transforms, on values `s` apart.
constexpr auto kSource = [](const auto* d, auto* v, int s) PDCONV_INLINE_LAMBDA {
  v[0] = d[0] - d[2 * s];
  v[s] = d[s] + d[2 * s];
  v[2 * s] = d[2 * s] - d[s];

  v[3 * s] = d[s] - d[3 * s];
};
constexpr auto kWeights = [](const auto* w, auto* u, int s) PDCONV_INLINE_LAMBDA {
  const auto ends = w[0] + w[2 * s];
  u[0] = w[0];
  u[s] = (ends + w[s]) / 2;
  u[2 * s] = (ends - w[s]) / 2;
  u[3 * s] = w[2 * s];
};
constexpr auto kWeightsAdjoint = [](const auto* u, auto* w, int s) PDCONV_INLINE_LAMBDA {
  const auto middle = (u[s] + u[2 * s]) / 2;
  w[0] = u[0] + middle;
  w[s] = (u[s] - u[2 * s]) / 2;
  w[2 * s] = middle + u[3 * s];
};
constexpr auto kResult = [](const auto* m, auto* y, int s) PDCONV_INLINE_LAMBDA {
  y[0] = m[0] + (m[s] + m[2 * s]);
  y[s] = (m[s] - m[2 * s]) - m[3 * s];
};
constexpr auto kResultAdjoint = [](const auto* y, auto* m, int s) PDCONV_INLINE_LAMBDA {
  m[0] = y[0];
  m[s] = y[0] + y[s];
  m[2 * s] = y[0] - y[s];
  m[3 * s] = -y[s];
};

template <class R>
PDCONV_INLINE void store_planes(R* target, Index plane, const Vec<R> (&values)[16]) {
  PDCONV_UNROLL
  for (int i = 0; i < 16; ++i) store(target + i * plane, values[i]);
}

template <class R>
PDCONV_INLINE void load_planes(const R* source, Index plane, Vec<R> (&values)[16]) {
  PDCONV_UNROLL
  for (int i = 0; i < 16; ++i) values[i] = load(source + i * plane);
}

Tap scaled(const Tap& a, int factor) { return {a.t * factor, a.y * factor, a.x * factor}; }

}  // namespace

std::optional<Square> Square::of(const Stencil& stencil, int direction, Index group_inputs,
                                 Index group_outputs) {
  if (is_strided(stencil)) return {};
  if (std::min(group_inputs, group_outputs) < tuning::kLeastWinogradChannels) return {};
  const Reach reach(stencil);
  const Tap halo = reach.halo();
  const Tap low = reach.low;
  const Tap centre = {low.t + halo.t / 2, low.y + halo.y / 2, low.x + halo.x / 2};
  const int d = std::max({halo.t, halo.y, halo.x}) / 2;
  const Tap down = halo.t ? Tap{1, 0, 0} : Tap{0, 1, 0};
  const Tap right = halo.x ? Tap{0, 0, 1} : Tap{0, 1, 0};
  const bool even = dot(halo, down) == 2 * d && dot(halo, right) == 2 * d;
  if (d == 0 || !even || halo.t + halo.y + halo.x != 4 * d) return {};
  Square square{scaled(centre, direction), scaled(down, d), scaled(right, d), {}};
  std::fill_n(square.index, 9, -1);
  for (int k = 0; k < stencil.count; ++k) {
    const Tap tap = stencil.taps[k];
    const Tap offset = {tap.t - centre.t, tap.y - centre.y, tap.x - centre.x};
    const Index row = dot(offset, down);
    const Index column = dot(offset, right);
    int& place = square.index[4 + direction * (3 * (row / d) + column / d)];
    if (row % d || column % d || place >= 0) return {};
    place = k;
  }
  if (stencil.count != 9 - (square.index[4] < 0)) return {};
  return square;
}

std::optional<Square> Square::over(const Stencil& stencil, int direction, const View& domain,
                                   const View& weight, Index groups) {
  const auto square = of(stencil, direction, weight.size[1], weight.size[0] / groups);
  if (!square) return {};
  const Box whole = {
      0, {}, {0, domain.size[kTime]}, {0, domain.size[kRow]}, {0, domain.size[kColumn]}};
  const bool fills =
      whole.pixels() >= tuning::kLeastWinogradFill * square->covering(whole).pixels();
  if (!fills || domain.size[kBatch] * whole.pixels() < tuning::kLeastWinogradPixels) return {};
  return square;
}

Box Square::covering(Box box) const {
  const Tap size = period();
  box.frames.end = box.frames.begin + round_up(box.frames.size(), size.t);
  box.rows.end = box.rows.begin + round_up(box.rows.size(), size.y);
  box.columns.end = box.columns.begin + round_up(box.columns.size(), size.x);
  return box;
}

template <class R>
void transform_weights(const Square& square, const Matrices<R>& weights,
                       const Matrices<R>& transformed, int threads) {
  const Index size = weights.matrix_size();
  const Index vectors = size / kLanes<R>;
  parallel_parts(
      useful_threads(threads, 40.0 * vectors), vectors, [&](int, Index begin, Index end) {
        for (Index i = begin * kLanes<R>; i < end * kLanes<R>; i += kLanes<R>) {
          Vec<R> taps[9], result[16];
          PDCONV_UNROLL
          for (int k = 0; k < 9; ++k) {
            taps[k] =
                square.index[k] < 0 ? Vec<R>{} : load(weights.data() + square.index[k] * size + i);
          }
          along_both<3, 4>(taps, result, kWeights);
          store_planes(transformed.data() + i, transformed.matrix_size(), result);
        }
      });
}

template <class R>
Winograd<R>::Winograd(const Square& square, const Matrices<R>& weights, const Matrices<R>* sums)
    : square_(square),
      weights_(weights),
      sums_(sums),
      gradient_(16, sums ? sums->rows() : 0, sums ? sums->columns() : 0) {
  if (sums) std::fill_n(gradient_.data(), gradient_.size(), R{0});
}

template <class R>
void Winograd<R>::run(const Tile<R>& source, const Box& box, const Epilogue<R>& epilogue,
                      const Tile<R>& partner) {
  const Index depth = source.box.channels.size();
  const Planes transformed = planes(source_, depth);
  const Index cells = square_.covering(box).pixels() / 4;
  const Index batch = round_up(ceil_div(cells, ceil_div(cells, kMostCells)), 2);
  const auto flush = [&] {
    transform_source(source, transformed);
    if (epilogue.out) convolve(transformed, depth, box, epilogue);
    if (sums_) accumulate(transformed, depth, box, partner);
    count_ = 0;
  };
  // Cells start in the first half of each period.
  const auto for_each_start = [](Range range, int period, auto&& body) {
    for (Index first = range.begin; first < range.end; first += period) {
      for (Index i = first; i < std::min(first + (period + 1) / 2, range.end); ++i) body(i);
    }
  };
  const Tap period = square_.period();
  for_each_start(box.frames, period.t, [&](Index t) {
    for_each_start(box.rows, period.y, [&](Index y) {
      for_each_start(box.columns, period.x, [&](Index x) {
        cells_[count_++] = {t, y, x};
        if (count_ == batch) flush();
      });
    });
  });
  if (count_ > 0) flush();
}

template <class R>
typename Winograd<R>::Planes Winograd<R>::planes(Scratch& scratch, Index channels) const {
  // An odd number of cache lines apart, the 16 planes fall in different sets.
  const Index pitch = pitch_for<R>(channels);
  const Index plane = kMostCells * pitch + kCacheLine / sizeof(R);
  return {scratch.reserve<R>(16 * plane), pitch, plane};
}

// Null for an absent tile, and for a pixel outside the box.
template <class R>
PDCONV_INLINE void Winograd<R>::corners(const Cell& cell, const Tile<R>& tile, const Box& box,
                                        R* (&places)[4]) const {
  const auto has = [&](const Tap& step) {
    return cell.t + step.t < box.frames.end && cell.y + step.y < box.rows.end &&
           cell.x + step.x < box.columns.end;
  };
  if (!tile) return void(std::fill_n(places, 4, nullptr));
  const bool below = has(square_.down);
  const bool beside = has(square_.right);
  const Index down = tile.offset(square_.down);
  const Index right = tile.offset(square_.right);
  R* first = tile.at(cell.t, cell.y, cell.x);
  places[0] = first;
  places[1] = beside ? first + right : nullptr;
  places[2] = below ? first + down : nullptr;
  places[3] = below && beside ? first + down + right : nullptr;
}

template <class R>
void Winograd<R>::transform_source(const Tile<R>& source, const Planes& transformed) const {
  const Index down = source.offset(square_.down);
  const Index right = source.offset(square_.right);
  const Index corner = source.offset(square_.centre) - down - right;
  const Index channels = source.box.channels.size();
  const Index plane = transformed.plane;
  for (int i = 0; i < count_; ++i) {
    const R* window = source.at(cells_[i].t, cells_[i].y, cells_[i].x) + corner;
    R* target = transformed.data + i * transformed.pitch;
    for (Index c = 0; c < channels; c += kLanes<R>) {
      Vec<R> values[16], result[16];
      PDCONV_UNROLL
      for (int k = 0; k < 16; ++k) values[k] = load(window + k / 4 * down + k % 4 * right + c);
      along_both<4, 4>(values, result, kSource);
      store_planes(target + c, plane, result);
    }
  }
}

template <class R>
void Winograd<R>::convolve(const Planes& transformed, Index depth, const Box& box,
                           const Epilogue<R>& epilogue) {
  constexpr Index L = kLanes<R>;
  constexpr Index kMostColumns = tuning::kMostChannelBytes / sizeof(R);
  Product<R> p;
  use_weights(p, weights_, depth, epilogue.out.box.channels.size());
  const Index channels = p.columns;
  const Index groups = std::exchange(p.groups, 1);
  const Index panel = round_up(ceil_div(channels, ceil_div(channels, kMostColumns)), L);
  const Index panels = ceil_div(channels, panel);
  const Planes products = planes(other_, panel);
  p.rows = count_;
  p.a_row = transformed.pitch;
  p.c_row = products.pitch;
  for (Index item = 0; item < groups * panels; ++item) {
    const Index group = item / panels;
    const Index column = item % panels * panel;
    p.columns = std::min(panel, channels - column);
    for (int k = 0; k < 16; ++k) {
      p.a = transformed.data + k * transformed.plane + group * p.a_group;
      p.b = weights_.data() + k * weights_.matrix_size() + group * p.b_group + column;
      p.c = products.data + k * products.plane;
      multiply(p);
    }
    const Index first = group * channels + column;
    const Index end = first + p.columns;
    for (int i = 0; i < count_; ++i) {
      R *out[4], *addend[4], *gate[4];
      corners(cells_[i], epilogue.out, box, out);
      corners(cells_[i], epilogue.addend, box, addend);
      corners(cells_[i], epilogue.gate, box, gate);
      for (Index c = first; c < end; c += L) {
        const int lanes = static_cast<int>(std::min(L, end - c));
        const Vec<R> bias = epilogue.bias ? load(epilogue.bias + c) : Vec<R>{};
        Vec<R> values[16], result[4];
        load_planes(products.data + i * products.pitch + (c - first), products.plane, values);
        along_both<4, 2>(values, result, kResult);
        PDCONV_UNROLL
        for (int k = 0; k < 4; ++k) {
          if (!out[k]) continue;
          Vec<R> value = epilogue.relu ? relu(result[k] + bias) : result[k] + bias;
          if (addend[k]) value += load(addend[k] + c, lanes);
          if (gate[k]) value = relu_gradient(value, load(gate[k] + c, lanes));
          store(out[k] + c, value, lanes);
        }
      }
    }
  }
}

template <class R>
void Winograd<R>::accumulate(const Planes& transformed, Index depth, const Box& box,
                             const Tile<R>& partner) {
  const Index channels = partner.box.channels.size();
  const Planes spread = planes(other_, channels);
  for (int i = 0; i < count_; ++i) {
    R* places[4];
    corners(cells_[i], partner, box, places);
    for (Index c = 0; c < channels; c += kLanes<R>) {
      const int lanes = static_cast<int>(std::min<Index>(kLanes<R>, channels - c));
      Vec<R> values[4], result[16];
      PDCONV_UNROLL
      for (int k = 0; k < 4; ++k) values[k] = places[k] ? load(places[k] + c, lanes) : Vec<R>{};
      along_both<2, 4>(values, result, kResultAdjoint);
      store_planes(spread.data + i * spread.pitch + c, spread.plane, result);
    }
  }
  Product<R> p;
  p.depth = count_;
  p.a_row = 1;
  p.a_depth = spread.pitch;
  p.b_depth = transformed.pitch;

  for (int k = 0; k < 16; ++k) {
    p.a = spread.data + k * spread.plane;
    p.b = transformed.data + k * transformed.plane;
    use_sums(p, gradient_, k, channels, depth);
    multiply(p);
  }
}

template <class R>
void Winograd<R>::finish() const {
  const Index size = sums_ ? sums_->matrix_size() : 0;
  for (Index i = 0; i < size; i += kLanes<R>) {
    Vec<R> values[16], taps[9];
    load_planes(gradient_.data() + i, size, values);
    along_both<4, 3>(values, taps, kWeightsAdjoint);
    for (int k = 0; k < 9; ++k) {
      if (square_.index[k] < 0) continue;
      R* sum = sums_->data() + square_.index[k] * size + i;
      store(sum, load(sum) + taps[k]);
    }
  }
}

template class Winograd<float>;
template class Winograd<double>;
template void transform_weights(const Square&, const Matrices<float>&, const Matrices<float>&, int);
template void transform_weights(const Square&, const Matrices<double>&, const Matrices<double>&,
                                int);

}  // namespace pdconv::cpu
