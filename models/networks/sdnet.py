"""SDNet (Su et al., TPAMI 2025): salient objects in images."""

from torch import Tensor

from .backbone import Backbone
from .decoder import Refiners, TopDownHead
from .network import Network

RATES = ((1, 3), (1, 3, 5), (3, 5, 7, 9), (5, 7, 9, 11))
MIN_WIDTH = 0.05
MAX_WIDTH = 8


class SDNet(Network):
    def __init__(
        self, attention: bool, width: float = 1.0, branches: str = "sdnet", norm: bool = False
    ) -> None:
        super().__init__()
        if not isinstance(width, int | float) or not MIN_WIDTH <= width <= MAX_WIDTH:
            raise ValueError(f"width must be from {MIN_WIDTH} to {MAX_WIDTH}, not {width!r}")
        self.backbone = Backbone(round(60 * width), branches, norm, attention)
        self.refiners = Refiners(self.backbone.channels, round(24 * width), RATES)
        self.head = TopDownHead(round(24 * width), len(RATES))

    def logits(self, x: Tensor) -> Tensor:
        return self.head(*self.refiners(self.backbone(x)), x.shape[2:])
