import numpy as np
import pytest
import torch
import transformers
from pdconv.models.training.datasets import Pair
from pdconv.models.training.teacher import FEATURES, GRID, teacher_features

from pdconv import models

from ...support.commands import curve, save
from ...support.runs import TINY, checkpoint, weights


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """With registers, which are tokens that are no patches."""
    torch.manual_seed(0)
    shape = {"hidden_size": 72, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_ratio": 1}
    config = transformers.Dinov2WithRegistersConfig(patch_size=2, image_size=32, **shape)
    folder = tmp_path_factory.mktemp("teacher")
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def test_features_lie_where_their_pixels_do(tmp_path, teacher):
    photo = np.zeros((32, 32, 3), np.uint8)
    photo[:8, 12:] = 255
    pair = Pair(save(tmp_path / "a.png", photo), save(tmp_path / "b.png", photo[..., 0]))
    features = teacher_features(teacher, [(pair,)], tmp_path, torch.device("cpu"), False)(pair)
    assert features.shape == (FEATURES, GRID, GRID)
    is_white = np.einsum("c,cyx->yx", features[:, 0, -1], features) > 0
    assert np.array_equal(is_white, photo[::2, ::2, 0] > 0)


def test_a_backbone_learns_from_it_and_the_run_resumes_exactly(tmp_path, stills, teacher, succeeds):
    train = ("train", "--data", stills, *TINY, "--preset", "short", "--schedule", "steps")
    train += ("--milestones", 1, "--validate-every", 99, "--cache-dir", tmp_path, "-q")
    taught = (*train, "--teacher", teacher)
    succeeds(*train, "--epochs", 1, "-o", tmp_path / "alone")
    succeeds(*taught, "--epochs", 2, "-o", tmp_path / "unbroken")
    succeeds(*taught, "--epochs", 1, "-o", tmp_path / "run")
    first = checkpoint(tmp_path / "run")
    alone = checkpoint(tmp_path / "alone")["network"]
    assert not first["network"]["backbone.stages.3.3.pointwise.weight"].equal(
        alone["backbone.stages.3.3.pointwise.weight"]
    )
    # A random guess is at right angles to the teacher.
    added = curve(tmp_path / "run", "training/loss")[1]
    assert added - curve(tmp_path / "alone", "training/loss")[1] == pytest.approx(1, abs=0.2)

    succeeds(*taught, "--epochs", 2, "-o", tmp_path / "run")
    assert weights(tmp_path / "run") == weights(tmp_path / "unbroken")
    assert not checkpoint(tmp_path / "run")["imitation"]["weight"].equal(
        first["imitation"]["weight"]
    )
    assert models.load(tmp_path / "run/weights.safetensors").state_dict().keys() == alone.keys()


def test_a_teacher_that_will_not_do_is_named(tmp_path, stills, fails):
    train = ("train", "--data", stills, *TINY, "-q", "-o", tmp_path / "run", "--teacher")
    assert f"cannot load the teacher {stills}" in fails(*train, stills)
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.ViTModel(transformers.ViTConfig(**shape)).save_pretrained(tmp_path / "other")
    assert "must be a DINOv2 model" in fails(*train, tmp_path / "other")
    assert "cannot be used with edges" in fails(*train, "any", "--edges")
