// The names that the entry points return. docs/cpu.md says when each path runs, and
// tests/kernels/test_cpu_paths.py fails unless each is reached.
#pragma once

namespace pdconv::cpu {

using Path = const char*;

namespace paths {

// Kernels that treat each channel alone, on tiles or on the tensors' own memory, with their vectors
// along one axis.
constexpr Path kTiledChannels = "tiled along channels";
constexpr Path kTiledColumns = "tiled along columns";
constexpr Path kUntiledChannels = "untiled along channels";
constexpr Path kUntiledChannelsDownward = "untiled along channels, down the rows";
constexpr Path kUntiledColumns = "untiled along columns";

// The statistics of several branches, from their input alone.
constexpr Path kLags = "lags";

// The dense stencil.
constexpr Path kMatrixProduct = "matrix product";
constexpr Path kWinograd = "winograd";
constexpr Path kLargeCells = "winograd in large cells";
constexpr Path kWideWinograd = "wide winograd";
constexpr Path kFewChannels = "few channels";
constexpr Path kWinners = "winners alone";

// Deformable convolution: dense or grouped.
constexpr Path kSampledProduct = "sampled product";

// The block, the dense stencil and deformable convolution, where their operands are narrow.
constexpr Path kBFloat16Products = "bf16 products";

// The stage and the dense stencil, for inference.
constexpr Path kInt8Products = "8-bit products";

// The dense stencil of very few inputs before a pool, for inference.
constexpr Path kPooledStem = "bf16 products, pooled in registers";

// The gate, the top-down merge and the join.
constexpr Path kRowsOfMaps = "rows of maps";

// Deformable aggregation, where a thread has whole planes, or where threads share them.
constexpr Path kSampledSum = "sampled sum";
constexpr Path kSharedSampledSum = "sampled sum in shared planes";

// The fold of weights.
constexpr Path kRowsOfTaps = "rows of taps";

// Backward passes that need no stencil: a bias's alone, and that of a plain batch norm.
constexpr Path kChannelSums = "channel sums";
constexpr Path kScaleAndShift = "scale and shift";

}  // namespace paths
}  // namespace pdconv::cpu
