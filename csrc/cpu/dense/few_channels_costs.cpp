// Chooses which way a dense stencil's vectors run, from rough cycles for a pixel of the output.

#include "cpu/base/box.h"
#include "cpu/dense/few_channels.h"
#include "cpu/tuning.h"

namespace pdconv::cpu {
namespace {

using namespace tuning::cycles;

class Costs {
 public:
  Costs(const Stencil& stencil, const View& x, const View& y, const View& weight)
      : lanes(x.dtype == DType::kFloat64 ? kLanes<double> : kLanes<float>),
        inputs(weight.size[1]),
        outputs(weight.size[0] * inputs / x.size[kChannel]),
        stencil_(stencil),
        x_(x) {
    add_copy(x, stencil.stride_y, stencil.stride_x);
    // One plane is already a tile along channels.
    if (x.size[kChannel] == 1) along_channels_ = 0;
    add_copy(y, 1, 1);
  }

  const Index lanes, inputs, outputs;  // the last two of a group

  // Along channels: one tap of one group, from `depth` channels to `width`.
  double product(Index depth, Index width) const {
    return depth * ceil_div(width, lanes) / kProductsPerCycle + kProductStart;
  }

  // Given what one tap of one group costs: for a vector along columns, and for a pixel.
  bool columns_win(double vector, double pixel) const {
    const Index rows = x_.size[kRow];
    const Index columns = x_.size[kColumn];
    const Index stride = std::max(stencil_.stride_y, stencil_.stride_x);
    if (std::min(inputs, outputs) >= lanes || stride > std::min<Index>({2, rows, columns}))
      return false;
    const Tap halo = Reach(stencil_).halo();
    const double waste = (1 + 1.0 * halo.x / columns) * (1 + kRowHaloShare * halo.y / rows);
    const Index taps = stencil_.count * x_.size[kChannel] / inputs;
    return along_columns_ + taps * vector * waste / lanes < along_channels_ + taps * pixel;
  }

 private:
  void add_copy(const View& view, int stride_y, int stride_x) {
    const Index channels = view.size[kChannel];
    const Index pixels = stride_y * stride_x;
    const double transposition = pixels * ceil_div(channels, lanes) * lanes / kTransposedPerCycle;
    along_columns_ += (stride_x > 1 ? kStridedPlaneCopy : kPlaneCopy) * pixels * channels / lanes;
    if (view.stride[kColumn] == 1) {
      along_channels_ += kPlanarTranspositions * transposition;
    } else if (channels * stride_x > tuning::kMostShuffledChannels) {
      along_columns_ += transposition;
    }
  }

  const Stencil& stencil_;
  const View& x_;
  double along_columns_ = 0;
  double along_channels_ = 0;
};

}  // namespace

bool few_channels_forward_wins(const Stencil& stencil, const View& x, const View& y,
                               const View& weight) {
  const Costs costs(stencil, x, y, weight);
  const double vector =
      costs.inputs * std::max(kLeastForwardTap, kForwardTapPerOutput * costs.outputs);
  return costs.columns_win(vector, costs.product(costs.inputs, costs.outputs));
}

bool few_channels_backward_wins(const Stencil& stencil, const View& x, const View& y,
                                const View& weight, bool wants_x, bool wants_weight) {
  const Costs costs(stencil, x, y, weight);
  // With one input, the weights' gradient has too few sums to hide their latency.
  const double products =
      wants_x * costs.product(costs.outputs, costs.inputs) +
      wants_weight * costs.product(std::max<Index>(costs.inputs, 2), costs.outputs);
  // Each pair of channels also visits the padding's frames, and adds up its lanes after each tile.
  const double phases = stencil.stride_y * stencil.stride_x;
  const double visits = 1 + 1.0 * stencil.replicate_time * Reach(stencil).halo().t / x.size[kTime];
  const double tile = std::min(elements(x) / (x.size[kBatch] * x.size[kChannel]), kMostTilePixels);
  const double pair = (kBackwardTap + kBackwardPhase * phases / stencil.count) * visits +
                      kLaneSum * phases * costs.lanes / tile;
  return costs.columns_win(costs.inputs * costs.outputs * pair, products);
}

}  // namespace pdconv::cpu
