"""Atomic file replacement that keeps permissions and cleans up after killed processes.

A save writes ``.<id>.partial`` beside its target, and renames it when it is complete. Meanwhile it
holds ``.<id>.partial.lock``, which the operating system releases if the process dies. The lock is
a separate file because Windows cannot rename an open file.
"""

import os
import re
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

TEMPORARY_NAME_PATTERN = re.compile(r"(\.[0-9a-f]{32}\.partial)(\.lock)?")

_open_owner_only = partial(os.open, mode=0o600)


@contextmanager
def open_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` only when the block ends without an exception.

    Missing directories are created, and the files that killed saves left in the directory are
    removed. Of concurrent saves to one path, the last to finish wins.

    A new file follows the umask. A replacement is private while it is written, and then takes the
    mode, group and owner of the old file, where permitted. Access control lists are not copied.
    """
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_files(target.parent)
    try:
        with _reserve_temporary_path(target.parent) as temporary_path:
            opener = _open_owner_only if target.exists() else None
            with open(temporary_path, "xb", opener=opener) as file:
                yield file
                file.flush()
                _copy_permissions(target, file.fileno())
                os.fsync(file.fileno())
            temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def _reserve_temporary_path(directory: Path) -> Iterator[Path]:
    """Yield an unused path that other saves will not remove, and remove it afterwards."""
    while True:
        temporary_path = directory / f".{uuid.uuid4().hex}.partial"
        lock_path = Path(f"{temporary_path}.lock")
        try:
            with open(lock_path, "xb", opener=_open_owner_only) as lock:
                if sys.platform != "win32":
                    # On a file system without locks, the cleanup cannot lock either.
                    with suppress(OSError):
                        fcntl.flock(lock, fcntl.LOCK_EX)
                # Another save may have removed the file before it was locked.
                if lock_path.exists():
                    yield temporary_path
                    return
        finally:
            for path in (temporary_path, lock_path):
                with suppress(OSError):
                    path.unlink()


def _remove_abandoned_files(directory: Path) -> None:
    """Remove the temporary files whose lock is released or missing."""
    for path in directory.glob(".*.partial*"):
        if match := TEMPORARY_NAME_PATTERN.fullmatch(path.name):
            with suppress(OSError):
                with suppress(FileNotFoundError):
                    _remove_lock_file(directory / f"{match[1]}.lock")
                (directory / match[1]).unlink()


def _remove_lock_file(path: Path) -> None:
    """Remove a lock file, or raise `OSError` if a running save holds it."""
    if sys.platform == "win32":
        path.unlink()  # Windows refuses to remove an open file.
    else:
        with path.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()


def _copy_permissions(source: Path, descriptor: int) -> None:
    """Give an open file the group, owner and mode of `source`, if it exists and where permitted."""
    if sys.platform != "win32":
        with suppress(OSError):
            status = source.stat()
            with suppress(OSError):
                os.fchown(descriptor, -1, status.st_gid)
                os.fchown(descriptor, status.st_uid, -1)
            mode = stat.S_IMODE(status.st_mode)
            if os.fstat(descriptor).st_gid != status.st_gid:
                # A different group gets no access that other users lacked.
                mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
            os.fchmod(descriptor, mode)
