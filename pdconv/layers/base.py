"""What every difference convolution layer shares."""

import math
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..counting import Countable
from ..dcr.branches import Branches, with_identities
from ..dcr.convolution import convolve
from ..held import is_plain_norm, refresh_weights
from ..plan import Plan
from ..torch_private import child_of, parameter_of
from .folded import FoldedConv
from .leaf import as_leaf
from .stock import stock_convolution

MIXES = ("softmax", "sum")


class DifferenceConv(Countable):
    """It does not subclass `nn.Conv2d`, lest a tool take its raw weights for the kernel."""

    # The attributes that the plan is made from. Assigning to one makes it anew.
    _settings: tuple[str, ...]
    # A layer of one pattern has `weight`. Others have `weights`, `logits` and `norms`.
    _single = False
    # What `fold` does not pass on to the replacement, as it does the attributes that others set.
    _folds_away = (
        *("weight", "weights", "logits", "norms", "bias", "mix", "plan", "branches", "theta"),
        *("in_channels", "out_channels", "groups", "plane", "time_padding", "pattern"),
        *("kernel_size", "stride", "padding", "dilation", "padding_mode"),
    )

    plan: Plan
    weight: Tensor
    bias: Tensor | None
    logits: Tensor | None

    def _make_plan(self) -> Plan:
        raise NotImplementedError

    def _build(
        self,
        in_channels: int,
        out_channels: int,
        groups: int,
        bias: bool,
        mix: str,
        norm: bool,
        factory: dict[str, Any],
    ) -> None:
        if not isinstance(groups, int) or groups < 1:
            raise ValueError(f"groups must be a positive integer, not {groups!r}")
        for name, count in (("in_channels", in_channels), ("out_channels", out_channels)):
            if count < 1 or count % groups:
                raise ValueError(f"{name} must be a positive multiple of groups, not {count!r}")
        if mix not in MIXES:
            raise ValueError(f"mix must be one of {MIXES}, not {mix!r}")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.groups = groups
        self.plan = self._make_plan()

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, **factory))

        shapes = self.plan.shapes
        weights: list[Any] = [
            None
            if b in self.plan.identities
            else parameter(out_channels, in_channels // groups, *shape)
            for b, shape in enumerate(shapes)
        ]
        if self._single:
            self.weight = weights[0]
        else:
            self.mix = mix
            self.weights = nn.ParameterList(weights)
            mixed = mix == "softmax" and len(shapes) > 1
            self.register_parameter("logits", parameter(len(shapes)) if mixed else None)
            kind = nn.BatchNorm2d if self.plan.rank == 4 else nn.BatchNorm3d
            self.norms = nn.ModuleList(kind(out_channels, **factory) for _ in shapes if norm)
        self.register_parameter("bias", parameter(out_channels) if bias else None)
        self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mix" and self.__dict__.get("mix", value) != value:
            raise ValueError("mix cannot change, as it decides whether the layer has logits")
        if name not in self._settings or "plan" not in self.__dict__:
            return super().__setattr__(name, value)
        previous = self.__dict__[name]
        self.__dict__[name] = value
        try:
            plan = self._make_plan()
            if (plan.shapes, plan.identities) != (self.plan.shapes, self.plan.identities):
                raise ValueError(f"{name}={value!r} does not fit this layer's weights")
        except (TypeError, ValueError):
            self.__dict__[name] = previous
            raise
        self.plan = plan

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the settings alone, so that it outlives changes to the plan."""
        return {name: value for name, value in super().__getstate__().items() if name != "plan"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.plan = self._make_plan()

    def reset_parameters(self) -> None:
        """Each branch starts as `nn.Conv2d` does. Logits are 0 for "conv" and 1 for the others."""
        tensors = self.tensors()
        weights = [w for b, w in enumerate(tensors.weights) if b not in self.plan.identities]
        for weight in weights:
            nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
        if tensors.bias is not None:
            bound = 1 / math.sqrt(math.prod(weights[0].shape[1:]))
            nn.init.uniform_(tensors.bias, -bound, bound)
        if tensors.logits is not None:
            with torch.no_grad():
                for b, pattern in enumerate(self.plan.patterns):
                    tensors.logits[b] = float(pattern.name != "conv")

    def tensors(self) -> Branches:
        plan = self.plan
        bias = parameter_of(self, "bias")
        if self._single:
            return Branches(plan, (parameter_of(self, "weight"),), None, bias, self.groups)
        holder = child_of(self, "weights")
        refresh_weights(holder)
        weights = [parameter_of(holder, key) for key in plan.keys]
        weights = with_identities(plan, weights, self.groups) if plan.identities else weights
        norms = [*child_of(self, "norms")]
        return Branches(plan, weights, parameter_of(self, "logits"), bias, self.groups, norms)

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, fx.Proxy):
            return as_leaf(self, input)
        return convolve(input, self.tensors())

    def folded(self, fused: bool) -> nn.Module:
        tensors = self.tensors()
        for b, norm in enumerate(tensors.norms):
            if not is_plain_norm(norm):
                raise TypeError(
                    f"norms[{b}] of a {type(self).__name__} cannot be folded: it must be a batch "
                    f"norm with no hooks and no forward of its own, and is a {type(norm).__name__}"
                )
        weight, bias = tensors.folded()
        if fused:
            return FoldedConv(self.plan, weight, bias, self.in_channels, self.groups)
        dtype = tensors.weights[0].dtype
        return stock_convolution(self.plan, weight, bias, self.in_channels, self.groups, dtype)

    def extra_repr(self) -> str:
        names = [name for name in self._settings if not (self._single and name == "branches")]
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in (*names, "groups"))
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"
