"""Finds how a loop that assigns a row may overwrite an element before it has read it.

It compares the loads and the stores of one iteration, with each index as a sum of multiples of other values.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, Const, For, If, Instr, Value, const
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import blocks, walk
from kernelpy.ir.types import is_python_int
from kernelpy.lang.history import memory_of
from kernelpy.lang.tracer import current
from kernelpy.lang.views.shapes import Offsets

Sum = dict[Hashable, int]  # the factor of each term; the constant is under `_ONE`
Branches = tuple[tuple[Value, bool], ...]

_ONE = "one"
_MAX_DEPTH = 10  # of the arithmetic that is compared


class Hazard(NamedTuple):
    """A load that may meet the store of another iteration. The values in it are the same for all iterations."""

    branches: Branches  # it can only if these conditions have these values
    pairs: tuple[tuple[Value, Value], ...]  # and if each pair is equal
    lead: int | tuple[tuple[Value, int], ...] | None  # has the sign of the store's iteration minus the load's


def hazards(iteration: Block, offsets: Offsets) -> list[Hazard]:
    accesses, sums = list(_accesses(iteration, ())), _Sums(iteration, offsets)
    found = (
        sums.hazard(load, store, (*branches, *more))
        for store, branches in accesses
        if store.op.effect is not Effect.LOAD
        for load, more in accesses
        if load.op is ops.LOAD and memory_of(load.buffer) == memory_of(store.buffer)
    )
    return list(dict.fromkeys(filter(None, found)))


def _accesses(block: Block, around: Branches) -> Iterator[tuple[Instr, Branches]]:
    for statement in block:
        if isinstance(statement, Instr) and isinstance(statement.target, Buffer):
            yield statement, around
        for side, inner in enumerate(blocks(statement)):
            yield from _accesses(
                inner, (*around, (statement.condition, not side)) if isinstance(statement, If) else around
            )


class _Sums:
    def __init__(self, iteration: Block, offsets: Offsets) -> None:
        self.offsets = offsets
        self.inner = {*offsets, *(x.index if isinstance(x, For) else x for x in walk(iteration))}
        self.terms: dict[Hashable, Value] = {}  # a value for each key

    def hazard(self, load: Instr, store: Instr, branches: Branches) -> Hazard | None:
        pairs, moving = [], []
        for read, written in zip(load.indices, store.indices, strict=True):
            gap = _added(self.sum(read), self.sum(written), -1)
            if not (self.is_fixed(self.sum(read)) and self.is_fixed(self.sum(written))):
                moving.append((self.sum(written), gap))
            elif gap.keys() == {_ONE}:
                return None
            elif gap and self.inner.isdisjoint((read, written)):
                pairs.append((read, written))
        branches = tuple(dict.fromkeys(each for each in branches if each[0] not in self.inner))
        if not any(gap for _, gap in moving) or any((test, not side) in branches for test, side in branches):
            return None
        return Hazard(branches, tuple(pairs), self.lead(moving))

    def lead(self, moving: list[tuple[Sum, Sum]]) -> int | tuple[tuple[Value, int], ...] | None:
        """From the index of the store along each axis, and how far that of the load is from it."""
        if not all(self.is_fixed(gap) for _, gap in moving):
            return None
        for offset in self.offsets:
            step, gap = next(((written[offset], gap) for written, gap in moving if offset in written), (0, {}))
            if not step:
                return None
            if gap.keys() == {_ONE}:
                return 1 if step * gap[_ONE] > 0 else -1
            if gap:
                terms = tuple((self.terms[key], factor if step > 0 else -factor) for key, factor in gap.items())
                return terms if len(self.offsets) == 1 else None
        return None

    def is_fixed(self, terms: Sum) -> bool:
        return all(self.terms[key] not in self.inner for key in terms)

    def sum(self, value: Value, depth: int = _MAX_DEPTH) -> Sum:
        if isinstance(value, Const):
            self.terms[_ONE] = const(value.dtype, 1)
            return _added({}, {_ONE: 1}, value.value)
        if depth and isinstance(value, Instr) and value.args and all(map(_cannot_wrap, (value, *value.args))):
            first, last = value.args[0], value.args[-1]
            if value.op is ops.CAST:
                return self.sum(first, depth)
            if value.op in (ops.ADD, ops.SUB) and is_python_int(value.dtype):
                return _added(self.sum(first, depth - 1), self.sum(last, depth - 1), 1 if value.op is ops.ADD else -1)
            if value.op is ops.MUL and isinstance(last, Const) and is_python_int(value.dtype):
                return _added({}, self.sum(first, depth - 1), last.value)
        key = self.key(value, _MAX_DEPTH)
        if key not in self.terms or self.terms[key] in self.inner:
            self.terms[key] = value
        return {key: 1}

    def key(self, value: Value, depth: int) -> Hashable:
        """Equal for the same arithmetic on the same values."""
        if not (depth and isinstance(value, Instr) and value.op.evaluate):
            return value
        return value.op, value.dtype, *(self.key(arg, depth - 1) for arg in value.args)


def _cannot_wrap(value: Value) -> bool:
    """Whether it has the type of an index, or of the arithmetic on the bounds of a slice."""
    return value.dtype is current().default_int or is_python_int(value.dtype)


def _added(a: Sum, b: Sum, factor: int) -> Sum:
    total = Counter(a)
    total.update({key: factor * n for key, n in b.items()})
    return {key: n for key, n in total.items() if n}
