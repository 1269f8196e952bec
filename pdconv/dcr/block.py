"""A residual block around a depthwise difference convolution, as calls of the operators."""

from torch import Tensor, nn

from ..kernels.interface import Maybe
from ..ops.block import after_depthwise, block
from ..ops.checks import widened
from ..ops.fold import AFFINE
from ..ops.pool import max_pool
from ..stencil import POINT
from .branches import Branches
from .convolution import convolve
from .inputs import prepared_input, ranked_like
from .norms import are_plain, batch_norm, fold_for, read_norms


def residual_block(
    input: Tensor,
    branches: Branches,
    pointwise: Tensor,
    bias: Maybe,
    shortcut: Maybe,
    shortcut_bias: Maybe,
    downsample: bool,
    input_norm: nn.Module | None,
) -> Tensor:
    """skip(x) + pointwise(relu(branches(input_norm?(x)))), with x the input, pooled or not."""
    x = prepared_input(input, 4, branches.groups, pointwise)
    x = max_pool(x) if downsample else x
    products = block_products(pointwise, bias, shortcut, shortcut_bias)
    y = _in_one_pass(x, branches, input_norm, products)
    if y is None:
        normed = x
        if input_norm is not None:
            normed = batch_norm(x, input_norm) if are_plain([input_norm]) else input_norm(x)
        y = after_depthwise(x, convolve(normed, branches), *products)
    return ranked_like(y, input)


def _in_one_pass(
    x: Tensor,
    branches: Branches,
    input_norm: nn.Module | None,
    products: tuple[Tensor, Maybe, Maybe],
) -> Maybe:
    """None, with nothing done, if the norms must be called or are quicker in PyTorch."""
    stencil = branches.plan.stencil
    first = () if input_norm is None else (input_norm,)
    if not are_plain((*first, *branches.norms)):
        return None
    before = read_norms(first)
    norms = read_norms(branches.norms)
    # The branches' statistics cost the most, so where they are needed they decide for both.
    if norms is not None and norms.use_batch:
        if not norms.suit_kernels(x, stencil):
            return None
    elif before is not None and not before.suit_kernels(x, POINT):
        return None
    affine = None
    if before is not None:
        (affine,), x = fold_for(x, before, AFFINE)
    weight, hidden_bias, x = branches.merged_for(x, norms, affine)
    return block(x, weight, hidden_bias, affine, *products, stencil)


def block_products(
    pointwise: Tensor, bias: Maybe, shortcut: Maybe, shortcut_bias: Maybe
) -> tuple[Tensor, Maybe, Maybe]:
    """A block's two 1x1s as matrices, and their one bias."""
    bias = None if bias is None else widened(bias)
    if shortcut_bias is not None:
        bias = widened(shortcut_bias) if bias is None else bias + shortcut_bias
    shortcut = None if shortcut is None else widened(shortcut.flatten(1))
    return widened(pointwise.flatten(1)), shortcut, bias
