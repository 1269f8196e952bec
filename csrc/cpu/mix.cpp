// Stored branches through their batch norms, summed. The statistics and the norms' arithmetic are
// those of `moments` and `fold`. The passes here each read all the branches at once, in memory's
// order.
#include "cpu/base/box.h"
#include "cpu/base/parallel.h"
#include "cpu/base/partial_sums.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

// Where a branch lies in a dense tensor that may hold others too.
struct Placement {
  int owner = 0;
  Index width = 1;  // how many branches the tensor holds
  Index rank = 0;   // among them
};

// The branches, and their values as runs of neighbours: the channels of a pixel if they are
// interleaved, and otherwise some pixels of a channel. An item is a few runs for one thread.
class Runs {
 public:
  const int branches;
  const Index channels;
  const bool interleaved;

  Runs(const std::vector<int>& owners, bool interleaved, const View& out)
      : branches(static_cast<int>(owners.size())),
        channels(out.size[kChannel]),
        interleaved(interleaved),
        batch_(out.size[kBatch]),
        pixels_(out.size[kTime] * out.size[kRow] * out.size[kColumn]),
        pieces_(ceil_div(pixels_, tuning::kMixedPlanePixels)) {
    for (int b = 0; b < branches; ++b) {
      const auto first = owners.begin();
      places_[b] = {owners[b], std::count(first, owners.end(), owners[b]),
                    std::count(first, first + b, owners[b])};
    }
  }

  const Placement& operator[](int b) const { return places_[b]; }
  Index values_in_a_channel() const { return batch_ * pixels_; }

  Index channel_in_owner(int b, Index c) const {
    return interleaved ? places_[b].rank * channels + c : c * places_[b].width + places_[b].rank;
  }

  struct Item {
    Index first, count;  // its runs: pixels of the batch, or one plane
    Range along;         // its part of each run
    Index channel;       // of a plane
  };

  // In elements. Branches alternate run by run, in either layout.
  Index start(const Placement& place, Index run) const {
    return (run * place.width + place.rank) * (interleaved ? channels : pixels_);
  }

  int parts(int threads) const {
    return std::min<Index>(useful_threads(threads, 0.25 * branches * channels * batch_ * pixels_),
                           items());
  }

  // Calls `body(part, item, planar)`, whose last type carries its value.
  template <class Body>
  void share_out(int threads, Body&& body) const {
    parallel_parts(parts(threads), items(), [&](int part, Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        if (interleaved) {
          const Range own = range_of(i * tuning::kMixedPixels, tuning::kMixedPixels)
                                .within(values_in_a_channel());
          body(part, Item{own.begin, own.size(), {0, channels}, 0}, std::false_type{});
        } else {
          const Range piece =
              range_of(i % pieces_ * tuning::kMixedPlanePixels, tuning::kMixedPlanePixels)
                  .within(pixels_);
          body(part, Item{i / pieces_, 1, piece, i / pieces_ % channels}, std::true_type{});
        }
      }
    });
  }

 private:
  Index items() const {
    return interleaved ? ceil_div(values_in_a_channel(), tuning::kMixedPixels)
                       : batch_ * channels * pieces_;
  }

  const Index batch_, pixels_, pieces_;
  Placement places_[kMaxBranches];
};

// Rows of a number for each channel, padded with zeros.
template <class R>
class ChannelRows {
 public:
  ChannelRows(Index rows, Index channels)
      : pitch_(round_up(channels, kLanes<R>)), values_(Buffer<R>::zeros(rows * pitch_)) {}

  R* operator[](Index row) const { return &values_[row * pitch_]; }

 private:
  Index pitch_;
  Buffer<R> values_;
};

// The numbers of `row` that go with place i of an item's runs.
template <bool Planar, class R>
PDCONV_INLINE Vec<R> factors(const R* row, Index channel, Index i) {
  return Planar ? splat(row[channel]) : load(row + i);
}

// Calls `body(i, lanes)` for each vector of a run.
template <class R, class Body>
PDCONV_INLINE void for_each_vector(const Range along, Body body) {
  Index i = along.begin;
  for (; i + kLanes<R> <= along.end; i += kLanes<R>) body(i, kLanes<R>);
  if (i < along.end) body(i, static_cast<int>(along.end - i));
}

