// The decoders' steps that make gates, or resize what they gate, for inference. Apart, each would
// cost the host or the memory more than its arithmetic does.

#include <optional>

#include "cpu/base/narrow.h"
#include "cpu/base/parallel.h"
#include "cpu/base/shuffle.h"
#include "cpu/base/tile_access.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

constexpr int L = kLanes<float>;
using V = Vec<float>;

Box row_of(const View& view, Index n, Index y) {
  return {n, {0, view.size[kChannel]}, {0, 1}, range_of(y, 1), {0, view.size[kColumn]}};
}

// Calls `body(first, end)` for each thread's share of the rows of all the images.
template <class Body>
void share_rows(int threads, const View& view, double cycles, Body&& body) {
  const Index rows = view.size[kBatch] * view.size[kRow];
  const int parts = static_cast<int>(std::min<Index>(useful_threads(threads, cycles), rows));
  parallel_parts(parts, rows, [&](int, Index first, Index end) { body(first, end); });
}

// Each pixel's sum of its channels times `weights`, plus `bias`. It writes whole vectors.
void project_row(const Tile<float>& row, const float* weights, float bias, float* out) {
  const Index columns = row.box.columns.size();
  const Index channels = row.box.channels.size();
  const Index pixel = row.pixel;
  const auto project = [&](Index x, Index last_pixel) PDCONV_INLINE_LAMBDA {
    V sums[L] = {};
    for (Index c = 0; c < channels; c += L) {
      const int lanes = static_cast<int>(std::min<Index>(L, channels - c));
      const V weight = load(weights + c, lanes);
      const float* values = row.data + x * pixel + c;
      PDCONV_UNROLL
      for (int i = 0; i < L; ++i) {
        sums[i] += load(values, lanes) * weight;
        if (i < last_pixel) values += pixel;
      }
    }
    combine_lanes_of_each<float>(sums, [](V a, V b) { return a + b; });
    store(out + x, sums[0] + bias);
  };
  Index x = 0;
  for (; x + L <= columns; x += L) project(x, L);
  if (x < columns) project(x, columns - x - 1);
}

PDCONV_INLINE V sigmoid(V x) {
  constexpr float kLog2E = 1.44269504f;
  constexpr float kLargestPower = 126;
  V power = x * -kLog2E;
  power = power > kLargestPower ? splat(kLargestPower) : power;
  power = power < -kLargestPower ? splat(-kLargestPower) : power;
  const V shifted = power + kIntegerRounder;
  const V rest = (power - (shifted - kIntegerRounder)) * (1 / kLog2E);
  V series = splat(1.f);
  PDCONV_UNROLL
  for (int n = 7; n > 0; --n) series = series * (rest * (1.f / n)) + 1;
  return 1 / (series * (V)(((Words)shifted + 127) << 23) + 1);
}

// Where an output lies between two inputs, as in PyTorch's bilinear resizing.
struct Between {
  int first, second;
  float share;  // of the second

  Between(Index output, Index inputs, Index outputs) {
    const float place = std::max((output + 0.5f) * (1.f * inputs / outputs) - 0.5f, 0.f);
    first = static_cast<int>(std::min<Index>(place, inputs - 1));
    second = first + (first + 1 < inputs);
    share = place - first;
  }

  template <class T>
  PDCONV_INLINE T blend(T first_value, T second_value) const {
    return first_value * (1 - share) + second_value * share;
  }
};

// Bilinear resizing, by rows of whole vectors. The last even row and the last odd one are kept at
// their new width, since several rows of the result lie between them.
class Resizer {
 public:
  // A row at the new width has `length` values.
  Resizer(const View& source, const View& like, Index length)
      : source_rows_(source.size[kRow]), rows_(like.size[kRow]), length_(length) {
    for (Index x = 0; x < like.size[kColumn]; ++x)
      columns_.emplace_back(x, source.size[kColumn], like.size[kColumn]);
    kept_ = scratch_.reserve<float>(2 * length);
    std::fill_n(kept_, 2 * length, 0.f);
  }

