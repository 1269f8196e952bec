// The thresholds that choose a CPU path, and the sizes that fit its work to the caches. Retuning
// one may change how sums round. Each says how it was found:
//
//   Fitted     to `python -m benchmarks.sweep`, with AVX-512 on an AMD Zen 5.
//   Adjusted   until some benchmark cases ran faster there. No search is on record.
//   Estimated  from the reason given. No measurement of it is on record.
//
// None was tuned for AVX2 or NEON. pdconv/kernels/cpu.py has the widths at which PyTorch's own
// convolution takes over.
#pragma once

#include "view.h"

namespace pdconv::cpu::tuning {

// ---- Which way the vectors run, where each channel is treated alone

// Along columns if a row has this many for each channel, as so few channels would leave most lanes
// empty. Interleaved channels need more, to repay sorting them into planes. Estimated.
constexpr Index kPlanarColumnsPerChannel = 2;
constexpr Index kInterleavedColumnsPerChannel = 4;
// Also along columns if planar rows are this long and have at most this many taps to apply, as a
// transposition would cost more than the arithmetic. Estimated.
constexpr Index kLongRowVectors = 6;
constexpr Index kMostLightTaps = 9;
// The untiled kernels and the pool leave a planar tensor as it is from this row length on, where
// half of the lanes are in use. Estimated.
constexpr double kLeastPlanarRowVectors = 0.5;
// Up to this many interleaved channels are sorted by shuffles, and more by transposing squares.
// The shuffles grow with the square of the channels. Estimated.
constexpr int kMostShuffledChannels = 4;

// ---- Depthwise stencils

// A grid slides down an image whose rows are shorter than this and whose height is this many times
// its width, so that strips are long enough to repay their start. Estimated.
constexpr Index kShortRowColumns = 12;
constexpr Index kTallRatio = 2;
// In a tile, a strip with fewer windows has its taps gathered one by one instead. Estimated.
constexpr int kShortestStrip = 6;
// The most windows in an untiled strip. Each strip has a fixed cost. But where neighbouring strips
// share cache lines, a long one has pushed them out of the first cache before the next comes.
// Adjusted.
constexpr Index kLongestAlignedStrip = 320;
constexpr Index kLongestSharingStrip = 80;
// A strided stencil reads a tile's interior uncopied if that is this share of its width. Estimated.
constexpr double kLeastInteriorShare = 0.5;
// One share of untiled work: small planes are taken together up to this many pixels and planes, and
// interleaved channels up to a count whose weights stay in cache. Estimated.
constexpr Index kUntiledSharePixels = 4096;
constexpr Index kMostUntiledPlanes = 64;
constexpr Index kMostUntiledChannels = 2048;

// The branches' statistics come from their input's lags if there are at most this many lags for
// each tap that a branch reads, and if the rim has at most this share of the image's pixels.
// Their tiles take this much of a pixel's channels, to keep reads contiguous. But a wider pixel is
// counted as the last width, as only one bundle is copied at a time and halos cost more. Adjusted.
constexpr double kMostLagsPerTap = 1;
constexpr double kMostRimShare = 0.4;
constexpr Index kMostLagChannelBytes = 1024;
constexpr Index kMostLagPixelBytes = 192;

// ---- Dense stencils

// Winograd's transforms cost too much beside groups with fewer channels, a batch with fewer pixels,
// or cells of which the image fills less than this share. Estimated.
constexpr Index kLeastWinogradChannels = 16;
constexpr Index kLeastWinogradPixels = 256;
constexpr double kLeastWinogradFill = 0.75;
// Cells of 4x4 need this many channels on the narrower side of a group, this many pixels for each
// of those, and this fill. Their tiles are this many times as large, to hold more cells. Adjusted.
constexpr Index kLeastLargeCellChannels = 32;
constexpr Index kLargeCellPixelsPerChannel = 16;
constexpr double kLeastLargeCellFill = 0.7;
constexpr double kLargeCellTiles = 2;
// Cells that are transformed at once, and stay in cache for their products. Estimated.
constexpr int kMostWinogradCells = 48;
// From this many inputs times outputs on, weights are transformed a block at a time, if the
// narrower side has this many values. A block has this much of each side's channels, and serves
// about this many cells. A lower fill will do, as the other paths are slow there. Adjusted.
constexpr Index kLeastWidePairs = 160 * 160;
constexpr Index kLeastWidePairsOnFewPixels = 96 * 96;
constexpr Index kLeastWideValues = 24 << 10;
constexpr Index kMostWidePanelBytes = 256;
constexpr Index kWideRoundCells = 128;
constexpr double kLeastWideFill = 0.5;
// The most planes in a tile of the few-channels path. Wider layers take several turns. Estimated.
constexpr Index kMostFewChannelsPlanes = 16;
// A product takes enough pixels to amortise its weights, and few enough to stay in the first cache.
// Estimated.
constexpr Index kBandBytes = 32 << 10;
constexpr Index kLeastBandPixels = 96;
constexpr Index kMostBandPixels = 1024;
// Pooled outputs made at once, so that their windows are still in the first cache. Estimated.
constexpr Index kPooledPieceValues = 1536;
// The same for the winners' path, whose windows serve each bundle and each tap in turn. Estimated.
constexpr Index kWinnerBandPixels = 112;

// The model by which dense/few_channels_costs.cpp weighs the few-channels path against the matrix
// product. Fitted.
namespace cycles {

constexpr double kProductsPerCycle = 2;        // of vectors, in the matrix product
constexpr double kProductStart = 0.2;          // for each tap and group
constexpr double kTransposedPerCycle = 6;      // values
constexpr double kPlanarTranspositions = 1.5;  // what a planar tensor costs the matrix product
constexpr double kPlaneCopy = 3;               // for a vector
constexpr double kStridedPlaneCopy = 8;
constexpr double kRowHaloShare = 0.5;          // a row of halo is copied, but not filtered
constexpr double kForwardTapPerOutput = 0.65;  // for a vector of one input channel
constexpr double kLeastForwardTap = 1.3;
constexpr double kBackwardTap = 1.2;  // for a vector of one pair of channels
constexpr double kBackwardPhase = 2;  // the same, for each phase of the stride
constexpr double kLaneSum = 20;       // for each tap, after each tile
constexpr double kMostTilePixels = 1000;

}  // namespace cycles

// ---- Narrow products

// A group with fewer channels saves nothing by pairing them. Estimated.
constexpr Index kLeastPairedChannels = 3;
// Bytes take a pass to find their scale, which a dense stencil with fewer taps does not repay.
// Fewer channels would leave its products too shallow. Estimated.
constexpr Index kLeastQuadTaps = 4;
constexpr Index kLeastQuadChannels = 12;
// With more inputs, storing the sums before their pool costs little beside the products. Estimated.
constexpr Index kMostStemChannels = 4;

// ---- The block

// A wider pixel is counted as this wide, so that its tile outgrows the cache. With few pixels, the
// tile would be mostly halo, and a planar one would be read in short runs. Adjusted.
constexpr Index kMostBlockPixelBytes = 256;
constexpr Index kMostPlanarBlockPixelBytes = 128;
// Each band of the backward pass reads and writes all of the 1x1's gradient. Adjusted.
constexpr Index kLeastBlockBackwardBandPixels = 384;

// ---- The stage

// Its rings of rows take as much cache as this many tiles, since it has few others. But a strip
// with fewer columns would be mostly halo. Estimated.
constexpr Index kStageRingTiles = 2;
constexpr Index kLeastStageColumns = 40;
// A thread repeats rows of the earlier blocks at the edge of its share. Past this part of their
// rows, the blocks run one after another over the whole image, if that stays in cache. Adjusted.
constexpr double kMostRepeatedStageRows = 0.08;
constexpr Index kMostStageBytesPerThread = 1 << 20;
// Hidden values are made in pieces that stay in the first cache, if those have enough pixels to
// amortise the weights, in multiples of the pixels that the filter and the product keep in
// registers. Adjusted.
constexpr Index kStagePieceBytes = 24 << 10;
constexpr Index kLeastStagePiecePixels = 48;
constexpr Index kStagePieceMultiple = 24;

// ---- The mix of stored branches

// The pixels that are summed in fp32, with interleaved channels and within a plane. So many stay in
// cache while each branch, or each vector of channels, takes its turn. Estimated.
constexpr Index kMixedPixels = 128;
constexpr Index kMixedPlanePixels = 2048;

// ---- Deformable convolution

// With pairs, the forward's vectors run along a group's outputs, so it needs this many. Estimated.
constexpr Index kLeastPairedDeformOutputs = 8;
// Output pixels for each thread between two barriers, if the batch has them. Estimated.
constexpr Index kDeformForwardRoundPixels = 512;
// Output pixels that share one packing of the weights, if the batch has them. A quarter as many
// made the backward pass 2% slower in fp32, and up to 5% in bf16. Adjusted.
constexpr Index kDeformBackwardRoundPixels = 4096;
// What a thread of the backward pass repeats: locating a sample, and packing the weights, which
// costs as much as this many pixels. Estimated.
constexpr double kDeformLocatingCycles = 10;
constexpr double kDeformPackingPixels = 64;

// ---- Deformable aggregation

// A tile's samples, with their offsets and shares, take about half of the first-level cache.
// Estimated.
constexpr Index kAggregateTileSamples = 512;
// Threads take whole planes, unless one would then work this much longer than the mean. Estimated.
constexpr double kMostAggregateImbalance = 1.35;
// The input that each thread copies between two barriers, if the batch has it. Estimated.
constexpr Index kAggregateRoundBytes = 256 << 10;
// For one vector of channels. Estimated.
constexpr double kAggregateSampleCycles = 8;

// ---- Tiles, caches and threads

// A tile takes a third of a core's second-level cache, whose size is held to this range. The next
// tile, the weights and the results need the rest. Estimated.
constexpr Index kTilesInCache = 3;
constexpr Index kLeastCacheBytes = 512 << 10;
constexpr Index kMostCacheBytes = 1 << 20;
// What a cut along each axis costs beside its halo, as if it were that much more halo. A cut
// through a row also restarts the prefetching, which costs about this many bytes. Estimated.
constexpr double kFrameCutCost = 0.01;
constexpr double kRowCutCost = 0.1;
constexpr double kColumnCutCost = 4;
constexpr double kColumnCutBytes = 2048;
// With fewer tiles for each thread, their number must divide evenly. Estimated.
constexpr Index kLeastUnevenTilesPerThread = 12;
// How much of a pixel's channels a kernel takes at a time: four cache lines or, where it only
// streams, a page. Estimated.
constexpr Index kMostChannelBytes = 256;
constexpr Index kMostStreamedChannelBytes = 4096;
// Shorter planar rows are quicker to clear whole than to find the ends of. Estimated.
constexpr Index kMostClearedRowVectors = 3;
// Values loaded at a time, so that an affine or a ReLU finds them in the first cache. Estimated.
constexpr Index kPrologueBandValues = 2048;
// A smaller tensor is likely to be in cache already. Estimated.
constexpr Index kLeastPrefetchedBytes = 2 << 20;
// How far ahead the untiled kernels prefetch, to give memory time to answer. Estimated.
constexpr Index kPrefetchBytesAhead = 8192;
// A thread frees a larger scratch buffer after each call. Estimated.
constexpr Index kMostScratchBytesKept = 4 << 20;
// Each thread must have this much work. Estimated.
constexpr double kCyclesToWakeAThread = 12000;

}  // namespace pdconv::cpu::tuning
