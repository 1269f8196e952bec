"""What users do to a module that one of ours holds. Each change alters the module's output."""

import types

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune


class Adapter(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 0.5 * self.inner(x)


def halved(self, x):
    return 0.5 * type(self).forward(self, x)


def hook(module):
    module.register_forward_hook(lambda _, inputs, y: 0.5 * y)


def pre_hook(module):
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].sin())


def own_forward(module):
    module.forward = types.MethodType(halved, module)


def subclass(module):
    base = type(module)
    module.__class__ = type("Own", (base,), {"forward": lambda self, x: base.forward(self, x) / 2})


def own_conv_forward(conv):
    def flipped(self, x, weight, bias):
        return nn.Conv2d._conv_forward(self, x, -weight, bias)

    conv.__class__ = type("Flipped", (nn.Conv2d,), {"_conv_forward": flipped})


def pruned(module):
    prune.l1_unstructured(module, "weight", 0.5)
    module.weight_orig.data.mul_(1.5)


def weight_norm(module):
    nn.utils.weight_norm(module)
    module.weight_g.data.mul_(0.5)


def parametrised(module):
    parametrizations.weight_norm(module)
    module.parametrizations.weight.original0.data.mul_(0.5)


def other_bias(conv):
    added = nn.Parameter(torch.rand(conv.out_channels, dtype=conv.weight.dtype))
    conv.bias = added if conv.bias is None else None


def wider(conv):
    """A larger window, with the same output size."""
    conv.weight = nn.Parameter(nn.functional.pad(conv.weight.data, (1, 1, 1, 1), value=0.01))
    conv.kernel_size = tuple(conv.weight.shape[2:])
    conv.padding = tuple(p + d for p, d in zip(conv.padding, conv.dilation, strict=True))


def grouped(conv):
    if conv.in_channels % 2 == conv.out_channels % 2 == 0:
        conv.groups = 2
        conv.weight = nn.Parameter(conv.weight.data[:, : conv.weight.shape[1] // 2].clone())


OF_ANY = [hook, pre_hook, own_forward, subclass, Adapter]
OF_CONVS = [
    *OF_ANY,
    own_conv_forward,
    pruned,
    weight_norm,
    parametrised,
    other_bias,
    wider,
    grouped,
]


def apply(change, model, name):
    replacement = change(model.get_submodule(name))
    if replacement is not None:
        model.set_submodule(name, replacement)
