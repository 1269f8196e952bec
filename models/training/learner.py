"""A network with its optimiser and its average: one step, and the state that a checkpoint holds."""

import copy
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from pdconv import ModulatedDeformConv2d

from ..networks.network import Network
from ..runtime import is_bf16_cpu
from .batches import Batch, Tensors
from .objective import Objective
from .optimizers import Together, make_optimizers
from .recipes import Recipe
from .world import World


class Learner:
    def __init__(self, network: Network, recipe: Recipe, world: World) -> None:
        self._dtype = _compute_dtype(recipe.precision, world.device)
        self._objective = Objective(network, recipe, self._dtype).to(world.device)
        self.network = network
        self.recipe = recipe
        self.world = world
        self.step = 0
        # What the run delivers: the average of the weights, or the weights themselves.
        self.result = copy.deepcopy(network).requires_grad_(False) if recipe.average else network
        # After the copy, whose norms the first rank measures alone.
        self._synchronised = world.synchronised(self._objective)
        self._enter_training()
        self._parameters: list[Tensor] = list(self._objective.parameters())
        self._weights: list[Tensor] = list(network.parameters())
        self._results: list[Tensor] = list(self.result.parameters())
        self._logits = [p for name, p in network.named_parameters() if name.endswith(".logits")]
        self._deformable = [m for m in network.modules() if isinstance(m, ModulatedDeformConv2d)]
        if recipe.freeze_offsets and not self._deformable:
            raise ValueError(f"{network.name} has no offsets to freeze")
        self._scaler = torch.amp.GradScaler(world.device.type, enabled=self._dtype == torch.float16)
        self._optimizers = make_optimizers(self._objective, network.backbone, recipe)
        self._together: Any = Together(self._optimizers.values())

    def _enter_training(self) -> None:
        self.network.train()
        for norm in _batch_norms(self.network) if self.recipe.freeze_norms else ():
            norm.eval()

    def learn(self, batch: Batch, rate: float, freeze_logits: bool) -> float:
        """Takes one step and returns its loss. A non-finite loss raises before the update."""
        loss = self._synchronised(batch)
        for parameter in self._parameters:
            parameter.grad = None
        self._scaler.scale(loss).backward()
        mean_loss = self.world.mean(loss)
        if not math.isfinite(mean_loss):
            raise self.divergence(f"the loss is {mean_loss}")
        for parameter in self._logits if freeze_logits else ():
            parameter.grad = None
        for layer in self._deformable if self.recipe.freeze_offsets else ():
            _drop_offset_gradients(layer)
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
            get_ema_multi_avg_fn(decay)(self._results, self._weights, self.step)
        return mean_loss

    def divergence(self, symptom: str) -> FloatingPointError:
        return FloatingPointError(
            f"stopped at step {self.step} because {symptom}; the last good checkpoint is intact"
        )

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
            self._objective.logits(self.result, batch, batch.unpack(self.world.device).images)

    @torch.no_grad()
    def predict(self, batch: Batch) -> tuple[Tensors, Tensor]:
        """The batch's frames, and the result's logits for them."""
        frames = batch.unpack(self.world.device)
        logits = self._objective.logits(self.result.eval(), batch, frames.images)
        self._enter_training()
        return frames, logits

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
        parts += [("imitation", self._objective.imitation)] if self.recipe.teacher else []
        parts += [("scaler", self._scaler)] if self._scaler.is_enabled() else []
        return parts + ([("average", self.result)] if self.recipe.average else [])


def _drop_offset_gradients(layer: ModulatedDeformConv2d) -> None:
    """The last third of the predictor, which gives the mask, goes on learning."""
    for parameter in layer.predictor.parameters():
        assert parameter.grad is not None
        parameter.grad[: len(parameter) * 2 // 3] = 0


def _batch_norms(network: nn.Module) -> list[Any]:
    return [m for m in network.modules() if hasattr(m, "reset_running_stats")]


def _compute_dtype(precision: str, device: torch.device) -> torch.dtype | None:
    if precision == "auto" and device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    elif precision == "auto" and is_bf16_cpu(device):
        precision = "bf16"
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
