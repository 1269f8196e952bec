#include "cpu/depthwise/lag_moments.h"

#include "cpu/base/filter/lag_loops.h"
#include "cpu/base/prefetch.h"
#include "cpu/base/tile_access.h"
#include "cpu/base/vector_axis.h"
#include "cpu/depthwise/spread.h"

namespace pdconv::cpu {
namespace {

constexpr VectorAxis kAxis = VectorAxis::kChannels;

// Tiles share out the tensors' memory. Only one bundle of a tile is copied at a time.
template <class R>
TileShape lag_shape(const View& x, Tap halo) {
  TileShape shape = channelwise_shape<R>(x, kAxis, halo, 1, tuning::kMostLagChannelBytes);
  shape.pixel_bytes = std::min(shape.pixel_bytes, tuning::kMostLagPixelBytes);
  shape.multiple.x = kBendPixels;
  return shape;
}

// Rows of values by channel, in which the few sums outside the tiles are done.
class Table {
 public:
  Table(Index rows, Index channels) : channels_(channels), values_(rows * channels) {}
  double* operator[](Index row) { return values_.data() + row * channels_; }

 private:
  Index channels_;
  std::vector<double> values_;
};

template <class R>
const R* weights_of(const DepthwiseParameters<R>& parameters, Index branch, int tap) {
  return parameters.weights.row(tap) + branch * parameters.weights.matrix_size();
}

template <class R>
Table weight_sums(const Lags& lags, const DepthwiseParameters<R>& parameters) {
  const Index channels = lags.x.size[kChannel];
  Table sums(lags.taps.size(), channels);
  for (size_t b = 0; b < lags.taps.size(); ++b) {
    for (int k : lags.taps[b]) {
      const R* w = weights_of(parameters, b, k);
      for (Index c = 0; c < channels; ++c) sums[b][c] += w[c];
    }
  }
  return sums;
}

// Both passes take their tiles last to first. The kernels before and after them go first to last,
// so each starts on memory that is still in the last-level cache.

// What both passes gather: the input's spread, a sum for each lag, and `extra` rows from the rim.
template <class R>
struct Gathered {
  const Index channels, lag_count, rows;
  const Tiling tiling;
  std::vector<Spread> spreads;
  PartialChannelSums sums;

  Gathered(int threads, const Lags& lags, Tap halo, Index extra)
      : channels(lags.x.size[kChannel]),
        lag_count(lags.steps.size()),
        rows(lag_count + extra),
        tiling(lags.x, lag_shape<R>(lags.x, halo), threads,
               elements(lags.x) * (lag_count + 8) / kLanes<R>),
        spreads(tiling.parts() * channels),
        sums(tiling.parts(), rows, channels) {}

  Table merged() {
    merge_parts(spreads, channels);
    Table totals(rows, channels);
    for (Index row = 0; row < rows; ++row) sums.write(row, channels, totals[row]);
    return totals;
  }
};

// One thread's tile of a bundle of the input, and its work on that.
template <class R>
class Worker {
 public:
  Worker(const Lags& lags, const DepthwiseParameters<R>& parameters, Gathered<R>& gathered,
         int part)
      : lags_(lags),
        parameters_(parameters),
        gathered_(gathered),
        part_(part),
        offsets_(gathered.lag_count),
        lag_sums_(sums_.reserve<Vec<R>>(gathered.lag_count)) {}

  void load(const Bundle<R>& bundle, const Box& box) {
    in_ = input_.tile<R>(bundle.narrowed(box), kLanes<R>);
    load_tile(lags_.x, in_, parameters_.prologue(lags_.stencil));
    for (size_t i = 0; i < offsets_.size(); ++i) offsets_[i] = in_.offset(lags_.steps[i]);
  }

