"""What the tests of the networks share."""

import pytest
import torch

from pdconv import models

# The other PiDiNets differ from these two in width alone.
DISTINCT = [name for name in models.names() if "pidinet" not in name or "tiny" in name]
ABLATIONS = [
    ("sdnet", {"width": 0.75, "norm": True}),
    ("sdnet", {"width": 0.25, "branches": "baseline"}),
    ("sdnet", {"width": 0.25, "branches": "baseline-rep"}),
    ("sdnet", {"width": 0.25, "branches": "pidinet"}),
    ("sdnet-a", {"width": 0.25, "norm": False}),
    ("stdnet", {"temporal": None}),
    ("stdnet", {"temporal": "attention"}),
    ("stdnet", {"temporal_branches": ["angular"]}),
    ("stdnet", {"time_padding": "zeros"}),
    ("ddnet", {"dense_link": False}),
]
VARIANTS = [(name, {}) for name in DISTINCT] + ABLATIONS
every_variant = pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)


def tiny_input(model, batch=2, frames=3, size=(35, 21)):
    return torch.randn(batch, 3, *[frames] * model.takes_clips, *size)


def unsettled(name, **options):
    """A network in eval mode with nothing at its neutral start, which could hide a mistake."""
    model = models.create(name, **options).eval()
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if key.endswith("running_var"):
                tensor.uniform_(0.7, 1.5)
            elif tensor.dim() == 1:
                tensor.add_(torch.randn_like(tensor), alpha=0.1)
            elif "predictor" in key:
                tensor.normal_(std=0.02)
    return model
