#include "cpu/dense/square.h"

#include "cpu/tuning.h"

namespace pdconv::cpu {
namespace {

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
                                   const View& weight, Index groups, int side) {
  auto square = of(stencil, direction, weight.size[1], weight.size[0] / groups);
  if (!square) return {};
  const Box whole = {
      0, {}, {0, domain.size[kTime]}, {0, domain.size[kRow]}, {0, domain.size[kColumn]}};
  const double pixels = 1.0 * domain.size[kBatch] * whole.pixels();
  square->side = side;
  const double fill = 1.0 * whole.pixels() / square->covering(whole).pixels();
  if (side == 2) {
    return fill >= tuning::kLeastWinogradFill && pixels >= tuning::kLeastWinogradPixels
               ? square
               : std::nullopt;
  }
  const Index channels = std::min(weight.size[1], weight.size[0] / groups);
  if (channels < tuning::kLeastLargeCellChannels) return {};
  const bool repays_weights = pixels >= tuning::kLargeCellPixelsPerChannel * channels;
  const Index pairs = weight.size[0] * weight.size[1];
  const bool one_frame = !square->down.t && !square->centre.t && !stencil.replicate_time;
  square->wide =
      groups == 1 && one_frame && pixels * channels >= tuning::kLeastWideValues &&
      pairs >= (repays_weights ? tuning::kLeastWidePairs : tuning::kLeastWidePairsOnFewPixels);
  const bool suits = square->wide ? fill >= tuning::kLeastWideFill
                                  : repays_weights && fill >= tuning::kLeastLargeCellFill;
  return suits ? square : std::nullopt;
}

Box Square::covering(Box box) const {
  const Tap size = period();
  box.frames.end = box.frames.begin + round_up(box.frames.size(), size.t);
  box.rows.end = box.rows.begin + round_up(box.rows.size(), size.y);
  box.columns.end = box.columns.begin + round_up(box.columns.size(), size.x);
  return box;
}

}  // namespace pdconv::cpu
