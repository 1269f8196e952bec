"""Fused PyTorch kernels for difference and deformable convolutions."""

from . import functional
from . import migrations as _migrations
from .conversion import convert
from .explanation import explain
from .folding import fold
from .layers import yolo_guard as _yolo_guard
from .layers.block import DiffBlock2d, Fused
from .layers.clip import ASTDC3d, CSTDC3d, STDC3d
from .layers.dcn import DCNv3, DCNv4
from .layers.deform import DeformConv2d, ModulatedDeformConv2d
from .layers.image import APDC2d, CPDC2d, DiffConv2d, RPDC2d
from .layers.volume import CPDC3d
from .ops.backends import backend, get_backend, set_backend
from .patching import patch_torchvision
from .patterns import Pattern
from .synchronisation import synchronize_norms

__version__ = "0.1.0"

_migrations.alias_moved_modules()
_yolo_guard.install()

__all__ = [
    "APDC2d",
    "ASTDC3d",
    "CPDC2d",
    "CPDC3d",
    "CSTDC3d",
    "DCNv3",
    "DCNv4",
    "DeformConv2d",
    "DiffBlock2d",
    "DiffConv2d",
    "Fused",
    "ModulatedDeformConv2d",
    "Pattern",
    "RPDC2d",
    "STDC3d",
    "backend",
    "convert",
    "explain",
    "fold",
    "functional",
    "get_backend",
    "patch_torchvision",
    "set_backend",
    "synchronize_norms",
]
