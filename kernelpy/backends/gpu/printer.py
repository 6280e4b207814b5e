"""Prints a lowered program in a language with C's statements. A subclass supplies the expressions."""

from __future__ import annotations

import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from contextlib import contextmanager

import numpy as np

from kernelpy.analysis.effects import params_used
from kernelpy.backends.gpu.inlining import inlined_values
from kernelpy.ir import ops
from kernelpy.ir.names import Names
from kernelpy.ir.nodes import Block, Break, Buffer, Cell, Const, For, If, Instr, Program, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.tables import Lookup
from kernelpy.ir.types import DType, void

_HOLE = re.compile(r"\{(\d+)\}")
_BRACKETED = re.compile(r"\([^()]*\)|\[[^][]*\]")


def fill(template: str, *args: str) -> str:
    """Puts expressions in the numbered holes, in parentheses where they need them."""

    def argument(hole: re.Match[str]) -> str:
        before, after = template[: hole.start()], template[hole.end() :]
        stands_alone = before.endswith(("(", "[", ", ")) and after.startswith((")", "]", ","))
        text = args[int(hole[1])]
        return text if stands_alone or _is_atom(text) else f"({text})"

    return _HOLE.sub(argument, template)


def _is_atom(text: str) -> bool:
    count = 1
    while count:
        text, count = _BRACKETED.subn("@", text)
    return " " not in text and text[0] not in "-!~*&"


def decimal(value: Const) -> str:
    """Short digits for a finite f32 or f64, which give it back even if a compiler reads them as an f64 first."""
    text = repr(float(np.format_float_scientific(value.scalar)))  # `str` would obey NumPy's print options
    return text if value.dtype(float(text)) == value.scalar else repr(value.value)


def listed_words(table: Lookup) -> str:
    return (
        "\n"
        + textwrap.indent(textwrap.fill(", ".join(f"{word}u" for word in table.words.tolist()), 116), "    ")
        + "\n"
    )


def _without_reserved_prefix(name: str) -> str:
    """A leading `kp` or `KP` would invite a clash with a helper that is generated later."""
    return re.sub(r"^_*(kp|KP)(?=_|$)", r"my_\1", name)


class Reserved:
    """A language's own words, and the names that our helpers may take."""

    def __init__(self, *texts: str) -> None:
        self.words = set(re.findall(r"[A-Za-z_]\w*", re.sub(r"//.*", "", "\n".join(texts))))

    def __contains__(self, name: object) -> bool:
        return name in self.words


class Printer(ABC):
    FOREVER: str  # the head of an endless loop

    def __init__(self, program: Program, reserved: Container[str]) -> None:
        self.program = program
        self.names = Names(reserved)
        self.entry = self.names.fresh(_without_reserved_prefix(f"{program.name}_kernel"))
        self.inlined = inlined_values(program)
        self.expressions: dict[Value, str] = {}
        self.lines: list[str] = []
        self.depth = 1
        self.params = sorted(params_used(program.body), key=lambda param: param.slot)
        arguments: list[Buffer | Value] = [*program.arrays, *self.params]
        for argument in arguments:  # they have first claim on their names
            self.name(argument)

    @abstractmethod
    def constant(self, value: Const) -> str: ...

    @abstractmethod
    def declaration(self, name: str, dtype: DType, *, mutable: bool) -> str: ...

    @abstractmethod
    def operation(self, instr: Instr, args: list[str]) -> str:
        """An expression for any instruction but those on cells; or a statement, if it has no value."""

    def name(self, thing: Value | Cell | Buffer) -> str:
        return self.names.of(thing, _without_reserved_prefix(thing.name))

    def value(self, value: Value) -> str:
        return self.constant(value) if isinstance(value, Const) else self.expressions.get(value) or self.name(value)

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def braces(self, head: str) -> Iterator[None]:
        self.line(head + " {")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Instr):
                self.instr(statement)
            elif isinstance(statement, If):
                self.branch(statement)
            elif isinstance(statement, Break):
                self.line("break;")
            else:
                with self.braces(self.counting(statement) if isinstance(statement, For) else self.FOREVER):
                    self.block(statement.body)

    def branch(self, branch: If) -> None:
        condition = self.value(branch.condition)
        with self.braces(f"if ({condition if branch.then else fill('!{0}', condition)})"):
            self.block(branch.then or branch.otherwise)
        if branch.then and branch.otherwise:
            self.lines.pop()
            with self.braces("} else"):
                self.block(branch.otherwise)

    def counting(self, loop: For) -> str:
        index = self.name(loop.index)
        start = f"{self.declaration(index, loop.index.dtype, mutable=True)} = {self.value(loop.start)}"
        return f"for ({start}; {fill('{0} < {1}', index, self.value(loop.stop))}; {index}++)"

    def instr(self, instr: Instr) -> None:
        op, args = instr.op, [self.value(arg) for arg in instr.args]
        if op is ops.DECLARE:
            self.line(f"{self.declaration(self.name(instr.cell), instr.cell.dtype, mutable=True)} = {args[0]};")
        elif op is ops.WRITE:
            self.line(f"{self.name(instr.cell)} = {args[0]};")
        else:
            text = self.name(instr.cell) if op.effect is Effect.CELL else self.operation(instr, args)
            if instr in self.inlined:
                self.expressions[instr] = text
            elif instr.dtype is void:
                self.line(f"{text};")
            else:
                self.line(f"{self.declaration(self.name(instr), instr.dtype, mutable=False)} = {text};")
