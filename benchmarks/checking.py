"""Refuses to time a side whose result is wrong."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Relative errors in the L2 norm. Gradients get more, as a rounding can flip a ReLU or a max-pool.
EXACT = (2e-4, 5e-2)
ROUNDED = (3e-2, 0.15)
# In a deep network 16 bits lose more, so the branches' own error widens the limit, up to a point.
MARGIN = 4
CEILING = 0.75
# Some gradients are zero but for rounding. They are judged against this share of the largest.
NEGLIGIBLE = 1e-2
# How far from fp32's the maps of a rounded form may be on average, in grey levels of 255. A peer
# only has to be computing the same network.
OUR_GREY_LEVELS = 1
PEER_GREY_LEVELS = 25


class WrongResult(Exception):
    pass


def errors(found: Sequence[Tensor], truth: Sequence[Tensor], jointly: bool) -> Tensor:
    """Of the output, and then of each gradient or, `jointly`, of all of them as one vector."""
    scales = torch.stack([y.norm() for y in truth])
    gaps = torch.full_like(scales, torch.inf)
    if [x.shape for x in found] == [y.shape for y in truth]:
        gaps = torch.stack([(x.float() - y).norm() for x, y in zip(found, truth, strict=True)])
    if len(truth) > 1:
        if jointly:
            gaps, scales = (torch.stack([norms[0], norms[1:].norm()]) for norms in (gaps, scales))
        scales[1:].clamp_(min=NEGLIGIBLE * scales[1:].max())
    return (gaps / scales.clamp(min=1e-30)).cpu()


def grey_levels(logits: Tensor, truth: Tensor) -> float:
    if logits.shape != truth.shape:
        return torch.inf
    return 255 * (logits.float().sigmoid() - truth.sigmoid()).abs().mean().item()


def check_maps(name: str, levels: float, limit: float) -> None:
    if not levels <= limit:
        raise WrongResult(
            f"the maps of {name} are {levels:.2g} grey levels off fp32's, and {limit} is allowed, "
            "so it was not timed"
        )


def limits(branch_errors: Tensor, exact: bool) -> Tensor:
    output, gradient = EXACT if exact else ROUNDED
    allowed = torch.tensor([output] + [gradient] * (len(branch_errors) - 1))
    return allowed if exact else allowed.fmax(MARGIN * branch_errors).clamp(max=CEILING)


def check(name: str, found: Tensor, allowed: Tensor) -> None:
    for index, (error, limit) in enumerate(zip(found.tolist(), allowed.tolist(), strict=True)):
        if not error <= limit:
            part = f"gradient {index}" if index else "output"
            raise WrongResult(
                f"{name}'s {part} is off the fp32 branches' by {error:.2g}, and {limit:.2g} is "
                "allowed, so it was not timed"
            )
