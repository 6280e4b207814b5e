"""Writes a program with tiles that `kp.vjp` must accept. Its floats stay moderate, and are smooth almost everywhere."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from random import Random
from typing import Any

from kernelpy.ir.types import bf16, f16, f32, f64
from kernelpy.testing.programs.program import Data, Fill, Program
from kernelpy.testing.programs.reducible import ReducibleProgram, lines, optional, suite

Shape = tuple[int, int]

_HELPERS = """\
def squash(x):
    return 2 * x / (abs(x) + 2)

def follow(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]

"""
_FORMS = "{} + {}", "{} - {}", "{} * {}", "{} / (2 + abs({}))", "max({}, {} + 0.0123)", "kp.tanh({}) * {}"
_GRID, _LONGEST, _OUTPUTS = (2, 3), 8, 4


def generate(seed: int, number: int, length: int) -> ReducibleProgram:
    return _Writer(Random(f"smooth tiles/{seed}/{number}")).program(length)


class _Writer:
    def __init__(self, random: Random) -> None:
        self.random, self.names = random, itertools.count()
        self.lengths = [1, *[self.pick(2, 4, 8), self.pick(3, 4, 5, 8)] * 2]
        self.variables: dict[str, Shape] = {}
        self.counters: list[tuple[str, int]] = []  # each with its step

    def pick(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def name(self, stem: str) -> str:
        return f"{stem}{next(self.names)}"

    def shape(self) -> Shape:
        return self.pick(*self.lengths), self.pick(*self.lengths)

    def program(self, length: int) -> ReducibleProgram:
        dtype = self.pick(f32, f32, f32, f64)
        body = [
            self.definition(),
            self.definition(),
            *(self.statement(0) for _ in range(min(length, self.pick(1, 2, 3)))),
        ]
        results = list(self.variables)[-_OUTPUTS:]
        body += [optional(f"kp.tile.store(out[i, j, {at}], (0, 0), {name})") for at, name in enumerate(results)]
        start = "i, j = kp.global_id(0), kp.global_id(1)", f"T = kp.{dtype}"
        last = f"kp.tile.store(last[i], j, scale * {self.tile((1, 1), 0)})"
        side = _LONGEST + 2
        shapes = {"x": (2, 19, 11), "y": (13, 21), "vector": (17,), "kept": (*_GRID, side, side), "totals": (side, 13)}
        arguments: dict[str, Any] = {"n": self.random.randint(1, 19), "scale": 0.8125}
        for name, shape in (shapes | {"out": (*_GRID, _OUTPUTS, _LONGEST, _LONGEST), "last": _GRID}).items():
            type = self.pick(*[dtype] * 6, f16, bf16) if name == "x" else dtype
            steps = tuple(self.pick(1, 1, 1, 1, -1, 2) for _ in shape)
            arguments[name] = Data(type, shape, steps, False, 0, Fill.SMOOTH, self.random.getrandbits(31), None)
        source = f"{_HELPERS}{suite('def generated(...)', *start, *body, last)}\n"
        return ReducibleProgram(Program(source, _GRID, None, True, arguments, is_smooth=True))

    # Expressions

    def tile(self, shape: Shape, depth: int) -> str:
        if not depth:
            held = [name for name, own in self.variables.items() if own == shape]
            held += [f"{name}.T" for name, own in self.variables.items() if own[::-1] == shape]
            return str(self.pick(*held)) if held and self.pick(True, False) else self.load(shape)
        forms: dict[Callable[[Shape, int], str], float] = {self.arithmetic: 4, self.product: 4, self.reduction: 2}
        forms |= {self.choice: 1, self.rearranged: 2, self.along_an_axis: 1, self.tile: 1}
        text = self.random.choices(list(forms), list(forms.values()))[0](shape, depth - 1)
        return optional(f"({text})", f"kp.tile.full({shape}, scale, T)")

    def broadcast(self, shape: Shape, depth: int) -> str:
        if self.random.random() < 0.2:
            return str(self.pick("T(scale)", "vector[i + j]", "y[j, 2] * scale"))
        return self.tile(self.pick(shape, shape, (1, shape[1]), (shape[0], 1)), depth)

    def origin(self, extent: int) -> str:
        moving = [name if step >= extent else f"{name} * {extent}" for name, step in self.counters]
        tiled = [f"{place} * {extent}" for place in ("i", "j", "(3 * i + j) // 2", "((3 * i + j) % 4 - 1)")]
        return str(self.pick("0", "0", "j - 1", "n - 3", *tiled, *moving * 4))

    def mask(self, shape: Shape) -> str:
        rows = f"kp.tile.rows({shape[0]}) + {self.pick('i', 'j', '1')}"
        return f"({rows} {self.pick('>=', '!=')} kp.tile.columns({shape[1]}))"

    def load(self, shape: Shape) -> str:
        rows, columns = shape
        if self.random.random() < 0.1:
            return f"y[(kp.tile.rows({rows}) * j + i) % 13, kp.tile.columns({columns}) - 2]"
        options = self.pick("", "", "", ", fill=0.5", ", fill=scale", f", mask={self.mask(shape)}")
        if 1 in shape and self.pick(True, False):
            return f"kp.tile.load(vector, {self.origin(rows * columns)}, {shape}{options})"
        array = self.pick("x[i]", "x[i]", "x[j // 2]", "y", "y", "y[1:n, ::-2]")
        if self.random.random() < 0.3:
            return f"T(kp.tile.load({array}, ({self.origin(columns)}, {self.origin(rows)}), {shape[::-1]}).T)"
        return f"T(kp.tile.load({array}, ({self.origin(rows)}, {self.origin(columns)}), {shape}{options}))"

    def arithmetic(self, shape: Shape, depth: int) -> str:
        operands = [self.tile(shape, depth), self.broadcast(shape, depth)]
        return str(self.pick(*_FORMS).format(*self.random.sample(operands, 2)))

    def choice(self, shape: Shape, depth: int) -> str:
        return f"kp.where({self.mask(shape)}, {self.broadcast(shape, depth)}, {self.broadcast(shape, depth)})"

    def product(self, shape: Shape, depth: int) -> str:
        k = self.pick(*self.lengths)
        return f"{self.tile((shape[0], k), depth)} @ {self.tile((k, shape[1]), depth)}"

    def reduction(self, shape: Shape, depth: int) -> str:
        axis, k = self.pick(0, 1), self.pick(*self.lengths)
        reduced = self.tile((shape[0], k) if axis else (k, shape[1]), depth)
        return f"kp.tile.{self.pick('sum', 'sum', 'max', 'min')}({reduced}, {axis}) * {self.tile(shape, 0)}"

    def rearranged(self, shape: Shape, depth: int) -> str:
        (rows, columns), kind = shape, self.pick("slice", "reshape", "concat", "index")
        if kind == "slice":
            part = f"{self.pick('1:', ':-1', ':0:-1')}, {self.pick('::2', '::-2')}"
            return f"{self.tile((rows + 1, 2 * columns), depth)}[{part}]"
        if kind == "concat" and rows > 1:
            return f"kp.tile.concat(({self.tile((1, columns), depth)}, {self.tile((rows - 1, columns), depth)}))"
        if kind == "index":
            return f"{self.tile((3, columns), depth)}[(kp.tile.rows({rows}) * j + i) % 3, kp.tile.columns({columns})]"
        return f"{self.tile((columns, rows), depth)}.reshape({rows}, {columns})"

    def along_an_axis(self, shape: Shape, depth: int) -> str:
        tile, axis = self.tile(shape, depth), self.pick(0, 1)
        scan = f"scan(follow, (squash({tile}) * 0.5, {self.tile(shape, 0)}), {axis})[1]"
        return "kp.tile." + str(self.pick(f"cumsum({tile}, {axis})", f"topk({tile}, {shape[axis]}, {axis})[0]", scan))

    # Statements

    def statement(self, depth: int) -> str:
        kinds: dict[Callable[[], str], float] = {self.assignment: 2, self.accumulation: 3, self.write: 2}
        kinds |= {self.jump: 0.5 * bool(self.counters)}
        if depth < 2:
            kinds |= {
                lambda: self.loop(depth): 6 - 4 * depth,
                lambda: self.branch(depth): 1,
                self.softmax: 3 - 2 * depth,
            }
        return optional(self.random.choices(list(kinds), list(kinds.values()))[0]())

    def block(self, depth: int) -> list[str]:
        return [self.statement(depth + 1) for _ in range(self.pick(1, 1, 2))]

    def definition(self) -> str:
        name, shape = self.name("t"), self.shape()
        text = f"{name} = {self.tile(shape, 1)}"
        self.variables[name] = shape
        return text

    def assignment(self) -> str:
        name, shape = self.pick(*self.variables.items())
        return f"{name} = 0.5 * {name} + squash({self.tile(shape, 2)})"

    def accumulation(self) -> str:
        name, shape = self.pick(*self.variables.items())
        term = self.pick("{}", "squash({})").format(self.product(shape, self.pick(0, 0, 1)))
        return f"{name} {self.pick('+=', '+=', '-=')} {term}"

    def write(self) -> str:
        rows, columns = shape = self.shape()
        value, mask = self.tile(shape, 1), self.pick("", "", f", mask={self.mask(shape)}")
        if self.random.random() < 0.15:
            return f"kept[i, j, kp.tile.rows({rows}) + 1, {columns - 1} - kp.tile.columns({columns})] = {value}"
        function, array = self.pick(("store", "kept[i, j]"), ("atomic_add", "kept[i, j]"), ("atomic_add", "totals"))
        return f"kp.tile.{function}({array}, ({self.origin(rows)}, {self.origin(columns)}), {value}{mask})"

    def condition(self) -> str:
        return f"({self.pick('i', 'j', 'i + j', *(f'{name} // {step} + j' for name, step in self.counters))}) % 2 == 0"

    def jump(self) -> str:
        return suite(f"if {self.condition()}", self.pick("break", "continue", "return"))

    def branch(self, depth: int) -> str:
        return suite(f"if {self.condition()}", *self.block(depth))

    def iterating(self, body: Callable[[], list[str]]) -> str:
        name, step = self.name("k"), self.pick(1, max(self.lengths), max(self.lengths))
        start, stop = self.pick("0", "0", f"j * {step}", f"(i - 1) * {step}"), self.pick("j + 1", "3", "4 - j", "n % 5")
        self.counters.append((name, step))
        statements = body()
        self.counters.pop()
        if self.random.random() < 0.85:
            return suite(f"for {name} in range({start}, ({stop}) * {step}, {step})", *statements)
        return lines(f"{name} = {start}", suite(f"while {name} < ({stop}) * {step}", f"{name} += {step}", *statements))

    def loop(self, depth: int) -> str:
        return self.iterating(lambda: self.block(depth))

    def softmax(self) -> str:
        """An online one. Some of its results depend on the maximum, and some of its sums are rescaled wrongly."""
        (name, shape), keys = self.pick(*self.variables.items()), self.pick(*self.lengths)
        top, weight, total = map(self.name, ("top", "weight", "total"))
        lowest = self.pick("-3", "-math.inf")
        exp = self.pick("kp.exp({})", "kp.exp({})", "kp.exp2(({}) * scale)").format

        def body() -> list[str]:
            return [
                f"scores = squash({self.product((shape[0], keys), 0)})",
                f"new = max({top}, kp.tile.max(scores, 1))",
                f"p, shrink = {exp('scores - new')}, {exp(f'{top} - new')}",
                f"{weight} = {weight} * shrink + kp.tile.sum(p, 1)",
                f"{total} = {total} * {self.pick(*['shrink'] * 9, '1')} + p @ {self.load((keys, shape[1]))}",
                f"{top} = new",
                *[f"{name} += {total} / {weight}"] * (self.random.random() < 0.1),
            ]

        divisor = f"kp.where({weight} == 0, 1, {weight})"
        result = self.pick(
            *[f"{total} / {divisor}"] * 4,
            f"{total} / ({weight} + 0.5)",
            f"kp.log({divisor}) + kp.where({top} == -math.inf, 0, {top})",
            total,
        )
        firsts = (top, (shape[0], 1), lowest), (weight, (shape[0], 1), self.pick(0, 0, 1)), (total, shape, 0)
        start = lines(*("{} = kp.tile.full({}, {}, T)".format(*first) for first in firsts))
        return lines(start, self.iterating(body), f"{name} = {name} * 0.5 + {result}")
