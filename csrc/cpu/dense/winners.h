// The weights' gradient of a pooled dense stencil, such as a network's stem, from the winners
// alone. The other three outputs of a window have no gradient, so their products are left out.
#pragma once

#include "stencil.h"
#include "view.h"

namespace pdconv::cpu {

// False, with nothing done, unless the stencil is ungrouped, has no stride and is summed in fp32,
// and each lane of this processor's vectors can pick a value of its own. `grad_bias` may be absent.
bool try_winners_backward(int threads, const Stencil& stencil, const View& grad, const View& x,
                          bool relu_input, const View& winners, const View& grad_weight,
                          const View& grad_bias);

}  // namespace pdconv::cpu
