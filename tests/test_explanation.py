"""`explain`, and the ways to set the backend."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import pdconv

X = torch.randn(2, 3, 20, 20)


def network():
    return nn.Sequential(
        pdconv.CPDC2d(3, 20),
        nn.Dropout(inplace=True),
        nn.Sequential(pdconv.DiffBlock2d(20, 20, norm=True)),
        pdconv.CPDC2d(20, 20, padding="same", dilation=40, groups=20),
    )


def test_each_layer_tells_what_ran_and_why():
    choices = pdconv.explain(network(), X)
    rows = [(c.layer, c.operator, c.native) for c in choices if c.operator != "fold"]
    assert rows == [
        ("0", "dense", True),
        *[("2.0", operator, True) for operator in ("moments", "moments", "block")],
        ("3", "depthwise", False),
    ]
    assert all(bool(c.forward) == bool(c.backward) == c.native for c in choices)
    assert choices[0].forward == "rows of taps" and "spans 81 pixels" in choices[-1].reason
    lines = str(choices).splitlines()
    assert len(lines) == len(choices) + 1 and lines[-1].split()[:3] == ["3", "depthwise", "PyTorch"]


def test_nothing_is_changed():
    model, x = nn.Sequential(nn.ReLU(inplace=True), network()), X.clone()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    pdconv.explain(model, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(x, X) and torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_nested_inputs_are_left_alone():
    class Head(nn.Sequential):
        def forward(self, features):
            return {"map": super().forward(features["fine"][0].relu_())}

    source = X.clone().requires_grad_()
    hidden = source * 1
    assert pdconv.explain(Head(pdconv.CPDC2d(3, 4)), features={"fine": [hidden]})[-1].backward
    assert torch.equal(hidden, X) and source.grad is None


def test_inference_and_other_devices():
    with torch.no_grad():
        assert not any(c.backward for c in pdconv.explain(network().eval(), X))
    choices = pdconv.explain(network().to("meta"), X.to("meta"))
    assert choices and all("no kernels for meta" in c.reason for c in choices)


def test_set_backend_reaches_other_threads_and_yields_to_a_with():
    layer = pdconv.CPDC2d(3, 4)
    pdconv.set_backend("reference")
    try:
        with ThreadPoolExecutor(1) as pool:
            assert not any(c.native for c in pool.submit(pdconv.explain, layer, X).result())
        with pdconv.backend("auto"):
            assert all(c.native for c in pdconv.explain(layer, X))
        with pytest.raises(ValueError, match="backend must be one of"):
            pdconv.set_backend("fast")
        assert pdconv.get_backend() == "reference"
    finally:
        pdconv.set_backend("auto")


@pytest.mark.parametrize(("name", "printed"), [("native", "native"), ("x", "PDCONV_BACKEND must")])
def test_the_environment_sets_the_backend(name, printed):
    command = [sys.executable, "-c", "import pdconv; print(pdconv.get_backend())"]
    environment = os.environ | {"PDCONV_BACKEND": name}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert printed in result.stdout + result.stderr