// out = the last row of `scales` + the sum of each branch times its row.
template <class T, class R = RealOf<T>>
void add_scaled(int threads, const Runs& runs, const std::vector<View>& stored,
                const ChannelRows<R>& scales, const View& out) {
  runs.share_out(threads, [&](int, const Runs::Item item, auto planar) {
    const int branches = runs.branches;
    for (Index run = item.first; run < item.first + item.count; ++run) {
      const T* sources[kMaxBranches];
      for (int b = 0; b < branches; ++b) {
        sources[b] = stored[runs[b].owner].at<T>() + runs.start(runs[b], run);
      }
      T* target = out.at<T>() + runs.start({}, run);
      for_each_vector<R>(item.along, [&](Index i, int lanes) PDCONV_INLINE_LAMBDA {
        Vec<R> sum = factors<planar()>(scales[branches], item.channel, i);
        for (int b = 0; b < branches; ++b) {
          sum += load(sources[b] + i, lanes) * factors<planar()>(scales[b], item.channel, i);
        }
        store(target + i, sum, lanes);
      });
    }
  });
}

// For each channel, the sum of the gradient times each branch, and then of the gradient alone.
template <class T, class R = RealOf<T>>
PartialChannelSums sum_products(int threads, const Runs& runs, const std::vector<View>& stored,
                                const View& grad) {
  const int branches = runs.branches;
  PartialChannelSums totals(runs.parts(threads), branches + 1, runs.channels);
  runs.share_out(threads, [&](int part, const Runs::Item item, auto planar) {
    // Sums stay in registers down a column of vectors, which a plane has only one of.
    const auto sum_column = [&](Index first, Index channel, auto walk) PDCONV_INLINE_LAMBDA {
      const T* sources[kMaxBranches] = {};
      Index steps[kMaxBranches] = {};
      for (int b = 0; b < branches; ++b) {
        sources[b] = stored[runs[b].owner].at<T>() + runs.start(runs[b], item.first) + first;
        steps[b] = planar() ? 1 : runs[b].width;
      }
      const T* incoming = grad.at<T>() + runs.start({}, item.first) + first;
      Vec<R> sums[kMaxBranches] = {};
      Vec<R> plain = {};
      walk([&](Index i, int lanes) PDCONV_INLINE_LAMBDA {
        const Vec<R> value = load(incoming + i, lanes);
        plain += value;
        PDCONV_UNROLL
        for (int b = 0; b < kMaxBranches; ++b) {
          if (b >= branches) break;
          sums[b] += value * load(sources[b] + i * steps[b], lanes);
        }
      });
      const auto add = [&](int row, Vec<R> sum) {
        double* total = totals.row(part, row) + channel;
        if (planar()) {
          *total += sum_lanes<R>(sum);
        } else {
          for (int lane = 0; lane < kLanes<R>; ++lane) total[lane] += sum[lane];
        }
      };
      PDCONV_UNROLL
      for (int b = 0; b < kMaxBranches; ++b) {
        if (b < branches) add(b, sums[b]);
      }
      add(branches, plain);
    };
    if (planar()) {
      return sum_column(0, item.channel, [&](auto visit) PDCONV_INLINE_LAMBDA {
        for_each_vector<R>(item.along, visit);
      });
    }
    for_each_vector<R>(item.along, [&](Index c, int lanes) PDCONV_INLINE_LAMBDA {
      sum_column(c, c, [&](auto visit) PDCONV_INLINE_LAMBDA {
        for (Index run = 0; run < item.count; ++run) visit(run * runs.channels, lanes);
      });
    });
  });
  return totals;
}

// A branch's gradient is scale * grad + slope * branch + offset, by its three rows of `lines`.
template <class T, class R = RealOf<T>>
void write_gradients(int threads, const Runs& runs, const std::vector<View>& stored,
                     const View& grad, const ChannelRows<R>& lines,
                     const std::vector<View>& grad_stored) {
  runs.share_out(threads, [&](int, const Runs::Item item, auto planar) {
    for (Index run = item.first; run < item.first + item.count; ++run) {
      const T* incoming = grad.at<T>() + runs.start({}, run);
      for (int b = 0; b < runs.branches; ++b) {
        const Placement& place = runs[b];
        if (!grad_stored[place.owner]) continue;
        const T* source = stored[place.owner].at<T>() + runs.start(place, run);
        T* target = grad_stored[place.owner].at<T>() + runs.start(place, run);
        const R* rows[] = {lines[3 * b], lines[3 * b + 1], lines[3 * b + 2]};
        for_each_vector<R>(item.along, [&](Index i, int lanes) PDCONV_INLINE_LAMBDA {
          const auto line = [&](int row) { return factors<planar()>(rows[row], item.channel, i); };
          const Vec<R> own = load(source + i, lanes) * line(1) + line(2);
          store(target + i, load(incoming + i, lanes) * line(0) + own, lanes);
        });
      }
    }
  });
}

template <class R>
View contiguous_view(R* data, DType dtype, Index first, Index second, Index third) {
  return {data, dtype, {first, second, third, 1, 1}, {second * third, third, 1}};
}

