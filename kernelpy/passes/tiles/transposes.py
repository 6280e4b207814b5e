"""Transposes a whole program, and moves single transposes into the loads and stores around them."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from kernelpy.analysis.effects import written_arrays
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Program, Value
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tiles import RECORDS, Access, Dot, Gather, Operands, Reduction, Transpose
from kernelpy.ir.traversal import instructions
from kernelpy.passes.dead_code import remove_dead_code


def transpose_tiles(program: Program) -> Program:
    """The same program on the transpose of every tile, in which each product has its factors the other way round."""
    return _TransposeAll(program).run()


class _TransposeAll(Rewriter):
    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is ops.DECLARE:
            self.cells[instr.cell] = self.b.declare(instr.cell.name, args[0], instr.cell.shape[::-1])
            return instr
        return super().instr(instr, _transposed_operands(instr, args))


def _transposed_operands(instr: Instr, args: tuple[Value, ...]) -> tuple[Value, ...]:
    return _swapped(RECORDS[instr.op].of(args)).args() if instr.op in RECORDS else args


def _swapped(old: Operands) -> Operands:
    new = replace(old, rows=old.columns, columns=old.rows)
    match new:
        case Access():
            return replace(new, is_transposed=not new.is_transposed)
        case Dot():
            return replace(new, a=new.b, b=new.a)
        case Gather():
            return replace(new, from_row=new.from_column, from_column=new.from_row)
        case Reduction():
            return replace(new, tile_rows=new.tile_columns, tile_columns=new.tile_rows)
    return new


def absorb_transposes(program: Program) -> Program:
    """Of left factors and of stored tiles, which would otherwise pass between threads.

    dot (load(x) * scale).T, b   ->   dot load(x).T * scale.T, b        where the transposed loads are single ops
    store y, cast(total.T)       ->   store y.T, cast(total)
    """
    return remove_dead_code(_Absorb(program).run())


class _Absorb(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        written = set(written_arrays(program.body))
        self.absorbed: set[Instr] = set()
        self.wanted: set[Instr] = set()  # each is also computed as its transpose, in the same place
        self.twins: dict[Value, Value] = {}
        for instr in instructions(program.body):
            left = Dot.of(instr.args).a if instr.op is ops.TILE_DOT else None
            if isinstance(left, Instr) and _is_transpose(left):
                self.absorb(left, _elementwise_parts(left.args, written))
            elif instr.op in (ops.TILE_STORE, ops.TILE_ATOMIC_ADD):
                parts = _elementwise_parts(instr.args, written)
                self.absorb(instr, parts if any(map(_is_transpose, parts)) else set())

    def absorb(self, instr: Instr, parts: set[Instr]) -> None:
        if parts:
            self.absorbed.add(instr)
            self.wanted |= parts

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr in self.wanted:
            self.twins[instr] = Transpose.of(args).tile if _is_transpose(instr) else self.twin(instr)
        if instr not in self.absorbed:
            return super().instr(instr, args)
        return self.twins[Transpose.of(instr.args).tile] if _is_transpose(instr) else self.twin(instr)

    def twin(self, instr: Instr) -> Value:
        args = tuple(self.twins[arg] if arg.shape else self.value(arg) for arg in instr.args)
        return super().instr(instr, _transposed_operands(instr, args))


def _is_transpose(value: Value) -> bool:
    return isinstance(value, Instr) and value.op is ops.TILE_TRANSPOSE and bool(Transpose.of(value.args).tile.shape)


def _elementwise_parts(values: tuple[Value, ...], written: Container[Buffer]) -> set[Instr]:
    """The tiles that they are made from, back to loads and transposes. There are none if another op is on the way."""
    parts: set[Instr] = set()
    pending = list(values)
    while pending:
        if not isinstance(part := pending.pop(), Instr) or not part.shape or part in parts:
            continue
        parts.add(part)
        is_elementwise = part.op.effect is Effect.NONE and part.op.rule is not Rule.TILE
        is_load = part.op.effect is Effect.LOAD and part.buffer not in written
        if is_elementwise or is_load or part.op in (ops.TILE_INDEX, ops.TILE_FILL):
            pending += part.args
        elif not _is_transpose(part):
            return set()
    return parts
