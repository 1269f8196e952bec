"""What a run does, as data: each paper's recipe, and the named presets."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..networks.network import MAX_CLIP_LENGTH, MAX_SIZE, Preprocessing
from ..registry import finds_edges
from .losses import LOSSES

SIZE_STEP = 16  # The networks' coarsest stride.


def _setting(default: Any, text: str, *, choices: Any = None, within: Any = (0, math.inf)) -> Any:
    return field(default=default, metadata={"help": text, "choices": choices, "within": within})


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a run's result. Each setting is also a flag of `pdconv train`."""

    epochs: int = _setting(180, "epochs, in each stage", within=(1, math.inf))
    batch_size: int = _setting(24, "images or clips a step, over all ranks", within=(1, math.inf))
    seed: int = _setting(0, "decides the first weights, the order and the augmentation")
    loss: tuple[str, ...] = _setting(("bce",), "terms to add up", choices=tuple(LOSSES))
    side_loss: float = _setting(0.0, "PiDiNet: the weight of the same loss on each side map")
    teacher: str = _setting("", "a DINOv2 model, by name or folder, for the backbone to imitate")
    teacher_loss: float = _setting(1.0, "the weight of the distance from the teacher")
    precision: str = _setting(
        "auto", "auto is mixed where that is quicker", choices=("auto", "fp32", "bf16", "fp16")
    )

    optimizer: str = _setting(
        "adam",
        "adamw decays only kernels; muon is adamw with Muon for the wide ones",
        choices=("adam", "adamw", "muon"),
    )
    lr: float = _setting(1e-3, "the peak learning rate")
    beta2: float = _setting(0.999, "Adam's second beta", within=(0, 1))
    weight_decay: float = _setting(0.0, "weight decay")
    backbone_rate: float = _setting(1.0, "the backbone's share of the learning rate")
    offset_rate: float = _setting(1.0, "DDNet: the share of it for the layers that predict offsets")
    schedule: str = _setting("steps", "how the rate changes", choices=("steps", "one-cycle"))
    milestones: tuple[float, ...] = _setting(
        (1 / 2, 5 / 6), "steps: shares of the run at which the rate falls tenfold", within=(0, 1)
    )
    warmup: float = _setting(0.05, "one-cycle: the share of the run spent rising", within=(0, 1))
    clip_norm: float = _setting(0.0, "the largest gradient norm; 0 for no limit")
    freeze_logits: int = _setting(0, "epochs before the branch logits start to learn")
    freeze_norms: bool = _setting(False, "keep the batch norms' statistics as they are")
    freeze_offsets: bool = _setting(False, "DDNet: keep the offsets from learning")
    average: float = _setting(0.0, "decay of the weights' average; 0 for none", within=(0, 1))

    size: int = _setting(320, "the side of the square input", within=(SIZE_STEP, MAX_SIZE))
    start_size: int = _setting(0, "a side to grow from; 0 for no growth", within=(0, MAX_SIZE))
    scales: tuple[float, ...] = _setting(
        (1.0,), "an epoch is one pass at each of these multiples of the size", within=(0.1, 4)
    )
    crop: float = _setting(14 / 320, "the largest share cut from each edge", within=(0, 0.4))
    flip: bool = _setting(True, "mirror half of the samples")
    jitter: float = _setting(0.0, "the largest relative change of colour", within=(0, 1))

    edges: bool = _setting(False, "the labels are edges: cut windows, and do not squash photos")
    agreement: float = _setting(
        0.3, "edges: the share of people that makes one; 0 to learn the share itself", within=(0, 1)
    )
    turn: float = _setting(0.0, "edges: the largest rotation, in degrees", within=(0, 180))
    zoom: float = _setting(0.0, "edges: the largest relative change of scale", within=(0, 3))

    clip_length: int = _setting(8, "video networks: frames in a clip", within=(1, MAX_CLIP_LENGTH))
    frame_steps: tuple[int, ...] = _setting(
        (1, 4, 8), "video networks: how far apart a clip's frames may be", within=(1, math.inf)
    )
    image_stage: bool = _setting(True, "video networks: first train without temporal modules")
    image_epochs: int = _setting(0, "video networks: the first stage's own epochs, if not 0")
    image_batch_size: int = _setting(0, "video networks: its own batch size, if not 0")
    stills_per_clip: float = _setting(
        0.0, "video networks: the most stills in a pass for each clip of video; 0 for all"
    )
    pan: bool = _setting(False, "video networks: move a still's crop from frame to frame")

    held_out: float = _setting(
        0.03, "the share of the training data to validate on, in place of a split", within=(0, 1)
    )
    cache: bool = _setting(False, "decode the data once, into a file of reduced copies")
    options: dict[str, Any] = field(default_factory=dict)  # For the network's constructor.

    def __post_init__(self) -> None:
        for setting in fields(self):
            if setting.metadata:
                value = _plain(setting.name, getattr(self, setting.name), setting.default)
                _check(setting.name, value, setting.metadata)
                object.__setattr__(self, setting.name, value)
        object.__setattr__(self, "options", json.loads(json.dumps(self.options)))
        if self.start_size > self.size:
            raise ValueError(f"start_size {self.start_size} is larger than size {self.size}")
        if self.edges and self.teacher:
            raise ValueError("a teacher is for salient objects, and cannot be used with edges")

    def rate_at(self, step: int, steps: int) -> float:
        """The learning rate. One cycle rises and falls in straight lines."""
        if self.schedule == "steps":
            return self.lr * 0.1 ** sum(step >= round(share * steps) for share in self.milestones)
        rising = self.warmup * steps
        return self.lr * min((step + 1) / max(rising, 1), (steps - step) / max(steps - rising, 1))

    def size_at(self, step: int, steps: int) -> int:
        """The input's side before scaling. It spends equally long at each size on its way up."""
        sizes = [*range(self.start_size or self.size, self.size, SIZE_STEP), self.size]
        return max(sizes[min(step * len(sizes) // steps, len(sizes) - 1)], SIZE_STEP)

    def for_image_stage(self, has_trained_backbone: bool) -> "Recipe":
        return replace(
            self,
            epochs=self.image_epochs or self.epochs,
            batch_size=self.image_batch_size or self.batch_size,
            backbone_rate=self.backbone_rate if has_trained_backbone else 1.0,
        )

    @property
    def stored_size(self) -> int:
        """The side from which an average crop at the largest size needs no enlarging."""
        return round(self.size * max(self.scales) / (1 - self.crop))


def _plain(name: str, value: Any, example: Any) -> Any:
    """`value` in the built-in type of `example`. A checkpoint with NumPy's could not be read."""
    if isinstance(example, tuple):
        items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        return tuple(_plain(name, item, example[0]) for item in items)
    kind = type(example)
    if not isinstance(value, {int: Integral, float: Real, bool: bool | np.bool_, str: str}[kind]):
        raise TypeError(f"{name} must be of type {kind.__name__}, not {value!r}")
    return kind(value)


def _check(name: str, value: Any, rules: Any) -> None:
    if value == ():
        raise ValueError(f"{name} needs at least one value")
    low, high = rules["within"]
    for item in value if isinstance(value, tuple) else (value,):
        if rules["choices"]:
            if item not in rules["choices"]:
                raise ValueError(f"{name} must be one of {', '.join(rules['choices'])}, not {item}")
        elif not isinstance(item, str) and not (low <= item <= high and math.isfinite(item)):
            allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ValueError(f"{name} must be {allowed}, not {item}")


SDNET = Recipe(
    loss=("balanced-bce",),
    beta2=0.99,
    weight_decay=1e-4,
    freeze_logits=5,
    scales=(1.5, 1.25, 0.75, 1.0),
)
STDNET = Recipe(epochs=60, batch_size=8, loss=("bce", "iou", "ssim"), backbone_rate=0.01, size=256)
DDNET = Recipe(epochs=500, batch_size=16, loss=("mse",), lr=1e-4, milestones=(1.0,), size=224)
PIDINET = Recipe(
    epochs=20 * 32,  # The paper's epoch has each photo at 16 angles, mirrored and not.
    loss=("balanced-bce",),
    side_loss=1.0,
    lr=5e-3,
    weight_decay=1e-4,
    milestones=(10 / 20, 16 / 20),
    scales=(0.5, 1.0, 1.5),
    edges=True,
    turn=180,
    cache=True,
)
SHORT = Recipe(
    epochs=22,
    batch_size=32,
    loss=("bce", "iou"),
    optimizer="muon",
    lr=6e-3,
    beta2=0.99,
    # Strong, as nothing normalises the shortcuts or the decoder: large weights compound there.
    weight_decay=0.15,
    schedule="one-cycle",
    clip_norm=2.0,
    average=0.99,
    size=176,
    start_size=80,
    crop=0.15,
    jitter=0.1,
    cache=True,
    options={"norm": True},
)
# No norm follows DDNet's backbone. At one rate for all, the offsets leave the map and never return.
SHORT_DEFORMABLE = replace(SHORT, lr=1e-3, backbone_rate=4.0, offset_rate=0.05)
SHORT_EDGES = replace(
    SHORT,
    epochs=10,
    batch_size=8,
    loss=("edge-bce",),
    side_loss=0.2,
    lr=1.2e-2,
    size=128,
    start_size=0,
    jitter=0.2,
    edges=True,
    agreement=0,
    zoom=0.3,
)
SHIPPED = replace(
    SHORT,
    epochs=17,
    loss=("boundary-bce", "iou"),
    teacher="facebook/dinov2-small",
    teacher_loss=2.0,
    size=192,
    start_size=96,
)
SHIPPED_VIDEO = replace(
    SHORT,
    epochs=8,
    batch_size=8,
    loss=SHIPPED.loss,
    lr=3e-3,
    backbone_rate=0.1,
    size=SHIPPED.size,
    start_size=128,
    jitter=0.2,
    clip_length=4,
    frame_steps=(1, 2, 4),
    image_epochs=1,
    image_batch_size=16,
    stills_per_clip=1,
    pan=True,
)
SHIPPED_DEFORMABLE = replace(
    SHORT_DEFORMABLE, epochs=11, loss=SHIPPED.loss, size=128, start_size=64
)
SHIPPED_EDGES = replace(
    SHORT_EDGES, epochs=60, batch_size=6, lr=8e-3, weight_decay=0.1, size=160, turn=15, zoom=0.4
)
FINE_TUNE = Recipe(
    epochs=10,
    batch_size=8,
    loss=("bce", "iou"),
    optimizer="adamw",
    lr=1e-5,
    schedule="one-cycle",
    warmup=0.1,
    clip_norm=2.0,
    # Small batches of a few photos would replace statistics that a whole data set gave.
    freeze_norms=True,
    crop=0.15,
    jitter=0.1,
    held_out=0.1,
)
PRESETS = ("paper", "short", "shipped", "fine-tune")


def recipe_for(
    network: str, preset: str = "paper", trained_on: Preprocessing | None = None, **changes: Any
) -> Recipe:
    """A preset's recipe for `network`, with `changes` to its settings.

    `trained_on` is the input of the whole trained network that the run starts from, if it does.
    """
    if preset not in PRESETS:
        raise ValueError(f"preset must be one of {', '.join(PRESETS)}, not {preset}")
    edges = changes.get("edges", finds_edges(network))
    if preset == "fine-tune":
        recipe = _fine_tuning(trained_on, edges)
    else:
        recipe = _from_nothing(network, edges)[preset]
    changes["options"] = recipe.options | changes.get("options", {})
    changes.setdefault("start_size", min(recipe.start_size, changes.get("size", recipe.size)))
    return replace(recipe, **changes)


def _from_nothing(network: str, edges: bool) -> dict[str, Recipe]:
    """The network's other presets."""
    family = network.partition("-")[0]
    if edges:
        recipes = {"paper": PIDINET, "short": SHORT_EDGES, "shipped": SHIPPED_EDGES}
    elif family == "stdnet":
        recipes = {"paper": STDNET, "short": SHORT, "shipped": SHIPPED_VIDEO}
    elif family == "ddnet":
        recipes = {"paper": DDNET, "short": SHORT_DEFORMABLE, "shipped": SHIPPED_DEFORMABLE}
    else:
        paper = replace(SDNET, size=384) if network == "sdnet-a" else SDNET
        recipes = {"paper": paper, "short": SHORT, "shipped": SHIPPED}
    # Only SDNet has the option of norms, and only PiDiNet has side maps.
    lacking: dict[str, Any] = {} if network == "sdnet" else {"options": {}}
    lacking |= {} if finds_edges(network) else {"side_loss": 0.0}
    return {preset: replace(recipe, **lacking) for preset, recipe in recipes.items()}


def _fine_tuning(trained_on: Preprocessing | None, edges: bool) -> Recipe:
    if trained_on is None:
        raise ValueError("the fine-tune preset needs --weights for the whole network")
    return replace(
        FINE_TUNE,
        size=trained_on.size or FINE_TUNE.size,
        clip_length=trained_on.clip_length or FINE_TUNE.clip_length,
        # Edges are too few pixels for a loss that weighs all pixels alike.
        loss=SDNET.loss if edges else FINE_TUNE.loss,
        edges=edges,
    )
