"""The lock that lets one thread at a time compile, or open a device."""

from __future__ import annotations

import os
import threading

_lock = threading.RLock()

if hasattr(os, "register_at_fork"):  # a child must not inherit half of a compilation
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def exclusively() -> threading.RLock:
    return _lock
