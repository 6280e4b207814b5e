"""Appends statements to a block, folding instructions whose operands are constant."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np

from kernelpy.errors import Location
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Buffer, Cell, Const, For, If, Instr, Shape, Statement, Subject, Value, const
from kernelpy.ir.ops import Op, Rule
from kernelpy.ir.types import DType, bool_, void

Operand = Value | int | float
S = TypeVar("S", bound=Statement)


def evaluate(op: Op, operands: Sequence[Any], dtype: DType) -> np.ndarray[Any, Any]:
    """The result of a pure op on NumPy scalars or arrays."""
    assert op.evaluate is not None
    arrays = [np.asarray(operand) for operand in operands]
    with np.errstate(all="ignore"):
        return np.asarray(op.evaluate(*arrays, dtype.dtype) if op.rule is Rule.CONVERT else op.evaluate(*arrays))


def fold(op: Op, args: Sequence[Value], dtype: DType) -> Const | None:
    scalars = []
    for arg in args:
        if type(arg) is not Const:
            return None
        scalars.append(arg.scalar)
    if op.evaluate is None or (dtype.is_float and not op.exact):
        return None
    return const(dtype, evaluate(op, scalars, dtype)[()])


class Builder:
    def __init__(self) -> None:
        self.block: Block = []
        self.where: Location | None = None
        self.fast = False

    def add(self, statement: S) -> S:
        statement.where = self.where
        self.block.append(statement)
        return statement

    def emit(self, op: Op, *operands: Operand, dtype: DType | None = None, target: Subject | None = None) -> Value:
        """Appends an instruction. An operand that is a Python number takes the type of the last typed operand."""
        typed = dtype or void
        for x in operands:
            if isinstance(x, Value):
                typed = x.dtype
        args = tuple([x if isinstance(x, Value) else const(typed, x) for x in operands])
        if dtype is None:
            if op.rule is Rule.READ:
                assert isinstance(target, Cell | Buffer)
                dtype = target.dtype
            else:
                dtype = void if op.rule is Rule.VOID else bool_ if op.rule is Rule.TEST else typed
        return self.instruction(op, args, dtype, target)

    def instruction(self, op: Op, args: tuple[Value, ...], dtype: DType, target: Subject | None = None) -> Value:
        return fold(op, args, dtype) or self.add(Instr(dtype, op, args, target, None, self.fast))

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.instruction(ops.CAST, (value,), dtype)

    def declare(self, name: str, initial: Value, shape: Shape = ()) -> Cell:
        cell = Cell(initial.dtype, name, shape)
        self.emit(ops.DECLARE, initial, target=cell)
        return cell

    def read(self, cell: Cell) -> Value:
        return self.emit(ops.READ, target=cell)

    def write(self, cell: Cell, value: Operand) -> None:
        self.emit(ops.WRITE, value if isinstance(value, Value) else const(cell.dtype, value), target=cell)

    def all_of(self, conditions: Sequence[Value]) -> Value:
        result: Value = conditions[0] if conditions else const(bool_, True)
        for condition in conditions[1:]:
            result = self.emit(ops.AND, result, condition)
        return result

    @contextmanager
    def fast_math(self, is_allowed: bool) -> Iterator[None]:
        outer, self.fast = self.fast, is_allowed
        try:
            yield
        finally:
            self.fast = outer

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        try:
            yield
        finally:
            self.block = outer

    @contextmanager
    def when(self, condition: Value) -> Iterator[If]:
        branch = self.add(If(condition))
        with self.inside(branch.then):
            yield branch

    def provided(self, conditions: Sequence[Value]) -> AbstractContextManager[object]:
        """A branch on them all, if there are any."""
        return self.when(self.all_of(conditions)) if conditions else nullcontext()

    @contextmanager
    def counting(self, count: Value, name: str) -> Iterator[For]:
        """A loop over `range(count)`."""
        dtype = count.dtype
        loop = self.add(For(Value(dtype, name=name), const(dtype, 0), count, const(dtype, 1)))
        with self.inside(loop.body):
            yield loop
