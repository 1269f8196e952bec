"""A network with its optimiser and its average: one step, and the state that a checkpoint holds."""

import copy
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..networks.network import Network
from ..runtime import frame_logits, is_bf16_cpu
from .batches import Batch
from .losses import iou, total_loss, without_ignored
from .optimizers import Together, make_optimizers
from .recipes import Recipe
from .world import World

Scores = dict[str, float]


class Learner:
    def __init__(self, network: Network, recipe: Recipe, world: World) -> None:
        self.network = network.to(world.device)
        self.recipe = recipe
        self.world = world
        self.step = 0
        # What the run delivers: the average of the weights, or the weights themselves.
        self.result = copy.deepcopy(network).requires_grad_(False) if recipe.average else network
        # After the copy, whose norms the first rank measures alone.
        self._synchronised = world.synchronised(network)
        self._enter_training()
        self._parameters: list[Tensor] = list(network.parameters())
        self._results: list[Tensor] = list(self.result.parameters())
        self._logits = [p for name, p in network.named_parameters() if name.endswith(".logits")]
        self._dtype = _compute_dtype(recipe.precision, world.device)
        self._scaler = torch.amp.GradScaler(world.device.type, enabled=self._dtype == torch.float16)
        self._optimizers = make_optimizers(network, recipe)
        self._together: Any = Together(self._optimizers.values())

    def _enter_training(self) -> None:
        self.network.train()
        for norm in _batch_norms(self.network) if self.recipe.freeze_norms else ():
            norm.eval()

    def learn(self, batch: Batch, rate: float, freeze_logits: bool) -> float:
        """Takes one step and returns its loss. A non-finite loss raises before the update."""
        images, masks, counts = batch.unpack(self.world.device)
        logits = self._forward(self._synchronised, batch, images)
        loss = total_loss(self.recipe.loss, without_ignored(logits, counts), masks)
        for parameter in self._parameters:
            parameter.grad = None
        self._scaler.scale(loss).backward()
        mean_loss = self.world.mean(loss)
        if not math.isfinite(mean_loss):
            raise self.divergence(f"the loss is {mean_loss}")
        for parameter in self._logits if freeze_logits else ():
            parameter.grad = None
        self._together.prepare(rate)
        self._scaler.unscale_(self._together)
        if self.recipe.clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, self.recipe.clip_norm, foreach=True)
        self._scaler.step(self._together)
        self._scaler.update()
        self.step += 1
        if self.recipe.average:
            # A short memory at first, so that the random start is soon forgotten.
            decay = min(self.recipe.average, self.step / (self.step + 9))
            get_ema_multi_avg_fn(decay)(self._results, self._parameters, self.step)
        return mean_loss

    def divergence(self, symptom: str) -> FloatingPointError:
        return FloatingPointError(
            f"stopped at step {self.step} because {symptom}; the last good checkpoint is intact"
        )

    def _forward(self, network: nn.Module, batch: Batch, images: Tensor) -> Tensor:
        preprocessing = self.network.preprocessing
        clip_length = batch.pixels.shape[1] if preprocessing.clip_length else None
        with torch.autocast(self.world.device.type, self._dtype, enabled=self._dtype is not None):
            return frame_logits(network, images, preprocessing, clip_length).float()

    @torch.no_grad()
    def measure_norms(self, batches: Iterable[Batch]) -> None:
        """Gives the averaged weights batch-norm statistics of their own."""
        norms = _batch_norms(self.result)
        if self.recipe.freeze_norms or not (self.recipe.average and norms):
            return
        self.result.train()
        for norm in norms:
            norm.reset_running_stats()
        for seen, batch in enumerate(batches, 1):
            for norm in norms:
                norm.momentum = 1 / seen  # An even mean over the batches.
            self._forward(self.result, batch, batch.unpack(self.world.device).images)

    @torch.no_grad()
    def predict(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The batch's images and masks, and the result's logits for them."""
        images, masks, counts = batch.unpack(self.world.device)
        logits = self._forward(self.result.eval(), batch, images)
        self._enter_training()
        return images, masks, without_ignored(logits, counts)

    def validate(self, batches: Iterable[Batch]) -> Scores:
        """The result's mean loss, MAE and IoU, or nothing if there are no batches."""
        scores = []
        weights = []
        for batch in batches:
            _, masks, logits = self.predict(batch)
            loss = total_loss(self.recipe.loss, logits, masks)
            error = (logits.sigmoid() - masks).abs().mean()
            scores.append([loss.item(), error.item(), 1 - iou(logits, masks).item()])
            weights.append(len(masks))
        if not scores:
            return {}
        return dict(zip(("loss", "mae", "iou"), np.average(scores, 0, weights), strict=True))

    def state_dict(self) -> dict[str, Any]:
        if not all(tensor.isfinite().all() for tensor in self.network.state_dict().values()):
            raise self.divergence("the weights are not finite")
        return {"step": self.step} | {name: part.state_dict() for name, part in self._parts()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        for name, part in self._parts():
            part.load_state_dict(state[name])

    def _parts(self) -> list[tuple[str, Any]]:
        parts = [("network", self.network), *self._optimizers.items()]
        parts += [("scaler", self._scaler)] if self._scaler.is_enabled() else []
        return parts + ([("average", self.result)] if self.recipe.average else [])


def _batch_norms(network: nn.Module) -> list[Any]:
    return [m for m in network.modules() if hasattr(m, "reset_running_stats")]


def _compute_dtype(precision: str, device: torch.device) -> torch.dtype | None:
    if precision == "auto" and device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    elif precision == "auto" and is_bf16_cpu(device):
        precision = "bf16"
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
