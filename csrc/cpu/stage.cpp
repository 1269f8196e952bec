// Blocks that follow each other, for inference with 8-bit products. A row passes through all of
// them while it is in cache, and each keeps only the rows of its input that its taps still need.

#include <deque>
#include <stdexcept>

#include "cpu/base/pool_tiles.h"
#include "cpu/base/prefetch.h"
#include "cpu/base/products.h"
#include "cpu/base/tile_access.h"
#include "cpu/base/tiling.h"
#include "cpu/hidden_bytes.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

constexpr int L = kLanes<float>;

// One block's weights, packed. `Wide` is the operand of its shortcut.
template <class Wide>
struct Layer {
  const HiddenFilter filter;
  const Index inputs, outputs, taps;
  const bool has_shortcut;
  const Weights<Quad> mixer;
  const Weights<Wide> bypass;
  const Matrices<float> biases;

  Layer(int threads, const Stencil& stencil, const View& weight, const View& hidden_bias,
        const View& affine, const View& pointwise, const View& shortcut, const View& bias)
      : filter(stencil, weight, hidden_bias, affine),
        inputs(pointwise.size[1]),
        outputs(pointwise.size[0]),
        taps(stencil.count),
        has_shortcut(shortcut),
        mixer(pointwise, 1, 0, threads),
        bypass(shortcut, 1, 0, threads),
        biases(bias, 1, 0) {}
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
  Station(const Layer<Wide>& layer, const View& image)
      : layer_(layer), image_(image), hidden_(layer.filter, image) {}

  // Prepares to make `box`, whose rows come `step` apart, and returns the inputs that this takes.
  Box begin(Box box, Index step) {
    const Index halo = layer_.filter.halo;
    box.channels = {0, layer_.inputs};
    box.rows = grown(box.rows, halo);
    box.columns = grown(box.columns, halo);
    Box readable = box;
    readable.columns.end += HiddenFilter::kPixels;
    inputs_.reset(readable, 2 * halo + 1);
    columns_ = box.columns;
    step_ = step;
    next_ = step > 0 ? box.rows.begin : box.rows.end - 1;
    return box;
  }

  // Makes a row of outputs. `fill(tile)` writes a row of inputs that lies inside the image.
  template <class Fill>
  void make(Epilogue<float> results, Fill&& fill) {
    const Index y = results.out.box.rows.begin;
    for (; (next_ - y) * step_ <= layer_.filter.halo; next_ += step_) {
      const Tile<float> row = inputs_.row(next_);
      Box needed = row.box;
      needed.columns = columns_;
      const Box inside = needed.within(image_);
      inside.empty() ? clear_tile(row) : fill(row.part(inside));
    }
    const Tile<float> skip = inputs_.row(y);
    const Range columns = results.out.box.columns;
    const Index most = std::max<Index>(tuning::kStagePieceBytes / (layer_.inputs * sizeof(float)),
                                       tuning::kLeastStagePiecePixels);
    const Index step = round_up(ceil_div(columns.size(), ceil_div(columns.size(), most)),
                                tuning::kStagePieceMultiple);
    results.bias = layer_.biases.data();
    results.addend = skip;
    for (Index x = columns.begin; x < columns.end; x += step) {
      Box piece = skip.box;
      piece.columns = overlap(columns, range_of(x, step));
      const Tile<Quad> hidden = hidden_.make(piece, [&](Index row) { return inputs_.row(row); });
      if (layer_.has_shortcut) {
        results.addend = bypassed_.tile<float>(piece.with_channels(layer_.outputs));
        project<float>(wide_.over_channels(skip, piece), layer_.bypass, {results.addend}, piece);
      }
      project(hidden, layer_.mixer, results, piece);
    }
  }

 private:
  const Layer<Wide>& layer_;
  const View& image_;
  Ring inputs_;
  Range columns_;   // of the ring, that the outputs depend on
  Index next_ = 0;  // the first row that the ring has not had
  Index step_ = 1;
  HiddenBytes hidden_;
  Operands<float, Wide> wide_;
  Scratch bypassed_;
};

// One thread's work on all the blocks.
template <class Wide>
class Pipeline {
 public:
  Pipeline(const std::vector<const Layer<Wide>*>& layers, const View& x, bool pool, const View& out)
      : x_(x), out_(out), pool_(pool), input_(x), output_(out), prefetcher_(x) {
    for (const Layer<Wide>* layer : layers) stations_.emplace_back(*layer, out);
  }

  // Prepares to make rows of `box`: from the top if `step` is 1, and from the bottom if it is -1.
  void begin(const Box& box, Index step) {
    step_ = step;
    reads_ = box;
    for (Index i = stations_.size(); i-- > 0;)
      reads_ = stations_[i].begin(reads_, step).within(out_);
  }