  // Calls `body(place, values)` for each vector of a row. `widen(y, columns, target)` gives a row
  // of the source its new width.
  template <class Widen, class Body>
  void visit_row(Index n, Index y, Widen&& widen, Body&& body) {
    const auto widened = [&](Index row) {
      float* const target = kept_ + row % 2 * length_;
      const Index number = n * source_rows_ + row;
      if (std::exchange(numbers_[row % 2], number) != number) widen(row, columns_, target);
      return target;
    };
    const Between rows(y, source_rows_, rows_);
    const float* upper = widened(rows.first);
    const float* lower = widened(rows.second);
    for (Index i = 0; i < length_; i += L) body(i, rows.blend(load(upper + i), load(lower + i)));
  }

  // The same for fp32 maps.
  template <class Body>
  void visit_map_row(const View& maps, Index n, Index y, Body&& body) {
    const auto widen = [&](Index row, const std::vector<Between>& columns, float* target) {
      const float* source = maps.at<float>(n, 0, 0, row);
      for (const Between& x : columns) *target++ = x.blend(source[x.first], source[x.second]);
    };
    visit_row(n, y, widen, body);
  }

 private:
  const Index source_rows_, rows_, length_;
  std::vector<Between> columns_;
  Scratch scratch_;
  float* kept_;
  Index numbers_[2] = {-1, -1};
};

// A row of a map as a tile, whose whole vectors may be written.
Tile<float> map_row(Scratch& scratch, const View& map, Index n, Index y) {
  return scratch.tile<float>(row_of(map, n, y), VectorAxis::kColumns);
}

}  // namespace

Path gate_forward(int threads, const View& x, const View& squeeze, const View& squeeze_bias,
                  const View& score, const View& out) {
  const Index height = x.size[kRow];
  const Index width = x.size[kColumn];
  const Index planes = squeeze.size[0];
  // A vector of zeros lies before each row, and so after the one before it.
  const Index pitch = round_up(width, L) + L;
  share_rows(threads, x, elements(x) * planes / 8, [&](Index first, Index end) {
    Scratch squeezed, result;
    TileAccess<float> input(x);
    float* const ring = squeezed.reserve<float>(3 * planes * pitch + L) + L;
    std::fill_n(ring - L, L, 0.f);
    const auto held = [&](Index y, Index plane) {
      return ring + ((y + 1) % 3 * planes + plane) * pitch;
    };
    const auto squeeze_row = [&](Index n, Index y) {
      const bool inside = Range{0, height}.contains(y);
      const Tile<float> row =
          inside ? input.read(row_of(x, n, y), {false, nullptr, nullptr, true}) : Tile<float>{};
      for (Index plane = 0; plane < planes; ++plane) {
        float* const target = held(y, plane);
        const float bias = squeeze_bias ? *squeeze_bias.at<float>(plane) : 0;
        if (inside) project_row(row, squeeze.at<float>(plane), bias, target);
        std::fill(target + inside * width, target + pitch, 0.f);
      }
    };
    for (Index row = first; row < end; ++row) {
      const Index n = row / height;
      const Index y = row % height;
      for (Index next = row == first || y == 0 ? y - 1 : y + 1; next <= y + 1; ++next)
        squeeze_row(n, next);
      const Tile<float> gates = map_row(result, out, n, y);
      const float* const rows[3] = {held(y - 1, 0), held(y, 0), held(y + 1, 0)};
      for (Index column = 0; column < width; column += L) {
        V sums[3] = {};
        for (Index plane = 0; plane < planes; ++plane) {
          const float* taps = score.at<float>(0, plane);
          PDCONV_UNROLL
          for (int k = 0; k < 9; ++k)
            sums[k / 3] += taps[k] * load(rows[k / 3] + plane * pitch + column + k % 3 - 1);
        }
        store(gates.data + column, sigmoid(sums[0] + sums[1] + sums[2]));
      }
      store_tile(out, gates, gates.box);
    }
  });
  return paths::kRowsOfMaps;
}

