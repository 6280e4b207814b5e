"""If a launch that waited for its kernel fails, the ones after it are dropped. Their results must never be read."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import Any

from tensor._core.recording import Token
from tensor._core.values import Value


def abandon_results(unwritten: Mapping[Any, bool]) -> None:
    """Takes each storage, and whether it is known to be new. An older tensor that missed an update stays usable.

    It searches the heap, since to list every value as it is made would slow each op.
    """
    token = Token()
    token.is_abandoned = True
    for value in gc.get_objects():
        if type(value) is Value and (array := getattr(value, "array", None)) is not None:
            is_new = unwritten.get(array._storage)
            if is_new or (is_new is not None and not value.memory.was_written):
                value.memory.recording = token
