import os
import pickle
from functools import partial

import numpy as np
from pdconv.models.training.cache import Cache, read_all
from pdconv.models.training.datasets import Pair
from pdconv.models.training.examples import read_outlined, read_square

from ...support.commands import save, scene


def write_shots(folder):
    scenes = {name: scene(name, 40 + name, 56 - name) for name in range(3)}
    return [
        (Pair(save(folder / f"{name}.jpg", photo), save(folder / f"{name}.png", mask)),)
        for name, (photo, mask) in scenes.items()
    ]


def test_it_holds_the_same_bytes_and_follows_edits(tmp_path):
    shots = write_shots(tmp_path)
    for _ in range(2):
        for kind, read in {"squares": partial(read_square, 24), "own": read_outlined}.items():
            cache = Cache(tmp_path / "cache", kind, shots)
            cache.fill(read_all("", read, cache.pairs, False))
            assert all(np.array_equal(cache(pair), read(pair)) for (pair,) in shots)
        os.utime(save(tmp_path / "0.png", scene(9)[1]), (1, 1))


def test_it_is_filled_once_and_reaches_a_worker_without_its_content(tmp_path):
    shots = write_shots(tmp_path)
    for value in (1.5, 2.5):
        cache = Cache(tmp_path, "ones", shots, np.float16).fill([np.full((99, 99), value)] * 3)
        assert (cache(shots[2][0]) == 1.5).all()
    sent = pickle.dumps(cache)
    assert len(sent) < 99 * 99 and (pickle.loads(sent)(shots[1][0]) == 1.5).all()
