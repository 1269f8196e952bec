"""Random calls of the public API.

Values are small multiples of a power of two, so sums are exact in every dtype. A ReLU or a pool
then decides as it does in fp64, ties included, and its gradient can be compared.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod

import torch
from torch import nn
from torch.func import functional_call

import pdconv
from pdconv import functional
from pdconv.ops.call import MAX_SPAN
from pdconv.plan import MAX_STEP

from .strategies import NAMES


@dataclass
class Call:
    description: str
    function: Callable  # of the tensors, by name
    tensors: dict  # in fp64
    kinked: bool = False  # by a ReLU or a pool
    cancels: bool = False  # some gradients are small differences of large sums
    wide: set = field(default_factory=set)  # the tensors that stay fp32 beside 16-bit input
    backend: str = "native"
    odd_taps: bool = False  # other than the named 3x3 patterns'


def integers(*shape, most=2):
    return torch.randint(-most, most + 1, shape, dtype=torch.float64)


class Calls:
    """Each method in `FAMILIES` makes a call, of at most about `budget` multiplications."""

    FAMILIES = ("depthwise", "dense", "stencil", "block", "batch_norm", "deform", "dcn")

    def __init__(self, random, dtype, budget, general_dense):
        self.random, self.dtype, self.budget = random, dtype, budget
        self.general_dense = general_dense  # whether the dense kernels take strides and groups

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def count(self, most, least=1):
        """As often small as large."""
        return least - 1 + int((max(most - least, 0) + 2) ** self.random.random())

    def channels(self, most=140):
        most = min(most, int((self.budget / 100) ** 0.5))
        whole = [n for n in (4, 8, 16, 24, 32, 64) if n <= most]
        return self.random.choice(
            [self.count(4), self.random.choice(whole), self.count(most), self.count(most, 5)]
        )

    def pair(self, *values):
        first = self.random.choice(values)
        return first, first if self.chance(0.7) else self.random.choice(values)

    def shape(self, channels, cost, least=(1, 1), clip=False):
        """For an input each of whose values takes `cost` multiplications."""
        leading = [self.count(4), *[self.count(5)] * clip]
        room = self.budget // (channels * cost * prod(leading))
        first = self.count(min(room, 150))
        sides = self.random.sample([first, self.count(min(room // first, 300))], 2)
        sides = [side + low - 1 for side, low in zip(sides, least, strict=True)]
        return (leading[0], channels, *leading[1:], *sides)

    def offsets(self, reach):
        """Anywhere, even twice or wholly outside the image, with or without a 3x3 among them."""
        dilation = self.random.choice([0, 0, 0, 1, 1, 2, 3])
        square = [(dilation * y, dilation * x) for y in (-1, 0, 1) for x in (-1, 0, 1)]
        strays = [
            (self.random.randint(-reach, reach), self.random.randint(-reach, reach))
            for _ in range(self.count(12) if not dilation or self.chance() else 0)
        ]
        return strays + square * (dilation > 0)

    def mixture(self, kinked, names=NAMES):
        branches = self.random.sample(names, self.count(len(names)))
        if self.chance(0.25):
            own = pdconv.Pattern([(pixel, None) for pixel in self.offsets(4)])
            branches = [own] if self.chance() else [own, *branches[1:]]
        return {
            "branches": branches,
            "mix": "sum" if kinked or self.chance() else "softmax",
            "theta": self.random.choice([1.0, 1.0, 0.0] + [0.7] * (not kinked)),
            "norm": self.chance(0.4),
        }

    def window(self, kernel, strided, symmetric=True):
        """Stride, padding and dilation, and the least input that they take."""
        stride = self.pair(1, 1, 1, 2, 2, 3, 5) if strided else (1, 1)
        dilation = self.pair(1, 1, 1, 2, 3)
        same = tuple(d * (k // 2) for k, d in zip(kernel, dilation, strict=True))
        padding = same if self.chance() else self.pair(0, 1, 2, 3, 7)
        if extreme := self.chance(0.1):
            # For lopsided taps the reference makes a padded copy, which would not fit in memory.
            far = (
                self.pair(9, 31, 64, *[1000, MAX_STEP] * symmetric) if strided else self.pair(9, 15)
            )
            stride = far if strided else stride
            dilation = tuple(self.random.choice([1, n // max(kernel)]) for n in far)
            padding = tuple(self.random.choice([n // 2, n]) for n in far)
        spans = (d * (k - 1) + 1 - 2 * p for k, p, d in zip(kernel, padding, dilation, strict=True))
        window = {"stride": stride, "padding": padding, "dilation": dilation}
        return window, [max(span, 1) for span in spans], extreme

    def weight(self, *shape):
        """Sparse enough that 16 bits hold the sums."""
        density = 20 / prod(shape[1:]) if self.dtype.itemsize == 2 else 1
        return integers(*shape, most=1) * (torch.rand(shape) < density)

    def of_layer(self, layer, shape, kinked, may_train=True, backend="native"):
        norms = [module for module in layer.modules() if hasattr(module, "running_var")]
        layer.double().train(self.chance(0.7) and may_train)
        for name, tensor in layer.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_((self.weight if "weight" in name else integers)(*tensor.shape))
        for norm in norms:
            norm.eps = 1.0
            norm.running_var.copy_(3 * integers(norm.num_features, most=1).abs())
        on_batch = bool(norms) and layer.training
        if on_batch and kinked:
            self._keep_clear_of_zero(layer, norms[-1])
        description = f"{' '.join(repr(layer).split())}, training={layer.training}"
        odd_taps = any(
            getattr(module, "kernel_size", (3, 3)) != (3, 3) or not set(module.branches) <= {*NAMES}
            for module in layer.modules()
            if hasattr(module, "branches")
        )
        if folded := not on_batch and self.chance(0.15):
            layer, description = pdconv.fold(layer, fused=True), f"folded {description}"
        state = {name: x for name, x in layer.state_dict().items() if x.is_floating_point()}

        def function(input, **state):
            return functional_call(layer, state, input)

        cancels = on_batch or "logits" in "".join(state)
        wide = set(state) if folded else set()
        tensors = {"input": integers(*shape), **state}
        return Call(description, function, tensors, kinked, cancels, wide, backend, odd_taps)

    def _keep_clear_of_zero(self, layer, norm):
        """Batch statistics are inexact, so a ReLU after them must not be left to their rounding."""
        signs = 2 * torch.randint(2, norm.bias.shape) - 1
        shift = torch.randn(signs.shape) if self.dtype == torch.float64 else 32 * signs
        norm.bias.data.copy_(shift)

    def convolution(self, inputs, outputs, groups):
        clip, fused = self.chance(0.3), self.chance(0.3)
        kernel = (3, 3) if clip or self.chance(0.8) else self.pair(1, 5, 7)
        mixture = self.mixture(fused, NAMES if kernel == (3, 3) else NAMES[:2])
        options = {"groups": groups, "bias": self.chance(), **mixture}
        if clip:
            options["time_padding"] = self.random.choice(["replicate", "zeros"])
            layer = pdconv.STDC3d(inputs, outputs, self.random.choice(["wt", "ht"]), **options)
            least, extreme = (1, 1), False
        else:
            strided = groups == inputs == outputs or (self.general_dense and self.chance())
            window, least, extreme = self.window(
                kernel, strided, {*mixture["branches"]} <= {*NAMES}
            )
            layer = pdconv.DiffConv2d(inputs, outputs, kernel, **window, **options)
        shape = self.shape(inputs, prod(kernel) * max(outputs // groups, 8), least, clip)
        pool = fused and not clip and self.chance()
        if fused:
            residual = inputs == outputs and layer.plan.stencil.keeps_size and self.chance()
            flags = {"relu": self.chance(), "channels_last": self.chance(), "pool": pool}
            layer = pdconv.Fused(layer, residual=residual, **flags)
        backend = "auto" if extreme else "native"
        return self.of_layer(layer, shape, fused, may_train=not pool, backend=backend)

    def depthwise(self):
        channels = self.channels()
        return self.convolution(channels, channels, channels)

    def dense(self):
        inputs = self.channels()
        if self.general_dense and self.chance(0.3):
            groups = 1 + self.count(8)
            return self.convolution(groups * self.count(20), groups * self.count(20), groups)
        return self.convolution(inputs, inputs if self.chance(0.3) else self.channels(), 1)

    def stencil(self):
        inputs, outputs = self.channels(), self.channels()
        taps = self.offsets(self.random.choice([1, 5, 31]))
        # Too wide for the dense kernels, so PyTorch gets it, with the weights rounded by ours.
        if too_wide := self.dtype.itemsize == 2 and self.chance():
            taps += [(0, -MAX_SPAN), (0, 1)]
        clip = self.chance(0.2)
        flags = {"relu_input": self.chance(), "relu": self.chance(0.3)}
        flags["pool"] = not clip and self.chance(0.3)
        shape = self.shape(inputs, outputs * len(taps), [1 + flags["pool"]] * 2, clip)
        tensors = {"input": integers(*shape), "weight": self.weight(outputs, inputs, len(taps))}
        if self.chance():
            tensors["bias"] = integers(outputs)
        if self.chance(0.3):
            tensors["residual"] = integers(shape[0], outputs, *shape[2:])

        def function(**tensors):
            return functional.dense_stencil(**tensors, taps=functional.make_stencil(taps), **flags)

        description, backend = f"dense_stencil {taps} {flags}", "auto" if too_wide else "native"
        return Call(description, function, tensors, any(flags.values()), backend=backend)

    def block(self):
        inputs, downsample = self.channels(), self.chance(0.4)
        outputs = inputs if self.chance() else self.channels()
        options = {"downsample": downsample, "bias": self.chance(), **self.mixture(True)}
        shape = self.shape(inputs, 30 + outputs, [1 + downsample] * 2)
        return self.of_layer(pdconv.DiffBlock2d(inputs, outputs, **options), shape, True)

    def batch_norm(self):
        channels, relu = self.channels(), self.chance()
        shape = self.shape(channels, 50, clip=self.chance(0.3))
        return self.of_layer(_Norm(channels, relu), shape, relu)

    def deform(self):
        channels, kernel = self.channels(), self.pair(1, 2, 3, 3, 3, 4)
        divisors = [n for n in range(1, channels + 1) if channels % n == 0]
        groups = self.random.choice([1, channels, self.random.choice(divisors)])
        outputs = groups * (self.channels() if groups == 1 else self.random.choice([1, 1, 2, 7]))
        samples = prod(kernel) * (1 if self.chance() else self.random.choice(divisors))
        window, least, _ = self.window(kernel, strided=True)
        x = integers(*self.shape(channels, prod(kernel) * (50 + outputs // groups), least))
        size = torch.conv2d(x[:0, :1], x.new_empty(1, 1, *kernel), **window).shape[2:]
        offset = integers(len(x), 2 * samples, *size, most=12) / 4
        if self.chance(0.2):
            far = self.random.choice([2.0**n for n in (5, 16, 30, 31, 63, 127)] + [torch.inf])
            offset = torch.where(
                torch.rand(offset.shape) < 0.2, (offset + 0.1).sign() * far, offset
            )
        weight = self.weight(outputs, channels // groups, *kernel)
        tensors = {"input": x, "offset": offset, "weight": weight}
        if self.chance():
            tensors["mask"] = integers(len(x), samples, *size) / 2
        if self.chance():
            tensors["bias"] = integers(outputs)

        def function(**tensors):
            return functional.deform_conv2d(**tensors, **window)

        wide = {name for name in ("offset", "mask") if self.chance(0.3)}
        return Call(f"deform_conv2d {window}", function, tensors, wide=wide)

    def dcn(self):
        group, kernel, packed = self.count(5), self.pair(1, 2, 3, 3, 3, 5), self.chance()
        channels = group * self.channels(40)
        hollow = prod(kernel) % 2 == 1 and kernel != (1, 1) and self.chance(0.3)
        samples = group * (prod(kernel) - hollow)
        window, least, _ = self.window(kernel, strided=True)
        x = integers(*self.shape(channels, prod(kernel) * 50, least))
        size = torch.conv2d(x[:0, :1], x.new_empty(1, 1, *kernel), **window).shape[2:]
        widths = {"offset": 2 * samples, "mask": samples}
        widths = {"offset": -(-3 * samples // 8) * 8} if packed else widths
        fields = {name: integers(len(x), n, *size, most=8) / 4 for name, n in widths.items()}
        settings = (kernel, *window.values(), group, self.random.choice([1, 1, 0.5, 2]), hollow)
        core = functional.dcnv4 if packed else functional.dcnv3

        def function(**tensors):
            return core(*(x.movedim(1, 3) for x in tensors.values()), *settings).movedim(3, 1)

        wide = {name for name in fields if self.chance(0.3)}
        return Call(f"{core.__name__} {settings}", function, {"input": x, **fields}, wide=wide)


class _Norm(nn.Module):
    def __init__(self, channels, relu):
        super().__init__()
        self.norm, self.relu = nn.BatchNorm2d(channels), relu

    def forward(self, input):
        return functional.batch_norm(input, self.norm, relu=self.relu)
