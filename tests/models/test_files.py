import errno

import pytest
from pdconv.models.files import UNFINISHED, atomic_path, remove_unfinished


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_text("old")
    return tmp_path / "file"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "Disk full")])
def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(path, error):
    with pytest.raises(type(error)) as raised, atomic_path(path) as temporary:
        temporary.write_text("half")
        raise error
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == "old"
    assert not isinstance(error, OSError) or raised.value.filename == str(path)


def test_a_replaced_file_keeps_its_permissions_and_its_links(path):
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    with atomic_path(link) as temporary:
        temporary.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777, link.is_symlink()) == (
        "new",
        0o600,
        True,
    )


def test_leftovers_go_but_not_a_living_writers_file_or_a_users(path):
    (path.parent / f"{UNFINISHED}0.png").write_text("half")
    theirs = path.parent / f".{'0' * 32}.png"
    theirs.write_text("a cache")
    with atomic_path(path) as temporary:
        temporary.write_text("new")
        remove_unfinished(path.parent)
    assert set(path.parent.iterdir()) == {path, theirs} and path.read_text() == "new"
