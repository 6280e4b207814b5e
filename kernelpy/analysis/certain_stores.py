"""Works out which elements a launch is certain to store, by evaluating the indices for every thread.

A store counts if it is outside any loop, and its indices and the conditions around it are integer arithmetic on the
thread's position and the scalar arguments. Any other is left out. Needs a program without scopes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelpy.ir import ops
from kernelpy.ir.builder import evaluate
from kernelpy.ir.nodes import Block, Buffer, Const, Id, If, Instr, Param, Position, Program, Value

_THREADS_AT_ONCE = 1 << 16
_MAX_DEPTH = 64  # of an expression

Index = tuple[NDArray[Any], ...]  # of some elements, with an array for each axis
_Conditions = tuple[tuple[Value, bool], ...]  # bools, each with the value that it must have


def certain_stores(
    program: Program, array: Buffer, grid: tuple[int, ...], argument: Callable[[Param], NDArray[Any]]
) -> Iterator[Index]:
    """The elements of `array` that a launch stores if it passes its checks, in batches."""
    count = math.prod(grid)
    for store, conditions in _stores(program.body, array, ()):
        for first in range(0, count, _THREADS_AT_ONCE):
            numbers = np.arange(first, min(first + _THREADS_AT_ONCE, count))
            threads, happens = _Threads(np.unravel_index(numbers, grid), argument), np.ones(len(numbers), bool)
            try:
                index = [np.broadcast_to(threads.of(each), happens.shape) for each in store.indices]
                for condition, holds in conditions:
                    happens &= threads.of(condition) == holds
            except _UnknownError:
                break
            for each, length in zip(index, array.shape, strict=True):
                happens &= (each >= 0) & (each < threads.of(length))
            if happens.any():
                yield tuple(each[happens] for each in index)


def _stores(block: Block, array: Buffer, conditions: _Conditions) -> Iterator[tuple[Instr, _Conditions]]:
    for statement in block:
        if isinstance(statement, If):
            for holds, side in ((True, statement.then), (False, statement.otherwise)):
                yield from _stores(side, array, (*conditions, (statement.condition, holds)))
        elif isinstance(statement, Instr) and statement.op is ops.STORE and statement.target is array:
            yield statement, conditions


class _UnknownError(Exception):
    pass


class _Threads:
    def __init__(self, position: Sequence[NDArray[Any]], argument: Callable[[Param], NDArray[Any]]) -> None:
        self._position, self._argument = position, argument
        self._values: dict[Value, NDArray[Any]] = {}

    def of(self, value: Value, depth: int = _MAX_DEPTH) -> NDArray[Any]:
        """An item for each thread, or one for them all."""
        if value.shape or value.dtype.is_float or not depth:  # a device may round a float another way
            raise _UnknownError
        if value not in self._values:
            self._values[value] = np.atleast_1d(self._evaluate(value, depth - 1)).astype(value.dtype.dtype, copy=False)
        return self._values[value]

    def _evaluate(self, value: Value, depth: int) -> Any:
        if isinstance(value, Const):
            return value.scalar
        if isinstance(value, Param):
            return self._argument(value)
        if isinstance(value, Position):
            own = self._position[value.axis]
            return own % value.group_size if value.id is Id.LOCAL else own // value.group_size
        if not isinstance(value, Instr) or value.op.evaluate is None:
            raise _UnknownError
        return evaluate(value.op, [self.of(arg, depth) for arg in value.args], value.dtype)
