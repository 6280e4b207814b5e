"""One thread: a tracer that runs what the front end has emitted, and keeps each result while its value lives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np

from kernelpy.backends.reports import Site
from kernelpy.errors import Location
from kernelpy.ir import ops
from kernelpy.ir.builder import evaluate
from kernelpy.ir.complex import ComplexBuffer
from kernelpy.ir.nodes import (
    Block,
    Break,
    Breakable,
    Buffer,
    Cell,
    Const,
    For,
    Id,
    If,
    Instr,
    Loop,
    Message,
    Param,
    Position,
    Program,
    Space,
    Value,
)
from kernelpy.ir.numerics import Array
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.tiles import Access
from kernelpy.ir.types import DType, i64, is_python_int, u64
from kernelpy.lang.budget import Budget
from kernelpy.lang.guards import Guards
from kernelpy.lang.history import History
from kernelpy.lang.tracer import Tracer
from kernelpy.runtime.python.arithmetic import Both, Data, compute, converted, data_of, in_each_precision
from kernelpy.runtime.python.joins import Joins
from kernelpy.runtime.python.tiles import window
from kernelpy.runtime.python.workgroups import Workgroup

# These outlive a launch, so that a debugger can show the variables of a thread that has failed.
results: WeakKeyDictionary[Value | Cell, Data] = WeakKeyDictionary()
memories: WeakKeyDictionary[Buffer, Array] = WeakKeyDictionary()


@dataclass
class Launch:
    """What its threads have in common."""

    program: Program
    default_int: DType
    default_float: DType
    joins: Joins
    where: Location  # of the kernel, for what is typed into a debugger
    range_of: Callable[[Param, int], tuple[int, int] | None]
    before_write: Callable[[], None]


class Thread(Tracer):
    def __init__(self, launch: Launch, workgroup: Workgroup, number: int, positions: dict[Id, Sequence[int]]) -> None:
        super().__init__(replace(launch.program, body=[]), launch.default_int, launch.default_float, History({}))
        self.launch, self.workgroup, self.number, self.positions = launch, workgroup, number, positions
        self.pending, self.range_of, self.between = self.block, launch.range_of, cast(Any, WeakKeyDictionary())
        self.is_translating, self.where = False, launch.where
        self.stores = 0
        self.entered: dict[int, list[Any]] = {}  # for each frame, the statements that it is in
        # One hook leaves these for the next.
        self.tested = self.compared = self.joins = self.models = self.in_python = cast(Any, None)
        self.allocations: Counter[object] = Counter()

    @contextmanager
    def translating(self, where: Location, call: Callable[..., Any], copied: Mapping[Hashable, str]) -> Iterator[None]:
        """Each operation starts afresh, so that a long loop meets no limit of the compiler's."""
        outer = vars(self).copy()
        state = {"is_translating": True, "where": where, "call": call}
        state |= {"budget": Budget(), "guards": Guards(), "history": History({**copied})}
        vars(self).update(state)
        try:
            yield
        except BaseException:
            self.pending.clear()
            raise
        finally:
            vars(self).update({name: outer[name] for name in state if name in outer})

    def catch_up(self) -> None:
        self.workgroup.check_cancelled()
        statements, self.pending[:] = self.pending[:], []
        with np.errstate(all="ignore"):
            self._block(statements)

    def data(self, value: Value) -> Data:
        if type(value) is Const:
            return data_of(value)
        if type(value) is Position:
            return np.asarray(self.positions[value.id][value.axis], value.dtype.dtype)
        return results[value]

    def array(self, value: Value) -> Array:
        """A Python float is given as f32."""
        return data.narrow if type(data := self.data(value)) is Both else data  # type: ignore[return-value]

    def _block(self, block: Block) -> Breakable | None:
        """Returns the region that a break is leaving."""
        for statement in block:
            if isinstance(statement, Instr):
                self._instr(statement)
            elif isinstance(statement, Break):
                return statement.target
            elif isinstance(statement, If):
                if left := self._block(statement.then if self.array(statement.condition) else statement.otherwise):
                    return left
            elif (left := self._region(statement)) and left is not statement:
                return left
        return None

    def _region(self, region: Breakable) -> Breakable | None:
        if isinstance(region, For):
            start, stop, step = (int(self.array(bound)) for bound in (region.start, region.stop, region.step))
            for index in range(start, stop, step) if step else ():
                results[region.index] = converted(np.asarray(index, object), region.index.dtype)
                if left := self._block(region.body):
                    return left
            return None
        while not (left := self._block(region.body)) and isinstance(region, Loop):
            self.workgroup.check_cancelled()
        return left

    def _instr(self, instr: Instr) -> None:
        effect = instr.op.effect
        if effect is Effect.NONE:
            try:
                results[instr] = compute(instr, [*map(self.data, instr.args)])
            except (OverflowError, ZeroDivisionError, ValueError) as error:  # from Python's integers
                raise Site(self.program.name, Message(str(error), type(error)), (), instr.where).error(()) from None
        elif instr.op is ops.READ:
            results[instr] = results[instr.cell]
        elif effect is Effect.CELL:
            results[instr.cell] = spread(self.data(instr.args[0]), instr.cell.shape)
        elif effect is Effect.REPORT:
            self._report(instr)
        elif effect is Effect.COLLECTIVE:
            self._collective(instr)
        else:
            self._access(instr)

    def _report(self, instr: Instr) -> None:
        values = np.broadcast_arrays(*map(self.array, instr.args))
        if instr.op is ops.REPORT:
            return Site.of(self.program.name, instr).print([_scalar(value) for value in values])
        holds = values[0]
        if instr.op is ops.CHECK_RANGE:
            holds = np.asarray((int(values[1].flat[0]) <= holds) & (holds <= int(values[2].flat[0])), bool)
        if not holds.all():
            shown = values[:1] if instr.op is ops.CHECK_RANGE else values[1:]
            raise Site.of(self.program.name, instr).error([_scalar(x[~holds][:1]) for x in shown])
        return None

    def _collective(self, instr: Instr) -> None:
        def result(dtype: DType, *operands: Array) -> Array:
            if not is_python_int(dtype):
                return self.workgroup.meet(self.number, instr, operands)
            narrowed = [converted(x, i64) if x.dtype == object else x for x in operands]
            return np.asarray(self.workgroup.meet(self.number, instr, narrowed)).astype(object)

        results[instr] = in_each_precision(result, instr.dtype, [*map(self.data, instr.args)])

    def _access(self, instr: Instr) -> None:
        op, memory = instr.op, memory_of(instr.buffer)
        if op.effect is not Effect.LOAD:
            self.stores += 1
            if instr.buffer.space is Space.GLOBAL:
                self.launch.before_write()
        if op.rule is Rule.TILE:
            access = Access.of(instr.args)
            is_inside, index = window(access, {arg: self.array(arg) for arg in instr.args})
            tile = np.broadcast_to(self.array(access.value), access.shape)
            if op is ops.TILE_LOAD:
                results[instr] = loaded = tile.copy()
                loaded[is_inside] = memory[index]
            else:
                memory[index] = tile[is_inside] if op is ops.TILE_STORE else memory[index] + tile[is_inside]
            return
        arrays = [np.broadcast_to(x, instr.shape) if instr.shape else x for x in map(self.array, instr.args)]
        index, operands = tuple(arrays[: memory.ndim]), arrays[memory.ndim :]
        if op is ops.LOAD:
            results[instr] = np.array(memory[index], instr.dtype.dtype)
        elif op is ops.UPDATE and instr.shape:
            self._update_in_turn(instr, memory, index)
        elif op.effect is Effect.STORE:
            memory[index] = operands[-1]
        else:
            results[instr] = seen = np.empty(instr.shape, instr.dtype.dtype)
            for at in np.ndindex(instr.shape):
                element = tuple(each[at] for each in index)
                seen[at] = memory[element]
                memory[element] = _after_atomic(instr, seen[at], *(each[at] for each in operands))

    def _update_in_turn(self, update: Instr, memory: Array, index: tuple[Array, ...]) -> None:
        """A tile of indices may pick an element twice, and then the second update starts from the first's result."""
        old, new = update.args[-2:]

        def recompute(value: Value) -> bool:
            """Returns whether it depends on the old value."""
            is_pure = isinstance(value, Instr) and value.op.effect is Effect.NONE
            if is_pure and isinstance(value, Instr) and any([*map(recompute, value.args)]):
                self._instr(value)
                return True
            return value is old

        address = np.ravel_multi_index(index, memory.shape)
        left = np.arange(address.size)
        while left.size:
            now = left[np.unique(address.flat[left], return_index=True)[1]]
            results[old] = np.array(memory[index], old.dtype.dtype)
            recompute(new)
            memory[tuple(each.flat[now] for each in index)] = np.broadcast_to(self.array(new), address.shape).flat[now]
            left = np.setdiff1d(left, now)


def real_buffer(buffer: Buffer) -> Buffer:
    """Each view of a complex array has a buffer of its own, which leads to this one."""
    return buffer.parts if isinstance(buffer, ComplexBuffer) else buffer


def memory_of(buffer: Buffer) -> Array:
    if (memory := memories.get(key := real_buffer(buffer))) is None:
        shape: list[Any] = [length.value if isinstance(length, Const) else results[length] for length in buffer.shape]
        memory = memories[key] = np.zeros(shape, buffer.dtype.dtype)
    return memory


def spread(data: Data, shape: tuple[int, ...]) -> Data:
    if not shape:
        return data
    return Both(*(np.broadcast_to(x, shape) for x in data)) if type(data) is Both else np.broadcast_to(data, shape)


def _after_atomic(instr: Instr, old: Any, *operands: Any) -> Any:
    if instr.op is ops.ATOMIC_CAS:
        return operands[1] if old.tobytes() == operands[0].tobytes() else old
    return operands[0] if instr.op.combine is None else evaluate(instr.op.combine, (old, *operands), instr.dtype)


def _scalar(x: Array) -> Any:
    number = x.flat[0]
    return (u64 if number > i64.max else i64)(number) if x.dtype == object else number
