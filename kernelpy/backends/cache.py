"""The disk cache of compiled code.

An entry is named by the hash of its generated source and toolchain, so it cannot be stale. A cache
that is damaged, full, read-only or open to other users only costs time.

Processes share it without locks. Each store lengthens a *tally* file by a byte for each block that
it takes, so the folder is listed only when the tally says that it is full.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import platformdirs

from kernelpy.staging import clear_abandoned, staging

_DEFAULT_MEGABYTES = 512
_KEPT_BY_EVICTION = 0.75
_BLOCK_BYTES = 4096
_CHECKSUM_BYTES = 32
_TALLY = "kernelpy.tally"
_OUR_NAMES = re.compile(r"[0-9a-f]{64}\.kernelpy")
# Neither follow a link nor wait on a pipe that stands in a file's place.
_PLAIN_FILE = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class Entry(NamedTuple):
    last_used: float
    nbytes: int  # in whole blocks
    path: str


def directory() -> str:
    return os.environ.get("KERNELPY_CACHE_DIR") or platformdirs.user_cache_dir("kernelpy", appauthor=False)


def capacity() -> int:
    """The most bytes that the cache may take."""
    text = os.environ.get("KERNELPY_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not text.strip().isdecimal():
        raise ValueError(f"KERNELPY_CACHE_MB is {text!r}, but must be a whole number; 0 turns the cache off")
    return int(text) << 20


def objection() -> str | None:
    """Why the folder is not used, if someone else could put code in it."""
    with suppress(OSError):
        if not _is_private(os.stat(directory())):
            return "it belongs to another user, or others can write to it; use chmod go-w, or set KERNELPY_CACHE_DIR"
    return None


def cached(toolchain: str, source: str, build: Callable[[], bytes]) -> bytes:
    """What `build` makes of `source`, from disk if it has been built before."""
    if not capacity():
        return build()
    if reason := objection():
        warnings.warn(f"kernelpy does not cache kernels in {directory()}: {reason}", RuntimeWarning, stacklevel=1)
        return build()
    key, path = _key_and_path(toolchain, source)
    contents = _load(path)
    checksum, binary = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, binary):
        binary = build()
        _store(path, _checksum(key, binary) + binary)
    return binary


def seems_cached(toolchain: str, source: str) -> bool:
    return bool(capacity()) and os.path.exists(_key_and_path(toolchain, source)[1])


def _key_and_path(toolchain: str, source: str) -> tuple[bytes, str]:
    key = hashlib.sha256(f"{toolchain}\0{source}".encode()).digest()
    return key, os.path.join(directory(), f"{key.hex()}.kernelpy")


def entries() -> list[Entry]:
    """Our own files, least recently used first. The folder may hold others."""
    found = []
    with suppress(OSError), os.scandir(directory()) as listing:
        for file in listing:
            with suppress(OSError):  # another process has removed it
                if _OUR_NAMES.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    status = file.stat()
                    if _is_owned(status):
                        found.append(Entry(status.st_mtime, _in_whole_blocks(status.st_size), file.path))
    return sorted(found)


def clear() -> None:
    for path in [*(entry.path for entry in entries()), os.path.join(directory(), _TALLY)]:
        _remove(path)
    clear_abandoned(directory())


def _is_owned(status: os.stat_result) -> bool:
    return os.name != "posix" or status.st_uid == os.geteuid()


def _is_private(status: os.stat_result) -> bool:
    """Windows has no such modes, and keeps a user's cache folder private by itself."""
    return os.name != "posix" or (_is_owned(status) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | _PLAIN_FILE, 0o600)


def _checksum(key: bytes, binary: bytes) -> bytes:
    return hashlib.sha256(key + binary).digest()


def _in_whole_blocks(nbytes: int) -> int:
    return nbytes + -nbytes % _BLOCK_BYTES


def _load(path: str) -> bytes:
    """The file is judged once it is open, since it may date from a time when the folder was not private."""
    contents = b""
    with suppress(OSError), open(path, "rb", opener=_open_private) as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and _is_private(status):
            contents = file.read()
            os.utime(path)
    return contents


def _store(path: str, contents: bytes) -> None:
    if (nbytes := _in_whole_blocks(len(contents))) > capacity():
        return
    with suppress(OSError):
        os.makedirs(directory(), mode=0o700, exist_ok=True)
        _make_room(nbytes)
        with staging(directory()) as folder:
            with open(folder / "entry", "xb", opener=_open_private) as file:
                file.write(contents)
            os.replace(folder / "entry", path)


def _make_room(nbytes: int) -> None:
    with open(os.path.join(directory(), _TALLY), "ab", buffering=0, opener=_open_private) as tally:
        used = os.fstat(tally.fileno()).st_size * _BLOCK_BYTES
        if not used or used + nbytes > capacity():
            tally.truncate(0)  # before the listing, so that a store by another process is counted twice and not never
            nbytes += _evict(keep=int(_KEPT_BY_EVICTION * capacity()) - nbytes)
        tally.write(bytes(nbytes // _BLOCK_BYTES))


def _evict(keep: int) -> int:
    """Removes the least recently used entries down to `keep` bytes. Returns the bytes left."""
    found = entries()
    left = sum(entry.nbytes for entry in found)
    for entry in found:
        if left > keep:
            _remove(entry.path)
            left -= entry.nbytes
    return left


def _remove(path: str) -> None:
    with suppress(OSError):
        os.remove(path)
