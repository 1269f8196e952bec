"""Hypothesis strategies for layers and their inputs."""

import torch
from hypothesis import assume
from hypothesis import strategies as st

import pdconv
from pdconv.kernels import REGISTRY

from .oracle import randomised

NAMES = ["conv", "central", "angular", "radial"]
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

branch_lists = st.lists(st.sampled_from(NAMES), min_size=1, max_size=4, unique=True)
thetas = st.sampled_from([1.0, 1.0, 0.7, 0.0])
layouts = st.sampled_from(["planar", "channels_last", "cropped", "permuted", "expanded"])
exact_dtypes = st.sampled_from([torch.float64, torch.float64, torch.float32])


def laid_out(x, layout):
    """x in another arrangement of memory. "expanded" repeats its first sample."""
    if layout == "channels_last":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "permuted":
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "cropped":
        larger = x.new_full(
            [size + 2 for size in x.shape], torch.nan if x.is_floating_point() else 255
        )
        return larger[(slice(1, -1),) * x.dim()].copy_(x)
    return x[:1].expand(x.shape) if layout == "expanded" else x


def has_general_dense(device):
    return REGISTRY[torch.device(device).type].general_dense


def pairs(values):
    return values | st.tuples(values, values)


@st.composite
def widths(draw, depthwise, most, general):
    channels = st.integers(1, most)
    inputs = draw(channels)
    if depthwise:
        return inputs, inputs, inputs
    groups = draw(st.sampled_from([1, 1, 2, 5])) if general else 1
    return *(-(-count // groups) * groups for count in (inputs, draw(channels))), groups


@st.composite
def inputs_for(draw, layer, *size):
    x = torch.randn(draw(st.integers(1, 3)), layer.in_channels, *size)
    return laid_out(x.to(next(layer.parameters())), draw(layouts))


@st.composite
def image_cases(draw, device, depthwise, most=40, norm=False, stride=None):
    """A layer, and an input that it accepts."""
    general = has_general_dense(device)
    inputs, outputs, groups = draw(widths(depthwise, most, general))
    steps = st.sampled_from([1, 1, 2, 3])
    stride = stride or (draw(pairs(steps)) if depthwise or general else 1)
    named = ["same", "valid"] if stride == 1 else ["valid"]
    kind = draw(st.sampled_from(["CPDC2d", "APDC2d", "RPDC2d", "DiffConv2d", "DiffConv2d"]))
    kind = "DiffConv2d" if norm else kind
    options = {"theta": draw(thetas), "dtype": draw(exact_dtypes), "device": device}
    if kind == "DiffConv2d":
        mix = draw(st.sampled_from(["softmax", "sum"]))
        options |= {"branches": draw(branch_lists), "mix": mix, "norm": norm}
    layer = getattr(pdconv, kind)(
        inputs,
        outputs,
        draw(pairs(st.sampled_from([1, 3, 5]))) if kind == "CPDC2d" else 3,
        stride,
        draw(pairs(st.integers(0, 3)) | st.sampled_from(named)),
        draw(pairs(steps)),
        groups,
        draw(st.booleans()),
        draw(st.sampled_from(["zeros", "zeros", "zeros", "reflect", "replicate", "circular"])),
        **options,
    )
    size = []
    for axis in range(2):
        span = (layer.kernel_size[axis] - 1) * layer.dilation[axis] + 1
        padding = {"same": span // 2, "valid": 0}.get(layer.padding)
        padding = layer.padding[axis] if padding is None else padding
        least = max(span - 2 * padding, 1)
        if layer.padding_mode in ("reflect", "circular"):
            least = max(least, padding + layer.dilation[axis] + 1)
        size.append(least + draw(st.integers(0, most if axis else most // 4)) + 6 * norm)
    return randomised(layer), draw(inputs_for(layer, *size))


@st.composite
def clip_cases(draw, device, depthwise, most=40, norm=False):
    inputs, outputs, groups = draw(widths(depthwise, most, has_general_dense(device)))
    kind = draw(st.sampled_from(["STDC3d"] if norm else ["CSTDC3d", "ASTDC3d", "STDC3d", "STDC3d"]))
    options = {"branches": draw(branch_lists), "norm": norm} if kind == "STDC3d" else {}
    layer = getattr(pdconv, kind)(
        inputs,
        outputs,
        draw(st.sampled_from(["wt", "ht"])),
        groups=groups,
        bias=draw(st.booleans()),
        theta=draw(thetas),
        time_padding=draw(st.sampled_from(["replicate", "replicate", "zeros"])),
        device=device,
        dtype=torch.float64 if norm else draw(exact_dtypes),
        **options,
    )
    size = draw(st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(1, most)))
    assume(not norm or size[1] * size[2] > 3)
    return randomised(layer), draw(inputs_for(layer, *size))


@st.composite
def block_cases(draw, device, most=40, norm=False):
    inputs, downsample = draw(st.integers(1, most)), draw(st.booleans())
    outputs = draw(st.just(inputs) | st.integers(1, most))
    options = {"bias": draw(st.booleans()), "device": device, "dtype": torch.float64}
    layer = pdconv.DiffBlock2d(inputs, outputs, draw(branch_lists), downsample, norm, **options)
    least = (1 + downsample) * (1 + norm)
    size = [least + draw(st.integers(0, limit)) for limit in (most // 4, most)]
    return randomised(layer), draw(inputs_for(layer, *size))


@st.composite
def volume_cases(draw, device, depthwise, most=40):
    general = has_general_dense(device)
    inputs, outputs, groups = draw(widths(depthwise, most, general))
    pattern = draw(st.sampled_from(["st", "t", "tr"]))
    sides, steps = st.sampled_from([1, 3, 3, 3, 5]), st.sampled_from([1, 1, 1, 2])
    size = (draw(sides) if pattern == "st" else 3, draw(sides), 3)
    stride = (1, draw(steps), draw(steps)) if depthwise or general else (1, 1, 1)
    padding, dilation = (draw(st.tuples(*[each] * 3)) for each in (st.integers(0, 2), steps))
    mode = draw(st.sampled_from(["zeros", "zeros", "zeros", "reflect", "replicate", "circular"]))
    geometry = (size, stride, padding, dilation, groups, draw(st.booleans()), mode)
    options = {"theta": draw(thetas), "pattern": pattern}
    layer = pdconv.CPDC3d(inputs, outputs, *geometry, device, draw(exact_dtypes), **options)
    least = [
        max((k - 1) * d + 1 - 2 * p, p + 1) for k, d, p in zip(size, dilation, padding, strict=True)
    ]
    more = draw(st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(0, most)))
    return layer, draw(inputs_for(layer, *map(sum, zip(least, more, strict=True))))


@st.composite
def repvgg_cases(draw, device, depthwise, most=40, norm=False):
    """Branches that repeat, with 1x1s and identities in any place."""
    width, _, groups = draw(widths(depthwise, most, has_general_dense(device)))
    others = st.sampled_from(["conv", "conv", "1x1", "identity", "angular", "radial"])
    branches = draw(st.permutations(["1x1", *draw(st.lists(others, min_size=1, max_size=5))]))
    strides = "identity" not in branches and (depthwise or has_general_dense(device))
    geometry = (draw(st.integers(1, 1 + strides)), draw(st.sampled_from([1, 1, 0, 2])), 1, groups)
    options = {"branches": branches, "mix": draw(st.sampled_from(["sum", "softmax"])), "norm": norm}
    layer = pdconv.DiffConv2d(
        width, width, 3, *geometry, device=device, dtype=torch.float64, **options
    )
    size = [5 + draw(st.integers(0, limit)) for limit in (most // 4, most)]
    return randomised(layer), draw(inputs_for(layer, *size))
