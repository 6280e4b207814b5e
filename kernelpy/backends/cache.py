"""The disk cache of compiled code.

An entry is named by the hash of its generated source and toolchain, so it cannot be stale. A cache
that is damaged, full or read-only only costs time.
"""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress

import platformdirs

_CHECKSUM_BYTES = 32


def directory() -> str:
    return os.environ.get("KERNELPY_CACHE_DIR") or platformdirs.user_cache_dir("kernelpy", appauthor=False)


def cached(toolchain: str, source: str, build: Callable[[], bytes]) -> bytes:
    """What `build` makes of `source`, from disk if it has been built before."""
    key = hashlib.sha256(f"{toolchain}\0{source}".encode()).digest()
    path = os.path.join(directory(), key.hex())
    with suppress(OSError), open(path, "rb") as file:
        checksum, binary = file.read(_CHECKSUM_BYTES), file.read()
        if checksum == _checksum(key, binary):
            return binary
    binary = build()
    _store(path, _checksum(key, binary) + binary)
    return binary


def _checksum(key: bytes, binary: bytes) -> bytes:
    return hashlib.sha256(key + binary).digest()


def _store(path: str, contents: bytes) -> None:
    partial = f"{path}.{os.getpid()}.{threading.get_ident()}.partial"
    try:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(contents)
        os.replace(partial, path)
    except OSError:
        with suppress(OSError):
            os.remove(partial)
