// Each thread owns some channels of some images, so it scatters into the input's gradient alone.
// The sums across threads are taken in a fixed order, and so every gradient repeats bit for bit.
#include <optional>
#include <vector>

#include "cpu/base/partial_sums.h"
#include "cpu/deform/slab_backward.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

// The threads as a grid: shares of the batch, shares of the offset groups, and splits of a group's
// channels. Groups are split only if each has threads of its own.
struct Grid {
  int image_parts = 1;
  int group_parts = 1;
  int splits = 1;

  int size() const { return image_parts * group_parts * splits; }
};

Grid choose_grid(int threads, const DeformShape& shape, int lanes) {
  const Index vectors = ceil_div(shape.offset_group_channels, lanes);
  const double sample_cycles = 10 + shape.group_out_channels;  // for one vector of channels
  const auto cycles = [&](const Grid& grid) {
    return (ceil_div(vectors, grid.splits) * sample_cycles + tuning::kDeformLocatingCycles) *
           ceil_div(shape.offset_groups, grid.group_parts) * shape.taps *
           (ceil_div(shape.batch, grid.image_parts) * shape.pixels + tuning::kDeformPackingPixels);
  };
  Grid best;
  threads = useful_threads(threads, cycles(best));
  for (Grid grid; grid.image_parts <= std::min<Index>(threads, shape.batch); ++grid.image_parts) {
    const Index rest = threads / grid.image_parts;
    grid.group_parts = std::min(rest, shape.offset_groups);
    grid.splits = std::min(rest / grid.group_parts, vectors);
    if (cycles(grid) < cycles(best)) best = grid;
  }
  return best;
}

struct Tensors {
  const View &grad, &x, &offset, &mask, &weight, &grad_x, &grad_offset, &grad_mask, &grad_weight;

  Wanted wanted() const { return {bool(grad_x), grad_offset || grad_mask, bool(grad_weight)}; }
};

// One thread's state. If an offset group has several slabs, it keeps the group's samples and dots
// for all the images of a round. Otherwise each tile is finished at once.
template <class R>
class Worker {
 public:
  Worker(const DeformShape& shape, const Tensors& tensors, const Slabs<R>& slabs, Index round)
      : shape_(shape),
        tensors_(tensors),
        slabs_(slabs),
        tiles_(ceil_div(shape.pixels, kTilePixels)),
        tile_dots_(Index{4} * kTilePixels * shape.taps),
        locator_(shape, tensors.offset, tensors.mask),
        slab_(shape, slabs.width, tensors.wanted()),
        keeps_(slabs.per_group > 1),
        samples_((keeps_ ? round * tiles_ : 1) * shape.taps),
        dots_((keeps_ ? round * tiles_ : 1) * tile_dots_) {}

  // Takes `slabs`, counted within the group. With `resume`, adds to `grad_weight`.
  template <class Operand>
  void run(const Range& images, Index group, const Range& slabs, const View& grad_weight,
           bool resume) {
    SlabOperands<R, Operand> operands;
    for (Index slab = slabs.begin; slab < slabs.end; ++slab) {
      slab_.begin_slab(slabs_.channels(group * slabs_.per_group + slab), tensors_.weight,
                       resume ? grad_weight : View{}, operands);
      Index item = 0;
      for (Index image = images.begin; image < images.end; ++image) {
        slab_.begin_image(tensors_.x, image);
        for (Index t = 0; t < tiles_; ++t, item += keeps_) {
          TapSamples<R>* samples = &samples_[item * shape_.taps];
          if (slab == slabs.begin) {
            locator_.locate(image, group, tile(t), slabs_.width, samples);
            std::fill_n(dots(item), tile_dots_, R{});
          }
          slab_.add_tile(tensors_.grad, image, tile(t), samples, dots(item), operands);
          if (!keeps_ && tensors_.wanted().dots) write_fields(image, group, t, dots(item));
        }
        slab_.end_image(tensors_.grad_x, image);
      }
      slab_.end_slab(grad_weight);
    }
  }

