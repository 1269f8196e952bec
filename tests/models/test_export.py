import json

import onnx
import onnxruntime
import pytest
import torch
from pdconv.models import export

from pdconv import fold, models

from ..support.networks import tiny_input, unsettled


# Between them, these hold every module of every network.
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sdnet", {"width": 0.25}),
        ("stdnet-a", {}),
        ("stdnet-eff", {"temporal": "attention"}),
        ("pidinet-tiny", {}),
        ("ddnet", {}),
    ],
    ids=str,
)
def test_onnx_agrees_at_any_shape(tmp_path, name, options):
    model, path = unsettled(name, **options), tmp_path / "model.onnx"
    assert models.export_onnx(model.train(), path) < 1e-3
    assert model.training
    assert list(tmp_path.iterdir()) == [path]

    graph = onnx.load(path)
    assert {node.domain for node in graph.graph.node} == {""}
    assert "BatchNormalization" not in {node.op_type for node in graph.graph.node}
    assert json.loads({p.key: p.value for p in graph.metadata_props}["pdconv"])["network"] == name
    assert b".py" + b'", line' not in path.read_bytes()

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for x in (tiny_input(model, 1, 8, (16, 16)), tiny_input(model, 2, 1, (37, 70))):
        with torch.no_grad():
            expected = model.eval()(x)
        found = torch.from_numpy(session.run(["logits"], {"input": x.numpy()})[0])
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_an_export_that_disagrees_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "fold", lambda model: fold(unsettled(model.name)))
    with pytest.raises(RuntimeError, match="nothing was written"):
        models.export_onnx(unsettled("pidinet-tiny-l"), tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []
