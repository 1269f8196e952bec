import json
import sys
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from pdconv.models import factory

import pdconv
from pdconv import models

from ..support.networks import tiny_input, unsettled


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.fixture
def saved(path):
    """A small network, which `path` then holds."""
    model = unsettled("sdnet", width=0.1, norm=True)
    models.save(model, path)
    return model


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sdnet-a", {"width": 0.5, "branches": "pidinet"}),
        ("stdnet", {"temporal_branches": ("angular", "conv"), "time_padding": "zeros"}),
        ("pidinet-small-l", {}),
        ("ddnet", {"dense_link": False}),
    ],
)
@torch.no_grad()
def test_round_trip(path, name, options):
    model = unsettled(name, **options)
    model.preprocessing = replace(model.preprocessing, size=48, mean=(0, 0, 0), bgr=True)
    models.save(model, path)
    x = tiny_input(model)
    for loaded in (models.load(path), models.create(name, str(path), **options)):
        assert (loaded.name, loaded.options) == (name, model.options)
        assert loaded.preprocessing == model.preprocessing
        assert torch.equal(loaded(x), model(x))


def test_saving_leaves_a_seeded_run_alone(saved, path):
    before = torch.get_rng_state()
    models.save(saved, path)
    assert torch.equal(torch.get_rng_state(), before)


def test_half_precision_loads_as_fp32(saved, path):
    models.save(saved, path, dtype=torch.float16)
    rounded = {k: v.half().to(v.dtype) for k, v in saved.state_dict().items()}
    torch.testing.assert_close(models.load(path).state_dict(), rounded, rtol=0, atol=0)


def test_overflow_is_refused_and_the_old_file_kept(saved, path):
    before = path.read_bytes()
    saved.backbone.stages[0][0].input_norm.running_var[0] = 7e4
    with pytest.raises(ValueError, match=r"running_var reaches 7e\+04, which overflows"):
        models.save(saved, path, dtype=torch.float16)
    assert path.read_bytes() == before


def test_what_would_not_load_is_not_saved(saved, path):
    with pytest.raises(ValueError, match="folded or altered"):
        models.save(pdconv.fold(saved), path)
    with pytest.raises(TypeError, match="not Backbone"):
        models.save(saved.backbone, path)
    with pytest.raises(ValueError, match=r"must end in \.safetensors"):
        models.save(saved, path.with_suffix(".pth"))


def test_the_name_and_options_must_agree_with_the_file(saved, path):
    with pytest.raises(ValueError, match=r"does not fit sdnet-a: it fits sdnet$"):
        models.create("sdnet-a", path)
    with pytest.raises(ValueError, match="saved with norm=True, not False"):
        models.create("sdnet", path, norm=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "has format version 2, and this pdconv reads version 1: upgrade"),
        ({"network": "resnet"}, "no network 'resnet'"),
        ({"options": {"width": 1e9}}, "width must be"),
        ({"options": 3}, "describes no network"),
        ({"options": {"width": 0.2, "norm": True}}, "has shape"),
        ({"options": {"width": 0.1}}, "has an extra"),
        ({"preprocessing": {"std": [1, 0, 1]}}, "std must be positive"),
        ({"preprocessing": {"size": 0}}, "size must be"),
        ({"preprocessing": {"size": 10**6}}, "size must be"),
    ],
)
def test_wrong_descriptions_are_refused(saved, path, change, message):
    with safetensors.safe_open(path, "pt") as file:
        record = json.loads(file.metadata()["pdconv"]) | change
    safetensors.torch.save_file(saved.state_dict(), path, {"pdconv": json.dumps(record)})
    with pytest.raises(ValueError, match=message):
        models.load(path)


def test_shipped_weights_are_found_by_name(saved, path, monkeypatch):
    monkeypatch.setattr(factory, "SHIPPED", path.parent)
    path.rename(path.with_stem("sdnet-toys"))
    path.with_stem("sdnet-a-other").touch()
    assert models.shipped_weights("sdnet") == ["toys"]
    assert models.create("sdnet", "toys").options == saved.options
    with pytest.raises(FileNotFoundError, match="shipped for sdnet are: toys"):
        models.create("sdnet", "tois")


def test_the_second_stage_starts_from_the_first():
    first, second = unsettled("stdnet", temporal=None), models.create("stdnet")
    left = models.copy_matching_weights(first, second)
    assert left == [key for key in second.state_dict() if ".temporal." in key]
    copied = {key: value for key, value in second.state_dict().items() if key not in left}
    torch.testing.assert_close(copied, first.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="no weights in common"):
        models.copy_matching_weights(first.backbone, second)


def test_imagenet_weights_are_asked_of_timm_on_request_only(monkeypatch):
    import timm

    classifier, create_model = timm.create_model("densenet169"), timm.create_model

    def offline(name, pretrained):
        return classifier if pretrained else create_model(name)

    monkeypatch.setattr(timm, "create_model", offline)
    expected = classifier.features.conv0.weight
    assert torch.equal(models.create("ddnet", "imagenet").backbone.stem[0].weight, expected)
    assert not torch.equal(models.create("ddnet").backbone.stem[0].weight, expected)
    with pytest.raises(ValueError, match="not from timm"):
        models.create("sdnet", "imagenet")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ModuleNotFoundError, match=r"pdconv\[backbones\]"):
        models.create("ddnet")
