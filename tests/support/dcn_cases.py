"""Inputs for the cores of DCNv3 and DCNv4, and their definition."""

from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from pdconv.functional import dcnv3, dcnv4

from .deform_cases import step


def literal(
    input,
    offset,
    mask,
    kernel_size=(3, 3),
    stride=(1, 1),
    pad=(1, 1),
    dilation=(1, 1),
    group=4,
    offset_scale=1.0,
    remove_center=False,
):
    """Every pixel counts for every sample, by a triangle of its distance along each axis."""
    batch, rows, columns, _ = mask.shape
    taps = [(j, i) for i, j in product(range(kernel_size[1]), range(kernel_size[0]))]
    if remove_center:
        taps.remove((kernel_size[0] // 2, kernel_size[1] // 2))
    offset = offset.reshape(batch, rows, columns, group, len(taps), 2)

    def shares(axis, outputs, moves):
        centre = dilation[axis] * (kernel_size[axis] - 1) // 2
        steps = torch.tensor([tap[axis] * dilation[axis] - centre for tap in taps])
        at = outputs * stride[axis] - pad[axis] + centre + offset_scale * (steps + moves)
        distance = at[..., None] - torch.arange(input.shape[1 + axis])
        # At a whole position, the slope is the one to the right.
        triangle = torch.where(distance >= 0, 1 - distance, 1 + distance)
        return triangle * ((distance >= -1) & (distance < 1))

    down = shares(0, torch.arange(rows).view(-1, 1, 1, 1), offset[..., 1])
    across = shares(1, torch.arange(columns).view(-1, 1, 1), offset[..., 0])
    down = down * mask.reshape(*offset.shape[:-1], 1)
    weights = torch.einsum("nijgpy,nijgpx->nijgyx", down, across)
    return torch.einsum("nijgyx,nyxgd->nijgd", weights, input.unflatten(3, (group, -1))).flatten(3)


def literal_v4(input, offset_mask, kernel_size=(3, 3), group=4, remove_center=False, **rest):
    taps = kernel_size[0] * kernel_size[1] - remove_center
    blocks = offset_mask[..., : 3 * group * taps].unflatten(3, (group, -1))
    offset, mask = (part.flatten(3) for part in blocks.split([2 * taps, taps], 4))
    return literal(
        input, offset, mask, kernel_size, group=group, remove_center=remove_center, **rest
    )


@dataclass
class Case:
    version: int = 3
    batch: int = 2
    size: tuple = (4, 5)
    width: int = 8  # of a group
    group: int = 2
    kernel_size: tuple = (3, 3)
    stride: tuple = (1, 1)
    pad: tuple = (1, 1)
    dilation: tuple = (1, 1)
    offset_scale: float = 1.0
    remove_center: bool = False
    whole_offsets: bool = False

    @property
    def settings(self):
        names = [
            "kernel_size",
            "stride",
            "pad",
            "dilation",
            "group",
            "offset_scale",
            "remove_center",
        ]
        return {name: getattr(self, name) for name in names}

    @property
    def function(self):
        return dcnv3 if self.version == 3 else dcnv4

    def tensors(self, dtype=torch.float64):
        """The arguments by name, and the output's gradient."""
        torch.manual_seed(0)
        channels = self.group * self.width
        window = (torch.empty(1, 1, *self.kernel_size), None, self.stride, self.pad, self.dilation)
        pixels = (self.batch, *F.conv2d(torch.empty(0, 1, *self.size), *window).shape[2:])
        samples = self.group * (self.kernel_size[0] * self.kernel_size[1] - self.remove_center)
        widths = {"offset": 2 * samples, "mask": samples}
        if self.version == 4:
            widths = {"offset_mask": -(-3 * samples // 8) * 8}
        tensors = {"input": torch.randn(self.batch, *self.size, channels)}
        for name, width in widths.items():
            field = 1.5 * torch.randn(*pixels, width)
            tensors[name] = field.round() if self.whole_offsets else field
        grad = torch.randn(*pixels, channels).to(dtype)
        return {name: x.to(dtype) for name, x in tensors.items()}, grad

    def ours(self, tensors, grad, device="cpu", wanted=None):
        moved = {name: x.to(device) for name, x in tensors.items()}
        results = step(self.function, moved, grad.to(device), self.settings, wanted)
        return {name: x.cpu() for name, x in results.items()}

    def expected(self, tensors, grad):
        exact = {name: x.double() for name, x in tensors.items()}
        return step(
            literal if self.version == 3 else literal_v4, exact, grad.double(), self.settings
        )


VERSIONS = {
    "v3": Case(),
    "v4": Case(4, group=3, offset_scale=1.5),
    "hollow": Case(4, remove_center=True),
}


@st.composite
def cases(draw):
    def pair(*values):
        return draw(st.tuples(st.sampled_from(values), st.sampled_from(values)))

    kernel, pad, dilation = pair(1, 2, 3, 3, 5), pair(0, 1, 2), pair(1, 2)
    spans = [d * (k - 1) + 1 - 2 * p for k, p, d in zip(kernel, pad, dilation, strict=True)]
    has_centre = kernel[0] % 2 == kernel[1] % 2 == 1 and kernel != (1, 1)
    whole_offsets = draw(st.booleans())
    return Case(
        version=draw(st.sampled_from([3, 4])),
        batch=draw(st.integers(1, 2)),
        size=tuple(max(span, 1) + more for span, more in zip(spans, pair(0, 1, 3, 6), strict=True)),
        width=draw(st.sampled_from([1, 3, 8, 12, 16, 37, 80])),
        group=draw(st.integers(1, 3)),
        kernel_size=kernel,
        stride=pair(1, 1, 2),
        pad=pad,
        dilation=dilation,
        offset_scale=draw(st.sampled_from([1.0, 2.0, 1.5, *[0.7] * (not whole_offsets)])),
        remove_center=has_centre and draw(st.booleans()),
        whole_offsets=whole_offsets,
    )
