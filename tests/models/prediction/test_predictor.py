import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from pdconv.models.prediction import predictor as predictor_module
from PIL import Image
from torch import nn

from pdconv import models

from ...support.commands import distance, names_in, pixels, save, scene, thread_count


def test_controlnet_preprocessing_is_raw_bgr():
    network, photo = models.create("pidinet-tiny").eval(), scene()[0]
    raw = torch.from_numpy(photo[..., ::-1].copy()).permute(2, 0, 1)[None] / 255
    seen = []
    predictor = models.Predictor(network, "cpu", controlnet=True)
    predictor._network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    assert predictor(photo).shape == photo.shape[:2]
    torch.testing.assert_close(seen[0], raw)
    assert predictor(photo[:1, :1]).shape == (1, 1)


def test_a_large_photo_goes_through_pidinet_in_seamless_tiles(data, monkeypatch):
    network = models.create("pidinet-small", data / "checkpoints/table5_pidinet-small.pth")
    with Image.open(data / "bsds/images/100007.jpg") as image:
        photo = np.array(image.resize((712, 528)))
    predictor = models.Predictor(network, "cpu")
    whole = predictor(photo)
    monkeypatch.setattr(predictor_module, "TILE", 512)
    sides = []
    predictor._network.register_forward_pre_hook(lambda _, inputs: sides.extend(inputs[0].shape))
    assert np.abs(predictor(photo).astype(int) - whole).max() <= 1
    assert max(sides) == 512


class Echo(nn.Module):
    """A video network that records its clips' brightness and answers with it."""

    name, min_size, takes_clips = "echo", 1, True
    preprocessing = models.Preprocessing(2, (0, 0, 0), (1, 1, 1), clip_length=4)

    def forward(self, clips):
        self.clips.append((clips[0, 0, :, 0, 0] * 255).round().tolist())
        return clips[:, :1].logit()


@pytest.mark.parametrize(
    ("frames", "clips"),
    [
        (1, [[1, 1, 1, 1]]),
        (3, [[1, 1, 2, 3]]),
        (4, [[1, 2, 3, 4]]),
        (10, [[1, 2, 3, 4], [5, 6, 7, 8], [7, 8, 9, 10]]),
    ],
)
def test_a_short_last_clip_is_filled_on_the_left(frames, clips):
    predictor = models.Predictor(Echo(), "cpu")
    predictor._network.clips = []
    video = [(level, np.full((3, 5, 3), level, np.uint8)) for level in range(1, frames + 1)]
    assert [(tag, grey[0, 0]) for tag, grey in predictor.stream(video)] == [
        (level, level) for level, _ in video
    ]
    assert predictor._network.clips == clips


def test_each_folder_of_frames_is_one_video_in_natural_order(tmp_path, monkeypatch):
    clips = []
    monkeypatch.setattr(Echo, "clips", clips, raising=False)
    monkeypatch.setattr("pdconv.models.prediction.run.trained_network", lambda *_: Echo())
    for name, level in {"a/1": 1, "a/2": 2, "a/10": 10, "b/1": 21}.items():
        save(tmp_path / "frames" / f"{name}.png", np.full((4, 4, 3), level, np.uint8))
    models.predict(tmp_path / "frames", tmp_path / "out", device="cpu")
    assert clips == [[1, 1, 2, 10], [21] * 4]
    assert pixels(tmp_path / "out/a/10.png")[0, 0] == 10


def test_photos_side_by_side_get_the_same_maps(tmp_path, tiny_weights):
    for seed in range(9):
        save(tmp_path / f"in/{seed}.png", scene(seed)[0])
    (tmp_path / "in/4.png").write_bytes(b"")
    for threads in (1, 2):
        with thread_count(threads):
            with pytest.raises(ExceptionGroup, match="1 of 9"):
                models.predict(tmp_path / "in", tmp_path / str(threads), weights=tiny_weights)
            assert torch.get_num_threads() == threads
    assert len(names_in(tmp_path / "2")) == 8
    for name in names_in(tmp_path / "1"):
        assert distance(pixels(tmp_path / "1" / name), pixels(tmp_path / "2" / name)) < 0.01


def test_a_16_bit_network_predicts_as_its_32_bit_form(tiny_weights):
    network, photo = models.load(tiny_weights).half(), scene()[0]
    found = models.Predictor(network)(photo)
    assert np.array_equal(found, models.Predictor(network.float())(photo))


def test_faulty_weights_give_an_error_and_no_map():
    network = models.create("sdnet", width=0.1)
    network.preprocessing = replace(network.preprocessing, size=16)
    nn.init.constant_(list(network.parameters())[-1], torch.nan)
    with pytest.raises(FloatingPointError, match="not a number"):
        models.Predictor(network)(scene()[0])


def test_a_size_far_from_the_trained_one_gets_a_warning(tmp_path, predict):
    arguments = (save(tmp_path / "a.jpg", scene()[0]), "-o", tmp_path / "out", "-q", "--size")
    for size in (16, 96):
        assert "warning: these weights were trained at size 32" in predict(*arguments, size).err
    assert not predict(*arguments, 40).err
    with warnings.catch_warnings(action="error", category=models.Notice):
        models.Predictor(models.create("pidinet-tiny"), size=512)  # It has no size of its own.


@pytest.mark.parametrize("quicker", [False, True])
def test_the_precision_is_bf16_where_that_is_quicker_and_barely_moves_a_map(monkeypatch, quicker):
    monkeypatch.setattr(predictor_module, "is_bf16_cpu", lambda device: quicker)
    network, photo = models.create("sdnet", "duts"), np.asarray(scene(0)[0])
    maps = {
        precision: models.Predictor(network, "cpu", precision=precision)(photo).astype(float)
        for precision in predictor_module.PRECISIONS
    }
    assert np.array_equal(maps["auto"], maps["bf16" if quicker else "fp32"])
    assert 0 < np.abs(maps["bf16"] - maps["fp32"]).mean() < 1
    assert np.abs(maps["int8"] - maps["fp32"]).mean() < 1
    with pytest.raises(ValueError, match="precision must be one of"):
        models.Predictor(network, precision="fp16")
