"""Keeps caches, which are plain dicts for speed, from growing without limit."""

from collections.abc import Hashable
from typing import Any


def insert_bounded(cache: dict[Any, Any], key: Hashable, value: object, limit: int) -> None:
    """Adds an entry, and drops the oldest if there are too many."""
    cache[key] = value
    if len(cache) > limit:
        del cache[next(iter(cache))]
