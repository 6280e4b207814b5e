"""Writes programs on complex numbers, and runs them in CPython.

Their parts are small whole numbers, so every device must give Python's values. A smooth program calls the maths
functions instead, and its gradient is what is checked.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from random import Random
from types import SimpleNamespace
from typing import Any

import numpy as np

from kernelpy.ir.types import DType, c64, c128
from kernelpy.testing.programs.program import Data, Fill, Grade, Program
from kernelpy.testing.programs.reducible import ReducibleProgram, lines, optional, suite

# With two levels of the forms below, no number reaches 2**24 before it is tamed again.
_TAME = "def tame(z):\n    return complex(int(z.real) % 7 - 3, int(z.imag) % 7 - 3)\n\n"
_SQUASH = "def tame(z):\n    return z / (1 + abs(z))\n\n"
_LITERALS = ("0", "1", "2.0", "1j", "(-2j)", "(1 - 2j)", "np.complex64(3 + 1j)")
_FORMS = (
    *("{} + {}", "{} - {}", "{} * {}", "{} * {}", "-{}", "{} ** 2", "{}.conjugate()", "{}.real", "{}.imag"),
    *("complex({}.imag, {}.real)", "kp.c64({})", "{} if {test} else {}", "kp.where({test}, {}, {})"),
    *("({}, {}, {})[i % 3]", "(kp.vec2({}, 1j) * {})[j % 2]"),
)
_FUNCTIONS = "exp expm1 log1p sinh cosh tanh sin cos tan arcsin arccos arctan arcsinh arctanh"
_SMOOTH_FORMS = (
    *(f"np.{name}(tame({{}}) * 0.9)" for name in _FUNCTIONS.split()),
    *(f"{name}(2 + 1j + tame({{}}))" for name in ("np.sqrt", "np.log", "np.arccosh", "np.angle", "np.sign", "abs")),
    *("{} / (2 + tame({}))", "(2 + tame({})) ** tame({})", "(2 + tame({})) ** (i % 5 - 2)") * 2,
)
_TESTS = ("{}.real > 0", "{} == {}", "{} != {}", "i % 3 == 0", "j < 9")


def generate(seed: int, number: int, length: int = 4) -> ReducibleProgram:
    """Every fourth is smooth."""
    return _Writer(Random(f"complex/{seed}/{number}"), is_smooth=number % 4 == 1).program(length)


class _Writer:
    def __init__(self, random: Random, *, is_smooth: bool) -> None:
        self.random, self.is_smooth, self.pick = random, is_smooth, random.choice
        self.dtype = self.pick([c64, c64, c128])
        self.variables, self.counters, self.numbers = ["u", "v"], list[str](), itertools.count()

    def program(self, length: int) -> ReducibleProgram:
        rows, columns = self.pick([1, 3]), self.pick([3, 5] if self.is_smooth else [5, 16, 37, 64])
        start = "i, j = kp.global_id(0), kp.global_id(1)", f"kept = kp.local(3, kp.{self.dtype})"
        first = f"u, v = {self.pick(['0', '1.0', '0j', 'r[i, j]'])}, {self.pick(['1', 'x[i, j]', 'a'])}"
        body = self.block(0, self.random.randint(1, min(length, 5)))
        source = suite("def generated(...)", *start, first, *body, "out[i, j] = u + v * x[i, j] + kept[j % 3]")
        arguments = {
            "x": self.array(self.dtype, rows, 2 * columns + 2, is_written=False),
            "walked": self.array(c64, columns, 9, is_written=False),
            "r": self.array(self.dtype.real, rows, columns, is_written=False),
            "a": self.pick([complex, np.complex64])(1 - 2j),
            "own": self.array(self.dtype, rows, 2 * columns),
            "bins": self.array(c64, 4),
            "out": self.array(self.dtype, rows, columns),
        }
        source = (_SQUASH if self.is_smooth else _TAME) + source + "\n"
        options = {"is_smooth": self.is_smooth, "fills_gpu": self.random.random() < 0.5}
        return ReducibleProgram(
            Program(source, (rows, columns), None, self.random.random() < 0.8, arguments, **options)
        )

    def array(self, dtype: DType, *shape: int, is_written: bool = True) -> Data:
        is_plain, grade = self.random.random() < 0.7, Grade.PORTABLE if is_written else None
        steps = tuple(1 if is_plain else self.pick([1, 1, -1, 2]) for _ in shape)
        is_transposed, margin = (False, 0) if is_plain else (self.random.random() < 0.3, self.pick([0, 1]))
        fill = Fill.SMOOTH if self.is_smooth else Fill.TINY
        return Data(dtype, shape, steps, is_transposed, margin, fill, self.random.randrange(1000), grade)

    def block(self, depth: int, count: int) -> list[str]:
        return [optional(self.statement(depth)) for _ in range(count)]

    def statement(self, depth: int) -> str:
        variable, value, kind = self.pick(self.variables), self.tamed(), self.random.random()
        if depth < 2 and kind < 0.2:
            self.counters.append(counter := f"k{next(self.numbers)}")
            body = self.block(depth + 1, self.pick([1, 2]))
            self.counters.pop()
            return suite(f"for {counter} in range({self.pick(['3', 'walked.shape[1]', 'j % 4'])})", *body)
        if depth < 2 and kind < 0.35:
            return lines(*(suite(head, *self.block(depth + 1, 1)) for head in (f"if {self.test()}", "else")))
        own = self.pick(["own[i, 2 * j]", "own[i, 2 * j + 1]"])
        updates = () if self.is_smooth else (f"{own} *= 1j", f"{own} = tame({own} * {value})", f"{own} -= {value}")
        return self.pick(
            [
                *[f"{variable} = {value}", f"{variable} = tame({variable} + {self.value(1)})"] * 2,
                *(f"{variable} = {self.leaf()}", "u, v = v, u", f"kept[{self.pick(['0', 'j % 3'])}] = {value}"),
                *(f"bins[j % 4] += {value}", f"kp.atomic_add(bins, i, {value})", *updates),
                *[f"{own} = {value}"] * (not self.is_smooth or not depth),
            ]
        )

    def tamed(self) -> str:
        return f"tame({self.value(2)})"

    def test(self) -> str:
        form = self.pick(_TESTS)
        return form.format(*(self.leaf() for _ in range(form.count("{}"))))

    def value(self, depth: int) -> str:
        if not depth or self.random.random() < 0.15:
            return self.leaf()
        form = self.pick(_FORMS + _SMOOTH_FORMS * self.is_smooth)
        operands = (self.value(depth - 1) for _ in range(form.count("{}")))
        return optional(f"({form.format(*operands, test=self.test())})", "1j")

    def leaf(self) -> str:
        loads = [
            "x[i, j]",
            "x[i, j + 1]",
            "x[i, 2 * j]",
            "x[i, 2 * j + 1]",
            "x[0, -1 - j]",
            "x[i, j * j % 7]",
            "r[i, j]",
        ]
        loads += [f"walked[j, {counter}]" for counter in self.counters] * 4
        return f"({self.pick([*loads, *self.variables * 3, 'a', 'kept[j % 3]', self.pick(_LITERALS)])})"


def run_in_python(program: Program, arguments: Sequence[Any]) -> None:
    def atomic_add(array: Any, index: Any, value: Any) -> None:
        array[index] += value

    ours = SimpleNamespace(
        c64=c64, c128=c128, local=np.zeros, atomic_add=atomic_add, vec2=lambda *parts: np.array(parts)
    )
    ours.where = lambda test, a, b: a if test else b
    names: dict[str, Any] = {"kp": ours, "np": np}
    exec(program.source, names)
    for thread in np.ndindex(program.grid):
        ours.global_id = thread.__getitem__
        names["generated"](*arguments)
