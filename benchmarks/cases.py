"""The registry: every case that the benchmark runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import pdconv.models as models
from torch import nn

import pdconv

from . import dcn

Shape = tuple[int, ...]

LAYOUTS = ("channels-first", "channels-last")
FIRST, LAST = LAYOUTS
ANY = "best-layout"  # pdconv runs channels-last, and the baselines run in both layouts
RADIAL = ("conv", "central", "angular", "radial")


@dataclass(frozen=True)
class Case:
    family: str
    shape: Shape
    build: Callable[[], nn.Module]
    mode: str = "step"  # or "forward", or "inference": the forward of the folded module
    layout: str = ANY
    precision: str = "fp32"  # or "bf16", under autocast
    detail: str = ""
    untuned: bool = False
    compile_ours: bool = False
    as_function: bool = False
    beside_plain: bool = False  # also times the `nn.Conv2d` that the layer would replace

    @property
    def size(self) -> str:
        return "x".join(map(str, self.shape)) + self.detail

    @property
    def name(self) -> str:
        return "/".join((self.family, self.size, self.mode, self.layout, self.precision))


def _depthwise(kind: Callable[..., nn.Module], width: int, **options: object) -> nn.Module:
    return kind(width, width, padding=1, groups=width, bias=False, **options)


# By family, the layer for a width.
IMAGE_LAYERS: dict[str, Callable[[int], nn.Module]] = {
    "pdc": partial(_depthwise, pdconv.CPDC2d),
    "dcr": partial(_depthwise, pdconv.DiffConv2d),
    "dcr-radial": partial(_depthwise, pdconv.DiffConv2d, branches=RADIAL),
    "block": lambda width: pdconv.DiffBlock2d(width, width),
    "block-norm": lambda width: pdconv.DiffBlock2d(width, width, norm=True),
}
CLIP_LAYERS: dict[str, Callable[[int, str], nn.Module]] = {
    "stdc-depthwise": lambda width, plane: pdconv.STDC3d(
        width, width, plane, groups=width, bias=False
    ),
    "stdc": lambda width, plane: pdconv.STDC3d(width, width, plane, bias=False),
    "stdc-norm": lambda width, plane: pdconv.STDC3d(width, width, plane, bias=False, norm=True),
}
# Never tune a kernel on these.
UNTUNED_IMAGES = [(1, 37, 151, 203), (3, 91, 53, 47)]
UNTUNED_CLIP = (2, 27, 5, 61, 75)
UNTUNED_DEFORM = (1, 37, 45, 51)
UNTUNED = (*UNTUNED_IMAGES, UNTUNED_CLIP, UNTUNED_DEFORM)
# ResNet's four stages on photos of 224 pixels, and a narrower first one.
RESNET_STAGES = [(48, 56, 56), (64, 56, 56), (128, 28, 28), (256, 14, 14), (512, 7, 7)]
# The branches of RepVGG-A0 and MobileOne-S0, and the widths of their first three stages.
REPARAMETERISED = {
    "repvgg": (("conv", "1x1", "identity"), (48, 96, 192)),
    "mobileone": (("conv",) * 4 + ("1x1", "identity"), (48, 128, 256)),
}
BESIDE_PLAIN = ("dense", "deform", "deform-depthwise")
# The families that also run in bf16 on a CPU. On a GPU all do.
CPU_BF16 = ("dense", "deform", "sdnet", "sdnet-norm")


def _layers(gpu: bool) -> Iterator[tuple[str, Shape, str, Callable[[], nn.Module]]]:
    # A GPU gets the papers' batch sizes.
    images, clips, maps = (24, 8, 16) if gpu else (8, 1, 4)
    stages = [(images, 60, 160, 160), (images, 120, 80, 80), (images, 240, 40, 40)]
    for family, make in IMAGE_LAYERS.items():
        if gpu or family != "pdc":  # On a CPU it is the same kernel call as "dcr".
            for shape in [*stages, *UNTUNED_IMAGES]:
                yield family, shape, "", partial(make, shape[1])

    for shape in [*[(images, *stage) for stage in RESNET_STAGES], UNTUNED_IMAGES[1]]:
        yield "dense", shape, "", partial(pdconv.CPDC2d, shape[1], shape[1], padding=1, bias=False)

    for family, (branches, widths) in REPARAMETERISED.items():
        sizes = [
            (images, width, side, side) for width, side in zip(widths, (56, 28, 14), strict=True)
        ]
        for shape in [*sizes, UNTUNED_IMAGES[1]]:
            window = (
                shape[1],
                shape[1],
                3,
                1,
                1,
                1,
                shape[1] if family == "mobileone" else 1,
                False,
            )
            yield (
                family,
                shape,
                "",
                partial(pdconv.DiffConv2d, *window, branches=branches, mix="sum", norm=True),
            )

    # A video network's early and late layers, and PhysFormer's queries.
    for volume in [
        (2 * clips, 32, 8, 56, 56),
        (2 * clips, 64, 8, 28, 28),
        (4 * clips, 96, 40, 4, 4),
        UNTUNED_CLIP,
    ]:
        for family, groups in (("cpdc3d", 1), ("cpdc3d-depthwise", volume[1])):
            window = (volume[1], volume[1], 3, 1, 1, 1, groups, False)
            yield family, volume, "", partial(pdconv.CPDC3d, *window, theta=0.6)

    for family, make_clip in CLIP_LAYERS.items():
        width = 32 if family == "stdc-depthwise" else 48
        clip_sizes = [(clips, width, 8, 128, 128), (clips, width, 8, 64, 64), UNTUNED_CLIP]
        for clip, plane in zip(clip_sizes, ("wt", "ht", "wt"), strict=True):
            yield family, clip, f"-{plane}", partial(make_clip, clip[1], plane)

    for shape, outputs, groups in [
        ((maps, 256, 28, 28), 128, 1),  # DDNet's three layers
        ((maps, 128, 28, 28), 128, 1),
        ((maps, 256, 28, 28), 64, 1),
        ((2, 256, 38, 50), 256, 1),  # ResNet-50's stage of stride 16, on 600x800 photos
        (UNTUNED_DEFORM, 53, 1),
        ((maps, 128, 28, 28), 128, 128),
    ]:
        build = partial(pdconv.DeformConv2d, shape[1], outputs, 3, 1, 1, 1, groups, bias=False)
        yield "deform" if groups == 1 else "deform-depthwise", shape, f"-to-{outputs}", build


def _networks(gpu: bool) -> Iterator[tuple[str, Shape, str, Callable[[], nn.Module]]]:
    images, clips, maps = (24, 8, 16) if gpu else (4, 1, 4)
    photos = (images, 3, 320, 320)
    create = models.create
    yield "sdnet", photos, "step", partial(create, "sdnet")
    yield "sdnet-norm", photos, "step", partial(create, "sdnet", norm=True)
    yield "sdnet-a", photos, "step", partial(create, "sdnet-a")
    yield "stdnet", (clips, 3, 8, 256, 256), "step", partial(create, "stdnet")
    yield "ddnet", (maps, 3, 224, 224), "step", partial(create, "ddnet")
    yield "sdnet", (1, 3, 320, 320), "inference", partial(create, "sdnet", "duts")
    yield "pidinet", (1, 3, 320, 480), "inference", partial(create, "pidinet")
    yield "stdnet", (1, 3, 8, 256, 256), "inference", partial(create, "stdnet")


def _cases(gpu: bool) -> Iterator[Case]:
    for family, shape, detail, build in _layers(gpu):
        case = Case(family, shape, build, detail=detail, untuned=shape in UNTUNED)
        for mode, layout in product(("step", "forward"), LAYOUTS):
            yield replace(case, mode=mode, layout=layout, beside_plain=family in BESIDE_PLAIN)
    for family, shape, build in dcn.layers(gpu):
        for mode in ("step", "forward"):
            yield Case(family, shape, build, mode, LAST, untuned=shape == dcn.UNTUNED)
    for family, shape, mode, build in _networks(gpu):
        yield Case(family, shape, build, mode)


def registry(device_type: str, bf16: bool = True) -> list[Case]:
    """`bf16` tells whether the device multiplies in it."""
    gpu = device_type == "cuda"
    cases = list(_cases(gpu))
    # In inference on a CPU, each side chooses its own precision.
    rounded = [c for c in cases if gpu or (c.family in CPU_BF16 and c.mode != "inference")]
    return cases + [replace(case, precision="bf16") for case in rounded if bf16]
