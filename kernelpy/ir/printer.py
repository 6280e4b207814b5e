"""Prints a program for people to read."""

from __future__ import annotations

from collections.abc import Iterator

from kernelpy.ir.names import Names
from kernelpy.ir.nodes import (
    Block,
    Break,
    Buffer,
    Cell,
    Const,
    For,
    If,
    Instr,
    LaneOrder,
    MatrixInstruction,
    Message,
    Native,
    Program,
    Scope,
    Subject,
    Value,
)
from kernelpy.ir.ops import Rule
from kernelpy.ir.tiles import Side, operands_of
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import void


def format_program(program: Program) -> str:
    return "\n".join(_Printer().program(program)) + "\n"


class _Printer:
    def __init__(self) -> None:
        self.names = Names()

    def program(self, program: Program) -> Iterator[str]:
        workgroup = f" workgroup{list(program.workgroup)}" if program.workgroup else ""
        yield f"kernel {program.name} grid[{self.list(program.grid)}]{workgroup}:"
        accessed = (instr.target for instr in instructions(program.body) if isinstance(instr.target, Buffer))
        for buffer in dict.fromkeys([*program.arrays, *accessed]):
            shape = f"[{self.list(buffer.shape)}] strides[{self.list(buffer.strides)}]"
            yield f"  {buffer.space.value} {self.name(buffer)}: {buffer.dtype}{shape}"
        yield from self.block(program.body, "  ")

    def name(self, thing: Value | Subject) -> str:
        if isinstance(thing, Const):
            return f"{thing.dtype}({thing.scalar})"
        if isinstance(thing, Message | Native):
            return repr(thing.template)
        if isinstance(thing, LaneOrder):
            return str(list(thing.lanes))
        if isinstance(thing, MatrixInstruction):
            return str(thing)
        sigil = "%" if isinstance(thing, Value) else "$" if isinstance(thing, Cell) else "@"
        return sigil + self.names.of(thing, thing.name)

    def list(self, things: tuple[Value | Subject, ...]) -> str:
        return ", ".join(map(self.name, things))

    def block(self, block: Block, indent: str) -> Iterator[str]:
        inner = indent + "  "
        for statement in block:
            if isinstance(statement, Instr):
                yield indent + self.instr(statement)
            elif isinstance(statement, If):
                yield f"{indent}if {self.name(statement.condition)}:"
                yield from self.block(statement.then, inner)
                if statement.otherwise:
                    yield f"{indent}else:"
                    yield from self.block(statement.otherwise, inner)
            elif isinstance(statement, Break):
                yield f"{indent}break {self.names.of(statement.target)}"
            else:
                header = self.names.of(statement, "scope" if isinstance(statement, Scope) else "loop")
                if isinstance(statement, For):
                    bounds = self.list((statement.start, statement.stop, statement.step))
                    header += f" for {self.name(statement.index)} in range({bounds})"
                yield f"{indent}{header}:"
                yield from self.block(statement.body, inner)

    def operands(self, instr: Instr) -> Iterator[str]:
        if instr.op.rule is not Rule.TILE:
            return map(self.name, instr.args)
        return (f"{name}={self.field(field)}" for name, field in operands_of(instr).named())

    def field(self, field: object) -> str:
        if isinstance(field, Side):
            return "(axis {}: at {} of {} by {})".format(*map(self.field, field))
        if isinstance(field, tuple):
            return f"[{', '.join(map(self.field, field))}]"
        return self.name(field) if isinstance(field, Value) else str(field)

    def instr(self, instr: Instr) -> str:
        target = () if instr.target is None else (instr.target,)
        listed = [*map(self.name, target), *self.operands(instr)]
        call = f"{instr.op} {', '.join(listed)}".rstrip()
        return call if instr.dtype is void else f"{self.name(instr)}: {instr.dtype}{list(instr.shape) or ''} = {call}"
