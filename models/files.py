"""Paths, and writing files so that a crash never leaves half of one."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


def as_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(p) for p in paths]


@contextmanager
def atomic_path(path: StrPath, *, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary path to write, which replaces `path` if the block ends without error.

    It lies in the same folder and has the same suffix, for writers that choose a format by it.
    Unless `durable`, a new file is not forced to the disk, and a power cut may damage it.
    """
    # Through a symbolic link, the file is replaced and the link kept.
    target = Path(path).resolve() if os.path.islink(path) else Path(path).absolute()
    replaces = target.exists()
    if replaces and not target.is_file():
        raise OSError(f"cannot write {path}: it exists and is not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    temporary = target.with_name(f".{uuid.uuid4().hex}{Path(path).suffix}")
    try:
        yield temporary
        if durable or replaces:
            with temporary.open("r+b", buffering=0) as written:
                os.fsync(written.fileno())
        if replaces:  # A private file stays private.
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except BaseException as error:
        temporary.unlink(missing_ok=True)
        # A full disk names no file, and the temporary name would mean nothing to the user.
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise


def remove_unfinished(path: Path) -> None:
    """Removes what killed writers of `path` left beside it. The caller holds the folder's lock."""
    for leftover in path.parent.glob(f".{'[0-9a-f]' * 32}{path.suffix}"):
        leftover.unlink()
