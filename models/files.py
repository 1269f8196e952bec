"""Paths, and writing files so that a crash never leaves half of one."""

import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

StrPath = str | os.PathLike[str]
UNFINISHED = ".pdconv-part-"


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
    temporary = target.with_name(f"{UNFINISHED}{uuid.uuid4().hex}{Path(path).suffix}")
    try:
        with temporary.open("xb") as held:
            _claim(held)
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


def remove_unfinished(folder: Path) -> None:
    """Removes what killed writers left in `folder`, but not what living ones are writing."""
    for leftover in folder.glob(f"{UNFINISHED}*"):
        with suppress(OSError):
            with leftover.open("r+b") as file:
                # A writer makes its file an instant before it claims it, and only then fills it.
                is_new = not file.read(1) and time.time() - leftover.stat().st_mtime < 1
                is_abandoned = not is_new and _claim(file)
            if is_abandoned:
                leftover.unlink()


def _claim(file: BinaryIO) -> bool:
    """Takes a lock that ends with its holder. Windows needs none: an open file stays there."""
    if sys.platform != "win32":
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
