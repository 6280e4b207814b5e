"""Finds a read and a separate store of one element that two threads are certain to make, as in `x[0] = x[0] + 1`.

The proof is an example: the first thread of the grid, and one a few steps along an axis. Their positions go into the
indices and into the conditions on the way to the store. What is left depends on the launch: whether the grid has the
second thread, and any condition on the arguments, such as `i < n`. Needs a simplified program without scopes.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass, replace

from kernelpy.analysis.effects import exited_regions, read_only_arrays
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder, fold
from kernelpy.ir.nodes import (
    Block,
    Buffer,
    Const,
    For,
    Id,
    If,
    Instr,
    Loop,
    Param,
    Position,
    Program,
    Space,
    Value,
    const,
    is_const,
)

_MAX_DEPTH = 32  # of an expression
_ATOMICS = {op.combine: op for op in ops.ATOMICS}
_SYMBOLS = {ops.ADD: "+", ops.SUB: "-", ops.MUL: "*", ops.DIV: "/", ops.FLOORDIV: "//", ops.MOD: "%", ops.POW: "**"}
_SYMBOLS |= {ops.AND: "&", ops.OR: "|", ops.XOR: "^", ops.SHL: "<<", ops.SHR: ">>"}

Condition = tuple[Value, bool]  # a bool, and the value that it must have


@dataclass(frozen=True)
class LostUpdate:
    load: Instr
    store: Instr
    axis: int
    distance: int  # between the two threads
    conditions: tuple[Condition, ...]  # these depend only on the arguments

    def happens(self, grid: tuple[int, ...], argument: Callable[[Param], Const]) -> bool:
        launch = _Evaluation(lambda value: argument(value) if isinstance(value, Param) else None, {})
        return grid[self.axis] > self.distance and all(
            (value := launch.of(condition)) is not None and is_const(value, holds)
            for condition, holds in self.conditions
        )

    def error(self, grid: tuple[int, ...]) -> CompileError:
        name = self.store.buffer.name
        first, second = (
            [distance * (axis == self.axis) for axis in range(len(grid))] for distance in (0, self.distance)
        )
        threads = " and ".join(str(tuple(at) if len(at) > 1 else at[0]) for at in (first, second))
        return CompileError(
            f"threads {threads} both read this element of {name} and then store it, so an update would be lost",
            f"{self._hint(name)}, or give each thread an element of its own.",
            self.store.where,
        )

    def _hint(self, name: str) -> str:
        value = _without_cast(self.store.args[-1])
        is_direct = isinstance(value, Instr) and self.load in map(_without_cast, value.args)
        op = value.op if isinstance(value, Instr) and is_direct else None
        ways = [f"kp.{_ATOMICS[op]}({name}, index, value)"] if op and op in _ATOMICS else []
        ways += [f"{name}[index] {_SYMBOLS[op]}= value"] if op in _SYMBOLS else []
        ways = ways or ["kp.atomic_add, kp.atomic_min, kp.atomic_max", "a loop on kp.atomic_cas"]
        return f"Update it in one step with {' or '.join(ways)}"


def _without_cast(value: Value) -> Value:
    return value.args[0] if isinstance(value, Instr) and value.op is ops.CAST else value


def find_lost_updates(program: Program) -> list[LostUpdate]:
    found: dict[Hashable, LostUpdate] = {}
    constant_arrays = read_only_arrays(program)
    for load, store, conditions, loops in _reads_then_stores(program.body, {}, (), ()):
        for axis, distance in _second_threads(program, store):
            made: dict[Hashable, Value] = {}
            pair = [_thread(axis, steps, loops, made, constant_arrays) for steps in (0, distance)]
            first, second = ([thread.of(index) for index in store.indices] for thread in pair)
            if first != second or None in first:
                continue
            left = [(thread.of(condition), holds) for thread in pair for condition, holds in conditions]
            known = [(value, holds) for value, holds in left if value is not None]
            if len(known) == len(left) and not any(is_const(value, not holds) for value, holds in known):
                remaining = tuple(each for each in known if not isinstance(each[0], Const))
                found.setdefault((axis, distance, remaining), LostUpdate(load, store, axis, distance, remaining))
    return list(found.values())


def _reads_then_stores(
    block: Block, loads: dict[Hashable, Instr], conditions: tuple[Condition, ...], loops: tuple[For, ...]
) -> Iterator[tuple[Instr, Instr, tuple[Condition, ...], tuple[For, ...]]]:
    """Each pair, with the conditions under which a thread gets to it in the first iteration of the loops around it."""
    loads = dict(loads)
    for statement in block:
        if isinstance(statement, Instr):
            if statement.op in (ops.LOAD, ops.STORE) and statement.buffer.space is not Space.LOCAL:
                element = statement.buffer, statement.indices
                if statement.op is ops.LOAD:
                    loads[element] = statement
                elif element in loads and not statement.shape:
                    yield loads[element], statement, conditions, loops
        elif isinstance(statement, If):
            for holds, side in ((True, statement.then), (False, statement.otherwise)):
                yield from _reads_then_stores(side, loads, (*conditions, (statement.condition, holds)), loops)
            if exited_regions(statement):
                return
        elif isinstance(statement, For):
            b, start, stop, step = Builder(), statement.start, statement.stop, statement.step
            rises, falls = ([b.emit(ops.LT, *pair[::way]) for pair in ((start, stop), (0, step))] for way in (1, -1))
            runs = b.emit(ops.OR, b.all_of(rises), b.all_of(falls))
            yield from _reads_then_stores(statement.body, loads, (*conditions, (runs, True)), (*loops, statement))
        elif isinstance(statement, Loop):
            yield from _reads_then_stores(statement.body, loads, conditions, loops)


def _second_threads(program: Program, store: Instr) -> Iterator[tuple[int, int]]:
    """The threads to try, as (axis, distance): the next, one a workgroup on, and one a period on for `i % 4`."""
    remainders = (index for index in store.indices if isinstance(index, Instr) and index.op in (ops.MOD, ops.AND))
    periods = [x.args[1].value + (x.op is ops.AND) for x in remainders if isinstance(x.args[1], Const)]
    for axis, size in enumerate(program.workgroup or (1,) * len(program.grid)):
        for distance in sorted({1, size, *periods}):
            if 0 < distance <= program.size_limit and (store.buffer.space is Space.GLOBAL or distance < size):
                yield axis, distance


def _thread(
    axis: int, steps: int, loops: tuple[For, ...], made: dict[Hashable, Value], constant_arrays: set[Buffer]
) -> _Evaluation:
    starts = {loop.index: loop.start for loop in loops}

    def leaf(value: Value) -> Value | None:
        if isinstance(value, Position):
            group, local = divmod(steps * (value.axis == axis), value.group_size)
            return const(value.dtype, local if value.id is Id.LOCAL else group)
        return value if isinstance(value, Param) else thread.of(starts[value]) if value in starts else None

    thread = _Evaluation(leaf, made, constant_arrays)
    return thread


class _Evaluation:
    """Folds an expression whose leaves are replaced. Equal results are one object, and None is unknown."""

    def __init__(
        self,
        leaf: Callable[[Value], Value | None],
        made: dict[Hashable, Value],
        constant_arrays: Container[object] = (),
    ) -> None:
        self._leaf, self._made, self._constant_arrays = leaf, made, constant_arrays
        self._results: dict[Value, Value | None] = {}

    def of(self, value: Value, depth: int = _MAX_DEPTH) -> Value | None:
        if not isinstance(value, Instr):
            return value if isinstance(value, Const) else self._leaf(value)
        if value not in self._results:
            self._results[value] = self._instr(value, depth - 1) if depth else None
        return self._results[value]

    def _instr(self, instr: Instr, depth: int) -> Value | None:
        if instr.op.evaluate is None and not (instr.op is ops.LOAD and instr.target in self._constant_arrays):
            return None
        args = tuple(value for arg in instr.args if (value := self.of(arg, depth)) is not None)
        if len(args) < len(instr.args):
            return None
        key = instr.op, instr.dtype.name, instr.target, args
        return fold(instr.op, args, instr.dtype) or self._made.setdefault(key, replace(instr, args=args))
