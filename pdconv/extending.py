"""For modules of your own that fold, or that read their submodules' parameters."""

from .counting import Countable
from .dcr.norms import norm_affine
from .folding import absorb_norm, merge_norm
from .held import conv_settings, is_plain, is_plain_conv, is_plain_norm, refresh_weights
from .layers.leaf import as_leaf
from .plain import PlainConv2d
from .torch_private import child_of, parameter_of

__all__ = [
    "Countable",
    "PlainConv2d",
    "absorb_norm",
    "as_leaf",
    "child_of",
    "conv_settings",
    "is_plain",
    "is_plain_conv",
    "is_plain_norm",
    "merge_norm",
    "norm_affine",
    "parameter_of",
    "refresh_weights",
]
