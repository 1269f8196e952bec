import csv
import json
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pdconv.models.evaluation import metrics
from pdconv.models.evaluation.metrics import measure
from pdconv.models.evaluation.scores import SCORES, measures_for, scores
from pdconv.models.media.masks import Mask

from pdconv import models

from ...support.commands import contents, launch, pixels, save, scene

MASK = scene()[1]


def all_scores(prediction, mask):
    return scores(measure(prediction, Mask(mask, None), measures_for(SCORES)), SCORES)


def test_the_installed_command_gives_the_published_values(data):
    result = launch("evaluate", data / "metrics/preds", data / "metrics/masks", "--json")
    published = {
        "s_measure": 0.902976,
        "max_f": 0.588678,
        "mean_f": 0.577051,
        "adaptive_f": 0.581675,
        "weighted_f": 0.557981,
        "max_e": 0.966954,
        "mean_e": 0.956626,
        "mae": 0.037056,
        "images": 3,
    }
    assert json.loads(result.stdout) == pytest.approx(published, abs=1e-6)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=6)), st.integers(0, 9))
@example(np.array([[False, False], [True, True]]), 0)
@example(np.array([[False, True], [False, True]]), 0)
@example(np.ones((1, 1), bool), 0)
@example(np.zeros((3, 3), bool), 0)
def test_every_mask_has_finite_scores(truth, seed):
    prediction = np.random.default_rng(seed).integers(0, 256, truth.shape, np.uint8)
    for name, score in all_scores(prediction, truth * np.uint8(255)).items():
        # By its definition, the E-measure of N pixels reaches N / (N - 1).
        assert 0 <= score <= (2 if name.endswith("_e") else 1 + 1e-9), name


def test_a_perfect_map_of_an_object_in_the_last_row_scores_one():
    mask = np.zeros((8, 8), np.uint8)
    mask[-1, 2:5] = 255
    assert all_scores(mask, mask)["s_measure"] == pytest.approx(1)


@pytest.mark.parametrize("level", [1, 2, 38, 128])
def test_a_dim_mask_is_not_empty(tmp_path, succeeds, level):
    save(tmp_path / "maps/a.png", MASK)
    save(tmp_path / "masks/a.png", MASK // 255 * level)
    lines = succeeds("evaluate", tmp_path / "maps", tmp_path / "masks").out.splitlines()
    table = dict(line.split() for line in lines)
    assert (table["mae"], table["max_f"], table["images"]) == ("0.0000", "1.0000", "1")


@pytest.mark.parametrize(
    ("map_name", "mask_name"),
    [
        ("{}/{}", "{}/{}"),
        ("{}/Imgs/{}", "{}/GT_object_level/{}"),
        ("{}/{}", "{}/GT_object_level/{}"),
    ],
)
def test_videos_are_averaged_first(tmp_path, map_name, mask_name):
    for video, frame in [("long", 1), ("long", 2), ("long", 3), ("short", 1)]:
        prediction = MASK if video == "long" else 255 - MASK
        save(tmp_path / "maps" / f"{map_name.format(video, frame)}.png", prediction)
        save(tmp_path / "masks" / f"{mask_name.format(video, frame)}.png", MASK)
        if "GT" in mask_name:
            save(tmp_path / f"masks/{video}/Imgs/{frame}.png", scene()[0])
    result = models.evaluate(tmp_path / "maps", tmp_path / "masks")
    assert (result["mae"], result["images"]) == (0.5, 4)


@pytest.fixture
def folders(tmp_path):
    for seed, name in enumerate(("=1+1", "b", "c")):
        save(tmp_path / f"maps/{name}.png", scene(seed)[1])
        save(tmp_path / f"masks/{name}.png", MASK)
    return tmp_path / "maps", tmp_path / "masks"


def test_the_table_and_the_plot(tmp_path, folders, succeeds):
    table, plot = tmp_path / "new/scores.csv", tmp_path / "new/curve.png"
    printed = succeeds("evaluate", *folders, "--json", "--per-image", table, "--plot", plot)
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["image"] for row in rows] == ["'=1+1", "b", "c"]
    errors = [float(row["mae"]) for row in rows]
    assert errors[0] == 0 < errors[1]
    assert np.mean(errors) == pytest.approx(json.loads(printed.out)["mae"])
    red, _, blue = np.moveaxis(pixels(plot)[..., :3].astype(int), -1, 0)
    assert (blue - red > 100).sum() > 200  # The curve's colour.


def test_masks_without_a_prediction_are_listed(folders, fails):
    for name in "bc":
        (folders[0] / f"{name}.png").unlink()
    line = fails("evaluate", *folders)
    assert "2 of 3 masks have no prediction" in line and line.endswith(": b, c")


def test_damaged_and_misshapen_maps_are_named_and_nothing_is_scored(folders):
    save(folders[0] / "b.png", MASK.repeat(2, 0).repeat(2, 1))
    assert models.evaluate(*folders, resize=True)["images"] == 3
    (folders[0] / "c.png").write_bytes(b"")
    with pytest.raises(ExceptionGroup) as raised:
        models.evaluate(*folders)
    misshapen, damaged = map(str, raised.value.exceptions)
    assert "b.png is 112x80, but its mask is 56x40" in misshapen and "c.png" in damaged
    # A traceback would hold on to each failed image's pixels.
    assert not any(fault.__traceback__ or fault.__context__ for fault in raised.value.exceptions)


