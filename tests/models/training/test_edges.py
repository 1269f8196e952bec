from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pdconv.models.training.datasets import Pair
from pdconv.models.training.examples import read_outlined
from pdconv.models.training.objective import Objective
from pdconv.models.training.recipes import Recipe, recipe_for
from pdconv.models.training.windows import Windows
from skimage.draw import circle_perimeter, disk
from skimage.measure import label

from pdconv import models

from ...support.commands import curve, save
from ...support.edges import write_boundaries
from ...support.runs import checkpoint, weights

CPU = torch.device("cpu")
QUICK = ("--model", "pidinet-tiny-l", "--preset", "short", "--size", 32, "--device", "cpu")


def circle(shape, centre, radius):
    """A white disc, and its outline."""
    photo = np.zeros((*shape, 3), np.uint8)
    photo[disk(centre, radius)] = 255
    outline = np.zeros(shape, bool)
    outline[circle_perimeter(*centre, radius)] = True
    return photo, outline


def write_set(root, as_pictures=False):
    """In BSDS500's layout, with photos that stand and lie."""
    for split, count in {"train": 4, "val": 2, "test": 1}.items():
        for index in range(count):
            photo, outline = circle((130, 170)[:: (-1) ** index], (60, 65), 30 + 5 * index)
            save(root / f"images/{split}/{index}.png", photo)
            labels = root / f"groundTruth/{split}/{index}"
            if as_pictures:
                save(labels.with_suffix(".png"), outline * np.uint8(255))
            else:
                write_boundaries(labels.with_suffix(".mat"), [outline] * 2)
    return root


def windows_of(tmp_path, photo, people, **settings):
    pair = Pair(save(tmp_path / "a.png", photo), write_boundaries(tmp_path / "a.mat", people))
    return Windows([(pair,)], read_outlined, Recipe(edges=True, batch_size=8, **settings))


@pytest.mark.parametrize("scale", [0.5, 1, 1.5])
def test_a_circle_stays_round_and_under_its_outline(tmp_path, scale):
    photo, outline = circle((70, 76), (35, 38), 12)
    windows = windows_of(tmp_path, photo, [outline], size=64, scales=scale, turn=180, zoom=0.3)
    images, labels, _ = windows[0].unpack(CPU)
    is_white = (images[:, :1] > 0.7).float()
    heights, widths = (is_white.amax(axis).sum((1, 2)) for axis in (3, 2))
    assert (heights - widths).abs().max() <= 2 and len(heights.unique()) > 2
    assert ((heights > 17 * scale) & (heights < 33 * scale)).all()
    is_rim = F.max_pool2d(is_white, 5, 1, 2) + F.max_pool2d(-is_white, 5, 1, 2)
    assert (labels * is_rim).sum() > 0.97 * labels.sum()
    if scale == 0.5:  # Reducing leaves it one closed line.
        assert [label(line.numpy() == 0, connectivity=1).max() for line in labels[:, 0]] == [2] * 8


def test_a_plain_window_holds_the_photos_own_pixels(tmp_path):
    photo = np.random.default_rng(0).integers(256, size=(50, 90, 3), dtype=np.uint8)
    windows = windows_of(tmp_path, photo, [photo[..., 0] > 200], size=32, flip=False)
    assert len(windows.starts) == 50 * 90 // 32**2
    views = np.lib.stride_tricks.sliding_window_view(photo, (32, 32, 3))
    for pixels in windows[0].pixels[:, 0].numpy():
        assert (views == pixels[..., :3]).all((2, 3, 4, 5)).any()
        assert np.array_equal(pixels[..., 3] > 0, pixels[..., 0] > 200)


def test_the_loss_is_the_papers_on_the_result_and_each_side_map(tmp_path):
    people = np.random.default_rng(0).random((5, 20, 27)) < 0.1
    photo = np.random.default_rng(1).integers(256, size=(20, 27, 3), dtype=np.uint8)
    (batch,) = windows_of(tmp_path, photo, people).plain(320)
    network = models.create("pidinet-tiny")
    objective = Objective(network, recipe_for("pidinet-tiny"), None)
    maps = objective.logits(network, batch, batch.unpack(CPU).images, True)[0].sigmoid()
    edge, background = torch.tensor(people.sum(0) >= 2), torch.tensor(people.sum(0) == 0)
    share = edge.sum() / (edge.sum() + background.sum())
    expected = -(1 - share) * maps[:, edge].log().sum()
    expected -= 1.1 * share * (1 - maps[:, background]).log().sum()
    assert len(maps) == 5 and objective(batch).item() == pytest.approx(expected.item(), rel=1e-5)


def test_what_lies_beyond_a_small_photo_does_not_count(tmp_path):
    photo, outline = circle((10, 24), (5, 9), 3)
    windows = windows_of(tmp_path, photo, [outline], size=32)
    for batch in (windows[0], *windows.plain(32)):
        assert (batch.unpack(CPU).counts.sum((1, 2, 3)) == 10 * 24).all()


def test_pidinet_learns_edges_from_either_kind_of_label(tmp_path, succeeds):
    train = ("train", *QUICK, "--epochs", 6, "--validate-every", 9, "--data")
    printed = succeeds(*train, write_set(tmp_path / "bsds"), "-o", tmp_path / "run").err
    assert "training on 4 stills; holding out 2 stills" in printed
    assert curve(tmp_path / "run", "validation/ods")[66] > 0.8
    assert models.load(tmp_path / "run/weights.safetensors").preprocessing.size is None
    succeeds(*train, write_set(tmp_path / "drawn", True), "-o", tmp_path / "same")
    assert weights(tmp_path / "run") == weights(tmp_path / "same")


def test_a_run_from_before_edges_resumes_on_squares(tmp_path, stills):
    given = {"model": "pidinet-tiny-l", "size": 32, "scales": 1, "precision": "fp32"}
    models.train(stills, tmp_path / "run", edges=False, epochs=1, **given)
    state = checkpoint(tmp_path / "run")
    for added in ("edges", "agreement", "turn", "zoom", "side_loss", "teacher", "backbone"):
        del state["settings"][added]
    torch.save(state | {"version": 1}, tmp_path / "run/checkpoint.pt")
    trained = models.load(models.train(stills, tmp_path / "run", epochs=2, **given))
    assert trained.preprocessing.size == 32 and checkpoint(tmp_path / "run")["step"] == 2


def test_the_papers_recipe_has_its_rates():
    recipe = replace(recipe_for("pidinet-small"), epochs=20)
    rates = [recipe.rate_at(epoch, 20) for epoch in (9, 10, 15, 16)]
    assert rates == pytest.approx([5e-3, 5e-4, 5e-4, 5e-5])


def test_mistakes_get_one_line(tmp_path, stills, fails):
    data = write_set(tmp_path / "bsds")
    train = ("train", "-q", "-o", tmp_path / "run", "--data")
    with pytest.raises(ValueError, match="only with --edges"), pytest.warns(models.Notice):
        models.train(data, tmp_path / "run", model="sdnet")
    assert "a video network" in fails(*train, data, "--model", "stdnet", "--edges")
    assert "values of masks" in fails(*train, data, *QUICK, "--object-values", 1)
    assert "sdnet has no side maps" in fails(*train, stills, "--side-loss", 1)
    for index in range(4):
        write_boundaries(data / f"groundTruth/train/{index}.mat", [np.zeros((65, 85))])
    assert "0.mat is 85x65, but its photo is 170x130" in fails(*train, data, *QUICK)
