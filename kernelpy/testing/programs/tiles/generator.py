"""Writes a whole program with tiles. Each thread has its own outputs, but for the totals that all add to."""

from __future__ import annotations

import itertools
from contextlib import suppress
from random import Random

from kernelpy.ir.types import DType, f32
from kernelpy.testing.programs.program import TINY, Data, Fill, Grade, Program
from kernelpy.testing.programs.reducible import ReducibleProgram, lines, optional, suite
from kernelpy.testing.programs.tiles.expressions import KINDS, WIDE, Expressions, Variable
from kernelpy.testing.programs.tiles.oracle import run_in_numpy

_MANY_THREADS = 300  # more than a GPU runs at once, so that a workgroup stays to run several


def generate(seed: int, number: int, length: int = 4) -> ReducibleProgram:
    """The first draw in which no number grows too large. Half have shapes and types that suit tensor cores."""
    random = Random(f"tiles/{seed}/{number}")
    for_tensor_cores = random.random() < 0.5
    while True:
        whole = _Writer(random, for_tensor_cores=for_tensor_cores).program(length)
        with suppress(OverflowError):
            run_in_numpy(program := whole.program(), program.bound_to(program.blocks()))
            return whole


class _Writer(Expressions):
    def __init__(self, random: Random, *, for_tensor_cores: bool) -> None:
        super().__init__(random, for_tensor_cores=for_tensor_cores)
        self.numbers = itertools.count()

    def program(self, length: int) -> ReducibleProgram:
        body = [self.definition(0), self.definition(0), *self.block(0, self.random.randint(1, min(length, 4)))]
        body += [optional(f"kp.tile.store(out[me, {k}], (0, 0), {v.name})") for k, v in enumerate(self.variables)]
        source = suite("def generated(...)", "me = kp.global_id()", f"kind = me % {KINDS}", *body) + "\n"
        threads = _MANY_THREADS if self.for_tensor_cores and self.chance(0.04) else KINDS
        sides, longest = [max(v.shape[axis] for v in self.variables) for axis in (0, 1)], max(self.lengths)
        arguments = {
            **{f"x_{dtype}": self.array(dtype, 2, *self.sides(), is_written=False) for dtype in self.dtypes},
            **{f"kept_{dtype}": self.array(dtype, threads, *self.sides()) for dtype in self.dtypes},
            **{f"totals_{dtype}": self.array(dtype, *self.sides()) for dtype in WIDE},
            "vector": self.array(f32, longest + 1, is_written=False),
            "line": self.array(f32, threads, longest),
            "out": self.array(f32, threads, len(self.variables), *sides),
        }
        return ReducibleProgram(Program(source, (threads,), None, self.chance(0.9), arguments, has_tiles=True))

    def sides(self) -> list[int]:
        """A multiple of 8 makes the rows of 16-bit floats fit the fast copies."""
        longest = max(self.lengths)
        return [(longest + 8) // 8 * 8 if self.chance(0.6) else self.random.randint(1, longest + 9) for _ in range(2)]

    def array(self, dtype: DType, *shape: int, is_written: bool = True) -> Data:
        is_plain, grade = self.chance(0.7), Grade.PORTABLE if is_written else None
        steps = tuple(1 if is_plain else self.pick(1, 1, -1, 2) for _ in shape)
        is_transposed, margin = (False, 0) if is_plain else (self.chance(0.3), self.pick(0, 0, 3))
        seed = self.random.randrange(1000)
        return Data(dtype, shape, steps, is_transposed, margin, Fill.TINY, seed, grade, self.chance(0.5))

    def block(self, depth: int, count: int) -> list[str]:
        return [self.statement(depth) for _ in range(count)]

    def statement(self, depth: int) -> str:
        if depth < 2 and self.chance(0.25):
            return str(self.one_of(loop=2, branch=1)(depth))
        may_leave = len(self.counters) > 0
        kind = self.one_of(
            definition=2, assignment=4, accumulation=3, swap=1, store=2, addition=1, poke=0.5, leave=may_leave
        )
        return str(kind(depth))

    def inner_block(self, depth: int) -> list[str]:
        outer = list(self.variables)
        statements = self.block(depth + 1, self.pick(1, 1, 2, 3))
        self.variables = outer
        return statements

    def definition(self, depth: int) -> str:
        variable = Variable(f"t{next(self.numbers)}", self.shape(), self.pick(f32, *self.dtypes))
        value = self.tile(variable.shape, variable.dtype, 2)
        self.variables.append(variable)
        return f"{variable.name} = {value}"

    def assignment(self, depth: int) -> str:
        name, shape, dtype = self.pick(*self.variables)
        return optional(f"{name} = {self.tile(shape, dtype, 2)}")

    def accumulation(self, depth: int) -> str:
        name, shape, dtype = self.pick(*self.variables)
        return optional(f"{name} = {name} + {self.product(shape, dtype, 1)}") if dtype in WIDE else self.store(depth)

    def swap(self, depth: int) -> str:
        """Each value is needed after its variable has been overwritten."""
        pair = self.random.sample(self.variables, 2)
        values = [self.tile(shape, dtype, self.pick(0, 1)) for _, shape, dtype in pair]
        return optional(f"{pair[0].name}, {pair[1].name} = {', '.join(values)}")

    def store(self, depth: int) -> str:
        shape, dtype = self.shape(), self.pick(*self.dtypes)
        place = self.place("line[me]", 1) if 1 in shape and self.chance(0.5) else self.place(f"kept_{dtype}[me]", 2)
        return optional(f"kp.tile.store({place}, {self.tile(shape, dtype, 1)}{self.maybe_mask(shape)})")

    def addition(self, depth: int) -> str:
        """Its terms are small, so that no order of them overflows."""
        shape, dtype = self.shape(), self.pick(*WIDE)
        place = self.place(self.pick(f"totals_{dtype}", f"totals_{dtype}", f"kept_{dtype}[me]"), 2)
        terms = f"kp.min(kp.max({self.tile(shape, dtype, 1)}, -{TINY}), {TINY})"
        return optional(f"kp.tile.atomic_add({place}, {terms}{self.maybe_mask(shape)})")

    def poke(self, depth: int) -> str:
        return optional(f"kept_{self.pick(*self.dtypes)}[me, 0, 0] = kind")

    def leave(self, depth: int) -> str:
        return optional(suite(f"if {self.condition()}", self.pick("break", "continue", "continue", "return")))

    def loop(self, depth: int) -> str:
        counter, iterations = f"k{next(self.numbers)}", self.pick("kind", "kind + 1", "3 - kind", "2", "2 * kind + 1")
        self.counters.append(counter)
        body = self.inner_block(depth)
        self.counters.pop()
        if self.chance(0.8):
            return optional(suite(f"for {counter} in range({iterations})", *body))
        return optional(lines(f"{counter} = 0", suite(f"while {counter} < {iterations}", f"{counter} += 1", *body)))

    def branch(self, depth: int) -> str:
        text = suite(f"if {self.condition()}", *self.inner_block(depth))
        return optional(lines(text, suite("else", *self.inner_block(depth))) if self.chance(0.5) else text)

    def condition(self) -> str:
        if self.chance(0.1):
            return "kept_f32[me, 0, 0] > 0"
        return f"{self.varying()} {self.pick('==', '!=', '>')} {self.pick(0, 1)}"
