"""`train`: from folders of data to a weights file, in one stage or two."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ..extras import require
from ..factory import (
    DEFAULT_NETWORK,
    copy_matching_weights,
    create,
    trained_network,
    weights_digest,
)
from ..files import StrPath, as_paths
from ..media.listing import Skipped, counting_skipped, name_some
from ..media.masks import GivenValues, given_coding, values_text
from ..networks.network import Network, Preprocessing
from ..notices import notify
from ..runtime import choose_device
from ..storage import misfit
from ..threads import usable_threads
from .checkpoints import IMAGE_STAGE, RunFolder, exclusive_use, started_in_version
from .datasets import Shot, fingerprint
from .learner import Learner
from .recipes import SHORT, Recipe, recipe_for
from .selection import Selection, choose_splits, find_codings
from .stage import Pace, Stage
from .supply import Supply, find_unreadable
from .validation import Scores, validate
from .world import World, join_world


def train(
    data: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    model: str | None = None,
    weights: StrPath | None = None,
    backbone: StrPath | None = None,
    preset: str | None = None,
    train_on: str | Iterable[str] = "train",
    image_set: str | None = None,
    object_values: GivenValues = None,
    ignore_values: GivenValues = None,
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
        backbone: Another network's weights, such as SDNet's "duts", whose backbone to start from.
        preset: "paper", "short", "shipped" or "fine-tune". By default the last if `weights` are
            those of a whole network, and else the first. `settings` change its `Recipe`.
        train_on: The splits to learn from, among "train", "val", "test" and "unlisted".
        image_set: The subfolder of ImageSets whose lists count, where there are several.
        object_values, ignore_values: The masks' values that are the object, and that do not
            count, where the masks do not show it: numbers, ranges as "1-20" or "#rrggbb".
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
    coding = given_coding(object_values, ignore_values)
    roots = [root.resolve() for root in as_paths(data)]
    splits = [train_on] if isinstance(train_on, str) else list(train_on)
    output = Path(output)
    cache = Path(cache_dir or output / "cache")

    with join_world(choose_device(device)) as world, ExitStack() as held:
        skipped = held.enter_context(counting_skipped()) if world.leads else Skipped()
        # Version 1 had no fine-tuning, edges or validation splits, and knew weights by name alone.
        version = world.from_leader(lambda: started_in_version(output))
        if version == 1:
            preset = preset or "paper"
            settings = {"edges": False} | settings
            if preset == "short":  # which had the same rates for every network
                settings = {"lr": SHORT.lr, "backbone_rate": 1.0, "offset_rate": 1.0} | settings
        network, recipe, trained_on = _starting_point(model, weights, preset, settings)
        if backbone:
            _take_backbone(network, backbone, weights)
        if recipe.edges and (network.takes_clips or coding != given_coding(None, None)):
            refused = "a video network" if network.takes_clips else "the values of masks"
            raise ValueError(f"training on edges does not take {refused}")
        validates = version > 1 and "held_out" not in settings
        data_sets = choose_splits(roots, splits, validates, image_set, skipped, recipe.edges)

        world.from_leader(lambda: held.enter_context(exclusive_use(output)))
        codings = None
        if not recipe.edges:
            codings = world.from_leader(lambda: find_codings(data_sets, coding, progress))
        selection = Selection(data_sets, codings, recipe.held_out)
        selection, faults = _readable(selection, recipe, cache, world, progress)
        training, validation = selection.divide()
        if progress and world.leads:
            print(*selection.report(), sep="\n", file=sys.stderr)

        identity = asdict(recipe) | {
            "started_in_version": version,
            "model": network.name,
            "weights": weights
            and (Path(weights).name if version == 1 else weights_digest(network.name, weights)),
            "backbone": backbone and weights_digest(DEFAULT_NETWORK, backbone),
            "data": fingerprint(selection.shots()),
            "validation": fingerprint(validation) if version > 1 else None,
            "object_values": values_text(coding.objects),
            "ignore_values": values_text(coding.ignored),
        }
        del identity["epochs"], identity["cache"]  # A run may be made longer or shorter on the way.
        if version == 1 and recipe.precision == "auto" and world.device.type == "cpu":
            recipe = replace(recipe, precision="fp32")  # which it then meant on every CPU
        folder = RunFolder(output, identity)
        saved = world.from_leader(folder.read)
        if workers is None:
            workers = 0 if world.device.type == "cpu" else usable_threads()
        pace = Pace(workers, checkpoint_seconds, validate_every, progress)
        supply = Supply.of(recipe, selection.shots(), cache, world, progress and world.leads)

        def stage(network: Network, recipe: Recipe, folder: RunFolder, stills: bool) -> Stage:
            length = 1 if stills or not network.takes_clips else recipe.clip_length
            learned = _stills_if_any(training) if stills else training
            source = replace(supply, recipe=recipe)
            return Stage(
                Learner(network, recipe, world),
                source.batches(learned, length, world.rank, world.ranks),
                source.batches(validation, length, 0, world.ranks),
                folder,
                pace,
            )

        start = None
        if trained_on and world.leads:
            start = _score_start(network, trained_on, supply, validation, world)
        if network.takes_clips and recipe.image_stage and saved is None:
            spatial = _sized(create(network.name, temporal=None), recipe)
            copy_matching_weights(network, spatial)
            first_folder = replace(folder, path=output / IMAGE_STAGE)
            first = stage(
                spatial, recipe.for_image_stage(bool(backbone)), first_folder, stills=True
            )
            first.run(world.from_leader(first_folder.read))
            copy_matching_weights(first.learner.result, network)
        replace(stage(network, recipe, folder, stills=False), start=start).run(saved)
    if faults and world.leads:
        raise ExceptionGroup(f"{folder.weights} was trained without the damaged files", faults)
    return folder.weights


def _starting_point(
    model: str | None, weights: StrPath | None, preset: str | None, settings: dict[str, Any]
) -> tuple[Network, Recipe, Preprocessing | None]:
    """The network, its recipe, and the input that it was trained on if all of it is trained."""
    name = model or (trained_network(None, weights).name if weights else DEFAULT_NETWORK)
    if not weights:
        recipe = recipe_for(name, preset or "paper", **settings)
        torch.manual_seed(recipe.seed)
        return _sized(create(name, **recipe.options), recipe), recipe, None

    # The weights decide the network's form in place of the preset, and stand for the first stage.
    options = settings.get("options", {})
    settings = {"image_stage": weights == "imagenet"} | settings
    torch.manual_seed(Recipe(seed=settings.get("seed", Recipe.seed)).seed)
    network = create(name, weights, **options)
    trained_on = None if network.training else network.preprocessing
    preset = preset or ("fine-tune" if trained_on else "paper")
    recipe = replace(recipe_for(name, preset, trained_on, **settings), options=options)
    return _sized(network, recipe), recipe, trained_on


def _take_backbone(network: Network, source: StrPath, weights: StrPath | None) -> None:
    if weights:
        raise ValueError("give weights or a backbone to start from, not both")
    state = trained_network(None, source).backbone.state_dict()
    if problem := misfit(state, network.backbone):
        raise ValueError(f"the backbone of {source} does not fit {network.name}: {problem}")
    network.backbone.load_state_dict(state)


def _score_start(
    network: Network,
    trained_on: Preprocessing,
    supply: Supply,
    validation: list[Shot],
    world: World,
) -> Scores:
    """The held-out scores to beat: those of the starting weights at their own size."""
    if not validation:
        notify("nothing is held out, so the run cannot tell whether it improves on its start")
    recipe = supply.recipe
    size = trained_on.size or recipe.size
    length = recipe.clip_length if network.takes_clips else 1
    batches = supply.at_least(size).batches(validation, length, 0, world.ranks)
    return validate(Learner(network, recipe, World(world.device)), batches, size)


def _readable(
    selection: Selection, recipe: Recipe, cache: Path, world: World, progress: bool
) -> tuple[Selection, list[ValueError]]:
    """Less its damaged pairs, which would stop the run at one step on every try."""
    shots = selection.shots()
    pairs = [pair for shot in shots for pair in shot]
    faults = world.from_leader(lambda: find_unreadable(recipe, shots, cache, progress))
    selection = replace(selection, damaged=frozenset(pairs[index] for index in faults))
    if not selection.divide()[0]:
        raise ValueError(f"no photo and mask can be read: {name_some(faults.values(), 3)}")
    for fault in faults.values() if progress and world.leads else ():
        print(f"left out: {fault}", file=sys.stderr)
    return selection, [ValueError(fault) for fault in faults.values()]


def _sized(network: Network, recipe: Recipe) -> Network:
    """Has the network, and so its weights file, ask for the input that it is trained on."""
    clip_length = network.preprocessing.clip_length and recipe.clip_length
    size = None if recipe.edges else recipe.size
    network.preprocessing = replace(network.preprocessing, size=size, clip_length=clip_length)
    return network


def _stills_if_any(shots: list[Shot]) -> list[Shot]:
    return [shot for shot in shots if len(shot) == 1] or shots