Path top_down_forward(int threads, const std::vector<LevelTensors>& levels, const View& shift,
                      const View& out) {
  Scratch totals[2];
  View coarser;
  for (Index level = levels.size(); level-- > 0;) {
    const View& x = std::get<0>(levels[level]);
    const View& gate = std::get<1>(levels[level]);
    const View& weight = std::get<2>(levels[level]);
    const Index height = x.size[kRow];
    const Index pitch = round_up(x.size[kColumn], L);
    const View total = {totals[level % 2].reserve<float>(x.size[kBatch] * height * pitch),
                        DType::kFloat32,
                        {x.size[kBatch], 1, 1, height, x.size[kColumn]},
                        {height * pitch, 0, 0, pitch, 1}};
    share_rows(threads, x, elements(x) / 4, [&](Index first, Index end) {
      Scratch gate_row;
      TileAccess<float> input(x);
      std::optional<Resizer> resizer;
      if (coarser) resizer.emplace(coarser, x, pitch);
      for (Index row = first; row < end; ++row) {
        const Index n = row / height;
        const Index y = row % height;
        float* const sums = total.at<float>(n, 0, 0, y);
        project_row(input.read(row_of(x, n, y)), weight.at<float>(), 0, sums);
        const Tile<float> gates = map_row(gate_row, gate, n, y);
        load_tile(gate, gates);
        const auto add = [&](Index column, V addend) {
          store(sums + column, load(sums + column) * load(gates.data + column) + addend);
        };
        if (resizer) resizer->visit_map_row(coarser, n, y, add);
        for (Index column = 0; !resizer && column < pitch; column += L)
          add(column, splat(*shift.at<float>()));
      }
    });
    coarser = total;
  }
  share_rows(threads, out, elements(out), [&](Index first, Index end) {
    Scratch result;
    Resizer resizer(coarser, out, round_up(out.size[kColumn], L));
    for (Index row = first; row < end; ++row) {
      const Tile<float> logits = map_row(result, out, row / out.size[kRow], row % out.size[kRow]);
      resizer.visit_map_row(coarser, logits.box.n, logits.box.rows.begin,
                            [&](Index column, V values) { store(logits.data + column, values); });
      store_tile(out, logits, logits.box);
    }
  });
  return paths::kRowsOfMaps;
}

Path join_forward(int threads, const View& finer, const View& coarser, const View& gate,
                  const View& out) {
  const Index pixel = round_up(coarser.size[kChannel], L);
  View second_part = out;
  second_part.size[kChannel] = coarser.size[kChannel];
  second_part.data = static_cast<char*>(out.data) +
                     finer.size[kChannel] * out.stride[kChannel] * element_bytes(out);
  share_rows(threads, out, elements(out) / 4, [&](Index first, Index end) {
    Scratch source, gate_row, result;
    Resizer resizer(coarser, out, out.size[kColumn] * pixel);
    for (Index row = first; row < end; ++row) {
      const Index n = row / out.size[kRow];
      const Index y = row % out.size[kRow];
      const auto widen = [&](Index place, const std::vector<Between>& columns, float* target) {
        const Tile<float> values = source.tile<float>(row_of(coarser, n, place), pixel);
        const Tile<float> gates = map_row(gate_row, gate, n, place);
        load_tile(coarser, values);
        load_tile(gate, gates);
        for (const Between& x : columns) {
          const auto gated = [&](Index column, Index c) {
            return load(values.data + column * pixel + c) * gates.data[column];
          };
          for (Index c = 0; c < pixel; c += L, target += L)
            store(target, x.blend(gated(x.first, c), gated(x.second, c)));
        }
      };
      const Tile<float> own = result.tile<float>(row_of(finer, n, y));
      load_inside(finer, own);
      store_tile(out, own, own.box);
      const Tile<float> resized = result.tile<float>(row_of(second_part, n, y), pixel);
      resizer.visit_row(n, y, widen, [&](Index i, V values) { store(resized.data + i, values); });
      store_tile(second_part, resized, resized.box);
    }
  });
  return paths::kRowsOfMaps;
}

}  // namespace pdconv::cpu
