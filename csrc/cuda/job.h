// One pass of a depthwise stencil, as the entry points hand it to the tiled or the general kernels.
#pragma once

#include <optional>

#include "cuda/context.h"
#include "stencil.h"

namespace pdconv::cuda {

constexpr int kBlockThreads = 256;

enum class Pass { kForward, kBackward, kMoments, kMomentsBackward };

// A backward pass sums, for each channel, the gradient of every branch's taps and then these.
enum ExtraSum { kBiasSum, kScaleSum, kShiftSum, kExtraSums };

struct Job {
  Pass pass;
  Stencil stencil;
  int branches = 1;
  View x, weight, bias, affine;
  View y;  // the output or its gradient; the moments' passes have only its sizes
  View moments, grad_moments, carry, grad_x;

  PDCONV_HOST_DEVICE Index channels() const { return x.size[kChannel]; }
  PDCONV_HOST_DEVICE int weight_sums() const { return branches * stencil.count; }

  PDCONV_HOST_DEVICE bool reads(int branch, int tap) const {
    return pass == Pass::kForward || pass == Pass::kBackward || stencil.readers[tap] >> branch & 1;
  }
};

// How many positions each channel has.
PDCONV_HOST_DEVICE Index positions(const View& view) {
  return view.size[kBatch] * view.size[kTime] * view.size[kRow] * view.size[kColumn];
}

inline bool channels_are_adjacent(const View& x) {
  return x.size[kChannel] > 1 && x.stride[kChannel] == 1;
}

// The smallest multiple of `grain` that covers `total` in as few pieces as `limit` would.
inline int even_share(Index total, Index limit, int grain) {
  const Index largest = limit < grain ? grain : limit / grain * grain;
  return static_cast<int>(round_up(ceil_div(total, ceil_div(total, largest)), grain));
}

// What the blocks summed, as (parts, sums, channels). One more kernel adds up the parts in a fixed
// order, so the results repeat bit for bit.
struct Partials {
  void* data = nullptr;
  Index parts = 0;
};

// Declines a job whose stencil or dtype has no tiled kernel.
std::optional<Partials> run_tiled(const Context& context, const Job& job);

Partials run_general(const Context& context, const Job& job);

}  // namespace pdconv::cuda
