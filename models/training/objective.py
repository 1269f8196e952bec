"""What a run minimises: the loss of a network's maps, and its distance from the teacher."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..networks.network import Network
from ..runtime import frame_logits
from .batches import Batch
from .losses import total_loss
from .recipes import Recipe
from .teacher import FEATURES


class Objective(nn.Module):
    """Maps a batch to its loss. `imitation` guesses the teacher's features, and is not kept."""

    def __init__(self, network: Network, recipe: Recipe, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.network = network
        self.recipe = recipe
        self.dtype = dtype
        self.imitation = None
        if recipe.teacher:
            self.imitation = nn.Linear(network.backbone.channels[-1], FEATURES)

    def forward(self, batch: Batch) -> Tensor:
        images, masks, counts = batch.unpack(next(self.parameters()).device)
        coarsest: list[Tensor] = []
        with self.network.backbone.register_forward_hook(
            lambda _backbone, _images, features: coarsest.append(features[-1])
        ):
            logits = self.logits(self.network, batch, images, self.recipe.side_loss > 0)
        loss, *sides = [total_loss(self.recipe.loss, x, masks, counts) for x in logits.split(1, 1)]
        if sides:
            loss = loss + self.recipe.side_loss * torch.stack(sides).sum()
        if batch.features is not None:
            loss = loss + self.recipe.teacher_loss * self._distance(coarsest[0], batch.features)
        return loss

    def logits(self, network: Network, batch: Batch, images: Tensor, sides: bool = False) -> Tensor:
        """One channel in fp32, which with `sides` the side maps follow."""
        preprocessing = network.preprocessing
        clip_length = batch.pixels.shape[1] if preprocessing.clip_length else None
        run = network.with_side_maps if sides else network
        with torch.autocast(images.device.type, self.dtype, enabled=self.dtype is not None):
            return frame_logits(run, images, preprocessing, clip_length).float()

    def _distance(self, own: Tensor, wanted: Tensor) -> Tensor:
        """One less the mean cosine between the guesses and the teacher's features."""
        assert self.imitation is not None
        if own.shape[2:] != wanted.shape[2:]:
            own = F.adaptive_avg_pool2d(own, (wanted.shape[2], wanted.shape[3]))
        guesses = self.imitation(own.permute(0, 2, 3, 1).float())
        wanted = wanted.to(own.device).permute(0, 2, 3, 1)
        return 1 - F.cosine_similarity(guesses, wanted, 3).mean()
