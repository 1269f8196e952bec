// A block's depthwise stencil and ReLU, whose results become quads before they leave the first
// cache.
#pragma once

#include <array>
#include <vector>

#include "cpu/base/narrow.h"
#include "cpu/depthwise/parameters.h"

namespace pdconv::cpu {

// The stencil's weights in the order of their use, with the affine folded in.
class HiddenFilter {
 public:
  HiddenFilter(const Stencil& stencil, const View& weight, const View& bias, const View& affine);

  // How many pixels are made at a time. The inputs must be readable for that many past a piece.
  static constexpr int kPixels = 8;

  const Index halo;  // how far any tap reaches

 private:
  friend class HiddenBytes;

  // Three taps that follow each other in a row share their loads.
  void find_runs();

  const Stencil& stencil_;
  const Index channels_;
  const DepthwiseParameters<float> given_;
  std::vector<int> order_;           // of the taps
  std::vector<Tap> runs_;            // each one's first tap
  std::array<int, 3> run_counts_{};  // by their taps' gap, which is 0 for a lone tap
  Scratch scratch_;
  float* weights_;  // for each vector of channels, the bias and then the taps
};

// One thread's use of a filter.
class HiddenBytes {
 public:
  // `image` has the size outside which the affine's shift does not apply.
  HiddenBytes(const HiddenFilter& filter, const View& image) : filter_(filter), image_(image) {}

  // The ReLU's output for a piece of a row. `row_at(y)` is the tile of a row of inputs.
  template <class RowAt>
  Tile<Quad> make(const Box& piece, RowAt&& row_at) {
    Index pixel = 0;
    const float** source = sources_;
    for (const Tap& tap : filter_.runs_) {
      const Tile<float> row = row_at(piece.rows.begin + tap.y);
      *source++ = row.at(0, piece.rows.begin + tap.y, piece.columns.begin + tap.x);
      pixel = row.pixel;
    }
    return make_from_sources(piece, pixel);
  }

 private:
  // How much of the halo is inside the image above, below, before and after some pixels.
  using Margins = std::array<Index, 4>;
  struct Rim {
    Margins margins;
    Scratch scratch;
    float* corrections = nullptr;
  };

  Tile<Quad> make_from_sources(const Box& piece, Index pixel);
  const float* rim_corrections(Index y, Index x, Index pitch);

  const HiddenFilter& filter_;
  const View& image_;
  const float* sources_[kMaxTaps];
  Scratch values_, words_;
  Rim rims_[3];  // the latest at a row's start, at its end and in between
};

}  // namespace pdconv::cpu