  // Has `loop(lags, input, t)` sum over each frame of `domain`, and takes the spread of `box`.
  template <class Loop>
  void gather(const Bundle<R>& bundle, const Box& box, const Box& domain, Loop&& loop) {
    for (Index t = box.frames.begin; t < box.frames.end; ++t) {
      loop(LagSums<R>{gathered_.lag_count, offsets_.data(), lag_sums_},
           bundle.cursor(in_, t, domain), t);
      for (Index i = 0; i < gathered_.lag_count; ++i)
        bundle.add(lag_sums_[i], gathered_.sums.row(part_, i));
    }
    merge_spread(bundle, in_, box, gathered_.spreads.data() + part_ * gathered_.channels);
  }

  void add_from_rim(const Bundle<R>& bundle, Index row, Vec<R> sums) {
    bundle.add(sums, gathered_.sums.row(part_, gathered_.lag_count + row));
  }

  // Calls `body(branch, z)` with tiles z that hold each branch's outputs in `box` but outside the
  // image.
  template <class Body>
  void for_each_rim(const Bundle<R>& bundle, const Box& box, Body&& body) {
    const Box own = bundle.narrowed(box);
    for (const Box& side : outside(own, own.within(lags_.x))) {
      if (side.empty()) continue;
      const Tile<R> z = rim_.tile<R>(side, kLanes<R>);
      const Box image = in_.box.within(lags_.x);
      for (size_t b = 0; b < lags_.taps.size(); ++b) {
        clear_tile(z);
        for_each_tap(bundle, b, z, image, in_, [&](int, Vec<R> w, auto&& for_each_pixel) {
          for_each_pixel([&](R* total, Vec<R> u, R*) { store(total, cpu::load(total) + w * u); });
        });
        body(b, z);
      }
    }
  }

  // Calls `body(tap, weight, for_each_pixel)` for the branch's taps that lead from z into `inputs`.
  // That gives each such pixel's place in z, its input, and the input's place in `beside`.
  template <class Body>
  PDCONV_INLINE void for_each_tap(const Bundle<R>& bundle, Index branch, const Tile<R>& z,
                                  const Box& inputs, const Tile<R>& beside, Body&& body) const {
    for (int k : lags_.taps[branch]) {
      const Tap tap = lags_.stencil.taps[k];
      const Range rows = overlap(inputs.rows, {z.box.rows.begin + tap.y, z.box.rows.end + tap.y});
      const Range columns =
          overlap(inputs.columns, {z.box.columns.begin + tap.x, z.box.columns.end + tap.x});
      if (rows.empty() || columns.empty()) continue;
      const bool downward = rows.size() > columns.size();
      const Index lines = std::min(rows.size(), columns.size());
      const Index length = std::max(rows.size(), columns.size());
      const auto for_each_pixel = [&](auto&& visit) PDCONV_INLINE_LAMBDA {
        for (Index t = z.box.frames.begin; t < z.box.frames.end; ++t) {
          for (Index line = 0; line < lines; ++line) {
            const Place place{line, 0, 1, downward};
            const auto own =
                bundle.cursor(z, t, rows.begin - tap.y, columns.begin - tap.x).at(place);
            const auto input = bundle.cursor(in_, t, rows.begin, columns.begin).at(place);
            const auto other = bundle.cursor(beside, t, rows.begin, columns.begin).at(place);
            for (Index i = 0; i < length; ++i) {
              visit(own.data + i * own.step, cpu::load(input.data + i * input.step),
                    other.data + i * other.step);
            }
          }
        }
      };
      body(k, bundle.pick(weights_of(parameters_, branch, k)), for_each_pixel);
    }
  }