  // Writes a share of the group's offset and mask gradients from the dots of all its `splits`.
  void finish(const Range& images, Index group, const std::optional<Worker>* team, int split,
              int splits) {
    const Range items = share_of(images.size() * tiles_, split, splits);
    for (Index item = items.begin; item < items.end; ++item) {
      const auto part = [&](int other) { return team[other]->dots(item); };
      add_parts<R>(1, splits, tile_dots_, part);
      write_fields(images.begin + item / tiles_, group, item % tiles_, part(0));
    }
  }

 private:
  R* dots(Index item) const { return &dots_[item * tile_dots_]; }

  void write_fields(Index image, Index group, Index t, const R* dots) {
    locator_.differentiate(image, group, tile(t), dots, tensors_.grad_offset, tensors_.grad_mask);
  }

  Range tile(Index t) const { return range_of(t * kTilePixels, kTilePixels).within(shape_.pixels); }

  const DeformShape& shape_;
  const Tensors& tensors_;
  const Slabs<R>& slabs_;
  const Index tiles_, tile_dots_;
  Locator<R> locator_;
  SlabBackward<R> slab_;
  const bool keeps_;
  Buffer<TapSamples<R>> samples_;
  Buffer<R> dots_;
};

template <class R, class Operand>
void backward(int threads, const DeformShape& shape, const Tensors& tensors) {
  const Grid grid = choose_grid(threads, shape, kLanes<R>);
  const Slabs<R> slabs(shape, grid.splits);
  const Index most_images = ceil_div(shape.batch, grid.image_parts);
  const Index round = std::min(most_images, ceil_div(tuning::kDeformBackwardRoundPixels,
                                                     round_up(shape.pixels, kTilePixels)));
  // Every share of the batch but the first sums into a weight gradient of its own.
  const Index weights =
      tensors.grad_weight ? shape.out_channels * shape.group_channels * shape.taps : 0;
  const Buffer<R> partials((grid.image_parts - 1) * weights);
  const auto partial = [&](int part) {
    return part ? &partials[(part - 1) * weights] : tensors.grad_weight.at<R>();
  };
  std::vector<std::optional<Worker<R>>> workers(grid.size());

  for (Index done = 0; done < most_images; done += round) {
    const auto work = [&](bool run, bool finish) {
      parallel_parts(grid.size(), grid.size(), [&](int part, Index, Index) {
        const int split = part % grid.splits;
        const int team = part / grid.splits;
        const int image_part = team / grid.group_parts;
        const Range share = share_of(shape.batch, image_part, grid.image_parts);
        if (done >= share.size()) return;
        const Range images = range_of(share.begin + done, round).within(share.end);
        const Range groups =
            share_of(shape.offset_groups, team % grid.group_parts, grid.group_parts);
        View grad_weight = tensors.grad_weight;
        if (grad_weight) grad_weight.data = partial(image_part);
        auto& worker = workers[part];
        if (!worker) worker.emplace(shape, tensors, slabs, round);
        for (Index group = groups.begin; group < groups.end; ++group) {
          const Range own = share_of(slabs.per_group, split, grid.splits);
          if (run) worker->template run<Operand>(images, group, own, grad_weight, done > 0);
          if (finish) worker->finish(images, group, &worker - split, split, grid.splits);
        }
      });
    };
    const bool kept = tensors.wanted().dots && slabs.per_group > 1;
    work(true, kept && grid.splits == 1);
    if (kept && grid.splits > 1) work(false, true);
  }

  if (partials.data())
    add_parts<R>(useful_threads(threads, weights), grid.image_parts, weights, partial);
}

}  // namespace

Path deform_backward(int threads, const Geometry& geometry, const View& grad, const View& x,
                     const View& offset, const View& mask, const View& weight, const View& grad_x,
                     const View& grad_offset, const View& grad_mask, const View& grad_weight) {
  const DeformShape shape(geometry, x, offset, weight);
  const Tensors tensors{grad, x, offset, mask, weight, grad_x, grad_offset, grad_mask, grad_weight};
  return with_operand_type(x.dtype, wants_pairs(shape, x), [&](auto real, auto operand) {
    backward<decltype(real), decltype(operand)>(threads, shape, tensors);
    return kIsNarrow<decltype(operand)> ? paths::kBFloat16Products : paths::kSampledProduct;
  });
}

}  // namespace pdconv::cpu
