"""Gives each workgroup a copy of a small array in shared memory, its *table*, which it adds to the array at its end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, For, Instr, Program, Space, Value, const, fixed_buffer
from kernelpy.ir.ops import Effect, Op
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import i32, u32
from kernelpy.ir.updates import identity, updated_shape
from kernelpy.passes.atomics import have_same_bits

_BANK_ROW_BYTES = 128
_TERMS_IN_AN_ENTRY = 64  # of a partial sum, which must keep its digits


def element_number(b: Builder, array: Buffer, op: Op, indices: Sequence[Value]) -> Value:
    """An element's place in C order."""
    number: Value = const(array.shape[0].dtype if indices else i32, 0)
    for index, length in zip(indices, updated_shape(array, op), strict=False):
        number = b.emit(ops.ADD, b.emit(ops.MUL, number, length), b.cast(index, length.dtype))
    return number


class Table:
    def __init__(self, array: Buffer, op: Op, size: int, coarsening: int) -> None:
        assert op.combine
        self.coarsening = coarsening
        self.array, self.op, self.identity = array, op, identity(op.combine, array.dtype)
        self.entries = fixed_buffer(array.dtype, f"{array.name}_table", Space.SHARED, [size], i32)
        is_counted = op is ops.ATOMIC_ADD_PARTIAL
        self.counts = fixed_buffer(u32, f"{array.name}_terms", Space.SHARED, [size], i32) if is_counted else None
        self.nbytes = size * (array.dtype.itemsize + u32.itemsize * is_counted)

    def entry(self, b: Builder, element: Value) -> Value:
        """Coarsened threads are several elements apart, and would share banks unless the entries were swizzled."""
        row = b.emit(ops.SHR_WRAPPING, element, (_BANK_ROW_BYTES // self.array.dtype.itemsize).bit_length() - 1)
        return b.emit(ops.XOR, element, b.emit(ops.AND, row, self.coarsening - 1))

    def clear(self, b: Builder, element: Value) -> None:
        entry = self.entry(b, element)
        b.emit(ops.STORE, entry, self.identity, target=self.entries)
        if self.counts:
            b.emit(ops.STORE, entry, const(u32, 0), target=self.counts)

    def update(self, b: Builder, *args: Value) -> None:
        *indices, amount = args
        entry = self.entry(b, b.cast(element_number(b, self.array, self.op, indices), i32))
        b.emit(ops.ATOMIC_ADD if self.counts else self.op, entry, amount, target=self.entries)
        if self.counts:
            terms = b.emit(ops.ATOMIC_ADD, entry, const(u32, 1), target=self.counts)
            with b.when(b.emit(ops.EQ, b.emit(ops.MOD, terms, _TERMS_IN_AN_ENTRY), _TERMS_IN_AN_ENTRY - 1)):
                total = b.emit(ops.ATOMIC_EXCHANGE, entry, self.identity, target=self.entries)
                b.emit(self.op, *indices, total, target=self.array)

    def flush(self, b: Builder, element: Value) -> None:
        total, shape = b.emit(ops.LOAD, self.entry(b, element), target=self.entries), updated_shape(self.array, self.op)
        with b.when(b.emit(ops.NOT, have_same_bits(b, total, self.identity))):
            indices: list[Value] = [const(i32, 0)] * len(self.array.shape)
            for axis in reversed(range(1, len(shape))):
                length = b.cast(shape[axis], i32)
                rest = b.emit(ops.QUOT, element, length)
                indices[axis], element = b.emit(ops.SUB, element, b.emit(ops.MUL, rest, length)), rest
            if shape:
                indices[0] = element
            b.emit(self.op, *indices, total, target=self.array)


def update_tables(program: Program, tables: Sequence[Table], thread: Value) -> Program:
    """Needs a linear grid."""
    if not tables:
        return program
    copy = _Redirect(program, tables)
    b = copy.b

    @contextmanager
    def each_element(table: Table) -> Iterator[Value]:
        size: Value = const(i32, 1)
        for length in updated_shape(table.array, table.op):
            size = b.emit(ops.MUL, size, b.cast(length, i32))
        loop = b.add(For(Value(i32, name="element"), b.cast(thread, i32), size, const(i32, program.hardware_threads)))
        with b.inside(loop.body):
            yield loop.index

    for table in tables:
        with each_element(table) as element:
            table.clear(b, element)
    b.emit(ops.SHARED_BARRIER)
    copy.block(program.body)
    b.emit(ops.SHARED_BARRIER)
    for table in tables:
        with each_element(table) as element:
            table.flush(b, element)
    places = {table.array: (*program.combined_in.get(table.array, ()), "shared memory") for table in tables}
    return replace(program, body=b.block, combined_in={**program.combined_in, **places})


class _Redirect(Rewriter):
    def __init__(self, program: Program, tables: Sequence[Table]) -> None:
        super().__init__(program)
        self.tables = {table.array: table for table in tables}

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op.effect is not Effect.ATOMIC or instr.buffer not in self.tables:
            return super().instr(instr, args)
        self.tables[instr.buffer].update(self.b, *args)
        return instr  # nothing uses its value
