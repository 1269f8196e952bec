"""The weights that come with the package."""

import pytest

from pdconv import models

from ..support.commands import distance, launch, pixels


def test_the_shipped_weights_keep_their_score_with_no_flags(data, tmp_path):
    result = launch("predict", data / "ecssd-100/images", "-o", tmp_path)
    assert result.returncode == 0, result.stderr
    scores = models.evaluate(tmp_path, data / "ecssd-100/masks")
    assert scores["images"] == 100
    found = [scores[name] for name in ("s_measure", "max_f", "mae")]
    assert found == pytest.approx([0.8942, 0.8935, 0.0570], abs=0.002)

    by_name = models.Predictor(models.create("sdnet", weights="duts"))
    photo = pixels(data / "ecssd-100/images/0003.jpg")
    assert distance(by_name(photo), pixels(tmp_path / "0003.png")) < 0.1


def test_stdnet_keeps_its_score_on_videos(data, tmp_path, succeeds):
    clips = data / "davis-clips"
    succeeds("predict", clips / "JPEGImages/480p", "-o", tmp_path, "--model", "stdnet")
    scores = models.evaluate(tmp_path, clips / "Annotations/480p")
    found = [scores[name] for name in ("images", "s_measure", "max_f", "mae")]
    assert found == pytest.approx([22, 0.9462, 0.9441, 0.0163], abs=0.002)


def test_pidinet_keeps_its_score_on_edges(data, tmp_path, succeeds):
    bench = data / "bsds-bench"
    succeeds("predict", bench / "images", "-o", tmp_path, "--model", "pidinet-small")
    scores = models.evaluate(tmp_path, bench / "groundTruth", edges=True, thresholds=9)
    assert scores == pytest.approx({"images": 5, "ods": 0.8276, "ois": 0.8358}, abs=0.005)
