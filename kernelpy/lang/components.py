"""How a vector can change and still be a tuple, which NumPy takes as an index, and a launch as a grid.

Outside kernels, the tuple holds a `Box` for each item. A vector that a kernel makes has none, since there a change
makes another vector: see `aliases.py`.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any


class Box:
    __slots__ = ("held",)

    def __init__(self, held: Any) -> None:
        self.held = held

    # C code reads a tuple's items directly, and so meets the box.

    def __index__(self) -> int:
        return operator.index(self.held)

    def __float__(self) -> float:
        return float(self.held)

    def __int__(self) -> int:
        return int(self.held)

    def __str__(self) -> str:
        return str(self.held)

    def __repr__(self) -> str:
        return repr(self.held)


def unboxed(item: Any) -> Any:
    return item.held if type(item) is Box else item


def boxes_in(value: object) -> Iterator[Box]:
    if isinstance(value, tuple):
        for item in tuple.__iter__(value):
            if type(item) is Box:
                yield item
            yield from boxes_in(unboxed(item))


def frozen(value: Any) -> Any:
    """`value`, with copies of its vectors that cannot change."""
    has_boxes = isinstance(value, tuple) and any(boxes_in(value))
    return tuple.__new__(type(value), map(frozen, value)) if has_boxes else value
