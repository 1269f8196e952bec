// Blocks that follow each other, for inference with 8-bit products. A row passes through all of
// them while it is in cache, and each keeps only the rows of its input that its taps still need.

#include <deque>
#include <stdexcept>

#include "cpu/base/pool_tiles.h"
#include "cpu/base/prefetch.h"
#include "cpu/base/products.h"
#include "cpu/base/tile_access.h"
#include "cpu/base/tiling.h"
#include "cpu/depthwise/grid_walk.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

constexpr int L = kLanes<float>;

// One block's weights, packed. `Wide` is the operand of its shortcut.
template <class Wide>
struct Layer {
  const Stencil& stencil;
  const TapOrder order;
  const Index inputs, outputs, halo;
  const bool has_shortcut;
  const DepthwiseParameters<float> depthwise;
  const Weights<Quad> mixer;
  const Weights<Wide> bypass;
  const Matrices<float> biases;

  Layer(int threads, const Stencil& taps, const View& weight, const View& hidden_bias,
        const View& affine, const View& pointwise, const View& shortcut, const View& bias)
      : stencil(taps),
        order(taps, -1, 1),
        inputs(pointwise.size[1]),
        outputs(pointwise.size[0]),
        halo(farthest(Reach(taps))),
        has_shortcut(shortcut),
        depthwise(weight, false, hidden_bias, affine),
        mixer(pointwise, 1, 0, threads),
        bypass(shortcut, 1, 0, threads),
        biases(bias, 1, 0) {}

  static Index farthest(const Reach& reach) {
    return std::max({0, -reach.low.y, -reach.low.x, reach.high.y, reach.high.x});
  }

  bool has_affine() const { return depthwise.affine.data(); }
};

inline Range grown(Range range, Index by) { return {range.begin - by, range.end + by}; }

// The latest rows of an image, each in the place of an older one.
class Ring {
 public:
  // `box` may reach past the image. What is never written stays zero.
  void reset(const Box& box, Index count) {
    Box held = box;
    held.rows = range_of(box.rows.begin, count);
    rows_ = scratch_.tile<float>(held);
    clear_tile(rows_);
  }

  Tile<float> row(Index y) const {
    const Range held = rows_.box.rows;
    Tile<float> tile = rows_;
    tile.data += (y - held.begin) % held.size() * rows_.row;
    tile.frame = rows_.row;
    tile.box.rows = range_of(y, 1);
    return tile;
  }

 private:
  Scratch scratch_;
  Tile<float> rows_;
};

// One thread's work on one block.
template <class Wide>
class Station {
 public:
  explicit Station(const Layer<Wide>& layer)
      : layer_(layer), bundles_(VectorAxis::kChannels, layer.order, layer.depthwise) {
    bundles_.prepare({0, layer.inputs});
  }

  // Prepares to make `box`, and returns the inputs that this takes.
  Box begin(Box box) {
    box.channels = {0, layer_.inputs};
    box.rows = grown(box.rows, layer_.halo);
    box.columns = grown(box.columns, layer_.halo);
    inputs_.reset(box, 2 * layer_.halo + 1);
    if (layer_.has_affine()) normed_.reset(box, 2 * layer_.halo + 1);
    next_ = box.rows.begin;
    return box;
  }

  // Makes a row of outputs. `fill(tile)` writes a row of inputs that lies inside the `image`.
  template <class Fill>
  void make(const Tile<float>& out, const View& image, Fill&& fill) {
    const Index y = out.box.rows.begin;
    for (; next_ <= y + layer_.halo; ++next_) {
      const Tile<float> row = inputs_.row(next_);
      const Box inside = row.box.within(image);
      if (inside.empty()) {
        clear_tile(filtered().row(next_));
        continue;
      }
      fill(row.part(inside));
      if (layer_.has_affine()) apply_affine(row.part(inside), normed_.row(next_).part(inside));
    }
    const Tile<float> skip = inputs_.row(y);
    const Range columns = out.box.columns;
    const Index most = std::max<Index>(tuning::kStagePieceBytes / (layer_.inputs * sizeof(float)),
                                       tuning::kLeastStagePiecePixels);
    const Index step = round_up(ceil_div(columns.size(), ceil_div(columns.size(), most)),
                                tuning::kStagePieceMultiple);
    for (Index x = columns.begin; x < columns.end; x += step) {
      Box piece = skip.box;
      piece.columns = overlap(columns, range_of(x, step));
      if (layer_.has_shortcut)
        project<float>(wide_.over_channels(skip, piece), layer_.bypass, {out}, piece);
      project<float>(bytes_.over_channels(hidden(piece), piece), layer_.mixer,
                     {out, layer_.biases.data(), false, layer_.has_shortcut ? out : skip}, piece);
    }
  }

 private:
  const Ring& filtered() const { return layer_.has_affine() ? normed_ : inputs_; }

  void apply_affine(const Tile<float> from, const Tile<float> to) const {
    const Index end = from.box.columns.size() * from.pixel;
    for (const BundleState<float>& state : bundles_) {
      const Vec<float> scale = state.affine.scale;
      const Vec<float> shift = state.affine.shift;
      for (Index i = state.bundle.channel; i < end; i += from.pixel)
        store(to.data + i, load(from.data + i) * scale + shift);
    }
  }

  // The ReLU's output for a piece of a row.
  Tile<float> hidden(const Box& piece) {
    const Tile<float> out = hidden_.tile<float>(piece);
    suits_grid_walk(layer_.stencil, layer_.order) ? filter_grids(out) : filter_taps(out);
    return out;
  }

  const float* input_at(Index y, Index x) const { return filtered().row(y).at(0, y, x); }

