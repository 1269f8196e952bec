import json

import pytest

from ...support.commands import distance, pixels


@pytest.mark.parametrize(
    ("name", "checkpoint", "published"),
    [
        ("sdnet", "sdnet_from_scratch", (0.9122, 0.9208, 0.0475)),
        ("sdnet-a", "sdneta_from_pretrained", (0.9249, 0.9448, 0.0368)),
    ],
)
def test_the_authors_scores_on_ecssd(data, tmp_path, succeeds, name, checkpoint, published):
    network = ("--model", name, "--weights", data / "checkpoints" / f"{checkpoint}.pth")
    succeeds("predict", data / "ecssd-100/images", "-o", tmp_path, *network)
    scores = json.loads(succeeds("evaluate", tmp_path, data / "ecssd-100/masks", "--json").out)
    assert scores["images"] == 100
    measured = [scores[key] for key in ("s_measure", "max_f", "mae")]
    assert measured == pytest.approx(published, abs=0.002)


def test_pidinet_gives_the_authors_edge_maps(data, tmp_path, succeeds):
    network = ("--model", "pidinet", "--weights", data / "checkpoints/table5_pidinet.pth")
    succeeds("predict", data / "bsds/images/100007.jpg", "-o", tmp_path, *network)
    published = pixels(data / "bsds/pidinet-maps/100007.png")
    assert distance(pixels(tmp_path / "100007.png"), published) < 4
