// The fold. A vector holds one row of taps, or in the backward one row of a branch's weights.
#include "fold.h"

#include <array>
#include <vector>

#include "cpu/base/buffer.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

// A branch's rows of the matrix, or their transpose, with each row padded to whole vectors.
template <class R>
struct PaddedMatrix {
  int rows = 0;
  int columns = 0;
  Index pitch = 0;
  Buffer<R> values;

  PaddedMatrix() = default;
  PaddedMatrix(const R* source, int rows, int columns, Index row_stride, Index column_stride)
      : rows(rows),
        columns(columns),
        pitch(round_up(columns, kLanes<R>)),
        values(Buffer<R>::zeros(rows * pitch)) {
    for (int r = 0; r < rows; ++r) {
      for (int c = 0; c < columns; ++c) {
        values[r * pitch + c] = source[r * row_stride + c * column_stride];
      }
    }
  }

  int lanes_from(int column) const { return std::min(columns - column, kLanes<R>); }

  // A vector of the columns of N rows @ this. Several rows hide each other's latency.
  template <int N>
  PDCONV_INLINE void multiply(const R* row, Index row_stride, Index stride, int column,
                              Vec<R> (&sums)[N]) const {
    for (int r = 0; r < rows; ++r, row += stride) {
      const Vec<R> entries = load(values.data() + r * pitch + column);
      PDCONV_UNROLL
      for (int n = 0; n < N; ++n) sums[n] += entries * row[n * row_stride];
    }
  }
};

template <class R>
struct BranchMatrices {
  PaddedMatrix<R> of[kMaxBranches];
  R shares[kMaxBranches] = {};
  double cycles = 0;

  BranchMatrices(const Fold& fold, bool transposed) {
    const R* rows = fold.matrix.at<R>();
    const int taps = fold.taps();
    for (int b = 0; b < fold.branches; ++b) {
      const int count = fold.weights[b].count;
      of[b] = transposed ? PaddedMatrix<R>(rows, taps, count, 1, taps)
                         : PaddedMatrix<R>(rows, count, taps, taps, 1);
      shares[b] = share_of<R>(fold, b);
      rows += count * taps;
      cycles += 1.0 * fold.outputs * fold.inputs() * of[b].rows * of[b].pitch / kLanes<R>;
    }
  }
};

// Calls `body(input, N)` for runs of N inputs that cover them all.
template <class Body>
PDCONV_INLINE void for_each_run(Index inputs, Body&& body) {
  constexpr int kRun = 4;
  Index input = 0;
  for (; input + kRun <= inputs; input += kRun) body(input, std::integral_constant<int, kRun>{});
  for (; input < inputs; ++input) body(input, std::integral_constant<int, 1>{});
}

// Writes one output's rows of taps: the sum of the branches from `first` to `end`.
template <class R>
void fold_output(const Fold& fold, const BranchMatrices<R>& matrices, Index output, int first,
                 int end, R* out) {
  R factors[kMaxBranches];
  for (int b = first; b < end; ++b) {
    factors[b] = matrices.shares[b] * ChannelNorm<R>(fold, b, output).scale;
  }
  const int taps = fold.taps();
  const R one = 1;
  for_each_run(fold.inputs(), [&](Index input, auto run) {
    for (int tap = 0; tap < taps; tap += kLanes<R>) {
      Vec<R> totals[run] = {};
      for (int b = first; b < end; ++b) {
        const BranchWeights& weights = fold.weights[b];
        Vec<R> sums[run] = {};
        matrices.of[b].multiply(weights ? weights.row<R>(output, input) : &one,
                                weights.input_stride, weights.stride, tap, sums);
        for (int n = 0; n < run; ++n) totals[n] += sums[n] * factors[b];
      }
      for (int n = 0; n < run; ++n) {
        store(out + (input + n) * taps + tap, totals[n], matrices.of[0].lanes_from(tap));
      }
    }
  });
}

template <class R>
PDCONV_INLINE Vec<R> load_strided(const R* source, Index stride, int count) {
  if (stride == 1) return load(source, count);
  Vec<R> values = {};
  for (int lane = 0; lane < count; ++lane) values[lane] = source[lane * stride];
  return values;
}

