"""A residual block around a depthwise difference convolution, as calls of the operators."""

from torch import Tensor, nn

from ..kernels.interface import Maybe
from ..ops.block import after_depthwise, block
from ..ops.checks import widened
from ..ops.fold import AFFINE
from ..ops.layouts import empty
from ..ops.pool import max_pool, pooled_shape
from ..stencil import POINT
from .branches import Branches
from .convolution import convolve
from .inputs import prepared_input, ranked_like
from .norms import Norms, are_plain, batch_norm, fold_for, read_norms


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
    products = block_products(pointwise, bias, shortcut, shortcut_bias)
    y = None
    first = () if input_norm is None else (input_norm,)
    if are_plain((*first, *branches.norms)):
        norms = read_norms(branches.norms)
        y = _in_one_pass(x, downsample, branches, read_norms(first), norms, products)
    if y is None:
        x = max_pool(x) if downsample else x
        normed = x
        if input_norm is not None:
            normed = batch_norm(x, input_norm) if are_plain([input_norm]) else input_norm(x)
        y = after_depthwise(x, convolve(normed, branches), *products)
    return ranked_like(y, input)


def _in_one_pass(
    input: Tensor,
    downsample: bool,
    branches: Branches,
    before: Norms | None,
    norms: Norms | None,
    products: tuple[Tensor, Maybe, Maybe],
) -> Maybe:
    """None, with nothing done, if the norms are quicker in PyTorch."""

    def calls() -> Maybe:
        stencil = branches.plan.stencil
        # The branches' statistics cost the most, so where they are needed they decide for both.
        deciding = norms if norms is not None and norms.use_batch else before
        if deciding is not None:
            # Only its description is read.
            x = empty(input, pooled_shape(input.shape)) if downsample else input
            if not deciding.suit_kernels(x, stencil if deciding is norms else POINT):
                return None
        x = max_pool(input) if downsample else input
        affine = None
        if before is not None:
            (affine,), x = fold_for(x, before, AFFINE)
        weight, hidden_bias, x = branches.merged_for(x, norms, affine)
        return block(x, weight, hidden_bias, affine, *products, stencil)

    return branches.run_together(("block", downsample), (input, *products), (before, norms), calls)


def block_products(
    pointwise: Tensor, bias: Maybe, shortcut: Maybe, shortcut_bias: Maybe
) -> tuple[Tensor, Maybe, Maybe]:
    """A block's two 1x1s, and their one bias."""
    bias = None if bias is None else widened(bias)
    if shortcut_bias is not None:
        bias = widened(shortcut_bias) if bias is None else bias + shortcut_bias
    shortcut = None if shortcut is None else widened(shortcut)
    return widened(pointwise), shortcut, bias
