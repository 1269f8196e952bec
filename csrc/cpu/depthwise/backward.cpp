// The depthwise stencil's backward pass.

#include "cpu/depthwise/tiled_backward.h"
#include "cpu/depthwise/untiled.h"
#include "cpu/kernels.h"

namespace pdconv::cpu {
namespace {

// The gradient that autograd hands over.
template <class R>
class StoredGradient {
 public:
  StoredGradient(VectorAxis vector_axis, const View& grad)
      : reader_(grad, vector_axis), grad_(grad) {}

  Prefetcher::Request reads(const Box& box) const { return {grad_, box}; }
  void prepare(const Box& box) { tile_ = reader_.read(box); }
  Tile<R> gradient(const Bundle<R>&, int) const { return tile_; }

 private:
  TileAccess<R> reader_;
  const View& grad_;
  Tile<R> tile_;
};

}  // namespace

Path depthwise_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                        const View& weight, const View& affine, const View& carry,
                        const View& grad_x, const View& grad_weight, const View& grad_bias,
                        const View& grad_affine) {
  const bool others = grad_x || grad_weight || grad_affine;
  const bool bias_apart = grad_bias && !(others && tiles_cover_outputs(stencil));
  if (bias_apart) sum_channels(threads, grad, grad_bias);
  if (!others) return paths::kChannelSums;
  const View bias_here = bias_apart ? View{} : grad_bias;
  const BackwardTensors tensors{x, carry, grad_x, grad_weight, bias_here, grad_affine};
  if (const Path path = try_untiled_backward(threads, stencil, grad, weight, affine, tensors)) {
    return path;
  }
  return with_real_type(x.dtype, [&](auto real) {
    using R = decltype(real);
    const DepthwiseParameters<R> parameters(weight, false, {}, affine);
    Backward<R> backward(threads, stencil, parameters, tensors, 0);
    return backward.template run<StoredGradient<R>>(backward.vector_axis, grad);
  });
}

}  // namespace pdconv::cpu
