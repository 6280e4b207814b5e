"""What every lowering of tiles does: give each thread a workgroup, and do single steps only once in it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from kernelpy.analysis.effects import written_arrays
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, For, Id, Instr, Loop, Program, Value, const, position
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import Dot
from kernelpy.ir.traversal import instructions, walk
from kernelpy.ir.types import DType
from kernelpy.passes.tiles.indices import Index


class Spreading(Rewriter, ABC):
    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program)
        self.threads = threads
        self.workgroup = (*(1 for _ in program.grid), threads)
        self.index_type = program.grid[0].dtype
        self.thread = Index(self.b, position(Id.LOCAL, len(program.grid), self.index_type, self.workgroup))
        self.written = written_arrays(program.body)
        accesses = Counter(instr.target for instr in instructions(program.body))
        loops = (loop for loop in walk(program.body) if isinstance(loop, For | Loop))
        accesses.update(instr.target for loop in loops for instr in instructions(loop.body))
        self.revisited = {array for array in self.written if accesses[array] > 1}

    def run(self) -> Program:
        grid = (*self.program.grid, const(self.index_type, self.threads))
        return replace(super().run(), grid=grid, workgroup=self.workgroup)

    @abstractmethod
    def tile_instr(self, instr: Instr, args: tuple[Value, ...]) -> None:
        """Lowers an instruction that has a shape. An operand that has one is the old program's value."""

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.target in self.revisited:  # another thread of the workgroup may have had this element last
            self.barrier()
        if instr.shape:
            self.tile_instr(instr, args)
            return instr
        if instr.op is ops.REPORT or instr.op.effect in (Effect.STORE, Effect.ATOMIC):
            with self.b.when(self.thread.equals(0)):
                return super().instr(instr, args)
        return super().instr(instr, args)

    def barrier(self) -> None:
        self.b.emit(ops.BARRIER)

    def index(self, number: Value | int) -> Index:
        return Index(self.b, number if isinstance(number, Value) else const(self.index_type, number))

    def load(self, buffer: Buffer, *indices: Index) -> Value:
        return self.b.emit(ops.LOAD, *(index.value for index in indices), target=buffer)

    def store(self, buffer: Buffer, indices: Sequence[Index], value: Value) -> None:
        self.b.emit(ops.STORE, *(index.value for index in indices), value, target=buffer)

    @contextmanager
    def each(self, count: Index | int, name: str) -> Iterator[Index]:
        if count == 1:
            yield self.index(0)
            return
        with self.b.counting((self.index(count) if isinstance(count, int) else count).value, name) as loop:
            yield self.index(loop.index)

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        if total.dtype.is_float:
            return self.b.emit(ops.FMA, a, b, total)
        return self.b.emit(ops.ADD, self.b.emit(ops.MUL, a, b), total)

    def as_factor(self, product: Instr, element: Value) -> Value:
        """The same on every device, though the product is not."""
        with self.b.fast_math(False):
            return self.b.emit(ops.TF32, element) if is_tf32(product) else self.b.cast(element, product.dtype)


def is_tf32(product: Instr) -> bool:
    return Dot.of(product.args).is_tf32


def identity(combine: ops.Op, dtype: DType) -> Value:
    low, high = (-math.inf, math.inf) if dtype.is_float else (dtype.min, dtype.max)
    return const(dtype, {ops.ADD: 0, ops.MIN: high, ops.MAX: low}[combine])


def shapes(program: Program) -> list[tuple[int, ...]]:
    """Those of the products, or else of all the tiles."""
    tiles = [instr for instr in instructions(program.body) if instr.shape]
    return [instr.shape for instr in tiles if instr.op is ops.TILE_DOT] or [instr.shape for instr in tiles]