// `fold` on the batch's statistics, which are contiguous.
template <class R>
Fold with_statistics(Fold fold, R* statistics) {
  fold.statistics = contiguous_view(statistics, fold.matrix.dtype, 2, fold.branches, fold.outputs);
  return fold;
}

template <class R>
std::vector<R> gather_statistics(int threads, const Fold& fold, const Runs& runs,
                                 const std::vector<View>& stored) {
  Stencil point;
  point.count = 1;
  point.readers[0] = 1;
  std::vector<R> statistics(2 * fold.branches * fold.outputs);
  for (size_t owner = 0; owner < stored.size(); ++owner) {
    const Index channels = stored[owner].size[kChannel];
    std::vector<R> ones(channels, 1);
    std::vector<R> moments(2 * channels);
    moments_forward(threads, point, stored[owner],
                    contiguous_view(ones.data(), fold.matrix.dtype, 1, channels, 1), {},
                    contiguous_view(moments.data(), fold.matrix.dtype, 2, 1, channels));
    for (int b = 0; b < runs.branches; ++b) {
      if (runs[b].owner != static_cast<int>(owner)) continue;
      for (Index c = 0; c < runs.channels; ++c) {
        statistics[fold.place(0, b, c)] = moments[runs.channel_in_owner(b, c)];
        statistics[fold.place(1, b, c)] = moments[channels + runs.channel_in_owner(b, c)];
      }
    }
  }
  return statistics;
}

Path path_of(const Runs& runs) {
  return runs.interleaved ? paths::kUntiledChannels : paths::kUntiledColumns;
}

}  // namespace

Path mix_forward(int threads, const Fold& fold, const std::vector<int>& owners, bool interleaved,
                 const std::vector<View>& stored, const View& out, const Vector& used) {
  const Runs runs(owners, interleaved, out);
  with_real_type(out.dtype, [&](auto real) {
    using R = decltype(real);
    std::vector<R> statistics = gather_statistics<R>(threads, fold, runs, stored);
    std::vector<R> by_channel(runs.channels * runs.branches);
    const ChannelRows<R> scales(runs.branches + 1, runs.channels);
    fold_forward(1, with_statistics(fold, statistics.data()), false, {by_channel.data()},
                 {scales[runs.branches]}, used);
    for (Index c = 0; c < runs.channels; ++c) {
      for (int b = 0; b < runs.branches; ++b) scales[b][c] = by_channel[c * runs.branches + b];
    }
    with_storage_type<R>(out.dtype, [&](auto element) {
      add_scaled<decltype(element)>(threads, runs, stored, scales, out);
    });
  });
  return path_of(runs);
}

Path mix_backward(int threads, const Fold& fold, const std::vector<int>& owners, bool interleaved,
                  const std::vector<View>& stored, const Vector& used, const View& grad,
                  const std::vector<View>& grad_stored, const FoldGradients& grads) {
  const Runs runs(owners, interleaved, grad);
  const int branches = runs.branches;
  with_real_type(grad.dtype, [&](auto real) {
    using R = decltype(real);
    std::vector<R> grad_scales(runs.channels * branches);
    std::vector<R> grad_shift(runs.channels);
    with_storage_type<R>(grad.dtype, [&](auto element) {
      auto totals = sum_products<decltype(element)>(threads, runs, stored, grad);
      for (int b = 0; b < branches; ++b) totals.write(b, runs.channels, &grad_scales[b], branches);
      totals.write(branches, runs.channels, grad_shift.data());
    });

    const Fold whole = with_statistics(fold, &used.at<R>(0));
    std::vector<R> grad_statistics(2 * branches * runs.channels);
    FoldGradients all = grads;
    all.statistics = {grad_statistics.data()};
    fold_backward(1, whole, false, used, {grad_scales.data()}, {grad_shift.data()}, all);

    const double count = runs.values_in_a_channel();
    const ChannelRows<R> lines(3 * branches, runs.channels);
    for (int b = 0; b < branches; ++b) {
      const R share = pdconv::share_of<R>(whole, b);
      for (Index c = 0; c < runs.channels; ++c) {
        const ChannelNorm<R> norm(whole, b, c, used);
        const R slope = static_cast<R>(2 * grad_statistics[whole.place(1, b, c)] / count);
        lines[3 * b][c] = share * norm.scale;
        lines[3 * b + 1][c] = slope;
        lines[3 * b + 2][c] = static_cast<R>(grad_statistics[whole.place(0, b, c)] / count -
                                             double{slope} * norm.mean);
      }
    }
    with_storage_type<R>(grad.dtype, [&](auto element) {
      write_gradients<decltype(element)>(threads, runs, stored, grad, lines, grad_stored);
    });
  });
  return path_of(runs);
}

}  // namespace pdconv::cpu
