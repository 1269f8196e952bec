"""pdconv's layers as functions. Their arguments are explained by the layers of the same names."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from .dcr.block import residual_block
from .dcr.branches import checked_branches
from .dcr.convolution import convolve
from .dcr.inputs import prepared_input, ranked_like
from .dcr.norms import batch_norm
from .ops.checks import autocast, check_activation, widened
from .ops.dcn import dcnv3, dcnv4
from .ops.deform import deform_conv2d
from .ops.dense import Neighbours, dense
from .ops.maps import Gate, Join, TopDown, run_for_inference
from .patterns import DEFAULT_BRANCHES, NAMES, Branch, as_offset
from .plan import Size, clip_plan, image_plan
from .stencil import Stencil
from .tracing import at_compile_time

__all__ = [
    "apdc2d",
    "astdc3d",
    "batch_norm",
    "cpdc2d",
    "cpdc3d",
    "cstdc3d",
    "dcnv3",
    "dcnv4",
    "deform_conv2d",
    "dense_stencil",
    "diff_block2d",
    "diff_conv2d",
    "gated_join",
    "make_stencil",
    "rpdc2d",
    "spatial_gate",
    "stdc3d",
    "top_down",
]


def diff_conv2d(
    input: Tensor,
    weights: Sequence[Tensor | None],
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    branches: Sequence[Branch] = DEFAULT_BRANCHES,
    logits: Tensor | None = None,
    theta: float = 1.0,
    padding_mode: str = "zeros",
    norms: Sequence[nn.Module] = (),
) -> Tensor:
    """`F.conv2d` with a weight for each branch. They mix by softmax(logits), or else add."""
    size = _kernel_size(weights, branches)
    plan = image_plan(branches, theta, size, stride, padding, dilation, padding_mode)
    return convolve(input, checked_branches(plan, weights, logits, bias, groups, norms))


def _kernel_size(weights: Sequence[Tensor | None], branches: Sequence[Branch]) -> Size:
    for weight, branch in zip(weights, branches, strict=False):
        if branch in NAMES and weight is not None and weight.dim() == 4:
            return int(weight.shape[2]), int(weight.shape[3])
    return 3


def _single_2d(name: str, branch: str) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        *,
        theta: float = 1.0,
        padding_mode: str = "zeros",
    ) -> Tensor:
        arguments = (input, [weight], bias, stride, padding, dilation, groups)
        return diff_conv2d(*arguments, branches=(branch,), theta=theta, padding_mode=padding_mode)

    function.__name__ = name
    function.__qualname__ = name
    function.__doc__ = f"`F.conv2d` over {branch} pixel differences."
    return function


cpdc2d = _single_2d("cpdc2d", "central")
apdc2d = _single_2d("apdc2d", "angular")
rpdc2d = _single_2d("rpdc2d", "radial")


def cpdc3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    theta: float = 1.0,
    pattern: Branch = "st",
    padding_mode: str = "zeros",
) -> Tensor:
    """`F.conv3d` over central differences."""
    size = (
        tuple(map(int, weight.shape[2:])) if weight.dim() == 5 and isinstance(pattern, str) else 3
    )
    plan = image_plan((pattern,), theta, size, stride, padding, dilation, padding_mode, 3)
    return convolve(input, checked_branches(plan, [weight], None, bias, groups, ()))


def stdc3d(
    input: Tensor,
    weights: Sequence[Tensor | None],
    bias: Tensor | None = None,
    plane: str = "wt",
    groups: int = 1,
    *,
    branches: Sequence[Branch] = DEFAULT_BRANCHES,
    logits: Tensor | None = None,
    theta: float = 1.0,
    time_padding: str = "replicate",
    norms: Sequence[nn.Module] = (),
) -> Tensor:
    """`diff_conv2d` on a plane of clips, keeping the size. Weights are (out, in / groups, 3, 3)."""
    plan = clip_plan(branches, theta, plane, time_padding)
    return convolve(input, checked_branches(plan, weights, logits, bias, groups, norms))


def _single_3d(name: str, branch: str) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        plane: str = "wt",
        groups: int = 1,
        *,
        theta: float = 1.0,
        time_padding: str = "replicate",
    ) -> Tensor:
        arguments = (input, [weight], bias, plane, groups)
        return stdc3d(*arguments, branches=(branch,), theta=theta, time_padding=time_padding)

    function.__name__ = name
    function.__qualname__ = name
    function.__doc__ = f"`stdc3d` with the one branch {branch!r}."
    return function


cstdc3d = _single_3d("cstdc3d", "central")
astdc3d = _single_3d("astdc3d", "angular")


def diff_block2d(
    input: Tensor,
    weights: Sequence[Tensor | None],
    pointwise: Tensor,
    bias: Tensor | None = None,
    shortcut: Tensor | None = None,
    *,
    branches: Sequence[Branch] = DEFAULT_BRANCHES,
    logits: Tensor | None = None,
    theta: float = 1.0,
    downsample: bool = False,
    input_norm: nn.Module | None = None,
    norms: Sequence[nn.Module] = (),
) -> Tensor:
    """`weights` are (in, 1, 3, 3). `pointwise` and `shortcut` are (out, in, 1, 1)."""
    plan = image_plan(branches, theta, 3, 1, 1)
    channels = next((weight.shape[0] for weight in weights if weight is not None), 1)
    tensors = checked_branches(plan, weights, logits, None, channels, norms)
    return residual_block(input, tensors, pointwise, bias, shortcut, None, downsample, input_norm)


@at_compile_time
def make_stencil(taps: Sequence[Sequence[int]]) -> Stencil:
    """The size-keeping stencil, with a border of zeros, that reads these (dy, dx) offsets."""
    if len(taps) == 0:
        raise ValueError("taps must not be empty")
    return Stencil([(0, *as_offset(tap, (2,))) for tap in taps])


def dense_stencil(
    input: Tensor,
    weight: Tensor,
    taps: Stencil,
    bias: Tensor | None = None,
    *,
    relu_input: bool = False,
    relu: bool = False,
    residual: Tensor | None = None,
    pool: bool = False,
    narrow: bool = False,
) -> Tensor:
    """pool?(relu?(a convolution of relu?(input) + bias) + residual), over any list of taps.

    `weight` is (out, in, taps) and `taps` is from `make_stencil`. The pool is a 2x2 max-pool.
    With `narrow`, a CPU rounds the input and the weights to 8 or 16 bits where that is quicker,
    unless a gradient is due.
    """
    if not isinstance(taps, Stencil):
        raise TypeError(f"taps must come from make_stencil, not be a {type(taps).__name__}")
    rank = input.dim() if isinstance(input, Tensor) else 0
    if not 3 <= rank <= 5:
        check_activation("input", input, (3, 4, 5))
    if weight.dim() != 3:
        raise ValueError(f"weight must be (out, in, taps), not {tuple(weight.shape)}")
    rank = max(rank, 4)
    x = prepared_input(input, rank, weight.shape[1], weight)
    if residual is not None:
        residual = autocast(residual if input.dim() == rank else residual.unsqueeze(0))
    bias = None if bias is None else widened(bias)
    neighbours = Neighbours(relu_input, relu, pool)
    y = dense(x, widened(weight), bias, taps, residual, neighbours, narrow)
    return ranked_like(y, input)


def spatial_gate(input: Tensor, squeeze: Tensor, bias: Tensor | None, score: Tensor) -> Tensor:
    """sigmoid(a 3x3 of (a 1x1 of relu(input) + bias)): one channel, at the images' size.

    `squeeze` is the 1x1's weight, (channels between, in, 1). `score` is (1, channels between, 9).
    """
    if squeeze.dim() != 3:
        raise ValueError(f"squeeze must be (out, in, 1), not {tuple(squeeze.shape)}")
    x = prepared_input(input, 4, squeeze.shape[1], squeeze)
    bias = None if bias is None else widened(bias)
    return ranked_like(run_for_inference(Gate(x, widened(squeeze), bias, widened(score))), input)


def top_down(
    features: Sequence[Tensor],
    gates: Sequence[Tensor],
    weights: Sequence[Tensor],
    shift: Tensor,
    size: Sequence[int],
) -> Tensor:
    """Merges batches of features, the finest first, into maps (N, 1, *size).

    A level's map is a 1x1 of its features, with a weight (1, in, 1), times its gate. The last also
    adds `shift`, which is (1,). Each of the others adds the map after it, resized bilinearly.
    """
    if not len(features) == len(gates) == len(weights) > 0:
        raise ValueError("features, gates and weights must be equally many, and not empty")
    levels = []
    for x, gate, weight in zip(features, gates, weights, strict=True):
        levels += [autocast(x), autocast(gate), widened(weight)]
    height, width = size
    return run_for_inference(TopDown(levels, widened(shift), height, width))


def gated_join(finer: Tensor, coarser: Tensor, gate: Tensor) -> Tensor:
    """The channels of `finer`, and then those of `coarser * gate`, resized bilinearly to fit."""
    return run_for_inference(Join(autocast(finer), autocast(coarser), autocast(gate)))
