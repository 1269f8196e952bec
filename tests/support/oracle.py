"""The layers as the papers define them, in fp64: pad, subtract pixels, multiply, branch by branch.

It shares no code with the package, and reads only a layer's settings and parameters.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

CLOCKWISE = [1, 2, 5, 0, 4, 8, 3, 6, 7]


def pairs_of(branch, size=(3, 3)):
    if not isinstance(branch, str):
        return branch
    grid = [(y - size[0] // 2, x - size[1] // 2) for y in range(size[0]) for x in range(size[1])]
    if branch == "conv":
        return [(a, None) for a in grid]
    if branch == "1x1":
        return [((0, 0), None)]
    if branch == "central":
        return [(a, (0, 0)) for a in grid]
    if branch == "angular":
        return [(a, grid[n]) for a, n in zip(grid, CLOCKWISE, strict=True)]
    ring = [r for r in grid if r != (0, 0)]
    return [((0, 0), (0, 0))] + [((2 * y, 2 * x), (y, x)) for y, x in ring]


def padded(x, axis, amount, mode):
    size = x.shape[axis]
    index = torch.arange(-amount, size + amount)
    if mode == "zeros":
        border = x.new_zeros(*x.shape[:axis], amount, *x.shape[axis + 1 :])
        return torch.cat((border, x, border), axis)
    if mode == "reflect":
        index = size - 1 - (size - 1 - index.abs()).abs()
    index = index % size if mode == "circular" else index.clamp(0, size - 1)
    return x.index_select(axis, index)


def difference(x, weight, pairs, theta, groups, axes, size, stride, padding, dilation, modes):
    """One branch. `axes` are the two axes of x that the pattern's rows and columns run along."""
    pixels = [pixel for pair in pairs for pixel in pair if pixel is not None]
    starts, counts = [], []
    for i, axis in enumerate(axes):
        reach = max(size[i] // 2, *(abs(pixel[i]) for pixel in pixels))
        span = (size[i] - 1) * dilation[i]
        counts.append((x.shape[axis] + 2 * padding[i] - span - 1) // stride[i] + 1)
        starts.append(reach * dilation[i])
        x = padded(x, axis, padding[i] + (reach - size[i] // 2) * dilation[i], modes[i])

    def at(pixel):
        values = x
        for i, axis in enumerate(axes):
            index = starts[i] + pixel[i] * dilation[i] + stride[i] * torch.arange(counts[i])
            values = values.index_select(axis, index)
        return values

    differences = torch.stack([at(a) if b is None else at(a) - theta * at(b) for a, b in pairs])
    grouped = weight.flatten(2).unflatten(0, (groups, -1))
    y = torch.einsum("goik,kngi...->ngo...", grouped, differences.unflatten(2, (groups, -1)))
    return y.flatten(1, 2)


def convolution(layer, x, pairs=None):
    if hasattr(layer, "pattern"):
        return central_3d(layer, x)
    if hasattr(layer, "plane"):
        axes = (2, 4) if layer.plane == "wt" else (2, 3)
        geometry = (axes, (3, 3), (1, 1), (1, 1), (1, 1), (layer.time_padding, "zeros"))
    else:
        size, dilation = layer.kernel_size, layer.dilation
        same = tuple(d * (k - 1) // 2 for k, d in zip(size, dilation, strict=True))
        padding = {"same": same, "valid": (0, 0)}.get(layer.padding, layer.padding)
        geometry = ((2, 3), size, layer.stride, padding, dilation, (layer.padding_mode,) * 2)
    weights = getattr(layer, "weights", None) or [layer.weight]
    logits, norms = getattr(layer, "logits", None), getattr(layer, "norms", None)
    y = 0
    for i, (branch, weight) in enumerate(zip(pairs or layer.branches, weights, strict=True)):
        groups = layer.groups
        if branch == "identity":
            branch, weight, groups = "1x1", x.new_ones(x.shape[1], 1, 1), x.shape[1]
        z = difference(x, weight, pairs_of(branch, geometry[1]), layer.theta, groups, *geometry)
        z = norms[i](z) if norms else z
        y = y + (z if logits is None else logits.softmax(0)[i] * z)
    return y if layer.bias is None else y + layer.bias.view(-1, *[1] * (x.dim() - 2))


def central_3d(layer, x):
    """Yu et al.'s two convolutions, the second being of the centre or of its mean over time."""
    size, dilation, weight = layer.kernel_size, layer.dilation, layer.weight
    reach = [d * (k - 1) // 2 for k, d in zip(size, dilation, strict=True)]
    padding = {"same": reach, "valid": (0, 0, 0)}.get(layer.padding, layer.padding)
    for axis in range(3):
        x = padded(x, 2 + axis, padding[axis], layer.padding_mode)
    y = F.conv3d(x, weight, layer.bias, layer.stride, 0, dilation, layer.groups)

    def centre(frames):
        starts = (reach[0] + frames * dilation[0], *reach[1:])
        values = x[:, :, starts[0] :, starts[1] :, starts[2] :]
        values = values[:, :, :: layer.stride[0], :: layer.stride[1], :: layer.stride[2]]
        return values[:, :, : y.shape[2], : y.shape[3], : y.shape[4]]

    r = (centre(-1) + centre(0) + centre(1)) / 3 if layer.pattern == "tr" else centre(0)
    sums = (weight if layer.pattern == "st" else weight[:, :, ::2]).sum((2, 3, 4), keepdim=True)
    return y - layer.theta * F.conv3d(r, sums, groups=layer.groups)


def forward(layer, x, pairs=None):
    if hasattr(layer, "pointwise"):
        x = F.max_pool2d(x, 2) if layer.downsample else x
        hidden = convolution(layer.depthwise, layer.input_norm(x) if layer.input_norm else x, pairs)
        return layer.pointwise(hidden.relu()) + (layer.shortcut(x) if layer.shortcut else x)
    if hasattr(layer, "layer"):
        y = convolution(layer.layer, x, pairs)
        y = y.relu() if layer.relu else y
        y = y + x if layer.residual else y
        return F.max_pool2d(y, 2) if layer.pool else y
    return convolution(layer, x, pairs)


def randomised(layer):
    """Moves logits and norms off their starting values, which hide mistakes."""
    with torch.no_grad():
        for name, tensor in layer.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 2)
            elif tensor.is_floating_point() and ("norm" in name or "logits" in name):
                tensor.normal_()
    return layer


def relative_error(actual, expected, floor=0.0):
    assert actual.shape == expected.shape
    difference = actual.detach().cpu().double() - expected.detach().double()
    return (difference.norm() / max(expected.detach().double().norm(), floor, 1e-30)).item()


def assert_matches(layer: nn.Module, x, tolerance, pairs=None, run=None):
    """Outputs, every gradient and the running statistics after one step."""
    twin = copy.deepcopy(layer).to("cpu", torch.float64)
    x, x64 = x.detach().requires_grad_(), x.detach().cpu().double().contiguous().requires_grad_()
    y, expected = (layer if run is None else run)(x), forward(twin, x64, pairs)
    grad = torch.randn_like(y)
    y.backward(grad)
    expected.backward(grad.cpu().double())
    results = [("output", y, expected, 0.0), ("input gradient", x.grad, x64.grad, 0.0)]
    # Some gradients cancel to nothing, such as a shift's before a norm: judge them by the others.
    floor = max(parameter.grad.norm() for parameter in twin.parameters()) / 10
    for (name, ours), theirs in zip(layer.named_parameters(), twin.parameters(), strict=True):
        results.append((name, ours.grad, theirs.grad, floor))
    for (name, ours), theirs in zip(layer.named_buffers(), twin.buffers(), strict=True):
        results.append((name, ours, theirs, 0.0))
    for name, ours, theirs, least in results:
        error = relative_error(ours, theirs, max(least, 1e-3))
        assert error <= tolerance, f"{name} is off by {error:.2e}"
    return y
