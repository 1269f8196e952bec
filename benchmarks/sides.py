"""The competitors of a case, and the inputs that they share."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pdconv.models.extras import require
from torch import Tensor, nn

import pdconv
from pdconv.layers.base import DifferenceConv

from . import dcn, peers
from .cases import ANY, FIRST, LAST, LAYOUTS, Case
from .functions import CALLS
from .literal import to_stock
from .machine import has_bf16
from .stock import Plain

OURS = "pdconv"
BRANCHES = "branches"
STOCK = "best stock"
PLAIN = "plain convolution"
CPU = torch.device("cpu")
OFFSET_PIXELS = 2.0  # the deviation of deformable offsets: zeros would flatter every gather


class Batch(NamedTuple):
    inputs: Sequence[Tensor]
    gradient: Tensor | None = None  # the output's, for a step

    def copy(self, layout: str) -> "Batch":
        inputs = [_in_layout(x, layout).requires_grad_(x.requires_grad) for x in self.inputs]
        return Batch(inputs, None if self.gradient is None else _in_layout(self.gradient, layout))


@dataclass(frozen=True)
class Side:
    name: str
    role: str
    layout: str
    function: Callable[..., Tensor]
    parameters: Sequence[Tensor] = ()
    in_torch: bool = True
    rounds: bool = False  # in inference: to less than fp32, so it is judged by its maps

    def __call__(self, batch: Batch) -> list[Tensor]:
        """The output and, for a step, the gradients of the inputs and then the parameters."""
        y = self.function(*batch.inputs)
        if batch.gradient is None:
            return [y]
        inputs = batch.inputs[:1] if self.role == PLAIN else batch.inputs
        sources = [*(x for x in inputs if x.requires_grad), *self.parameters]
        # As in training, the backward is outside autocast.
        with torch.autocast(y.device.type, enabled=False):
            return [y.detach(), *torch.autograd.grad(y, sources, batch.gradient)]


def _in_layout(x: Tensor, layout: str) -> Tensor:
    last = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return x.detach().clone(memory_format=last if layout == LAST else torch.contiguous_format)


def build_module(case: Case, device: torch.device) -> nn.Module:
    module = case.build()
    for layer in module.modules():
        if isinstance(layer, pdconv.ModulatedDeformConv2d):
            weight = layer.predictor.weight
            nn.init.normal_(weight, std=OFFSET_PIXELS * weight[0].numel() ** -0.5)
    if isinstance(module, dcn.Dcn):
        module.spread_offsets(OFFSET_PIXELS)
    return module.to(device).train(case.mode != "inference")


def _photo(shape: Sequence[int]) -> Tensor:
    """A real one, since what rounding does to a map depends on the photo. A clip repeats it."""
    pixels = torch.from_numpy(require("skimage.data", "bench").astronaut()).movedim(2, 0).float()
    photo = F.interpolate(pixels[None], tuple(shape[-2:]), mode="bilinear", antialias=True)
    photo = (photo - photo.mean()) / photo.std()
    return (photo.unsqueeze(2) if len(shape) == 5 else photo).expand(*shape).contiguous()


def make_inputs(case: Case, module: nn.Module, device: torch.device) -> list[Tensor]:
    """A network gets a photo. A layer gets an activation, with a gradient, in the precision."""
    inputs = [torch.randn(case.shape, device=device)]
    if case.layout == ANY:
        return [_photo(case.shape).to(device)] if case.mode == "inference" else inputs
    if isinstance(module, pdconv.DeformConv2d):
        batch, _, *size = Plain(module)(inputs[0]).shape
        taps = module.weight[0, 0].numel()
        inputs.append(OFFSET_PIXELS * torch.randn(batch, 2 * taps, *size, device=device))
        inputs.append(torch.rand(batch, taps, *size, device=device))
    if isinstance(module, dcn.Dcn):
        inputs += module.fields(inputs[0], OFFSET_PIXELS)
    dtype = torch.bfloat16 if case.precision == "bf16" else torch.float32
    return [x.to(dtype).requires_grad_(case.mode == "step") for x in inputs]


def _stock_side(name: str, role: str, layout: str, module: nn.Module, form: Any) -> Side:
    copy = deepcopy(module)
    parameters = list(copy.parameters())
    stock = form(copy)
    for layer in stock.modules():
        # The weights that a stock convolution takes as they are go into its layout.
        if layout == LAST and isinstance(layer, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d):
            layer.weight.data = _in_layout(layer.weight, layout)
    return Side(name, role, layout, stock, parameters)


def _compiled(side: Side, name: str, role: str, freezing: bool = False) -> Side:
    # With fullgraph, a failure to compile is an error and not a quiet return to eager.
    function = torch.compile(side.function, fullgraph=True, dynamic=False)
    if freezing:
        from torch._inductor import config

        function = _frozen_on_first_call(function, config.patch(freezing=True))
    return replace(side, name=name, role=role, function=function)


def _frozen_on_first_call(function: Callable[..., Tensor], freezing: Any) -> Callable[..., Tensor]:
    pending = [freezing(function)]
    return lambda *inputs: (pending.pop() if pending else function)(*inputs)


def _rounded_forms(module: nn.Module) -> list[Side]:
    """Our other forms for inference on a CPU."""
    int8 = pdconv.fold(module, fused=True, int8=True)
    forms: dict[str, Callable[..., Tensor]] = {"int8": int8}
    if has_bf16(CPU):
        in_bf16 = torch.autocast("cpu", torch.bfloat16)
        forms |= {"bf16": in_bf16(pdconv.fold(module, fused=True)), "int8 and bf16": in_bf16(int8)}
    return [
        Side(f"{OURS} in {name}", OURS, LAST, form, rounds=True) for name, form in forms.items()
    ]


def _peer_sides(module: nn.Module, x: Tensor, absent: dict[str, str]) -> Iterator[Side]:
    graph = cache(lambda: peers.export(pdconv.fold(module), x))
    for name, peer in peers.PEERS.items():
        if reason := peers.refusal(*peer.packages):
            absent[name] = reason
        else:
            runtime = peer.load(graph(), x)
            yield Side(name, STOCK, FIRST, runtime, in_torch=False, rounds=peer.rounds)


def make_sides(
    case: Case, module: nn.Module, x: Tensor, compiling: str, use_peers: bool
) -> tuple[list[Side], dict[str, str]]:
    """Ours, then the branches, then the rest; and, by name, why any baseline is left out."""
    layouts = LAYOUTS if case.layout == ANY else (case.layout,)
    inference = case.mode == "inference"
    ours = pdconv.fold(module, fused=True) if inference else module
    function = partial(CALLS[type(ours)], ours) if case.as_function else ours
    sides = [Side(OURS, OURS, layouts[-1], function, list(ours.parameters()))]
    if case.compile_ours:
        sides = [_compiled(sides[0], OURS, OURS)]

    def add(name: str, role: str, form: Any, source: nn.Module = module) -> None:
        for layout in layouts:
            label = f"{name}, {layout}" if len(layouts) > 1 else name
            sides.append(_stock_side(label, role, layout, source, form))

    if isinstance(module, dcn.Dcn):
        add("grid_sample", BRANCHES, dcn.GridSampled)
        return sides, {}
    if isinstance(module, pdconv.DeformConv2d | pdconv.ModulatedDeformConv2d):
        add("torchvision", BRANCHES, lambda copy: to_stock(copy, False))
        if isinstance(module, pdconv.DeformConv2d):
            add(PLAIN, PLAIN, Plain)
        return sides, {}

    add(BRANCHES, BRANCHES, lambda copy: to_stock(copy, False))
    layers = [layer for layer in module.modules() if isinstance(layer, DifferenceConv)]
    folds = inference or not any(layer.tensors().norms for layer in layers)
    if inference:
        sides.append(_stock_side("eager", STOCK, LAST, module, pdconv.fold))
    elif folds:
        add("eager", STOCK, lambda copy: to_stock(copy, True))

    absent = {}
    if case.beside_plain:  # A compiled fold would call this same convolution, after more work.
        add(PLAIN, PLAIN, Plain)
    elif compiling == "all" or (folds and layers):
        if compiling == "none":
            absent["Inductor"] = "compiling was turned off"
        else:
            sides.append(_compiled(sides[-1], "Inductor", STOCK, freezing=inference))
    if inference and use_peers and x.device.type == "cpu":
        sides += [*_rounded_forms(module), *_peer_sides(module, x, absent)]
    return sides, absent
