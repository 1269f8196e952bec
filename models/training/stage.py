"""The training loop: one network, one recipe, one folder."""

import math
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..extras import require
from ..progress import progress_bar
from ..storage import save
from .batches import Batch, Batches
from .checkpoints import RunFolder
from .learner import Learner
from .validation import Scores, validate, warn_if_worse

NORM_FRAMES = 384  # Enough for batch-norm statistics. The final weights get four times as many.
PICTURES = 8


@dataclass(frozen=True)
class Pace:
    """Settings that leave the trained weights as they are."""

    workers: int
    checkpoint_seconds: float
    validate_every: int
    progress: bool


@dataclass
class Stage:
    learner: Learner
    training: Batches
    validation: Batches
    folder: RunFolder
    pace: Pace
    start: Scores | None = None  # The held-out scores of the trained weights that it starts from.

    def run(self, saved: dict[str, Any] | None) -> None:
        """Trains from the start or from `saved`, and leaves the weights in the folder."""
        learner = self.learner
        steps = len(self.training)
        leads = learner.world.leads
        if saved is not None:
            learner.load_state_dict(saved)
        if learner.step > steps:
            raise ValueError(f"the run in {self.folder.path} is past the epochs asked for")
        with ExitStack() as stack:
            shown = self.pace.progress and leads
            self._bar = stack.enter_context(
                progress_bar(learner.network.name, steps, "step", shown, learner.step)
            )
            if leads:
                if saved is None:
                    self._checkpoint()
                else:
                    self._say(f"resuming at step {learner.step} of {steps}")
                writer = require("torch.utils.tensorboard", "train").SummaryWriter
                # Curves past the checkpoint are from steps that will be taken again.
                curves = writer(self.folder.path / "tensorboard", purge_step=learner.step + 1)
                self._curves = stack.enter_context(curves)
                if self.start:
                    self._say(", ".join(["at the start", *_facts(self.start)]))
                    if not learner.step:
                        self._plot(self.start)
            self._train()

    def _train(self) -> None:
        learner = self.learner
        batches = self.training
        recipe = learner.recipe
        steps = len(batches)
        world = learner.world
        loader: DataLoader[Batch] = DataLoader(
            batches,
            batch_size=None,
            sampler=range(learner.step, steps),
            num_workers=self.pace.workers,
            pin_memory=world.device.type == "cuda",
        )
        losses: list[float] = []
        due = time.monotonic() + self.pace.checkpoint_seconds
        for batch in loader:
            rate = recipe.rate_at(learner.step, steps)
            self._seed_torch()
            frozen = learner.step < recipe.freeze_logits * batches.epoch_steps
            losses.append(learner.learn(batch, rate, frozen))
            if not world.leads:
                continue
            self._curves.add_scalar("training/loss", losses[-1], learner.step)
            self._curves.add_scalar("training/rate", rate, learner.step)
            self._bar.set_postfix(loss=losses[-1], size=batch.pixels.shape[2], refresh=False)
            self._bar.update()
            if learner.step == steps:
                break
            if learner.step % (batches.epoch_steps * self.pace.validate_every) == 0:
                self._review(recipe.size_at(learner.step - 1, steps), NORM_FRAMES, losses)
                losses.clear()
            if time.monotonic() >= due:
                self._checkpoint()
                due = time.monotonic() + self.pace.checkpoint_seconds
        if world.leads:
            scores = self._review(recipe.size, 4 * NORM_FRAMES, losses)
            self._checkpoint()
            self._say(f"wrote {self.folder.weights}")
            if self.start:
                warn_if_worse(self.start, scores)

    def _seed_torch(self) -> None:
        """Dropout and its kin depend on the step alone, like the batches."""
        learner = self.learner
        entropy = np.random.SeedSequence([learner.recipe.seed, learner.step, learner.world.rank])
        torch.manual_seed(int(entropy.generate_state(1)[0]))

    def _checkpoint(self) -> None:
        self.folder.write(self.learner.state_dict())

    def _review(self, size: int, norm_frames: int, losses: list[float]) -> Scores:
        """Validates the weights, draws some of their maps and saves them."""
        learner = self.learner
        batches = self.training
        self._seed_torch()
        batch_frames = len(batches.slots) * batches.clip_length
        count = min(math.ceil(norm_frames / batch_frames), 4 * batches.pass_steps)
        learner.measure_norms(batches.augmented(step, size) for step in range(count))

        shown = self.validation if self.validation.starts else batches
        (images, masks, _), logits = learner.predict(next(shown.plain(size)))
        if not logits.isfinite().all():
            raise learner.divergence("the network's output is not finite")
        rows = torch.cat(
            [plane.expand_as(images) for plane in (images, masks, logits.sigmoid())], 2
        )
        picture = torch.cat(list(rows[:: batches.clip_length][:PICTURES]), 2)
        self._curves.add_image("photo, mask, prediction", picture, learner.step)

        scores = validate(learner, self.validation, size)
        self._plot(scores)
        save(learner.result, self.folder.weights)
        facts = [f"epoch {learner.step // batches.epoch_steps}/{learner.recipe.epochs}"]
        facts += [f"size {size}"] + ([f"loss {np.mean(losses):.4f}"] if losses else [])
        self._say(", ".join(facts + _facts(scores)))
        return scores

    def _plot(self, scores: Scores) -> None:
        for name, score in scores.items():
            self._curves.add_scalar(f"validation/{name}", score, self.learner.step)

    def _say(self, line: str) -> None:
        if self.pace.progress:
            self._bar.write(line, file=sys.stderr)


def _facts(scores: Scores) -> list[str]:
    return [f"held-out {name} {score:.4f}" for name, score in scores.items()]
