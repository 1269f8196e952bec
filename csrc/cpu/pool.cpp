#include "pool.h"

#include "depthwise.h"
#include "kernels.h"

namespace pdconv::cpu {
namespace {

template <class R>
using Bytes = typename VectorOf<uint8_t, kLanes<R>>::type;

template <class R>
PDCONV_INLINE void store_bytes(uint8_t* target, Index stride, Mask<R> values, int count) {
  const Bytes<R> bytes = __builtin_convertvector(values, Bytes<R>);
#if PDCONV_MASK_REGISTERS
  if constexpr (sizeof bytes == 16) {
    if (stride == 1) return _mm_mask_storeu_epi8(target, (1u << count) - 1, (__m128i)bytes);
  }
#endif
  if (stride == 1 && count == kLanes<R>) return void(std::memcpy(target, &bytes, sizeof bytes));
  for (int i = 0; i < count; ++i) target[i * stride] = bytes[i];
}

template <class R>
PDCONV_INLINE Mask<R> load_bytes(const uint8_t* source, Index stride, int count) {
#if PDCONV_MASK_REGISTERS
  if constexpr (kLanes<R> == 16) {
    const unsigned lanes = (1u << count) - 1;
    if (stride == 1)
      return (Mask<R>)_mm512_maskz_cvtepu8_epi32(lanes, _mm_maskz_loadu_epi8(lanes, source));
  }
#endif
  Bytes<R> bytes = {};
  if (stride == 1 && count == kLanes<R>) {
    std::memcpy(&bytes, source, sizeof bytes);
  } else {
    for (int i = 0; i < count; ++i) bytes[i] = source[i * stride];
  }
  return __builtin_convertvector(bytes, Mask<R>);
}

// Calls `body(the window's four places, the pooled value's, the winner's, lanes)` for each vector.
template <class R, class Body>
PDCONV_INLINE void for_each_window(const Tile<R> large, const Tile<R> small, const View& winners,
                                   Body&& body) {
  const Box& box = small.box;
  const Index channels = box.channels.size(), channel_stride = winners.stride[kChannel];
  const Index column_stride = winners.stride[kColumn];
  for (Index y = box.rows.begin; y < box.rows.end; ++y) {
    R* corner = large.at(0, 2 * y, 2 * box.columns.begin);
    R* value = small.at(0, y, box.columns.begin);
    uint8_t* winner = winners.at<uint8_t>(box.n, box.channels.begin, 0, y, box.columns.begin);
    const auto visit = [&](Index c, int lanes) PDCONV_INLINE_LAMBDA {
      R* const places[4] = {corner + c, corner + c + large.pixel, corner + c + large.row,
                            corner + c + large.row + large.pixel};
      body(places, value + c, winner + c * channel_stride, lanes);
    };

    for (Index x = box.columns.size(); x > 0; --x) {
      Index c = 0;
      for (; c + kLanes<R> <= channels; c += kLanes<R>) visit(c, kLanes<R>);
      if (c < channels) visit(c, static_cast<int>(channels % kLanes<R>));
      corner += 2 * large.pixel, value += small.pixel, winner += column_stride;
    }
  }
}

template <class R>
Tiling pooled_tiling(int threads, const View& pooled) {
  return {pooled, depthwise_shape<R>(pooled, Lanes::kChannels, {}, 5), threads, elements(pooled)};
}

template <class R>
void clear_box(const View& view, const Box& box) {
  if (box.empty()) return;
  Scratch scratch;
  const Tile<R> zeros = scratch.tile<R>(box);
  clear_tile(zeros);
  store_tile(view, zeros, box);
}

}  // namespace

template <class R>
void pool_tile(const Tile<R>& in, const Tile<R>& out, const View& winners) {
  const Index stride = winners.stride[kChannel];
  for_each_window(in, out, winners,
                  [=](R* const* places, R* value, uint8_t* winner, int lanes) PDCONV_INLINE_LAMBDA {
                    Vec<R> best = load(places[0], lanes);
                    Mask<R> index = {};
                    PDCONV_UNROLL
                    for (int i = 1; i < 4; ++i) {
                      const Vec<R> next = load(places[i], lanes);
                      index = next > best ? Mask<R>{} + i : index, best = next > best ? next : best;
                      index = next != next ? Mask<R>{} + i : index,
                      best = next != next ? next : best;
                    }
                    store(value, best, lanes);
                    store_bytes<R>(winner, stride, index, lanes);
                  });
}

template <class R>
void unpool_tile(const Tile<R>& grad, const View& winners, const Tile<R>& out) {
  const Index stride = winners.stride[kChannel];
  for_each_window(out, grad, winners,
                  [=](R* const* places, R* value, uint8_t* winner, int lanes) PDCONV_INLINE_LAMBDA {
                    const Vec<R> g = load(value, lanes);
                    const Mask<R> index = load_bytes<R>(winner, stride, lanes);
                    PDCONV_UNROLL
                    for (int i = 0; i < 4; ++i) store(places[i], index == i ? g : Vec<R>{}, lanes);
                  });
}

template void pool_tile(const Tile<float>&, const Tile<float>&, const View&);
template void pool_tile(const Tile<double>&, const Tile<double>&, const View&);
template void unpool_tile(const Tile<float>&, const View&, const Tile<float>&);
template void unpool_tile(const Tile<double>&, const View&, const Tile<double>&);

void pool_forward(int threads, const View& x, const View& out, const View& winners) {
  with_real_type(x.dtype, [&](auto real) {
    using R = decltype(real);
    const Tiling tiling = pooled_tiling<R>(threads, out);
    parallel_parts(tiling.parts(), tiling.size(), [&](int, Index begin, Index end) {
      Window<R> input(x), output(out);
      for (Index item = begin; item < end; ++item) {
        const Box box = tiling[item];
        pool_tile(input.read(unpooled(box)), output.open(box), winners);
        output.close();
      }
    });
  });
}

void pool_backward(int threads, const View& grad, const View& winners, const View& grad_x) {
  with_real_type(grad.dtype, [&](auto real) {
    using R = decltype(real);
    const Tiling tiling = pooled_tiling<R>(threads, winners);
    parallel_parts(tiling.parts(), tiling.size(), [&](int, Index begin, Index end) {
      Window<R> input(grad), output(grad_x);
      for (Index item = begin; item < end; ++item) {
        const Box box = tiling[item];
        Box below = unpooled(box), beside = below;
        unpool_tile(input.read(box), winners, output.open(below));
        output.close();
        // An odd last row or column is in no window.
        if (box.columns.end == grad.size[kColumn]) {
          beside.columns = {below.columns.end, grad_x.size[kColumn]};
          below.columns.end = beside.columns.end;
          clear_box<R>(grad_x, beside);
        }
        below.rows = {below.rows.end, grad_x.size[kRow]};
        if (box.rows.end == grad.size[kRow]) clear_box<R>(grad_x, below);
      }
    });
  });
}

}  // namespace pdconv::cpu
