"""Writes programs that change and decompose vectors and matrices, and runs them in CPython.

Their numbers are small and whole, and a decomposition is multiplied out and rounded, so every device must give
Python's values. Some share a vector between two names. The compiler may refuse those, but not give another answer.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from random import Random
from types import SimpleNamespace
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.testing.programs.program import Data, Fill, Grade, Program
from kernelpy.testing.programs.reducible import ReducibleProgram, lines, optional, suite

_HELPERS = """\
def tame(x):
    return x % 7 - 3

def either(test, a, b):
    if test:
        return a
    return b

def by_svd(m):
    u, s, vh = kp.svd(m)
    return kp.rint(u @ kp.diag(s) @ vh)

def by_eigh(m):
    w, v = kp.eigh(m)
    return kp.rint(v @ kp.diag(w) @ v.T)

def by_qr(m):
    q, r = kp.qr(m)
    return kp.rint(q @ r)

def by_cholesky(m):
    lower = kp.cholesky(m + 30 * Matrix.identity())
    return tame(kp.rint(lower @ lower.T))

def by_solve(m):
    a = m + 30 * Matrix.identity()
    return kp.rint(kp.solve(a, a @ m))

"""
_VECTORS = ("{v}.copy()", "-{v}", "tame({v} * {s} + {v})", "tame({m} @ {v})", "{m}[:, {k}].copy()", "{v}[::-1] + 1")
_MATRICES = ("{m}.copy()", "{m}.T + 1", "tame({m} @ {m})", "tame(kp.outer({v}, {v}))")
_DECOMPOSED = tuple(f"by_{name}({{m}})" for name in ("svd", "eigh", "qr", "cholesky", "solve"))
_CHANGES = (
    *("{v}[{k}] = {s}", "{v}[{k}] -= 1", "{v}.x = {s}", "{v}.yx = {v}.xy", "{v}[1:] = {s}", "{v}.y, {v}.x = {s}, {s}"),
    *("{m}[{k}, {k}] = {s}", "{m}[{k}][{k}] *= -1", "{m}[{k}] = {V}", "{m}[:, {k}] = {V}", "{m}[{k}].x = {s}"),
    *("{m}[0], {m}[{k}] = {m}[{k}], {m}[0]", "{v} = {V}", "{v} = {V}", "{v} *= -1", "{m} = {M}", "total += {s}"),
)
_SHARING = (
    *("{v} = {v}", "{v} = {m}[{k}]", "{m} = {m}", "{v} = either({t}, {v}, {v})", "{v} = ({v}, {v})[j % 2]"),
    *("{v} = {v} = {V}", "{v} = {v} if {t} else {V}", "for {v} in {m}: total += {s}", "{v}, {v}.x = {v}, {s}"),
    "u, v = v, u",
)
_TESTS = ("{s} > 0", "{s} == {s}", "j % 3 == 0")


def generate(seed: int, number: int, length: int = 4) -> ReducibleProgram:
    """Only the odd ones share vectors."""
    return _Writer(Random(f"vectors/{seed}/{number}"), shares=number % 2 == 1).program(length)


class _Writer:
    def __init__(self, random: Random, *, shares: bool) -> None:
        self.random, self.pick = random, random.choice
        self.size, self.shares = self.pick([2, 2, 3, 3, 5]), shares
        self.counters, self.numbers = list[str](), itertools.count()
        self.decompositions = [self.pick(_DECOMPOSED)]  # each is slow to compile

    def program(self, length: int) -> ReducibleProgram:
        count, n, dtype = self.pick([5, 16, 37]), self.size, self.pick([kp.f32, kp.f32, kp.f64])
        start = "j, total = kp.global_id(), x[0, 0, 0]", "m, p = Matrix(x[j]), Matrix(x[-1 - j])"
        vectors = "u, v, w = m[0] * 2, p[0] + 1, m[1] - p[1]"
        body = self.block(0, self.random.randint(2, max(2, min(2 * length, 8))))
        kept = self.random.sample(["u", "v", "w", "m[0]", "m[-1]", "p.T[0]"], 2 if self.shares else 6)
        end = f"out[j] = total + {' + '.join(f'{3**at} * {each}' for at, each in enumerate(kept))}"
        kinds = f"Matrix = kp.mat({n})\n\n"
        source = kinds + _HELPERS + suite("def generated(...)", *start, vectors, *body, end) + "\n"
        arguments = {
            "x": Data(dtype, (count, n, n), (1, 1, 1), self.random.random() < 0.2, 0, Fill.TINY, count, None),
            "out": Data(dtype, (count, n), (1, 1), False, 0, Fill.TINY, 0, Grade.PORTABLE),
        }
        return ReducibleProgram(Program(source, (count,), None, True, arguments, has_vectors=True))

    def block(self, depth: int, count: int) -> list[str]:
        return [optional(self.statement(depth)) for _ in range(count)]

    def statement(self, depth: int) -> str:
        kind = self.random.random()
        if depth < 2 and kind < 0.2:
            self.counters.append(counter := f"k{next(self.numbers)}")
            body = self.block(depth + 1, self.pick([1, 2, 3]))
            if self.random.random() < 0.3:
                body.insert(1, optional(self.filled(f"if {{t}}: {self.pick(['break', 'continue'])}")))
            self.counters.pop()
            return suite(f"for {counter} in {self.pick(['range(3)', 'range(j % 4)', '(0, 1)'])}", *body)
        if depth < 2 and kind < 0.35:
            return lines(*(suite(head, *self.block(depth + 1, 1)) for head in (self.filled("if {t}"), "else")))
        if self.decompositions and kind > 0.93:
            return self.filled(f"{{m}} = {self.decompositions.pop()}".replace("({m})", "(tame({m}))"))
        return self.filled(self.pick(_SHARING if self.shares and self.random.random() < 0.3 else _CHANGES))

    def filled(self, form: str) -> str:
        """With a choice of its own for each hole."""
        indices = ("0", "-1", f"j % {self.size}", *(f"{counter} % {self.size}" for counter in self.counters))
        numbers = ("{v}[{k}]", "{v}.y", "{m}[{k}, {k}]", "2", "tame(total)")
        choices = {"v": "uvw", "m": "mp", "k": indices, "s": numbers, "t": _TESTS, "V": _VECTORS, "M": _MATRICES}
        while (at := form.find("{")) >= 0:
            form = form[:at] + self.pick(choices[form[at + 1]]) + form[at + 3 :]
        return form


def is_refused_sharing(error: Exception) -> bool:
    return isinstance(error, kp.CompileError) and ".copy()" in error.hint


def run_on_vectors(program: Program, arguments: Sequence[Any]) -> None:
    ours = SimpleNamespace(**vars(kp))
    names: dict[str, Any] = {"kp": ours}
    exec(program.source, names)
    for (thread,) in np.ndindex(program.grid):
        ours.global_id = thread.__int__
        names["generated"](*arguments)
