"""The losses that a recipe names. Each is a mean over images, which ranks can average."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

PIXELS = (1, 2, 3)
BACKGROUND_WEIGHT = 1.1
BOUNDARY_WEIGHT = 5
BOUNDARY_REACH = 0.04  # of the image's side
EDGE_WEIGHT = 8.0
SSIM_WINDOW = 11
SSIM_SIGMA = 1.5
SSIM_C1 = 0.01**2
SSIM_C2 = 0.03**2
SURELY_BACKGROUND = -30.0  # A logit that costs nothing where the mask is 0.


def balanced_bce(logits: Tensor, masks: Tensor, counts: Tensor | None = None) -> Tensor:
    """Cross-entropy in which each class of an image weighs the other's share of it."""
    foreground = masks > 0.5
    share = foreground.float().mean(PIXELS, keepdim=True)
    if counts is not None:
        share = share / counts.float().mean(PIXELS, keepdim=True).clamp(min=1e-12)
    weight = torch.where(foreground, 1 - share, BACKGROUND_WEIGHT * share)
    # Summed over pixels: a mean would let Adam's coupled weight decay swamp the gradient.
    return F.binary_cross_entropy_with_logits(logits, masks, weight, reduction="sum") / len(masks)


def iou(logits: Tensor, masks: Tensor) -> Tensor:
    """One less the soft intersection over union."""
    maps = logits.sigmoid()
    overlap = (maps * masks).sum(PIXELS)
    union = maps.sum(PIXELS) + masks.sum(PIXELS) - overlap
    return (1 - (overlap + 1) / (union + 1)).mean()


def ssim(logits: Tensor, masks: Tensor) -> Tensor:
    """One less the structural similarity, over Gaussian windows that lie inside the image."""
    maps = logits.sigmoid()
    planes = torch.cat([maps, masks, maps * maps + masks * masks, maps * masks], 1)
    rows, columns = (_window_matrix(side, maps) for side in maps.shape[-2:])
    map_mean, mask_mean, squares, product = (rows @ planes @ columns.T).unbind(1)
    mean_product = map_mean * mask_mean
    mean_squares = map_mean**2 + mask_mean**2
    luminance = (2 * mean_product + SSIM_C1) / (mean_squares + SSIM_C1)
    structure = (2 * (product - mean_product) + SSIM_C2) / (squares - mean_squares + SSIM_C2)
    return 1 - (luminance * structure).mean()


def _window_matrix(side: int, like: Tensor) -> Tensor:
    """Row i is the window that starts at pixel i: a product beats a one-channel convolution."""
    pixels = torch.arange(side, dtype=like.dtype, device=like.device)
    radius = SSIM_WINDOW // 2
    distance = pixels - pixels[radius:-radius, None]
    windows = torch.exp(-(distance**2) / (2 * SSIM_SIGMA**2)) * (distance.abs() <= radius)
    return windows / windows.sum(1, keepdim=True)


def mse(logits: Tensor, masks: Tensor) -> Tensor:
    return F.mse_loss(logits.sigmoid(), masks)


def boundary_bce(logits: Tensor, masks: Tensor) -> Tensor:
    """Cross-entropy in which a pixel weighs more the more of its neighbours are unlike it."""
    rows, columns = (_box_matrix(side, masks) for side in masks.shape[-2:])
    weight = 1 + BOUNDARY_WEIGHT * (rows @ masks @ columns.T - masks).abs()
    return F.binary_cross_entropy_with_logits(logits, masks, weight / weight.mean(PIXELS, True))


def _box_matrix(side: int, like: Tensor) -> Tensor:
    """Row i takes the mean around pixel i."""
    pixels = torch.arange(side, device=like.device)
    is_near = (pixels - pixels[:, None]).abs() <= BOUNDARY_REACH * side
    return (is_near / is_near.sum(1, keepdim=True)).to(like.dtype)


def edge_bce(logits: Tensor, masks: Tensor) -> Tensor:
    """Cross-entropy with one weight for all edges: a small window may hold none to balance."""
    weight = logits.new_tensor(EDGE_WEIGHT)
    return F.binary_cross_entropy_with_logits(logits, masks, pos_weight=weight)


LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "bce": F.binary_cross_entropy_with_logits,
    "balanced-bce": balanced_bce,
    "boundary-bce": boundary_bce,
    "edge-bce": edge_bce,
    "iou": iou,
    "ssim": ssim,
    "mse": mse,
}


def without_ignored(logits: Tensor, counts: Tensor | None) -> Tensor:
    """Logits that give no loss and get no gradient at ignored pixels, whose masks are 0."""
    return logits if counts is None else torch.where(counts, logits, SURELY_BACKGROUND)


def total_loss(
    terms: Iterable[str], logits: Tensor, masks: Tensor, counts: Tensor | None = None
) -> Tensor:
    """The sum of the named losses over images (N, 1, H, W), at the pixels that count."""
    logits = without_ignored(logits, counts)
    losses = LOSSES | {"balanced-bce": partial(balanced_bce, counts=counts)}
    return torch.stack([losses[term](logits, masks) for term in terms]).sum()