 private:
  const Lags& lags_;
  const DepthwiseParameters<R>& parameters_;
  Gathered<R>& gathered_;
  const int part_;
  Scratch input_, rim_, sums_;
  std::vector<Index> offsets_;
  Vec<R>* const lag_sums_;
  Tile<R> in_;
};

// The stencil that gives the input its gradient: each lag's weight, then the centre's slope and
// offset.
template <class R>
void merge_branches(const Lags& lags, const DepthwiseParameters<R>& parameters,
                    const Matrices<R>& line, Table& sums, const Matrices<R>& merged) {
  const Index channels = lags.x.size[kChannel];
  const Index count = lags.steps.size();
  Table exact(count + 2, channels);
  for (const Lags::Pair& pair : lags.pairs) {
    const R* slope = line.row(2 * pair.branch);
    const R* first = weights_of(parameters, pair.branch, pair.first);
    const R* second = weights_of(parameters, pair.branch, pair.second);
    double* weight = exact[pair.lag];
    for (Index c = 0; c < channels; ++c) weight[c] += double{slope[c]} * first[c] * second[c];
  }
  for (size_t b = 0; b < lags.taps.size(); ++b) {
    for (Index c = 0; c < channels; ++c) {
      exact[count][c] += sums[b][c] * sums[b][c] * line.row(2 * b)[c];
      exact[count + 1][c] += sums[b][c] * line.row(2 * b + 1)[c];
    }
  }
  std::fill_n(merged.data(), merged.size(), R{0});
  for (Index row = 0; row < count + 2; ++row) std::copy_n(exact[row], channels, merged.row(row));
}

// Sets `margin`, outside `inner`, to what takes the rim's share out of the input's gradient, and
// gathers the rim's share of the weights'.
template <class R>
void backpropagate_rim(Worker<R>& worker, const Bundle<R>& bundle, const Lags& lags,
                       const Matrices<R>& line, const Box& inner, const Tile<R>& margin) {
  const Box& box = margin.box;
  for (const Box& side : outside(box, inner)) {
    if (side.empty()) continue;
    for_each_band(side, 1, [&](const Box& row) {
      R* const first = margin.at(row);
      for (Index x = 0; x < row.columns.size(); ++x) store(first + x * kLanes<R>, Vec<R>{});
    });
  }
  worker.for_each_rim(bundle, lags.reach.reversed().around(box), [&](Index b, const Tile<R>& z) {
    const Vec<R> slope = bundle.pick(line.row(2 * b));
    const Vec<R> offset = bundle.pick(line.row(2 * b + 1));
    worker.for_each_tap(bundle, b, z, box, margin, [&](int k, Vec<R> w, auto&& for_each_pixel) {
      Vec<R> products = {};
      Vec<R> inputs = {};
      for_each_pixel([&](const R* output, Vec<R> u, R* target) {
        const Vec<R> own = load(output);
        store(target, load(target) - w * (slope * own + offset));
        products += own * u;
        inputs += u;
      });
      const Index row = 2 * (b * lags.stencil.count + k);
      worker.add_from_rim(bundle, row, products);
      worker.add_from_rim(bundle, row + 1, inputs);
    });
  });
}

// `totals` has the sums of u * bend, which are -D, and then for each branch and tap the rim's
// sums of z * u and of u.
template <class R>
void write_weight_gradient(const Lags& lags, const DepthwiseParameters<R>& parameters, Table& sums,
                           Gathered<R>& gathered, const View& grad, const View& grad_weight) {
  const Index channels = gathered.channels;
  const Index taps = lags.stencil.count;
  Table totals = gathered.merged();
  Table bends(lags.taps.size() * taps, channels);
  for (const Lags::Pair& pair : lags.pairs) {
    for (const auto& [own, other] :
         {std::pair(pair.first, pair.second), std::pair(pair.second, pair.first)}) {
      const R* w = weights_of(parameters, pair.branch, other);
      const double* lag = totals[pair.lag];
      double* sum = bends[pair.branch * taps + own];
      for (Index c = 0; c < channels; ++c) sum[c] += w[c] * lag[c] / 2;
    }
  }
  std::fill_n(grad_weight.at<R>(), lags.taps.size() * channels * taps, R{0});
  for (size_t b = 0; b < lags.taps.size(); ++b) {
    for (Index c = 0; c < channels; ++c) {
      const Spread& u = gathered.spreads[c];
      const auto rim = [&](int k, int which) {
        return totals[gathered.lag_count + 2 * (b * taps + k) + which][c];
      };
      double rim_outputs = 0;
      for (int k : lags.taps[b]) rim_outputs += weights_of(parameters, b, k)[c] * rim(k, 1);
      const double mean = sums[b][c] * u.mean - rim_outputs / u.count;
      const double shared = sums[b][c] * u.squares + rim_outputs * u.mean;
      const double by_mean = grad.at<R>(0, b)[c] / u.count;
      const double by_variance = 2 * grad.at<R>(1, b)[c] / u.count;
      for (int k : lags.taps[b]) {
        const double covariance = shared + bends[b * taps + k][c] - rim(k, 0) + mean * rim(k, 1);
        grad_weight.at<R>(b, c)[k] =
            static_cast<R>(by_variance * covariance + by_mean * (u.mean * u.count - rim(k, 1)));
      }
    }
  }
}

}  // namespace

template <class R>
void lag_moments_forward(int threads, const Lags& lags, const View& x,
                         const DepthwiseParameters<R>& parameters, const View& result) {
  const Index branches = lags.taps.size();
  const Tap halo = lags.halo;
  const Reach backward = lags.reach.reversed();
  // From the rim come each branch's sum and its sum of squares.
  Gathered<R> gathered(threads, lags, {0, halo.y, 2 * halo.x}, 2 * branches);
  const Tiling& tiling = gathered.tiling;
  parallel_parts(tiling.parts(), tiling.size(), [&](int part, Index begin, Index end) {
    Worker<R> worker(lags, parameters, gathered, part);
    Prefetcher prefetcher(x);
    for (Index item = end - 1; item >= begin; --item) {
      prefetcher.plan({{x, lags.around(tiling[std::max(item - 1, begin)])}});
      const Box box = tiling[item];
      // A difference counts if either of its ends is in the image, and no lag leads up.
      const Box domain = lags.past_edges(box, halo, {0, 0, halo.x});
      const Box outputs = lags.past_edges(box, lags.reach.high, backward.high);
      Box reads = lags.around(domain);
      reads.rows.begin = std::min(domain.rows.begin, box.rows.begin + lags.reach.low.y);
      for_each_bundle<R>(kAxis, box.channels, [&](const Bundle<R>& bundle) {
        worker.load(bundle, reads);
        worker.gather(bundle, box, domain, [&](const LagSums<R>& sums, Cursor<R> in, Index) {
          square_differences(bundle.runs(domain), sums, in);
        });
        worker.for_each_rim(bundle, outputs, [&](Index b, const Tile<R>& z) {
          const Runs all{1, z.box.pixels(), kLanes<R>, kLanes<R>};
          const Distances<R> rim = sum_distances(all, Cursor<R>{z.data, kLanes<R>}, Vec<R>{});
          worker.add_from_rim(bundle, 2 * b, rim.sum);
          worker.add_from_rim(bundle, 2 * b + 1, rim.squares);
        });
      });
    }
  });

  const Index channels = gathered.channels;
  Table totals = gathered.merged();
  Table sums = weight_sums(lags, parameters);
  Table differences(branches, channels);
  for (const Lags::Pair& pair : lags.pairs) {
    const R* first = weights_of(parameters, pair.branch, pair.first);
    const R* second = weights_of(parameters, pair.branch, pair.second);
    const double* lag = totals[pair.lag];
    double* total = differences[pair.branch];
    for (Index c = 0; c < channels; ++c) total[c] += lag[c] * first[c] * second[c];
  }
  for (Index b = 0; b < branches; ++b) {
    for (Index c = 0; c < channels; ++c) {
      const Spread& u = gathered.spreads[c];
      const double s = sums[b][c];
      const double rim = totals[gathered.lag_count + 2 * b][c];
      const double rim_squares = totals[gathered.lag_count + 2 * b + 1][c];
      const double squares = s * s * u.squares - differences[b][c] - rim_squares +
                             rim * (2 * s * u.mean - rim / u.count);
      result.at<R>(0, b)[c] = static_cast<R>(s * u.mean - rim / u.count);
      result.at<R>(1, b)[c] = static_cast<R>(std::max(squares, 0.0) / u.count);
    }
  }
}

template <class R>
void lag_moments_backward(int threads, const Lags& lags, const DepthwiseParameters<R>& parameters,
                          const View& grad, const Matrices<R>& line,
                          const BackwardTensors& tensors) {
  const Index taps = lags.stencil.count;
  Gathered<R> gathered(threads, lags, {0, 2 * lags.halo.y, 2 * lags.halo.x},
                       2 * lags.taps.size() * taps);
  const Index count = gathered.lag_count;
  const Tiling& tiling = gathered.tiling;
  Table sums = weight_sums(lags, parameters);
  const Matrices<R> merged(1, count + 2, gathered.channels);
  merge_branches(lags, parameters, line, sums, merged);
  const View none;
  const View& carried = tensors.grad_x ? tensors.carry : none;
  const BackwardTensors affine_alone{tensors.x, none, none, none, none, tensors.grad_affine};
  ParameterGradients<R> affine_gradient(tiling.parts(), 0, 0, affine_alone);
  const auto run_part = [&](auto element, int part, Index begin, Index end) {
    using T = decltype(element);
    Worker<R> worker(lags, parameters, gathered, part);
    Scratch margin_values, picked;
    Vec<R>* const weights = picked.reserve<Vec<R>>(count + 2);
    TileAccess<T> x(parameters.affine.data() ? tensors.x : none);
    TileAccess<T> carry(carried);
    TileAccess<T> grad_x(tensors.grad_x);
    Prefetcher prefetcher(tensors.x);
    for (Index item = end - 1; item >= begin; --item) {
      const Box box = tiling[item];
      const Box next = tiling[std::max(item - 1, begin)];
      prefetcher.plan({{tensors.x, lags.around(next)}, {carried, next}, {tensors.grad_x, next}});
      const Tile<T> raw = x.read(box);
      const Tile<T> addend = carry.read(box);
      const Tile<T> result = grad_x.open(box);
      const Box inner = lags.clear_of_rim(box);
      for_each_bundle<R>(kAxis, box.channels, [&](const Bundle<R>& bundle) {
        worker.load(bundle, lags.around(box));
        const Tile<R> values = margin_values.tile<R>(bundle.narrowed(box), kLanes<R>);
        backpropagate_rim(worker, bundle, lags, line, inner, values);
        for (Index i = 0; i < count + 2; ++i) weights[i] = bundle.pick(merged.row(i));
        AffineSums<R> affine = parameters.affine_of(bundle);
        worker.gather(bundle, box, box, [&](const LagSums<R>& lag_sums, Cursor<R> in, Index t) {
          const Margin<R> margin{
              bundle.cursor(values, t, box),
              range_of(inner.rows.begin - box.rows.begin, inner.rows.size()),
              range_of(inner.columns.begin - box.columns.begin, inner.columns.size())};
          const InputCursors<T> inputs{bundle.cursor(raw, t, box), bundle.cursor(addend, t, box),
                                       bundle.cursor(result, t, box)};
          backpropagate_bends(bundle.runs(box), lag_sums, weights, in, margin, inputs, affine);
        });
        affine_gradient.add_affine(part, bundle, affine);
      });
      grad_x.close();
    }
  };
  parallel_parts(tiling.parts(), tiling.size(), [&](int part, Index begin, Index end) {
    with_tile_type<R>(kAxis, {&tensors.x, &carried, &tensors.grad_x},
                      [&](auto element) { run_part(element, part, begin, end); });
  });
  affine_gradient.write();
  if (tensors.grad_weight)
    write_weight_gradient(lags, parameters, sums, gathered, grad, tensors.grad_weight);
}

#define PDCONV_INSTANTIATE(R)                                                                      \
  template void lag_moments_forward(int, const Lags&, const View&, const DepthwiseParameters<R>&,  \
                                    const View&);                                                  \
  template void lag_moments_backward(int, const Lags&, const DepthwiseParameters<R>&, const View&, \
                                     const Matrices<R>&, const BackwardTensors&);
PDCONV_INSTANTIATE(float)
PDCONV_INSTANTIATE(double)

}  // namespace pdconv::cpu
