"""Temporary folders for files that are written and then renamed. The next writer clears those of a killed process.

A writer holds a lock beside its folder, which the system releases however the process ends. Both lie in a hidden
folder, so that finding them never lists a large one.
"""

from __future__ import annotations

import itertools
import os
import platform
import re
import shutil
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform == "win32":  # where a file cannot be removed while it is open, which is lock enough
    _MODE = 0o777  # a file would keep the permissions of a private folder after it has left
else:
    import fcntl

    _MODE = 0o700

_HOST = f"{zlib.crc32(os.fsencode(platform.node())):08x}"
_LOCK_NAME = re.compile(r"\.kernelpy-([0-9a-f]{8})-[0-9a-f]{16}\.lock")
_ATTEMPTS = 100
_OTHER_HOSTS_SECONDS = 24 * 3600  # a network file system may not show us their locks


@contextmanager
def staging(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty folder within `folder`, which is removed afterwards with all that it holds."""
    home = Path(folder, f".kernelpy-staging-{_user()}")
    try:
        for attempt in itertools.count(1):
            with suppress(FileExistsError):
                home.mkdir(_MODE)
            try:
                parent = home if _is_own_folder(home) else home.parent
                _clear(parent)
                lock = parent / f".kernelpy-{_HOST}-{os.urandom(8).hex()}.lock"
                descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            except OSError:  # systems differ in the error for a hidden folder that another writer has just removed
                if attempt >= _ATTEMPTS:
                    raise
                continue
            try:
                if sys.platform != "win32":
                    with suppress(OSError):  # where there are no locks, nothing is ever taken for abandoned
                        fcntl.flock(descriptor, fcntl.LOCK_EX)
                if lock.exists():  # or another writer cleared it before it was locked
                    lock.with_suffix("").mkdir(_MODE)
                    yield lock.with_suffix("")
                    return
            finally:
                os.close(descriptor)
                _remove(lock)
    finally:
        with suppress(OSError):
            home.rmdir()


def clear_abandoned(folder: str | os.PathLike[str]) -> None:
    """Removes what killed writers left in `folder`."""
    with suppress(OSError), staging(folder):
        pass


def _user() -> int:
    if sys.platform == "win32":
        return 0  # as the owner of every file is given there
    return os.geteuid()


def _is_own_folder(path: Path) -> bool:
    """In a folder that users share, another could have put something under this name."""
    status = path.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == _user()


def _clear(parent: Path) -> None:
    with suppress(OSError):
        for name in os.listdir(parent):
            if match := _LOCK_NAME.fullmatch(name):
                with suppress(OSError):  # it is locked, or has gone
                    if match[1] == _HOST or (parent / name).lstat().st_mtime < time.time() - _OTHER_HOSTS_SECONDS:
                        _remove_unless_locked(parent / name)


def _remove_unless_locked(lock: Path) -> None:
    if sys.platform == "win32":
        lock.unlink()
        _remove(lock)
    else:
        descriptor = os.open(lock, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(lock)
        finally:
            os.close(descriptor)


def _remove(lock: Path) -> None:
    """The lock goes last, since the folder is found by it."""
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    if not os.path.lexists(lock.with_suffix("")):
        with suppress(OSError):
            lock.unlink()
