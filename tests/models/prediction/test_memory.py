import weakref

import numpy as np
import pytest
import torch
from pdconv.models import memory
from pdconv.models.prediction import photos
from pdconv.models.prediction import predictor as predictor_module

from pdconv import models

from ...support.commands import distance, names_in, pixels, save, scene, thread_count


def test_a_stream_reads_only_one_batch_ahead(tiny_weights):
    frames = ((index, scene()[0]) for index in range(1000))
    next(models.Predictor(models.load(tiny_weights), batch_size=3).stream(frames))
    assert next(frames)[0] == 3


@pytest.mark.parametrize("threads", [1, 2])
def test_large_photos_wait_on_the_disk_and_not_in_memory(
    tmp_path, tiny_weights, monkeypatch, threads
):
    for seed in range(20):
        save(tmp_path / f"in/{seed}.png", scene(seed)[0])
    options = {"weights": tiny_weights, "cutout": True}
    expected = models.predict(tmp_path / "in", tmp_path / "roomy", **options)
    monkeypatch.setattr(memory, "QUEUE_BYTES", 40 * 56 * 4)
    monkeypatch.setattr(photos, "KEPT_BYTES", 0)
    read_image = photos.read_image
    handed_out = []
    alive = []

    def watched(path):
        photo = read_image(path)
        handed_out.append(weakref.ref(photo))
        alive.append(sum(photo() is not None for photo in handed_out))
        return photo

    monkeypatch.setattr(photos, "read_image", watched)
    with thread_count(threads):
        written = models.predict(tmp_path / "in", tmp_path / "tight", **options)
    assert max(alive) <= 2
    assert all(distance(pixels(a), pixels(b)) < 0.1 for a, b in zip(expected, written, strict=True))


def test_running_out_of_memory_names_the_file(tmp_path, tiny_weights, monkeypatch):
    sources = [save(tmp_path / f"{side}.jpg", scene(0, side, side)[0]) for side in (20, 90, 30)]
    resize = predictor_module.resize

    def greedy(pixels, height, width):
        return (
            torch.empty(2**60, dtype=torch.uint8) if height == 90 else resize(pixels, height, width)
        )

    monkeypatch.setattr(predictor_module, "resize", greedy)
    with pytest.raises(ExceptionGroup, match="1 of 3") as raised:
        models.predict(sources, tmp_path / "out", weights=tiny_weights, device="cpu")
    assert raised.group_contains(MemoryError, match=r"90\.jpg: ran out of memory")
    assert names_in(tmp_path / "out") == ["20.png", "30.png"]
    monkeypatch.setattr(predictor_module, "frame_logits", lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(MemoryError, match=r"pass over .*20\.jpg: ran out of memory"):
        models.predict(sources[0], tmp_path / "out", weights=tiny_weights)