  void make(const Box& row) {
    Box next = row;
    next.rows = range_of(row.rows.begin + step_, 1);
    reads_.rows = range_of(last_read_ + 2 * step_, 1);
    prefetcher_.plan({{x_, pool_ ? unpooled(reads_) : reads_}, {out_, next}});
    make(stations_.size() - 1, output_.open(row));
    output_.close();
  }

 private:
  void make(Index station, const Epilogue<float>& row) {
    stations_[station].make(row, [&](const Tile<float>& inputs) {
      station > 0 ? make(station - 1, {inputs}) : read(inputs);
    });
  }

  void read(const Tile<float>& row) {
    last_read_ = row.box.rows.begin;
    if (!pool_) return load_inside(x_, row);
    const Box windows = unpooled(row.box);
    const Tile<BFloat16> own = bf16_in_place(x_, windows);
    own ? pool_tile(own, row, View{}) : pool_tile(input_.read(windows), row, View{});
  }

  const View &x_, &out_;
  const bool pool_;
  TileAccess<float> input_;
  ProductOutput<float, Quad> output_;
  Prefetcher prefetcher_;
  std::deque<Station<Wide>> stations_;
  Box reads_;
  Index step_ = 1;
  Index last_read_ = 0;
};

// The threads share out the rows of strips that are narrow enough for the rings to stay in cache.
template <class Wide>
void run_together(int threads, const std::vector<const Layer<Wide>*>& layers, const View& x,
                  bool pool, const View& out) {
  Index column_bytes = 0;
  double pixel_cycles = 0;
  for (const Layer<Wide>* layer : layers) {
    column_bytes += (2 * layer->filter.halo + 1) * round_up(layer->inputs, L) * sizeof(float);
    pixel_cycles += layer->inputs * (layer->outputs / 4.0 + layer->taps + 8) / (2 * L);
  }
  const Index height = out.size[kRow];
  const Index width = out.size[kColumn];
  const Index widest =
      std::max(tuning::kStageRingTiles * tile_budget() / column_bytes, tuning::kLeastStageColumns);
  const Index strips = ceil_div(width, widest);
  const Index rows = out.size[kBatch] * strips * height;
  const Index parts =
      std::min<Index>(useful_threads(threads, pixel_cycles * rows * width / strips), rows);
  // Two threads start at the ends of their share and work until they meet, so neither waits.
  struct alignas(kCacheLine) Claims {
    std::atomic<Index> count = 0;
  };
  std::vector<Claims> claims(ceil_div(parts, 2));
  parallel_parts(static_cast<int>(parts), parts, [&](int part, Index, Index) {
    const Index first = part / 2 * 2;
    const Range share = {rows * first / parts, rows * std::min(first + 2, parts) / parts};
    const Index step = part % 2 ? -1 : 1;
    Pipeline<Wide> pipeline(layers, x, pool, out);
    Index begun = -1;
    for (Index row = step > 0 ? share.begin : share.end - 1;
         claims[part / 2].count.fetch_add(1, std::memory_order_relaxed) < share.size();
         row += step) {
      const Index strip = row / height;
      Box box = {strip / strips,
                 {0, out.size[kChannel]},
                 {0, 1},
                 range_of(share.begin - strip * height, share.size()).within(height),
                 share_of(width, strip % strips, strips)};
      if (std::exchange(begun, strip) != strip) pipeline.begin(box, step);
      box.rows = range_of(row % height, 1);
      pipeline.make(box);
    }
  });
}

template <class Wide>
void forward(int threads, const std::vector<BlockTensors>& blocks, const View& x, bool pool,
             const View& out) {
  std::deque<Layer<Wide>> held;
  std::vector<const Layer<Wide>*> layers;
  Index repeated_rows = 0;
  for (const BlockTensors& block : blocks) {
    std::apply([&](const auto&... parts) { held.emplace_back(threads, parts...); }, block);
    repeated_rows += held.back().filter.halo * layers.size();
    layers.push_back(&held.back());
  }
  const Index height = out.size[kRow];
  const Index rows = out.size[kBatch] * height * layers.size();
  if (2 * (threads - 1) * repeated_rows <= tuning::kMostRepeatedStageRows * rows ||
      elements(out) * sizeof(float) > threads * tuning::kMostStageBytesPerThread)
    return run_together(threads, layers, x, pool, out);
  Scratch between[2];
  View input = x;
  for (size_t i = 0; i < layers.size(); ++i) {
    View result = out;
    if (i + 1 < layers.size()) {
      const Index pixel = round_up(layers[i]->outputs, L);
      const Index row = out.size[kColumn] * pixel;
      result = {between[i % 2].reserve<float>(out.size[kBatch] * height * row),
                DType::kFloat32,
                {out.size[kBatch], layers[i]->outputs, 1, height, out.size[kColumn]},
                {height * row, 1, 0, row, pixel}};
    }
    run_together<Wide>(threads, {layers[i]}, input, pool && i == 0, result);
    input = result;
  }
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
