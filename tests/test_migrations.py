"""What version 0.1.0 saved still opens. A failure here calls for a reader, not new values."""

import io
import lzma
from pathlib import Path

import pytest
import torch
from torch import nn

import pdconv


@pytest.fixture
def saved():
    content = lzma.decompress((Path(__file__).parent / "fixtures/modules-0.1.0.pt.xz").read_bytes())
    return torch.load(io.BytesIO(content), weights_only=False)


def test_whole_modules_of_our_layers(saved):
    for model, x, y in saved["modules"]:
        torch.testing.assert_close(model(x), y)
        torch.testing.assert_close(pdconv.fold(model)(x), y)
        model.train()(x).sum().backward()
        assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_converted_model_whose_shared_weight_was_untied(saved):
    state, x, y = saved["untied"]
    model = nn.Sequential(nn.Conv2d(3, 3, 3), nn.Conv2d(3, 3, 3))
    model[1].weight = model[0].weight
    converted = pdconv.convert(model, ["0"])
    converted.load_state_dict(converted.state_dict())
    assert converted[0].weights[0] is converted[1].weight
    converted.load_state_dict(state)
    torch.testing.assert_close(converted(x), y)
