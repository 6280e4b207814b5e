"""Writes programs on whole rows, and runs them in NumPy.

They assign slices that overlap, name expressions and then change their inputs, swap and choose arrays, and reduce rows
and generators. Each thread writes only its own rows, and the integers stay small, so there is one right answer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from kernelpy.ir.types import i32
from kernelpy.testing.programs.program import Data, Fill, Grade, Program
from kernelpy.testing.programs.reducible import ReducibleProgram, lines, optional, suite

T = TypeVar("T")

_ROWS = 3  # of each thread, in each array that it writes
_PRELUDE = """from dataclasses import dataclass
TABLE = np.arange(96, dtype=np.int32).reshape(4, 24) * 7 % 9
TABLE.setflags(write=False)
@dataclass
class Pair:
    row: object
    number: int = 2
"""
_START = (
    "i = kp.global_id()",
    "s = int(x[i, 0] % 3)",
    "a, b, c = u[i, 0], v[i, 0], v[i, 1]",
    "p = Pair(u[i, 1])",
    "t = 1",
)


def generate(seed: int, number: int, length: int = 5) -> ReducibleProgram:
    random = Random(f"rows/{seed}/{number}")
    threads, width = random.choice((1, 7, 40)), random.choice((1, 2, 3, 3, 4, 7, 20))
    writer = _Writer(random, width)
    body = [writer.statement(2) for _ in range(random.randint(1, min(length, 5)))]
    end = optional("u[i, 2] += a + 2 * b + 3 * c + p.row + t + p.number")

    def data(shape: tuple[int, ...], grade: Grade | None) -> Data:
        steps = tuple(random.choice((1, 1, 1, -1, 2)) for _ in shape)
        return Data(i32, shape, steps, random.random() < 0.2, 0, Fill.SMALL, random.randrange(1000), grade)

    arguments = {name: data((threads, _ROWS, width), Grade.PORTABLE) for name in "uv"} | {
        "x": data((threads, width + 2), None),
        "extra": random.choice((None, (3, (1, 2)))),
    }
    source = _PRELUDE + suite("def generated(...)", *_START, *body, end) + "\n"
    return ReducibleProgram(Program(source, (threads,), None, True, arguments, has_rows=True))


class _Writer:
    """The variables `a`, `b`, `c` and `p.row` are rows of the full width. `s` is 0, 1 or 2, and `t` is a number."""

    def __init__(self, random: Random, width: int) -> None:
        self.random, self.width, self.counters = random, width, 0
        self.loops = 0  # that are open
        # An array that a loop makes cannot be changed if it has two names, so a program's loops do one or the other.
        self.loops_make_arrays = random.random() < 0.5

    def pick(self, *options: T) -> T:
        return self.random.choice(options)

    def statement(self, depth: int) -> str:
        count = self.pick(self.width, self.width, self.random.randint(0, self.width))
        may_share = not (self.loops and self.loops_make_arrays)
        match self.pick(
            "store", "store", "update", "update", "name", "name", "swap", "number", "matrix", *["if", "for"] * depth
        ):
            case "store":
                text = f"{self.place(count)} = {self.pick(self.row(count, 2), self.row(count, 0), self.number(1))}"
            case "update":
                text = f"{self.place(count)} {self.pick('+=', '-=', '^=')} {self.row(count, self.pick(0, 1))}"
            case "name":
                name = self.pick("a", "b", "c")
                made = f"{self.full_row()}.copy()", f"{self.row(self.width, 2)} + 0"
                value = self.pick(*[self.full_row()] * may_share, *made * (not self.loops or self.loops_make_arrays))
                text = self.pick(f"{name} = {value}", f"{name} = {value}", f"p = Pair({value}, t)", f"{name} += 1")
            case "swap" if may_share:
                text = self.pick("a, b = b, a", "a, b, c = b, c, a", "a, p = p.row, Pair(a)", "c = a if s else b")
            case "number" | "swap":
                text = f"t = int({self.number(2)})"
            case "matrix":
                matrix, other = (f"{self.pick('u', 'v')}[i]" for _ in range(2))
                shifted = f"{matrix}[1:] = {other}[:-1]", f"{matrix}[:, 1:] -= {other}[::-1, :-1]"
                text = self.pick(*shifted, f"{matrix}[:] += {self.row(self.width, 1)}")
            case "if":
                sides = (lines(self.statement(depth - 1), self.statement(0)) for _ in range(2))
                text = lines(suite(f"if {self.number(0)} % 2", next(sides)), suite("else", next(sides)))
            case _:
                leaving = [suite("if t % 3 == 0", self.pick("break", "continue"))] * (self.random.random() < 0.3)
                self.loops += 1
                body = self.statement(depth - 1), *leaving, self.statement(0)
                self.loops -= 1
                text = suite(f"for {self.counter()} in range({self.pick('s', 's + 1', 2)})", *body)
        return optional(text)

    def counter(self) -> str:
        self.counters += 1
        return f"k{self.counters}"

    def full_row(self) -> str:
        return self.pick(
            "a", "b", "c", "p.row", *[f"{self.pick('u', 'v')}[i, {self.pick(0, 1, -1, 's', 's - 1')}]"] * 2
        )

    def place(self, count: int) -> str:
        return self.sliced(self.full_row(), self.width, count)

    def sliced(self, row: str, width: int, count: int) -> str:
        step = self.pick(1, 1, 1, -1, *[2] * (2 * count <= width))
        extent = count * abs(step)
        start = self.pick(self.random.randint(0, width - extent), f"s % {width - extent + 1}")
        return f"{row}[{start}:{start} + {extent}]" + f"[::{step}]" * (step != 1)

    def row(self, count: int, depth: int) -> str:
        if depth == 0:
            others = self.sliced("x[i]", self.width + 2, count), self.sliced("TABLE[s]", 24, count)
            return self.pick(*[self.place(count)] * 4, *others)
        a, b = self.row(count, depth - 1), self.row(count, self.random.randrange(depth))
        text = self.pick(
            f"({a} {self.pick('+', '-', '^')} {b})",
            f"({a} % 5 * {b} % 11)",
            f"({a} + int({self.number(depth - 1)}))",
            f"np.maximum({a}, {b})",
            f"np.where({a} % 2 == 0, {b}, 3)",
            f"{self.full_row()}[{a} % {self.width}]",
            f"({a} if s == 1 else {b})",
        )
        return optional(text, self.sliced("x[i]", self.width + 2, count))

    def number(self, depth: int) -> str:
        if depth == 0:
            return self.pick("s", "t", "i", f"{self.full_row()}[-1]", "(0 if extra is None else extra[1][s % 2])")
        count, k = self.random.randint(1, self.width), self.counter()
        a, b = (f"({self.row(count, depth - 1)} % 7)" for _ in range(2))
        items = self.pick(f"{k} for {k} in {a}", f"{a}[{k}] * {k} for {k} in range({count})")
        some = f"{items} if {k} {self.pick('<', '!=', '>')} s"
        text = self.pick(
            f"{a}.{self.pick('sum', 'min', 'max', 'argmin', 'argmax')}()",
            f"np.dot({a}, {b})",
            f"np.sort({a})[{count // 2}]",
            f"sum({self.pick(items, some)})",
            f"{self.pick('min', 'max')}(({some}), default=5)",
            f"int({self.pick('any', 'all')}({some}))",
            f"sum({self.pick('u', 'v')}[i].max(axis={self.pick(0, 1)}) % 5)",
        )
        return optional(text, "1")


def run_rows_in_numpy(program: Program, arguments: Sequence[Any]) -> None:
    position = [0]
    names: dict[str, Any] = {"kp": SimpleNamespace(global_id=lambda: position[0]), "np": np, "math": math}
    exec(compile(program.source, "<generated>", "exec", dont_inherit=True), names)
    for position[0] in range(program.grid[0]):
        names["generated"](*(x.view(_Copying) if isinstance(x, np.ndarray) else x for x in arguments))


class _Copying(np.ndarray[Any, Any]):
    """NumPy may overwrite an element of a row before it has read it, if the two sides have different steps."""

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, np.array(value))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(_Copying)
