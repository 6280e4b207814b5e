"""Writes a program that `kp.vjp` must accept. Its floats stay moderate, and are smooth almost everywhere."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from kernelpy.ir.types import bf16, f16, f32, f64, i32
from kernelpy.testing.programs.program import Data, Fill, Program
from kernelpy.testing.programs.reducible import ReducibleProgram, lines, optional, suite

_FORMS = (
    *("{} + {}", "{} - {}", "{} * {}", "{} * {}", "{} / (2 + abs({}))", "-{} * 0.7", "kp.fma({}, {}, {})"),
    *("min({}, {})", "max({}, {})", "kp.copysign({}, {} + 0.123)", "kp.sqrt(1 + {} ** 2)", "squash({}) ** 3"),
    *("kp.where({if}, {}, {})", "{} if {if} else {}", "{} + 0.1 * kp.floor({} + 0.123)", "root({})"),
)
_LIBRARY = (
    "kp.sin({})",
    "kp.tanh({})",
    "kp.exp(squash({}))",
    "kp.log(2 + squash({}))",
    "(2 + squash({})) ** squash({})",
)
_HELPERS = """\
def squash(x):
    return 2 * x / (abs(x) + 2)

def root(x):
    return kp.where(x > 0.123, kp.sqrt(x), x)

"""
_SLOTS = 3  # in a local array, and in a thread's row of an output


@dataclass(frozen=True)
class _Scope:
    floats: tuple[str, ...]  # that may be assigned
    integers: tuple[str, ...]
    uniforms: tuple[str, ...]  # the integers that a workgroup agrees on
    locals: tuple[str, ...] = ()
    jumps: tuple[str, ...] = ()
    depth: int = 3
    is_converged: bool = False  # it is in a workgroup, all of which comes here together


def generate(seed: int, number: int, length: int) -> ReducibleProgram:
    return _Writer(Random(f"smooth/{seed}/{number}"), length, updates_in_place=number % 3 == 2).generate()


class _Writer:
    def __init__(self, random: Random, length: int, updates_in_place: bool) -> None:
        self.random, self.names, self.updates_in_place = random, itertools.count(), updates_in_place
        self.statements_left = min(length, random.randint(3, 12))
        self.workgroup: Any = self.pick(None, None, (self.pick(4, 5, 8, 33),))
        self.grid: tuple[int, ...] = (
            (self.workgroup[0] * 2,) if self.workgroup else self.pick((1,), (7,), (19,), (3, 6))
        )
        self.has_loops = random.random() < 0.85
        self.shared: list[str] = []

    def pick(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def name(self, stem: str) -> str:
        return f"{stem}{next(self.names)}"

    def generate(self) -> ReducibleProgram:
        threads, dtype = math.prod(self.grid), self.pick(f32, f32, f32, f32, f64)
        shapes = {"x": (threads + 2, _SLOTS), "table": (7,), "out": (threads, _SLOTS), "last": (threads,), "bins": (4,)}
        if self.updates_in_place:
            shapes |= {"state": (threads, _SLOTS), "rotated": (threads,), "ring": (threads,)}
        arguments: dict[str, Any] = {"n": self.random.randint(1, 6), "scale": 0.8125}
        for name, shape in (shapes | {"index": (threads,), "field": tuple(length + 2 for length in self.grid)}).items():
            type = i32 if name == "index" else self.pick(*[dtype] * 14, f16, bf16) if name in ("x", "out") else dtype
            steps = tuple(self.pick(1, 1, 1, -1, 2) for _ in shape)
            arguments[name] = Data(type, shape, steps, False, 0, Fill.SMOOTH, self.random.getrandbits(31), None)
        me = "kp.global_id()" if len(self.grid) == 1 else f"kp.global_id(0) * {self.grid[1]} + kp.global_id(1)"
        start = [f"me = {me}", f"T = kp.{dtype}", "a, b, c = T(x[me, 0]), T(x[me, 1]), T(scale)"]
        scope = _Scope(("a", "b", "c"), ("me", "index[me]", "n"), ("n",), is_converged=bool(self.workgroup))
        if self.workgroup:
            start.append("t = kp.local_id()")
            scope = replace(scope, uniforms=("n", "kp.group_id()"))
        if self.workgroup and self.pick(True, False):
            fill = f"common[t] = {self.value(scope)}"
            start += [f"common = kp.shared({self.workgroup[0]}, T)", fill, "kp.barrier()"]
            self.shared.append("common")
        together = self.block(scope, self.pick(2, 3))
        leave = f"last[me] = a * b + {self.value(scope, 1)}; return"
        apart = self.block(replace(scope, is_converged=False, jumps=(leave,)), self.pick(1, 2))
        body = suite("def generated(...)", *start, together, apart, "last[me] = a * b + c")
        return ReducibleProgram(
            Program(f"{_HELPERS}{body}\n", self.grid, self.workgroup, True, arguments, is_smooth=True)
        )

    # Expressions

    def below(self, scope: _Scope, limit: int, is_uniform: bool = False) -> str:
        integers = scope.uniforms if is_uniform else scope.integers
        return f"({self.pick(*integers)} {self.pick('+', '-', '* 2 +')} {self.pick(*integers, '1', '2')}) % {limit}"

    def own_element(self, scope: _Scope) -> str:
        """Of an array that is updated in place. No proof shows that each thread has its own element of `rotated`."""
        in_a_row = f"state[me, {self.pick('0', '1', 'n % 2', self.below(scope, _SLOTS))}]"
        return str(self.pick(in_a_row, in_a_row, in_a_row, "rotated[(me + n) % len(rotated)]"))

    def value(self, scope: _Scope, depth: int = 2) -> str:
        if depth and self.random.random() < 0.85:
            form = self.pick(*self.pick(*[_FORMS] * 7, _LIBRARY)).replace("{if}", self.condition(scope, depth - 1))
            text = f"({form.format(*(self.value(scope, depth - 1) for _ in range(form.count('{}'))))})"
            return optional(text, "T(scale)")
        slot = self.below(scope, _SLOTS)
        loads = [f"T(x[me, {slot}])", f"T(x[me + {self.pick(0, 1, 2)}, 2])", f"table[{self.below(scope, 13)} - 6]"]
        near = ", ".join(f"kp.global_id({axis}) + {self.pick(0, 1, 2)}" for axis in range(len(self.grid)))
        loads += [f"field[{near}]"] * (1 if self.has_loops else 6)
        loads += [f"{name}[{self.below(scope, _SLOTS)}]" for name in scope.locals * 3]
        loads += [f"{name}[{self.below(scope, math.prod(self.workgroup))}]" for name in self.shared]
        loads += [self.own_element(scope) for _ in range(6 * self.updates_in_place)]
        return str(self.pick(*scope.floats * 2, *loads))

    def condition(self, scope: _Scope, depth: int = 1) -> str:
        if self.pick(True, False):
            return f"{self.below(scope, self.pick(2, 3))} {self.pick('==', '!=')} 0"
        return f"{self.value(scope, min(depth, 1))} {self.pick('<', '>')} {self.pick(-0.4321, 0.1234, 0.8765)}"

    def control(self, scope: _Scope) -> str:
        if not scope.is_converged:
            return self.condition(scope)
        return str(self.pick(f"{self.below(scope, 2, True)} == 0", f"kp.group_max({self.value(scope, 0)}) > 0.8765"))

    # Statements

    def block(self, scope: _Scope, length: int | None = None) -> str:
        statements, count = [], length or self.pick(1, 2, 2, 3)
        if self.has_loops and self.random.random() < 0.15:
            scope = replace(scope, locals=(*scope.locals, self.name("local")))
            statements.append(f"{scope.locals[-1]} = kp.local({_SLOTS}, T)")
            statements.append(optional(f"{scope.locals[-1]}[{self.below(scope, _SLOTS)}] = {self.value(scope, 1)}"))
        return lines(*statements, *(optional(self.statement(scope)) for _ in range(count)))

    def statement(self, scope: _Scope) -> str:
        self.statements_left -= 1
        weights: dict[Callable[[_Scope], str], float] = {self.assignment: 5, self.store: 2.5}
        weights |= {self.jump: 2.5 * bool(scope.jumps), self.cooperation: 3 * scope.is_converged}
        if scope.depth and self.statements_left > 0:
            weights |= {
                self.branch: 3,
                self.helper: 1,
                self.for_loop: 4 * self.has_loops,
                self.while_loop: 3 * self.has_loops,
            }
        return self.random.choices(list(weights), list(weights.values()))[0](scope)

    def assignment(self, scope: _Scope) -> str:
        target = self.pick(*scope.floats, *(f"{name}[{self.below(scope, _SLOTS)}]" for name in scope.locals * 3))
        if self.updates_in_place and self.pick(True, True, False):
            target = self.own_element(scope)
        value, other = f"squash({self.value(scope)})", self.pick(*scope.floats)
        mixed = f"{target} = 0.5 * {target} + {value}"
        swap = f"{target}, {other} = {other}, {value}"
        return str(self.pick(mixed, mixed, swap, f"{target} += 0.2 * {value}", f"{target} *= 1 + 0.1 * {value}"))

    def store(self, scope: _Scope) -> str:
        slot, value = self.pick("0", "1", self.below(scope, _SLOTS)), self.value(scope, 1)
        place = self.below(scope, 4)
        atomic = self.pick(f"kp.atomic_add(bins, {place}, {value})", f"bins[{place}] {self.pick('+=', '-=')} {value}")
        return str(self.pick(atomic, *(f"out[me, {slot}] {sign} {value}" for sign in ("=", "=", "+=", "-="))))

    def jump(self, scope: _Scope) -> str:
        first = [optional(self.assignment(scope))] * self.pick(0, 1)
        return suite(f"if {self.control(scope)}", *first, self.pick(*scope.jumps))

    def cooperation(self, scope: _Scope) -> str:
        target, value = self.pick(*scope.floats), self.value(scope, 1)
        operation = self.pick("group_sum", "group_sum", "group_scan", "group_min", "group_max", "subgroup_sum", None)
        if operation:
            return f"{target} = 0.5 * {target} + squash(0.2 * kp.{operation}({value}))"
        if self.updates_in_place:
            neighbour = f"ring[me - t + {self.below(scope, self.workgroup[0])}]"
            update = f"ring[me] = 0.5 * ring[me] + squash({value})"
            return lines(update, "kp.barrier()", f"{target} *= squash({neighbour})", "kp.barrier()")
        name, threads = self.name("mail"), math.prod(self.workgroup)
        add = self.pick(f"kp.atomic_add({name}, t // 2, {target})", f"{name}[t // 2] += {target}")
        send = f"{name}[t] = {value}", "kp.barrier()", add, "kp.barrier()"
        receive = f"out[me, 2] += {name}[{self.below(scope, threads)}]"
        return lines(f"{name} = kp.shared({threads}, T)", *send, receive, "kp.barrier()")

    def nested(self, scope: _Scope) -> _Scope:
        """Threads that part ways here may not jump past a barrier that comes later."""
        parts = scope.is_converged and self.pick(True, False)
        inner = replace(scope, depth=scope.depth - 1)
        return replace(inner, is_converged=False, jumps=()) if parts else inner

    def branch(self, scope: _Scope) -> str:
        inner = self.nested(scope)
        headers = [f"{word} {self.control(inner)}" for word in ["if", "elif"][: self.pick(1, 1, 2)]]
        return lines(*(suite(header, self.block(inner)) for header in headers + ["else"] * self.pick(0, 1)))

    def loop_body(self, scope: _Scope, counter: str) -> str:
        integers, uniforms = (*scope.integers, counter, counter), (*scope.uniforms, *[counter] * scope.is_converged)
        jumps = (*scope.jumps, "break", "break", "continue")
        return self.block(replace(scope, integers=integers, uniforms=uniforms, jumps=jumps))

    def iterations(self, scope: _Scope) -> str:
        """The outermost loop sometimes passes the second digit of its checkpoints."""
        is_long = scope.depth == 2 and self.random.random() < 0.12
        return f"{self.below(scope, 4, scope.is_converged)} + {self.pick(15, 16) if is_long else self.pick(0, 1)}"

    def for_loop(self, scope: _Scope) -> str:
        inner, name = self.nested(scope), self.name("j")
        items = self.pick("range({})", "range({})", "range(2 * ({}), 0, -2)", "range(n, n + ({}) * n, n)", "range(3)")
        return suite(f"for {name} in {items.format(self.iterations(inner))}", self.loop_body(inner, name))

    def while_loop(self, scope: _Scope) -> str:
        inner, name = self.nested(scope), self.name("fuel")
        also = self.pick("", f" and ({name} > 2 or {self.control(inner)})")
        decrement = self.pick(f"{name} -= 1", f"{name} -= 1", f"{name} = {name} * 7 // 8")
        return lines(
            f"{name} = {self.iterations(inner)}",
            suite(f"while {name} > 0{also}", decrement, self.loop_body(inner, name)),
        )

    def helper(self, scope: _Scope) -> str:
        name, target = self.name("helper"), self.pick(*scope.floats)
        inner = replace(self.nested(scope), floats=("p", "q"))
        inner = replace(inner, jumps=("return p * 0.5", f"return squash({self.value(inner, 1)})"))
        definition = suite(f"def {name}(p, q)", self.block(inner), "return squash(p * q)")
        return lines(definition, f"{target} = {name}({target}, {self.value(scope, 0)})")
