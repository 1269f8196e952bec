"""Makes a network and gives it its weights."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from .authors import check_branches, read_checkpoint
from .files import StrPath
from .formats import WEIGHTS_SUFFIX, State
from .networks.imagenet import TimmBackbone
from .networks.network import Network
from .registry import build, finds_edges, names, resolve_options
from .storage import load, misfit, scratch_network

SHIPPED = Path(__file__).with_name("weights")
DEFAULT_NETWORK = "sdnet"


def create(
    name: str,
    weights: StrPath | None = None,
    *,
    allow_backbone_only: bool = True,
    **options: Any,
) -> Network:
    """The network `name`, one of `names()`, in eval mode if all of its weights were given.

    `weights` is one of:
    - a file that `save` wrote, or one of `shipped_weights(name)`: its recorded options apply;
    - a checkpoint of the authors', of the whole network or of its backbone;
    - "imagenet", for a backbone that comes from timm, which downloads the weights.

    Without `allow_backbone_only`, weights that would leave the decoder random are refused.
    """
    resolved = resolve_options(name, options)
    if weights is None:
        return build(name, options)
    if weights == "imagenet":
        model = build(name, options)
        if not isinstance(model.backbone, TimmBackbone):
            raise ValueError(f"{name}'s backbone is not from timm: give a file of weights for it")
        _check_backbone_only(allow_backbone_only, weights)
        model.backbone.load_imagenet()
        return model
    path = _locate(name, weights)
    if path.suffix != WEIGHTS_SUFFIX:
        return _from_checkpoint(name, options, path, allow_backbone_only)
    model = load(path)
    if model.name != name:
        raise ValueError(f"{path} does not fit {name}: it fits {model.name}")
    for option in options:
        if resolved[option] != model.options[option]:
            raise ValueError(
                f"{path} was saved with {option}={model.options[option]!r}, not {options[option]!r}"
            )
    return model


def trained_network(
    name: str | None = None, weights: StrPath | None = None, options: dict[str, Any] | None = None
) -> Network:
    """A network with trained weights: those given, or else those that ship with it."""
    if name is None and weights is not None:
        path = _locate(DEFAULT_NETWORK, weights)
        if path.suffix == WEIGHTS_SUFFIX:
            model = load(path)
            return create(model.name, path, **options) if options else model
        fitting = _fitting(read_checkpoint(path), backbone_only=False)
        hint = f" (it fits {' and '.join(fitting)})" if fitting else ""
        raise ValueError(f"{path} does not record its network: name it with --model{hint}")
    name = name or DEFAULT_NETWORK
    if weights is None:
        weights = next(iter(shipped_weights(name)), None)
    if weights is None:
        raise ValueError(
            f"no weights ship with {name}: give --weights a checkpoint from its authors, or "
            f"make one with `pdconv train --model {name} --data DIR -o RUN`"
        )
    return create(name, weights, allow_backbone_only=False, **options or {})


def shipped_weights(name: str) -> list[str]:
    """The names of the weights that come with the package for this network."""
    resolve_options(name, {})
    stems = [path.stem.rpartition("-") for path in SHIPPED.glob(f"*{WEIGHTS_SUFFIX}")]
    return sorted(label for network, _, label in stems if network == name)


def copy_matching_weights(source: nn.Module, target: nn.Module) -> list[str]:
    """Copies each tensor that both networks have by name and shape. Returns target's other keys.

    This starts STDNet's second stage of training from the first, which has no temporal modules.
    """
    given = source.state_dict()
    wanted = target.state_dict()
    shared = {k: v for k, v in given.items() if k in wanted and v.shape == wanted[k].shape}
    if not shared:
        raise ValueError("source and target have no weights in common")
    target.load_state_dict(shared, strict=False)
    return [key for key in wanted if key not in shared]


def weights_digest(name: str, weights: StrPath) -> str:
    """Tells weights apart by their content, whatever their file is called."""
    if weights == "imagenet":
        return "imagenet"
    with _locate(name, weights).open("rb") as file:
        return f"the file with SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"


def _locate(name: str, weights: StrPath) -> Path:
    shipped = shipped_weights(name)
    if weights in shipped:
        return SHIPPED / f"{name}-{weights}{WEIGHTS_SUFFIX}"
    if not Path(weights).exists():
        hint = f", and the weights shipped for {name} are: {', '.join(shipped)}" if shipped else ""
        raise FileNotFoundError(f"there is no file of weights {weights}{hint}")
    return Path(weights)


def _from_checkpoint(
    name: str, options: dict[str, Any], path: Path, allow_backbone_only: bool
) -> Network:
    model = build(name, options)
    state = read_checkpoint(path)
    backbone_only = all(key.startswith("backbone.") for key in state)
    if backbone_only:
        state = {key.removeprefix("backbone."): value for key, value in state.items()}
    target = model.backbone if backbone_only else model
    if problem := misfit(state, target):
        fitting = " and ".join(_fitting(state, backbone_only))
        if fitting:
            problem = f"it fits {'the backbone of ' * backbone_only}{fitting}"
        raise ValueError(f"{path} does not fit {model.name}: {problem}")
    if backbone_only:
        _check_backbone_only(allow_backbone_only, path)
    target.load_state_dict(state)
    if finds_edges(name):
        check_branches(path, model.backbone, options.get("branches"))
    return model.train(backbone_only)


def _check_backbone_only(allowed: bool, weights: StrPath) -> None:
    if not allowed:
        raise ValueError(f"{weights} has weights for the backbone only: train the network first")


def _fitting(state: State, backbone_only: bool) -> list[str]:
    """The networks that a checkpoint fits, among those for which the authors' code writes one."""
    candidates: dict[str, tuple[str, dict[str, Any]]] = {name: (name, {}) for name in names()}
    candidates["sdnet with norm=True"] = ("sdnet", {"norm": True})
    for name in ("stdnet", "stdnet-a") if not backbone_only else ():
        candidates[f"{name} with temporal=None"] = (name, {"temporal": None})
    del candidates["stdnet-eff"]
    if not any("denselayer" in key for key in state):
        del candidates["ddnet"]  # importing timm takes seconds
    found = []
    for label, (name, options) in candidates.items():
        with suppress(ModuleNotFoundError):
            model = scratch_network(name, options)
            if not misfit(state, model.backbone if backbone_only else model):
                found.append(label)
    return found
