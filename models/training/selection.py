"""Which of the data a run learns from, which it validates on and which it leaves alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from ..media.codings import describe, find_coding
from ..media.images import is_our_png
from ..media.layouts import SPLITS, split_named
from ..media.listing import Skipped, name_some
from ..media.masks import Coding
from ..notices import counted, notify
from .datasets import UNLISTED, Pair, Part, Shot, find_parts, hold_out

TRAINABLE = (*SPLITS, UNLISTED)


class DataSet(NamedTuple):
    root: Path
    training: list[Part]
    validation: list[Part]
    unused: list[Part]

    def masks(self) -> list[Path]:
        return [pair.mask for shot in _shots(self.training + self.validation) for pair in shot]


@dataclass(frozen=True)
class Selection:
    """`codings` has an entry for each of `data_sets`, or is None where the labels are edges."""

    data_sets: list[DataSet]
    codings: list[Coding] | None
    share: float  # Held out of the training data, if there is no validation split.
    damaged: frozenset[Pair] = frozenset()

    def _gather(self, parts: Callable[[DataSet], list[Part]]) -> list[Shot]:
        shots = (
            tuple(pair._replace(coding=coding) for pair in shot)
            for data_set, coding in zip(
                self.data_sets, self.codings or repeat(Coding()), strict=False
            )
            for shot in _shots(parts(data_set))
        )
        whole = (tuple(pair for pair in shot if pair not in self.damaged) for shot in shots)
        return list(dict.fromkeys(filter(None, whole)))

    def shots(self) -> list[Shot]:
        """All that the run reads."""
        return self._gather(lambda data_set: data_set.training + data_set.validation)

    def divide(self) -> tuple[list[Shot], list[Shot]]:
        """The shots to learn from, and those to validate on."""
        validation = self._gather(lambda data_set: data_set.validation)
        training = self._gather(lambda data_set: data_set.training)
        if not validation:
            return hold_out(training, self.share)
        withheld = {pair.image for shot in validation for pair in shot}
        return [shot for shot in training if shot[0].image not in withheld], validation

    def report(self) -> Iterator[str]:
        uses = ("for training", "for validation", "not used")
        for data_set, coding in zip(self.data_sets, self.codings or repeat(Coding()), strict=False):
            for use, parts in zip(uses, data_set[1:], strict=True):
                for part in parts:
                    split = f" ({part.split})" if part.split else ""
                    yield f"found {_amount(part.shots)} in {part.source}{split}: {use}"
            if self.codings and (data_set.training or data_set.validation):
                yield f"masks of {data_set.root}: {describe(coding)}"
        training, validation = self.divide()
        yield f"training on {_amount(training)}; holding out {_amount(validation)}"


def choose_splits(
    roots: Sequence[Path],
    train_on: Sequence[str],
    validates: bool,
    image_set: str | None,
    skipped: Skipped,
    edges: bool = False,
) -> list[DataSet]:
    """Sorts what `roots` hold by its use. Unless `validates`, no validation split is used."""
    if not train_on or not set(train_on) <= set(TRAINABLE):
        raise ValueError(f"train_on takes {', '.join(TRAINABLE)}, not {list(train_on)}")
    validating = {"val"} - set(train_on) if validates else set()
    # `--data sets/*` names the test split as readily as the training one.
    named = {root: split_named(root.name) for root in roots}
    names_count = any(split not in SPLITS[1:] for split in named.values())
    data_sets = []
    for root, outer in named.items():
        parts = find_parts(root, {*train_on, *validating}, skipped, image_set, edges)
        if outer in SPLITS[1:] and names_count:
            parts = [p._replace(split=outer) if p.split in (None, "train") else p for p in parts]
        training = [part for part in parts if (part.split or "train") in train_on]
        validation = [part for part in parts if part.split in validating]
        if outer in SPLITS[1:] and training and outer not in train_on:
            notify(f"training on {root}, although its name says that it is {outer} data")
        unused = [part for part in parts if part not in training + validation]
        for part in (part for part in unused if part.split == UNLISTED):
            notify(
                f"left out {_amount(part.shots)} in no split of {root}; "
                "--train-on train unlisted would train on them"
            )
        data_sets.append(DataSet(root, training, validation, unused))
    if not any(data_set.training for data_set in data_sets):
        found = [
            f"{part.source} ({part.split or 'train'})"
            for data_set in data_sets
            for part in data_set.validation + data_set.unused
        ]
        raise ValueError(
            f"found nothing to train on, only {name_some(found)}; "
            "--train-on names the splits to train on"
        )
    return data_sets


def find_codings(data_sets: list[DataSet], given: Coding, progress: bool) -> list[Coding]:
    codings = []
    for data_set in data_sets:
        masks = data_set.masks()
        codings.append(find_coding(masks, given, progress) if masks else given)
        if ours := sum(map(is_our_png, masks)):
            notify(f"pdconv predict wrote {counted(ours, 'mask')} of {data_set.root}")
    return codings


def _shots(parts: list[Part]) -> list[Shot]:
    return [shot for part in parts for shot in part.shots]


def _amount(shots: list[Shot]) -> str:
    frames = [len(shot) for shot in shots if len(shot) > 1]
    stills = len(shots) - len(frames)
    amounts = [counted(stills, "still")] if stills else []
    if frames:
        amounts.append(f"{counted(len(frames), 'video')} of {sum(frames):,} frames")
    return " and ".join(amounts) or "nothing"
