"""The results of loops, which a forward launch may save so that its backward pass need not run those loops for them.

    for ...: total += ...
    saved_total[thread] = total

The forward kernel gains that store. The backward pass starts from the same program, in which the store marks the read
that it may replace with a load. The loop is then dead code.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields
from itertools import groupby
from typing import NamedTuple

from kernelpy.errors import Location
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Block, Buffer, Cell, For, Id, Instr, Loop, Program, Shape, Statement, Value
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import all_blocks, blocks, instructions, walk
from kernelpy.ir.types import DType, bool_
from kernelpy.passes.vjp.memory import linear_id
from kernelpy.passes.vjp.replay import Replay
from kernelpy.passes.vjp.saving import load_whole, store_whole
from kernelpy.passes.vjp.tiles.accesses import written_value


class Result(NamedTuple):
    """A variable after a statement that has a loop and is in none. It is known by its position in `list_results`."""

    where: Location | None
    name: str
    dtype: DType
    shape: Shape


class SavedArray(Buffer):
    """The target of a store that is only a mark."""

    __slots__ = ()

    @staticmethod
    def of(array: Buffer) -> SavedArray:
        return SavedArray(*(getattr(array, field.name) for field in fields(array)))


def list_results(program: Program) -> tuple[Result, ...]:
    return tuple(Result(after.where, cell.name, cell.dtype, cell.shape) for after, cell in _results(program.body))


def _results(block: Block) -> Iterator[tuple[Statement, Cell]]:
    for statement in block:
        if any(isinstance(inner, For | Loop) for inner in walk([statement])):
            for inner in () if isinstance(statement, For | Loop) else blocks(statement):
                yield from _results(inner)
            inside = list(instructions([statement]))
            declared = {instr.cell for instr in inside if instr.op is ops.DECLARE}
            for cell in dict.fromkeys(instr.cell for instr in inside if instr.op is ops.WRITE):
                # The width of a scalar integer may differ between two compilations.
                if cell not in declared and (cell.dtype.is_float or (cell.shape and cell.dtype is not bool_)):
                    yield statement, cell


def store_results(program: Program, arrays: Mapping[int, Buffer]) -> Program:
    """Each array has a part for each thread."""
    return _Store(program, arrays).run()


def store_result(b: Builder, program: Program, array: Buffer, value: Value) -> None:
    store_whole(b, array, (linear_id(b, program, Id.GLOBAL),), value)


class _Store(Rewriter):
    def __init__(self, program: Program, arrays: Mapping[int, Buffer]) -> None:
        super().__init__(program)
        self.stores = [(*result, arrays[at]) for at, result in enumerate(_results(program.body)) if at in arrays]

    def statement(self, statement: Statement) -> None:
        super().statement(statement)
        for after, cell, array in self.stores:
            if after is statement:
                store_result(self.b, self.program, array, self.b.read(self.cells[cell]))


def marked_reads(block: Block) -> dict[Instr, Instr]:
    """Each with its store, which runs whenever it does."""
    marked = {}
    for _, group in groupby(block, lambda statement: isinstance(statement, Instr)):
        run = [statement for statement in group if isinstance(statement, Instr)]
        for store in (instr for instr in run if isinstance(instr.target, SavedArray)):
            if isinstance(read := written_value(store), Instr) and read.op is ops.READ and read in run:
                marked[read] = store
    return marked


class ReplayFromSaved(Replay):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.marked = {read: store for block in all_blocks(program.body) for read, store in marked_reads(block).items()}

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr not in self.marked:
            return super().instr(instr, args)
        b = self.b
        value = load_whole(b, self.marked[instr].buffer, (linear_id(b, self.program, Id.GLOBAL),), instr.shape)
        b.write(self.cells[instr.cell], value)
        return value