  void filter_grids(const Tile<float>& out) const {
    const TapOrder& order = layer_.order;
    const Index y = out.box.rows.begin;
    const Range columns = out.box.columns;
    for (int grid = 0; grid < order.grids; ++grid) {
      const Index d = order.dilations[grid];
      for (Index x = columns.begin; x < std::min(columns.begin + d, columns.end); ++x) {
        const float* centre = input_at(y, x);
        Strip<float> strip{centre,
                           ceil_div(columns.end - x, d),
                           d * out.pixel,
                           {input_at(y - d, x) - centre, 0, input_at(y + d, x) - centre}};
        for (const BundleState<float>& state : bundles_) {
          strip.centre = centre + state.bundle.channel;
          filter_strip(strip, state.weights + 9 * grid, state.bias, grid > 0,
                       grid + 1 == order.grids, state.bundle.cursor(out, 0, y, x, 1, d));
        }
      }
    }
  }

  void filter_taps(const Tile<float>& out) const {
    const Stencil& stencil = layer_.stencil;
    const Matrices<float>& weights = layer_.depthwise.weights;
    const float* sources[kMaxTaps];
    for (int k = 0; k < stencil.count; ++k) {
      const Tap tap = stencil.taps[k];
      sources[k] = input_at(out.box.rows.begin + tap.y, out.box.columns.begin + tap.x);
    }
    for (const BundleState<float>& state : bundles_) {
      const Index c = state.bundle.channel;
      for (Index i = c; i < out.row; i += out.pixel) {
        Vec<float> sum = state.bias;
        for (int k = 0; k < stencil.count; ++k)
          sum += load(sources[k] + i) * load(weights.row(k) + c);
        store(out.data + i, relu(sum));
      }
    }
  }

  const Layer<Wide>& layer_;
  BundleStates<float> bundles_;
  Ring inputs_, normed_;
  Index next_ = 0;  // the first row that the rings have not had
  Scratch hidden_;
  Operands<float, Quad> bytes_;
  Operands<float, Wide> wide_;
};

// One thread's work on all the blocks.
template <class Wide>
class Pipeline {
 public:
  Pipeline(const std::deque<Layer<Wide>>& layers, const View& x, bool pool, const View& out)
      : x_(x), out_(out), pool_(pool), input_(x), output_(out), prefetcher_(x) {
    for (const Layer<Wide>& layer : layers) stations_.emplace_back(layer);
  }

  void run(const Box& box) {
    Box reads = box;
    for (Index i = stations_.size(); i-- > 0;) reads = stations_[i].begin(reads).within(out_);
    for_each_band(box, 1, [&](const Box& row) {
      Box next = row;
      next.rows = range_of(row.rows.end, 1);
      reads.rows = range_of(last_read_ + 2, 1);
      prefetcher_.plan({{x_, pool_ ? unpooled(reads) : reads}, {out_, next}});
      make(stations_.size() - 1, output_.open(row));
      output_.close();
    });
  }

 private:
  void make(Index station, const Tile<float>& row) {
    stations_[station].make(row, out_, [&](const Tile<float>& inputs) {
      station > 0 ? make(station - 1, inputs) : read(inputs);
    });
  }

  void read(const Tile<float>& row) {
    last_read_ = row.box.rows.begin;
    pool_ ? pool_tile(input_.read(unpooled(row.box)), row, View{}) : load_inside(x_, row);
  }

  const View &x_, &out_;
  const bool pool_;
  TileAccess<float> input_, output_;
  Prefetcher prefetcher_;
  std::deque<Station<Wide>> stations_;
  Index last_read_ = 0;
};

// The threads share out the rows of strips that are narrow enough for the rings to stay in cache.
template <class Wide>
void forward(int threads, const std::vector<BlockTensors>& blocks, const View& x, bool pool,
             const View& out) {
  std::deque<Layer<Wide>> layers;
  Index column_bytes = 0;
  double pixel_cycles = 0;
  for (const BlockTensors& block : blocks) {
    std::apply([&](const auto&... parts) { layers.emplace_back(threads, parts...); }, block);
    const Layer<Wide>& layer = layers.back();
    const Index rows = (2 * layer.halo + 1) * (1 + layer.has_affine());
    column_bytes += rows * round_up(layer.inputs, L) * sizeof(float);
    pixel_cycles += layer.inputs * (layer.outputs / 4.0 + layer.stencil.count + 8) / (2 * L);
  }
  const Index height = out.size[kRow];
  const Index width = out.size[kColumn];
  const Index widest =
      std::max(tuning::kStageRingTiles * tile_budget() / column_bytes, tuning::kLeastStageColumns);
  const Index strips = ceil_div(width, widest);
  const Index rows = out.size[kBatch] * strips * height;
  const Index parts =
      std::min<Index>(useful_threads(threads, pixel_cycles * rows * width / strips), rows);
  parallel_parts(static_cast<int>(parts), rows, [&](int, Index row, Index end) {
    Pipeline<Wide> pipeline(layers, x, pool, out);
    while (row < end) {
      const Index strip = row / height;
      const Range own = range_of(row % height, end - row).within(height);
      pipeline.run({strip / strips,
                    {0, out.size[kChannel]},
                    {0, 1},
                    own,
                    share_of(width, strip % strips, strips)});
      row += own.size();
    }
  });
}

}  // namespace

Path stage_forward(int threads, const std::vector<BlockTensors>& blocks, const View& x, bool pool,
                   const View& out) {
  if (!multiplies_quads()) throw std::runtime_error("this processor has no 8-bit products");
#if PDCONV_QUADS
  with_pairs_or<float>(true,
                       [&](auto wide) { forward<decltype(wide)>(threads, blocks, x, pool, out); });
#endif
  return paths::kInt8Products;
}

bool multiplies_int8() { return multiplies_quads(); }

}  // namespace pdconv::cpu
