"""Our layers in a stand-in for Ultralytics. scripts/ultralytics-check tries the real one."""

import copy
import importlib
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import pdconv

from .support.oracle import randomised


class Conv(nn.Module):
    default_act = nn.SiLU()

    def __init__(self, size=3):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, size, padding=size // 2, bias=False)
        self.bn = nn.BatchNorm2d(4)
        self.act = self.default_act

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))

    def forward_fuse(self, x):
        return self.act(self.conv(x))


class DWConv(Conv):
    pass


class RepConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = Conv()

    def forward(self, x):
        return self.conv1(x)


def parse_model(d, ch):
    kinds = {"Conv": Conv, "C2f": lambda: nn.Sequential(Conv(1), DWConv(), RepConv())}
    rows = [kinds[name](*arguments) for _, _, name, arguments in d["backbone"] + d["head"]]
    for index, row in enumerate(rows):
        row.i = index
    return nn.Sequential(*rows), []


@pytest.fixture
def build(monkeypatch):
    """From the modules of two rows to a model."""
    tasks = SimpleNamespace(parse_model=parse_model)
    modules = SimpleNamespace(Conv=Conv, DWConv=DWConv, RepConv=RepConv)
    monkeypatch.setitem(sys.modules, "ultralytics.nn", SimpleNamespace(tasks=tasks))
    monkeypatch.setitem(sys.modules, "ultralytics.nn.modules", modules)
    importlib.import_module("pdconv.yolo")

    def build(first, second="Conv", arguments=()):
        config = {"backbone": [[-1, 1, first, []]], "head": [[-1, 1, second, arguments]]}
        return tasks.parse_model(config, ch=4)[0]

    yield build
    del sys.modules["pdconv.yolo"], pdconv.yolo


def test_a_row_gets_the_layer_in_each_3x3_conv_that_can_take_it(build):
    first, (point, square, merged) = build("Conv+DiffConv2d", "C2f + CPDC2d(theta=0.7)")
    assert isinstance(first.conv, pdconv.DiffConv2d) and first.i == 0
    assert next(first.parameters()).shape[1] == 4
    assert square.conv.theta == 0.7 and square.state_dict().keys() == Conv().state_dict().keys()
    assert type(point.conv) is type(merged.conv1.conv) is nn.Conv2d


@pytest.mark.parametrize("layer", ["RPDC2d", "DiffConv2d(norm=True)", "ModulatedDeformConv2d"])
def test_a_pickled_block_fuses_itself(build, layer):
    block, x = randomised(build(f"Conv+{layer}")[0]).eval(), torch.randn(1, 4, 6, 6)
    fused = pickle.loads(pickle.dumps(block))
    assert isinstance(fused, RepConv) and not isinstance(fused, Conv)
    for _ in range(2):
        fused.fuse_convs()
        torch.testing.assert_close(fused.forward_fuse(x), block(x))
    assert not any(isinstance(m, nn.BatchNorm2d | pdconv.DiffConv2d) for m in fused.modules())


@pytest.mark.parametrize(
    ("row", "arguments", "cause"),
    [
        ("Conv+Sobel", [], "one of APDC2d"),
        ("Conv+CPDC2d(0.7)", [], "must look like"),
        ("Conv+CPDC2d(theta=0.7", [], "needs quotes"),
        ("Conv+CPDC2d(theta=print())", [], "must look like"),
        ("Conv+CPDC2d", [1], "row 1 of the YAML has no 3x3"),
    ],
)
def test_a_bad_row_is_named(build, row, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        build("Conv", row, arguments)


@pytest.mark.parametrize("kind", [pdconv.CPDC2d, pdconv.DiffConv2d, pdconv.ModulatedDeformConv2d])
def test_our_layer_inside_their_conv_is_refused(kind):
    block, layer = DWConv(), kind(4, 4, 3, bias=False)
    for attempt in (lambda: setattr(block, "conv", layer), lambda: pdconv.convert(block)):
        with pytest.raises(TypeError, match=r"import pdconv\.yolo"):
            attempt()
    block._modules["conv"] = layer  # as a checkpoint could hold it
    with pytest.raises(TypeError, match=r"raw weights.*pdconv\.yolo"):
        block.conv = nn.Conv2d(4, 4, 3).requires_grad_(False)
    block.conv = copy.deepcopy(layer)
    block.conv = pdconv.fold(layer)
