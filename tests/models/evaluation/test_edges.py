import csv
import json

import numpy as np
import pytest
from pdconv.models.evaluation import edge_files
from pdconv.models.media.boundaries import read_boundaries
from scipy import ndimage

from pdconv import models

from ...support.commands import pixels, save
from ...support.edges import write_boundaries


def line(row, level=255):
    """100 pixels, in a photo where pixels match if they are up to 1.5 apart."""
    levels = np.zeros((120, 160), np.uint8)
    levels[row, 30:130] = level
    return levels


def thin_scores(maps, boundaries):
    return models.score_edges(maps, boundaries, thresholds=9, suppression=False)


@pytest.fixture
def folders(tmp_path):
    for name in ("a", "more/b"):
        save(tmp_path / f"maps/{name}.png", line(40))
        write_boundaries(tmp_path / f"truth/{name}.mat", [line(40), line(80)])
    return tmp_path / "maps", tmp_path / "truth"


def test_the_official_figures_of_the_benchmarks_sample(data, succeeds, monkeypatch):
    folders = (data / "bsds-bench/maps", data / "bsds-bench/groundTruth")
    flags = ("--edges", "--thresholds", 5, "--no-suppression", "--json")
    scores = json.loads(succeeds("evaluate", *folders, *flags).out)
    assert scores == pytest.approx({"ods": 0.7046, "ois": 0.7087, "images": 5}, abs=0.0005)
    maps, truths = (sorted(folder.iterdir()) for folder in folders)
    in_memory = models.score_edges(
        (pixels(path) / 255 for path in maps),
        map(read_boundaries, truths),
        thresholds=5,
        suppression=False,
    )
    assert in_memory | {"images": 5} == scores
    monkeypatch.setattr(edge_files, "WORK_PER_PROCESS", 12)
    assert json.loads(succeeds("evaluate", *folders, *flags).out) == scores


@pytest.mark.parametrize(
    ("levels", "people", "expected"),
    [
        (line(41), [line(40)], 1),
        (line(42), [line(40)], 0),
        (line(39) + line(41), [line(40)], 2 / 3),  # A marked pixel matches only once.
        (line(40) + line(80), [line(40), line(80)], 1),  # Anyone's pixel is right.
        (line(40), [line(40), line(80)], 2 / 3),  # Everyone's pixels are to be found.
        (line(40, 0), [line(40)], 0),
        (line(40), [line(40, 0)], 0),
    ],
)
def test_what_counts_as_a_match(levels, people, expected):
    scores = thin_scores([levels], [np.array(people) > 0])
    assert scores == pytest.approx({"ods": expected, "ois": expected})


def test_ods_has_one_threshold_and_ois_one_for_each_photo():
    maps = [line(40, 250) + line(80, 150), line(40, 100) + line(80, 50)]
    assert thin_scores(maps, [line(40) > 0] * 2) == pytest.approx({"ods": 0.8, "ois": 1})


def test_suppression_finds_the_crest_of_a_lopsided_edge():
    slope = sum(line(40 + offset, 250 - 12 * offset) for offset in range(12))
    scores = [
        models.score_edges([slope], [line(41) > 0], thresholds=1, suppression=suppression)["ods"]
        for suppression in (False, True)
    ]
    assert scores[0] < 0.2 and scores[1] > 0.9


@pytest.mark.parametrize("shape", [(1, 1), (1, 20), (30, 30)])
def test_a_flat_map_of_any_size_has_scores(shape):
    scores = models.score_edges([np.full(shape, 0.5)], [np.zeros(shape, bool)])
    assert scores == {"ods": 0, "ois": 0}


def test_mistakes_in_memory():
    truth = [line(40) > 0]
    for maps, boundaries, cause in [
        ([line(40) - 3.0], truth, "logits"),
        ([line(40).T], truth, "does not fit"),
        ([], [], "no maps"),
    ]:
        with pytest.raises(ValueError, match=cause):
            models.score_edges(maps, boundaries)


def test_the_scores_the_table_and_the_plot(tmp_path, folders, succeeds):
    reports = ("--per-image", tmp_path / "a.csv", "--plot", tmp_path / "a.svg")
    printed = succeeds("evaluate", *folders, "--edges", "--no-suppression", *reports)
    assert printed.out.split() == ["ods", "0.6667", "ois", "0.6667", "images", "2"]
    rows = list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))
    assert rows[0] == ["image", "f", "precision", "recall", "threshold"]
    assert rows[2] == ["more/b", str(2 / 3), "1.0", "0.5", "0.99"]
    assert "Recall" in (tmp_path / "a.svg").read_text()


def test_a_picture_is_one_persons_lines_however_wide(tmp_path):
    save(tmp_path / "maps/a.png", line(40))
    wide = ndimage.grey_dilation(line(40), (3, 3))
    for drawing in (line(40, 1), 255 - wide, ndimage.gaussian_filter(wide, 0.7)):
        save(tmp_path / "truth/a.png", drawing)
        assert models.evaluate(tmp_path / "maps", tmp_path / "truth", edges=True)["ods"] > 0.97


def test_flags_that_do_not_fit_are_refused(folders, fails):
    with pytest.warns(models.Notice), pytest.raises(ValueError, match="give --edges"):
        models.evaluate(*folders)
    for flags in (("--metrics", "mae"), ("--object-values", 1), ("--ignore-values", 0)):
        assert "do not go with --edges" in fails("evaluate", *folders, "--edges", *flags)
    for flags in (("--thresholds", 9), ("--no-suppression",)):
        assert "need --edges" in fails("evaluate", *folders, *flags)
    for count in (0, 256):
        assert "from 1 to 255" in fails("evaluate", *folders, "--edges", "--thresholds", count)


def test_sets_that_cannot_be_scored_are_refused(folders, fails):
    command = ("evaluate", *folders, "--edges", "-q")
    for levels, cause in [
        (line(40, 0), "black all over"),
        (line(40, 1), "black all over"),
        (255 - line(40), "invert them"),
    ]:
        for path in folders[0].rglob("*.png"):
            save(path, levels)
        assert cause in fails(*command)
    for path in folders[1].rglob("*.mat"):
        write_boundaries(path, [line(40, 0)])
    assert "no label has a boundary" in fails(*command)
    (folders[0] / "a.png").unlink()
    assert "1 of 2 labels have no prediction" in fails(*command)


def test_every_faulty_file_is_named_before_any_is_scored(folders, monkeypatch):
    maps, truth = folders
    save(maps / "a.png", line(40).repeat(2, 0).repeat(2, 1))
    assert models.evaluate(*folders, edges=True, resize=True)["ods"] > 0.6
    for name in "cde":
        save(maps / f"{name}.png", line(40))
    (truth / "c.mat").touch()
    save(truth / "d.png", line(40) + line(slice(60, 65), 51))
    save(truth / "e.png", line(slice(40, 90)))
    monkeypatch.delattr(edge_files, "count_matches")
    with pytest.raises(ExceptionGroup, match="4 of 5") as raised:
        models.evaluate(*folders, edges=True)
    for cause in ("a.png is 320x240", "c.mat: damaged", "d.png: .* faint", "e.png: .* filled"):
        assert raised.group_contains(ValueError, match=cause)