template <class R>
PDCONV_INLINE void store_strided(R* target, Index stride, Vec<R> values, int count) {
  if (stride == 1) return store(target, values, count);
  for (int lane = 0; lane < count; ++lane) target[lane * stride] = values[lane];
}

// Writes the gradient of one output's weights in one branch. Returns that of their factor, if it
// `is_needed`.
template <class R>
R differentiate_weights(const Fold& fold, const PaddedMatrix<R>& transposed,
                        const BranchWeights& weights, const BranchWeights& wanted, Index output,
                        const R* grad, R factor, bool is_needed) {
  const int taps = fold.taps();
  const R one = 1;
  Vec<R> products = {};
  for_each_run(fold.inputs(), [&](Index input, auto run) {
    for (int j = 0; j < weights.count; j += kLanes<R>) {
      const int lanes = transposed.lanes_from(j);
      Vec<R> sums[run] = {};
      transposed.multiply(grad + input * taps, taps, 1, j, sums);
      for (int n = 0; n < run; ++n) {
        if (is_needed) {
          const R* row = weights ? weights.row<R>(output, input + n) : &one;
          products += sums[n] * load_strided(row + j * weights.stride, weights.stride, lanes);
        }
        if (wanted) {
          store_strided(wanted.row<R>(output, input + n) + j * wanted.stride, wanted.stride,
                        sums[n] * factor, lanes);
        }
      }
    }
  });
  R total = 0;
  for (int lane = 0; lane < transposed.lanes_from(0); ++lane) total += products[lane];
  return total;
}

}  // namespace

Path fold_forward(int threads, const Fold& fold, bool apart, const Vector& out,
                  const Vector& out_bias, const Vector& used) {
  with_real_type(fold.matrix.dtype, [&](auto real) {
    using R = decltype(real);
    const BranchMatrices<R> matrices(fold, false);
    const Index per_output = fold.inputs() * fold.taps();
    const int parts = useful_threads(threads, matrices.cycles);
    parallel_parts(parts, fold.outputs, [&](int, Index begin, Index end) {
      for (Index output = begin; output < end; ++output) {
        for (int b = 0; b < (apart ? fold.branches : 1); ++b) {
          R* rows = &out.at<R>((b * fold.outputs + output) * per_output);
          fold_output(fold, matrices, output, b, apart ? b + 1 : fold.branches, rows);
        }
        if (!fold.has_norms) continue;
        finish_channel<R>(fold, output, [&](int b) { return matrices.shares[b]; }, out_bias, used);
      }
    });
  });
  return paths::kRowsOfTaps;
}

Path fold_backward(int threads, const Fold& fold, bool apart, const Vector& used,
                   const Vector& grad, const Vector& grad_out_bias, const FoldGradients& grads) {
  with_real_type(fold.matrix.dtype, [&](auto real) {
    using R = decltype(real);
    const BranchMatrices<R> matrices(fold, true);
    const Index per_output = fold.inputs() * fold.taps();
    const int parts = useful_threads(threads, matrices.cycles);
    std::vector<std::array<double, kMaxBranches>> grad_shares(parts);
    parallel_parts(parts, fold.outputs, [&](int part, Index begin, Index end) {
      std::array<double, kMaxBranches> sums = {};
      for (Index output = begin; output < end; ++output) {
        for (int b = 0; b < fold.branches; ++b) {
          const ChannelNorm<R> norm(fold, b, output, used);
          const R share = matrices.shares[b];
          const R* rows = &grad.at<R>(((apart ? b : 0) * fold.outputs + output) * per_output);
          const R grad_factor =
              differentiate_weights(fold, matrices.of[b], fold.weights[b], grads.weights[b], output,
                                    rows, share * norm.scale, fold.has_norms || grads.logits);
          sums[b] += differentiate_channel(fold, b, output, norm, share, grad_factor,
                                           grad_out_bias.at_or(output, R{0}), grads);
        }
      }
      grad_shares[part] = sums;
    });
    if (!grads.logits) return;
    for (int part = 1; part < parts; ++part) {
      for (int b = 0; b < fold.branches; ++b) grad_shares[0][b] += grad_shares[part][b];
    }
    differentiate_logits<R>(fold, grad_shares[0].data(), grads.logits);
  });
  return paths::kRowsOfTaps;
}

}  // namespace pdconv::cpu
