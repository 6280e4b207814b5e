"""`x[key]`, to read and to assign."""

from __future__ import annotations

import operator
from typing import Any

from tensor._core.tensor import Tensor
from tensor._core.views import assign, windowed
from tensor._ops.creation import full


def get_item(x: Tensor, key: Any) -> Tensor:
    items = _spelled_out(key if isinstance(key, tuple) else (key,), x.shape)
    return windowed(x, lambda window: window.indexed(items))


def set_item(x: Tensor, key: Any, value: Any) -> None:
    assign(get_item(x, key), value if isinstance(value, Tensor) else full((), value, dtype=x.dtype, device=x.device))


def _spelled_out(items: tuple[Any, ...], shape: tuple[int, ...]) -> list[Any]:
    """With a slice for each axis that the key leaves out."""
    key = [item if item is None or item is ... or isinstance(item, slice) else operator.index(item) for item in items]
    missing = len(shape) - len(key) + key.count(None) + key.count(...)
    if missing < 0 or key.count(...) > 1:
        raise IndexError(f"{items} is not an index for a tensor of shape {shape}")
    at = key.index(...) if ... in key else len(key)
    return [*key[:at], *[slice(None)] * missing, *key[at + 1 :]]
