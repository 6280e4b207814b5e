"""Assigns to the components of vectors and matrices, as `aliases.py` describes."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from kernelpy.errors import CompileError
from kernelpy.ir.nodes import Const
from kernelpy.lang import aliases
from kernelpy.lang.aliases import Origins
from kernelpy.lang.arrays import checked_index
from kernelpy.lang.frames import Frame, Stale
from kernelpy.lang.guards import constant_key
from kernelpy.lang.scalars import Scalar, describe, typed
from kernelpy.lang.source import root_name
from kernelpy.lang.structs import like
from kernelpy.lang.vectors import Compound, of_shape


@dataclass
class Components:
    """Those of a vector or a matrix that the target of an assignment names."""

    target: ast.expr
    owner: Compound
    index: tuple[Any, ...]

    def read(self, item: Callable[[Any, Any], Any]) -> Any:
        *row, last = self.index
        if not isinstance(last, list):
            return item(self.owner, self.index if row else last)
        vector = item(self.owner, *row) if row else self.owner
        return of_shape(len(last))._of([vector[at] for at in last])

    def assign(self, frame: Frame, value: Any) -> None:
        old, index, name = self.owner, self.index, root_name(self.target)
        picks = old._picks([*map(self._checked, index, old.shape), *index[old.ndim :]])
        new = aliases.same_object(old._assigned(picks, value), [old])
        changed = old._origins  # `m[r] = v` leaves the old row as it was
        if old.ndim == 2 and (len(index) == 2 or isinstance(index[0], slice) or old._is_ndarray):
            changed = aliases.origins(*(old[at] for at, _, _ in picks[0].places))
        if min(changed) < frame.first_origin or (name is not None and name not in frame.variables):
            raise CompileError(
                f"{frame.source.name}() cannot change {describe(old)} that it did not make",
                f"Change a copy, as in {name or 'v'} = {name or 'v'}.copy(). A helper can return that.",
            )
        if name is None or not any(part is old for part in aliases.within(frame.variables[name])):
            raise CompileError(
                f"cannot assign to a part of {ast.unparse(getattr(self.target, 'value', self.target))}",
                "It is a temporary, or is chosen at run time. Index the variable itself, as in m[:, c] = v.",
            )
        frame.changes.append(changed)
        stale = Stale(
            f"may share {describe(old)} with {name}, which line {self.target.lineno} changes",
            "Give each a copy of its own, as in w = v.copy().",
        )
        for key, held in frame.variables.items():
            if changed & aliases.origins(held):
                is_exact = key == name and not changed & aliases.origins(_replaced(held, old, None))
                frame.variables[key] = _replaced(held, old, new) if is_exact else stale

    def _checked(self, index: Any, length: int) -> Any:
        if not isinstance(index, Scalar):
            return index
        if isinstance(index.value, Const):
            return index.value.value
        limit = typed(length)
        return Scalar(checked_index(index, limit, f"{describe(self.owner)} of length {{}}", (limit,)))


def _replaced(value: Any, old: Compound, new: Compound | None) -> Any:
    if value is old:
        return new
    if isinstance(value, Compound) or not any(part is old for part in aliases.within(value)):
        return value
    return like(value, [_replaced(item, old, new) for item in value]) if isinstance(value, tuple) else value


def contents(value: Any) -> Hashable:
    """Equal for what holds the same numbers."""
    if isinstance(value, Scalar):
        return (value.dtype, repr(value.value.value)) if isinstance(value.value, Const) else id(value.value)
    return tuple(map(contents, value)) if isinstance(value, tuple) else constant_key(value)


def changed_since(frame: Frame, count: int) -> Origins:
    """What the frame has changed, after its first `count` changes."""
    return frozenset().union(*frame.changes[count:])
