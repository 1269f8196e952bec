"""A difference convolution, as calls of the operators."""

from torch import Tensor

from ..kernels.interface import Maybe
from ..ops.checks import check_tensor, checked_output_size, widened
from ..ops.dense import NONE, Neighbours, dense
from ..ops.depthwise import depthwise
from ..ops.layouts import empty, layout_of
from ..ops.pool import max_pool
from ..ops.reference import per_channel
from ..stencil import POINT, Stencil
from .branches import Branches, fold_weights
from .dense_norms import normalised_dense
from .inputs import pad_first, prepared_input, ranked_like
from .norms import Norms, are_plain, read_norms


def convolve(
    input: Tensor, branches: Branches, residual: bool = False, neighbours: Neighbours = NONE
) -> Tensor:
    """The difference convolution of `input`, which with `residual` is also added."""
    plan = branches.plan
    first = branches.weights[0]
    batch = prepared_input(input, plan.rank, first.shape[1] * branches.groups, first)
    x = pad_first(batch, plan)
    skip = batch if residual else None
    plain = are_plain(branches.norms)
    norms = read_norms(branches.norms) if plain else None
    y = None
    if plain and (norms is None or not norms.use_batch or branches.is_depthwise()):
        y = _merged(x, branches, norms, skip, neighbours)
    elif norms is not None and _outputs_suit_kernels(x, branches, norms):
        y = _finish(normalised_dense(x, branches, norms), skip, neighbours)
    if y is None:
        y = _finish(separately(x, branches, norms), skip, neighbours)
    return ranked_like(y, input)


def _merged(
    x: Tensor, branches: Branches, norms: Norms | None, residual: Maybe, neighbours: Neighbours
) -> Maybe:
    """The branches as one stencil. None, with nothing done, if the norms are quicker in PyTorch."""
    # A residual, or a depthwise stencil's neighbours, may be PyTorch's work, which no chain holds.
    chained = residual is None and (neighbours == NONE or not branches.is_depthwise())
    stencil = branches.plan.stencil

    def calls() -> Maybe:
        if norms is not None and not norms.suit_kernels(x, stencil):
            return None
        weight, bias, source = branches.merged_for(x, norms, None)
        return apply_stencil(source, weight, bias, stencil, branches.groups, residual, neighbours)

    return branches.run_together(neighbours, (x,), (norms,), calls) if chained else calls()


def apply_stencil(
    x: Tensor,
    weight: Tensor,
    bias: Maybe,
    stencil: Stencil,
    groups: int,
    residual: Maybe = None,
    neighbours: Neighbours = NONE,
    narrow: bool = False,
) -> Tensor:
    """Applies `weight`, (out, in / groups, taps) or flattened to rows of taps, as suits it."""
    if weight.dim() == 2:
        inputs = x.shape[1] // groups
        if inputs == 1 and weight.shape[0] == groups:
            return _finish(depthwise(x, weight, bias, stencil), residual, neighbours)
        weight = weight.view(-1, inputs, weight.shape[1])
    return dense(x, weight, bias, stencil, residual, neighbours, narrow)


def _finish(y: Tensor, residual: Maybe, neighbours: Neighbours) -> Tensor:
    y = y.relu_() if neighbours.relu else y
    if residual is not None:
        check_tensor("residual", residual, y.shape, y, y.dtype)
        y = y + residual
    y = max_pool(y) if neighbours.pool else y
    return y.contiguous(memory_format=layout_of(y, True)) if neighbours.channels_last else y


def separately(x: Tensor, branches: Branches, norms: Norms | None) -> Tensor:
    """Each branch as a convolution and a batch norm of its own, as stock PyTorch must run them.

    Without `norms`, the norms' modules are called.
    """
    logits = branches.logits
    shares = (
        [None] * len(branches.weights) if logits is None else widened(logits).softmax(0).unbind()
    )
    outputs = []
    for (b,), matrix, stencil in branches.plan.each_alone:
        z = x
        if b not in branches.plan.identities or stencil.text != POINT.text:
            weight = fold_weights(matrix, branches.weights[b : b + 1], None)
            z = apply_stencil(x, weight, None, stencil, branches.groups)
        share = shares[b]
        if norms is not None:
            outputs.append(norms.in_pytorch(b, z, share))
        else:
            z = branches.norms[b](z)
            outputs.append(z if share is None else z * share)
    y = sum(outputs[1:], outputs[0])
    return y if branches.bias is None else y + per_channel(branches.bias.to(y.dtype), y)


def _outputs_suit_kernels(x: Tensor, branches: Branches, norms: Norms) -> bool:
    # Only the description of the branches' outputs is read, so their memory is never touched.
    channels = len(branches.plan.families[-1].branches) * branches.weights[0].shape[0]
    shape = (x.shape[0], channels, *checked_output_size(x, branches.plan.stencil))
    return norms.suit_kernels(empty(x, shape), POINT)
