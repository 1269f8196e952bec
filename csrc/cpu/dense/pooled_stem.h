// A dense stencil of very few inputs and its max-pool, for inference with bf16 products.
#pragma once

#include "stencil.h"
#include "view.h"

namespace pdconv::cpu {

bool suits_pooled_stem(const Stencil& stencil, const View& x, const View& weight);

void pooled_stem_forward(int threads, const Stencil& stencil, const View& x, const View& weight,
                         const View& bias, bool relu_input, const View& out);

}  // namespace pdconv::cpu
