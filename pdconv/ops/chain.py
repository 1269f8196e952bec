"""A chain: calls that feed each other, worked out once so that they can be replayed cheaply.

A small network on a GPU waits for the host, where each autograd node and each check costs more
than a kernel. A chain is checked once and is one node. A single call is a chain of one link.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.interface import Kernels, Maybe
from .call import Call, Output
from .layouts import layout_of

# A replay keeps its tensors in numbered slots. This one holds None, and the inputs follow it.
ABSENT = 0

# A tensor's shape, strides and dtype.
Allocation = tuple[Sequence[int], Sequence[int], torch.dtype]
Gather = Callable[[Sequence[Any]], Sequence[Any]]


class Link(NamedTuple):
    operator: type[Call]
    constants: tuple[Any, ...]
    reason: str  # why it runs on our kernels
    is_empty: bool  # whether there is nothing for a kernel to read or to write
    tensors: Gather
    saved: Gather
    outputs: slice
    allocations: Sequence[Allocation]
    # Slots, each of which may be ABSENT.
    result: int
    second: int
    kept: int
    added: int  # if its gradient is wanted
    # The gradients that the kernels write, and the slots of the tensors that they belong to.
    grad_allocations: Sequence[Allocation]
    wanted: Sequence[int]
    placed: Gather  # from None and those gradients, to one of them for each of the call's tensors


class Ending(NamedTuple):
    operator: type[Call]
    constants: tuple[Any, ...]
    tensors: Gather


class Chain:
    """Make one from its inputs, `add` its calls, and set its `results`.

    A chain that is `observed` passes through PyTorch's dispatcher, and its sizes may be symbolic.
    If it `may_fall_back`, PyTorch takes over from a kernel that cannot be launched.
    """

    def __init__(
        self, inputs: Sequence[Maybe], kernels: Kernels, observed: bool, may_fall_back: bool
    ) -> None:
        self.kernels = kernels
        self.observed = observed
        self.may_fall_back = may_fall_back
        self.failure = ""  # why a kernel could not be launched, once one could not
        self.links: list[Link] = []
        self.inputs = slice(1, len(inputs) + 1)
        self.blank: list[Maybe] = [None] * (len(inputs) + 1)  # the slots, with constants filled in
        self.results: Sequence[int] = ()
        # A last call that PyTorch runs, which has no gradient to find and gives the results.
        self.ending: Ending | None = None
        self.trains = False
        self.saved: list[int] = []
        self.kinds: list[Any] = []  # of the saved tensors

    @staticmethod
    def of(
        call: Call,
        outputs: Sequence[Output],
        kernels: Kernels,
        wanted: Sequence[bool],
        observed: bool = False,
        may_fall_back: bool = False,
        reason: str = "",
    ) -> "Chain":
        """`outputs` are what the call's `check` returned."""
        tensors = call.tensors()
        chain = Chain(tensors, kernels, observed, may_fall_back)
        slots = [ABSENT if x is None else index + 1 for index, x in enumerate(tensors)]
        chain.results = chain.add(call, outputs, slots, wanted, reason)
        return chain

    def add_constant(self, constant: Tensor) -> int:
        self.blank.append(constant)
        return len(self.blank) - 1

    def add(
        self,
        call: Call,
        outputs: Sequence[Output],
        slots: Sequence[int],
        wanted: Sequence[bool],
        reason: str,
    ) -> Sequence[int]:
        """Appends a call whose tensors are in `slots`. Returns the slots of its results."""
        tensors: Sequence[Any] = call.tensors()
        own = range(len(self.blank), len(self.blank) + len(outputs))
        self.blank += [None] * len(outputs)
        results = [own[0], slots[0]] if call.passes_input else own[: call.result_count()]
        saved = [ABSENT if x is None else slot for x, slot in zip(call.saved(), slots, strict=True)]
        added = call.added()
        written = [index for index, want in enumerate(wanted) if want and index != added]
        kept = call.kept() if True in wanted else None
        if True in wanted:
            self.trains = True
            for slot, x in zip(saved, tensors, strict=True):
                if slot != ABSENT and self.blank[slot] is None:
                    self._save(slot, x.shape, x.dtype, x.get_device())
            if kept is not None:
                self._save(
                    own[kept], outputs[kept].shape, outputs[kept].dtype, tensors[0].get_device()
                )
        grads = [Output(x.shape, x.dtype, layout_of(x)) for x in [tensors[i] for i in written]]
        link = Link(
            operator=type(call),
            constants=call.constants(),
            reason=reason,
            is_empty=not self.observed and is_empty(call, outputs),
            tensors=_gather(slots),
            saved=_gather(saved),
            outputs=slice(own.start, own.stop),
            allocations=self._allocations(outputs),
            result=results[0],
            second=results[1] if len(results) > 1 else ABSENT,
            kept=ABSENT if kept is None else own[kept],
            added=slots[added] if added is not None and wanted and wanted[added] else ABSENT,
            wanted=[slots[index] for index in written],
            placed=_gather(
                [written.index(i) + 1 if i in written else 0 for i in range(len(slots))]
            ),
            grad_allocations=self._allocations(grads),
        )
        self.links.append(link)
        return results

    def end_in_pytorch(self, call: Call, slots: Sequence[int]) -> None:
        self.ending = Ending(type(call), call.constants(), _gather(slots))

    def _save(self, slot: int, *kind: Any) -> None:
        if slot not in self.saved:
            self.saved.append(slot)
            self.kinds.append(kind)

    def _allocations(self, outputs: Sequence[Output]) -> list[Allocation]:
        if self.observed:
            return []
        return [
            (tuple(shape), torch.empty(shape, device="meta", memory_format=layout).stride(), dtype)
            for shape, dtype, layout in outputs
        ]


def is_empty(call: Call, outputs: Sequence[Output]) -> bool:
    return call.first().numel() == 0 or 0 in outputs[0].shape


def _gather(slots: Sequence[int]) -> Gather:
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))
