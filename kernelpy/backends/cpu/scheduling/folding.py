"""Folds an axis of the grid into rows, where the kernel takes its position apart by division.

    out[i // w, i % w] = x[i]   ->   if row * w + column < n: out[row, column] = x[row * w + column]

The axis then counts the rows, and a new last axis the columns. The number of rows is in a slot after the kernel's own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from kernelpy.backends.cpu.scheduling.example import SMALL, Example
from kernelpy.backends.cpu.scheduling.schedule import Fold
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Const, Id, Instr, Param, Program, Value, const, low_bit_mask
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import computed_from, instructions
from kernelpy.passes.simplify import clean_up

_QUOTIENTS = (ops.FLOORDIV, ops.SHR_WRAPPING)


def fold_last_axis(program: Program, example: Example) -> tuple[Program, Example, tuple[Fold, ...]]:
    """It folds again if the rows are short, as for the channels of an image."""
    axis, folds = len(program.grid) - 1, list[Fold]()
    room = program.grid[axis].dtype.max - example.bound(program.grid[axis])  # for the last row to overhang
    while (width := _choose_width(program, axis, example)) and example.bound(width) <= room:
        folds.append(Fold(axis, width))
        rows = Param(width.dtype, program.slots, is_size=True, name="rows")
        program = clean_up(_Folder(program, axis, width, rows, example).run())
        example = example.with_length(program, rows, -(-example.grid[axis] // example.number(width)))
        if example.number(width) > SMALL:
            break
    return program, example, tuple(folds)


def folded(grid: Sequence[int], folds: Sequence[Fold], example: Example) -> tuple[list[int], list[int]]:
    """The grid of a launch, and the numbers for the new slots."""
    lengths, slots = list(grid), []
    for axis, width in folds:
        lengths.append(example.number(width))
        lengths[axis] = -(-lengths[axis] // lengths[-1])
        slots.append(lengths[axis])
    return lengths, slots


def _divisor(instr: Instr) -> Value | None:
    """Of a quotient or a remainder, which may be written as a shift or a mask."""
    if instr.op in (ops.FLOORDIV, ops.MOD):
        return instr.args[1]
    if instr.op not in (ops.SHR_WRAPPING, ops.AND) or not isinstance(by := instr.args[1], Const):
        return None
    bits = by.value if instr.op is ops.SHR_WRAPPING else low_bit_mask(by)
    return const(instr.dtype, 1 << bits) if bits and 0 < bits < instr.dtype.bits - 1 else None


def _factors(value: Value) -> list[Value]:
    if isinstance(value, Instr) and value.op is ops.MUL:
        return [factor for arg in value.args for factor in _factors(arg)]
    return [value]


def _is_a_size(value: Value, example: Example) -> bool:
    """Whether it is positive throughout the size class."""
    return isinstance(value, Const | Param) and (example.estimate(value) or 0) > 0


def _choose_width(program: Program, axis: int, example: Example) -> Value | None:
    position = program.positions(Id.GLOBAL)[axis]
    accesses = (instr for instr in instructions(program.body) if isinstance(instr.target, Buffer))
    used = computed_from([index for access in accesses for index in access.indices], program.body)
    divisions = (instr for instr in instructions(program.body) if instr in used and instr.args[:1] == (position,))
    widths = [
        width
        for width in map(_divisor, divisions)
        if width and _is_a_size(width, example) and 1 < example.number(width) <= example.grid[axis] // 2
        if example.exact(width) or example.number(width) >= SMALL // 2  # a short axis must have a known length
    ]
    return min(widths, key=example.number, default=None)


class _Folder(Rewriter):
    def __init__(self, program: Program, axis: int, width: Value, rows: Param, example: Example) -> None:
        grid = (*program.grid[:axis], rows, *program.grid[axis + 1 :], width)
        super().__init__(replace(program, grid=grid, slots=program.slots + 1))
        self.length, self.width, self.example = program.grid[axis], width, example
        self.row, self.column = (self.program.positions(Id.GLOBAL)[at] for at in (axis, -1))
        self.rows_of: dict[Value, Value] = {self.row: self.row}  # the old values that are `some row * width + column`

    def run(self) -> Program:
        b = self.b
        b.where = self.program.body[0].where
        self.values[self.row] = self.position(self.row)
        with b.when(b.emit(ops.LT, self.values[self.row], self.length)):
            self.block(self.program.body)
        return replace(self.program, body=b.block)

    def position(self, row: Value) -> Value:
        return self.b.emit(ops.ADD, self.b.emit(ops.MUL, row, self.known(self.width)), self.column)

    def known(self, size: Value) -> Value:
        number = self.example.exact(size)
        return size if number is None else const(size.dtype, number)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        divisor = _divisor(instr) if instr.args and instr.args[0] in self.rows_of else None
        rows = divisor and self.in_rows(divisor)
        if rows is None:
            return super().instr(instr, args)
        row = self.rows_of[instr.args[0]]
        if instr.op in _QUOTIENTS:
            return self.b.emit(ops.FLOORDIV, row, rows)
        self.rows_of[instr] = self.b.emit(ops.MOD, row, rows)
        return self.position(self.rows_of[instr])

    def in_rows(self, divisor: Value) -> Value | None:
        """`divisor // width`, if that is sure to be exact."""
        factors, width, dtype = _factors(divisor), self.width, divisor.dtype
        if not all(_is_a_size(factor, self.example) for factor in factors):
            return None
        if math.prod(map(self.example.bound, factors)) > dtype.max and len(factors) > 1:
            return None
        for at, factor in enumerate(factors):
            are_constants = isinstance(factor, Const) and isinstance(width, Const)
            if factor is width or (are_constants and self.example.number(factor) % self.example.number(width) == 0):
                rows: Value = const(dtype, self.example.number(factor) // self.example.number(width))
                for other in (*factors[:at], *factors[at + 1 :]):
                    rows = self.b.emit(ops.MUL, rows, other)
                return rows
        return None
