"""`train`: from folders of data to a weights file, in one stage or two."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ..extras import require
from ..factory import DEFAULT_NETWORK, copy_matching_weights, create, trained_network
from ..files import StrPath, as_paths
from ..media.listing import name_some
from ..networks.network import Network
from ..runtime import choose_device
from ..threads import usable_threads
from .batches import Batches
from .checkpoints import RunFolder, exclusive_use
from .datasets import Shot, find_shots, fingerprint, hold_out
from .learner import Learner
from .recipes import Recipe, recipe_for
from .squares import CachedSquares, Squares, cache_file, find_damaged
from .stage import Pace, Stage
from .world import World, join_world


def train(
    data: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    model: str | None = None,
    weights: StrPath | None = None,
    preset: str = "paper",
    device: str | None = None,
    workers: int | None = None,
    cache_dir: StrPath | None = None,
    checkpoint_seconds: float = 60,
    validate_every: int = 1,
    progress: bool = True,
    **settings: Any,
) -> Path:
    """Trains a network in the folder `output`, or resumes there. Returns its weights file.

    Damaged photos and masks are left out. An `ExceptionGroup` names them once the run is done.

    Args:
        data: One or more data sets' folders.
        model: The network's name. By default the one in `weights`, or else SDNet.
        weights: Weights to start from, in place of random ones.
        preset: "paper" or "short". `settings` change the fields of its `Recipe`.
        workers: Loading processes. By default none on a CPU, whose cores the kernels use.
        cache_dir: Where a recipe with `cache` keeps its copies. By default in `output`.
        checkpoint_seconds: The most work that a kill may lose.
        validate_every: Epochs between validations, each of which also saves the weights.
    """
    require("tensorboard", "train")
    limits = [("validate_every", validate_every, 1), ("workers", workers or 0, 0)]
    for setting, value, least in [*limits, ("checkpoint_seconds", checkpoint_seconds, 0)]:
        if not value >= least:
            raise ValueError(f"{setting} must be at least {least}, not {value}")
    name = model or (trained_network(None, weights).name if weights else DEFAULT_NETWORK)
    if weights and weights != "imagenet":  # They stand for the first stage's result.
        settings.setdefault("image_stage", False)
    recipe = recipe_for(name, preset, **settings)
    if weights:  # They decide the network's form, in place of the preset.
        recipe = replace(recipe, options=settings.get("options", {}))
    shots = list(dict.fromkeys(s for root in as_paths(data) for s in find_shots(root.resolve())))
    torch.manual_seed(recipe.seed)
    network = _sized(create(name, weights, **recipe.options), recipe)

    with join_world(choose_device(device)) as world, ExitStack() as held:
        world.from_leader(lambda: held.enter_context(exclusive_use(Path(output))))
        cache = Path(cache_dir or Path(output) / "cache")
        shots, faults = _readable(shots, recipe, cache, world, progress)
        training, validation = hold_out(shots, recipe.held_out)

        identity = {"model": name, "weights": weights and Path(weights).name} | asdict(recipe)
        identity |= {"data": fingerprint(shots)}
        del identity["epochs"], identity["cache"]  # A run may be made longer or shorter on the way.
        folder = RunFolder(Path(output), identity)
        saved = world.from_leader(folder.read)
        if workers is None:
            workers = 0 if world.device.type == "cpu" else usable_threads()
        pace = Pace(workers, checkpoint_seconds, validate_every, progress)
        squares = Squares(recipe.stored_size)
        if recipe.cache:
            squares = CachedSquares(squares.side, shots, cache, progress and world.leads)

        def stage(network: Network, recipe: Recipe, folder: RunFolder, stills: bool) -> Stage:
            length = 1 if stills or not network.takes_clips else recipe.clip_length
            learned = _stills_if_any(training) if stills else training
            return Stage(
                Learner(network, recipe, world),
                Batches(learned, squares, recipe, length, world.rank, world.ranks),
                Batches(validation, squares, recipe, length, 0, world.ranks),
                folder,
                pace,
            )

        if network.takes_clips and recipe.image_stage and saved is None:
            spatial = _sized(create(name, temporal=None), recipe)
            copy_matching_weights(network, spatial)
            first_folder = replace(folder, path=folder.path / "image-stage")
            first = stage(spatial, replace(recipe, backbone_rate=1.0), first_folder, stills=True)
            first.run(world.from_leader(first_folder.read))
            copy_matching_weights(first.learner.result, network)
        stage(network, recipe, folder, stills=False).run(saved)
    if faults and world.leads:
        raise ExceptionGroup(f"{folder.weights} was trained without the damaged files", faults)
    return folder.weights


def _readable(
    shots: list[Shot], recipe: Recipe, cache: Path, world: World, progress: bool
) -> tuple[list[Shot], list[ValueError]]:
    """The shots less their damaged pairs, which would stop the run at one step on every try."""
    pairs = [pair for shot in shots for pair in shot]

    def check() -> dict[int, str]:
        if recipe.cache and cache_file(recipe.stored_size, shots, cache).exists():
            return {}
        faults = find_damaged(pairs, progress)
        if len(faults) == len(pairs):
            raise ValueError(f"no photo and mask can be read: {name_some(faults.values(), 3)}")
        for fault in faults.values() if progress else ():
            print(f"left out: {fault}", file=sys.stderr)
        return faults

    faults = world.from_leader(check)
    damaged = {pairs[index] for index in faults}
    kept = (tuple(pair for pair in shot if pair not in damaged) for shot in shots)
    return list(filter(None, kept)), [ValueError(fault) for fault in faults.values()]


def _sized(network: Network, recipe: Recipe) -> Network:
    """Has the network, and so its weights file, ask for the input that it is trained on."""
    clip_length = network.preprocessing.clip_length and recipe.clip_length
    network.preprocessing = replace(
        network.preprocessing, size=recipe.size, clip_length=clip_length
    )
    return network


def _stills_if_any(shots: list[Shot]) -> list[Shot]:
    return [shot for shot in shots if len(shot) == 1] or shots