def test_reports_never_replace_an_input(tmp_path, folders, fails):
    before = contents(tmp_path)
    assert "would overwrite" in fails("evaluate", *folders, "--plot", folders[1] / "b.png")
    assert "must end in .csv" in fails("evaluate", *folders, "--per-image", folders[0] / "b.png")
    assert "No such file" in fails("evaluate", folders[0], tmp_path / "gone")
    assert contents(tmp_path) == before


def test_only_the_metrics_asked_for_are_computed(tmp_path, folders, succeeds, fails, monkeypatch):
    everything = models.evaluate(*folders)
    for name in SCORES:
        assert models.evaluate(*folders, metrics=name) == {name: everything[name], "images": 3}
    for slow in ("WeightedFmeasure", "Emeasure"):
        monkeypatch.setattr(metrics.sod, slow, Mock(side_effect=AssertionError))
    reports = ("--per-image", tmp_path / "a.csv", "--plot", tmp_path / "a.svg")
    printed = succeeds("evaluate", *folders, "--metrics", "mae", "s_measure", *reports)
    assert printed.out.split()[::2] == ["mae", "s_measure", "images"]
    assert (tmp_path / "a.csv").read_text().startswith('"image","mae","s_measure"\n')
    assert "invalid choice" in fails("evaluate", *folders, "--metrics", "dice")


def test_ignored_pixels_count_for_nothing(tmp_path, succeeds, fails):
    labels = MASK // 255
    labels[-6:] = 255
    save(tmp_path / "masks/a.png", labels)
    save(tmp_path / "masks/void.png", labels | 255)
    results = []
    for level in (0, 255):
        for name in ("a", "void"):
            save(tmp_path / f"maps/{name}.png", np.where(labels == 255, level, MASK // 2))
        folders = (tmp_path / "maps", tmp_path / "masks")
        printed = succeeds("evaluate", *folders, "--ignore-values", 255, "--json")
        results.append(json.loads(printed.out))
    assert results[0] == results[1] and "left out 1 mask" in printed.err
    assert [results[0][key] for key in ("mae", "max_f", "s_measure", "images")] == pytest.approx(
        [0, 1, 1, 1]
    )
    assert "--ignore-values" in fails("evaluate", *folders, "-q")


def test_a_set_without_an_object_is_an_error_and_a_lone_frame_is_scored(folders, fails):
    for mask in folders[1].iterdir():
        save(mask, 0 * MASK)
    assert "no mask has an object" in fails("evaluate", *folders, "-q")
    for name in "bc":
        (folders[1] / f"{name}.png").unlink()
    with pytest.warns(models.Notice, match="has no object"):
        assert models.evaluate(*folders)["images"] == 1


@pytest.mark.parametrize("form", [255, 4095, 65535, "cut-out"])
def test_every_form_of_map_scores_the_same(folders, form):
    ramp = np.arange(56, dtype=np.uint8) * 2
    maps = {"=1+1": MASK // 2 + ramp, "b": 0 * MASK + 200, "c": MASK}
    for name, levels in maps.items():
        save(folders[0] / f"{name}.png", levels)
    expected = models.evaluate(*folders)
    for name, levels in maps.items():
        if form == "cut-out":
            save(folders[0] / f"{name}.png", np.dstack([scene(4)[0], levels]))
        else:
            save(folders[0] / f"{name}.png", np.rint(levels * (form / 255)).astype(np.uint16))
    assert models.evaluate(*folders) == expected


def test_our_maps_never_stand_in_for_the_masks(tmp_path, tiny_weights):
    save(tmp_path / "a.jpg", scene(3)[0])
    save(tmp_path / "masks/a.bmp", MASK)
    folders = (tmp_path / "maps", tmp_path / "masks")
    models.predict(tmp_path / "a.jpg", folders[0], weights=tiny_weights)
    expected = models.evaluate(*folders)
    models.predict(tmp_path / "a.jpg", folders[1], weights=tiny_weights)
    with pytest.warns(models.Notice, match="skipped 1 file: 1 .png from pdconv predict"):
        assert models.evaluate(*folders) == expected
    with pytest.warns(models.Notice, match="in the right order"):
        models.evaluate(folders[0], folders[0])


def test_splits_are_not_pooled(tmp_path, fails):
    for name in ("maps/train", "maps/test", "masks/train", "masks/test"):
        save(tmp_path / name / "a.png", MASK)
    assert "several splits (test, train)" in fails(
        "evaluate", tmp_path / "maps", tmp_path / "masks"
    )


def test_maps_that_are_all_blank_get_a_warning(folders):
    for path in folders[0].iterdir():
        save(path, 0 * MASK)
    with pytest.warns(models.Notice, match="every map is black"):
        models.evaluate(*folders, metrics="mae")
