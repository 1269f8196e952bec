"""The optimisers that a recipe names. Each group has a "share" of the learning rate."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pdconv import ModulatedDeformConv2d

from ..runtime import is_bf16_cpu
from .recipes import Recipe

# Thinner kernels, such as depthwise ones, have no directions worth orthogonalising.
MUON_MIN_RANK = 16


def make_optimizers(
    trained: nn.Module, backbone: nn.Module, recipe: Recipe
) -> dict[str, torch.optim.Optimizer]:
    """By their names in a checkpoint."""
    decoupled = recipe.optimizer != "adam"
    shares = dict.fromkeys(backbone.parameters(), recipe.backbone_rate)
    for layer in trained.modules():
        if isinstance(layer, ModulatedDeformConv2d):
            shares |= dict.fromkeys(layer.predictor.parameters(), recipe.offset_rate)
    groups: dict[tuple[bool, float, float], list[Tensor]] = {}
    for name, parameter in trained.named_parameters():
        is_kernel = parameter.ndim > 1 and not name.endswith(".logits")
        rank = min(len(parameter), parameter[0].numel())
        orthogonalised = recipe.optimizer == "muon" and rank >= MUON_MIN_RANK
        decay = recipe.weight_decay if is_kernel or not decoupled else 0.0
        groups.setdefault((orthogonalised, shares.get(parameter, 1.0), decay), []).append(parameter)

    def chosen(orthogonalised: bool) -> list[dict[str, Any]]:
        return [
            {"params": parameters, "share": share, "weight_decay": decay}
            for (kind, share, decay), parameters in groups.items()
            if kind == orthogonalised
        ]

    adam = torch.optim.AdamW if decoupled else torch.optim.Adam
    optimizers: dict[str, torch.optim.Optimizer] = {
        "optimizer": adam(chosen(False), betas=(0.9, recipe.beta2), fused=True)
    }
    if chosen(True):
        optimizers["muon"] = KernelMuon(chosen(True))
    return optimizers


class KernelMuon(torch.optim.Muon):
    """PyTorch's Muon, which takes only matrices, on matrix views of convolution kernels."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self._kernels = {
            kernel.detach().view(len(kernel), -1): kernel
            for group in groups
            for kernel in group["params"]
        }
        views = iter(self._kernels)
        groups = [group | {"params": [next(views) for _ in group["params"]]} for group in groups]
        super().__init__(groups, adjust_lr_fn="match_rms_adamw")

    def take_gradients(self) -> None:
        for view, kernel in self._kernels.items():
            view.grad = None if kernel.grad is None else kernel.grad.view_as(view)

    def step(self, closure: Any = None) -> Any:
        device = next(iter(self._kernels)).device
        emulates_bf16 = device.type == "cpu" and not is_bf16_cpu(device)
        with _WithoutBf16() if emulates_bf16 else nullcontext():
            return super().step(closure)


class _WithoutBf16(TorchFunctionMode):
    """Muon has no option for its products' type, and emulated bf16 outlasts the backward pass."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.bfloat16:
            return args[0].clone()  # Muon overwrites the result.
        return func(*args, **(kwargs or {}))


class Together:
    """Optimisers that the loss scaler takes for one, so that an overflow skips them all.

    Clipping spreads one gradient's overflow to the rest, after the scaler has checked them.
    """

    def __init__(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        self._optimizers = list(optimizers)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def prepare(self, rate: float) -> None:
        """Call it between the backward pass and the step."""
        for optimizer in self._optimizers:
            if isinstance(optimizer, KernelMuon):
                optimizer.take_gradients()
        for group in self.param_groups:
            group["lr"] = rate * group["share"]

    def step(self) -> None:
        for optimizer in self._optimizers:
            optimizer.step()
