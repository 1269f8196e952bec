import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from pdconv.models.cli import COMMANDS, main

from pdconv import models

from ..support.commands import launch


def test_check_through_python_m():
    result = launch("check", program=(sys.executable, "-m", "pdconv"))
    assert result.returncode == 0 and "cpu" in result.stdout.lower()


def test_a_failed_check_fails_the_command(monkeypatch):
    monkeypatch.setattr("pdconv.diagnostics.check", lambda: False)
    assert main(["check"]) == 1


def test_the_command_line_loads_no_extra():
    extras = {"av", "py_sod_metrics", "matplotlib", "tensorboard", "onnx", "timm"}
    extras |= {"joblib", "scipy", "skimage"}
    code = (
        "import sys, pdconv; assert 'pdconv.models' not in sys.modules;"
        f"import pdconv.models.cli; print(sorted({extras} & set(sys.modules)))"
    )
    assert launch(program=(sys.executable, "-c", code)).stdout == "[]\n"


@pytest.mark.parametrize("module", COMMANDS)
def test_help(capsys, module):
    with pytest.raises(SystemExit, match="0"):
        main([module.__name__.rpartition(".")[2], "--help"])
    assert module.__doc__[:30] in capsys.readouterr().out


def test_a_traceback_is_there_on_request(tmp_path):
    with pytest.raises(FileNotFoundError):
        main(["predict", str(tmp_path / "gone.jpg"), "-o", str(tmp_path), "--traceback"])


def test_export(tmp_path, succeeds, tiny_weights):
    succeeds("export", "--weights", tiny_weights, "-o", tmp_path / "new/net.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "new/net.onnx")
    images = torch.randn(3, 3, 40, 56)
    (logits,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    np.testing.assert_allclose(logits, models.load(tiny_weights)(images).detach(), atol=1e-3)


def test_export_never_replaces_the_weights(tmp_path, fails, tiny_weights):
    weights = shutil.copy(tiny_weights, tmp_path / "w.safetensors")
    (tmp_path / "link.onnx").symlink_to(weights)
    assert "must end in .onnx" in fails("export", "--weights", weights, "-o", weights)
    assert "would overwrite" in fails("export", "--weights", weights, "-o", tmp_path / "link.onnx")
    assert weights.read_bytes() == tiny_weights.read_bytes()
