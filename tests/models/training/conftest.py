import pytest

from ...support.commands import write_pairs


@pytest.fixture
def stills(tmp_path):
    write_pairs(tmp_path / "data/images", tmp_path / "data/masks", range(10))
    return tmp_path / "data"
