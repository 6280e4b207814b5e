"""Writes random kernels with tiles, whose every value is a whole number.

A tile of a narrow type stays within `SMALL`. One of 32 bits may grow, and `tile_oracle` says if it grew too far.
"""

import random
from typing import NamedTuple

import numpy as np

import kernelpy as kp
from tests.support.values import small_numbers

SMALL = 4
KINDS = 3  # of thread: those whose numbers are equal modulo this do the same
_WIDE = ("f32", "i32")
_MOST_ELEMENTS = 2304  # a few transposes of this many fit the shared memory of any adapter
_ANY_LENGTHS = (2, 3, 4, 5, 7, 8, 12, 13, 16, 17, 20, 24, 32, 33, 40, 70)
_TENSOR_LENGTHS = ((16, 32), (16, 32, 8), (16, 32, 48), (16, 32, 64), (16, 32, 72), (16, 80), (16, 128), (16, 144))


class Program(NamedTuple):
    text: str
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]  # with a first axis of `KINDS`


class _Variable(NamedTuple):
    name: str
    shape: tuple[int, int]
    dtype: str


def draw(seed, for_tensor_cores):
    return _Writer(random.Random(seed), for_tensor_cores).program()


class _Writer:
    def __init__(self, rng, for_tensor_cores):
        self.rng, self.for_tensor_cores = rng, for_tensor_cores
        if for_tensor_cores:
            self.lengths, self.narrow = rng.choice(_TENSOR_LENGTHS), rng.choice(("f16", "bf16"))
        else:
            self.lengths = (rng.choice(_ANY_LENGTHS[:-1]), *rng.sample(_ANY_LENGTHS, rng.randint(0, 2)))
            self.narrow = rng.choice(("f16", "bf16", "i8", "i16"))
        self.dtypes = (*_WIDE, self.narrow)
        self.variables, self.counters, self.count = [], [], 0

    def chance(self, probability):
        return self.rng.random() < probability

    def one_of(self, **weights):
        return getattr(self, *self.rng.choices(list(weights), list(weights.values())))

    def name(self, letter):
        self.count += 1
        return f"{letter}{self.count}"

    # The kernel and its arguments

    def program(self):
        body = [line for _ in range(2) for line in self.definition(0)] + self.block(0, self.rng.randint(2, 4))
        body += [f"tile.store(out[me, {k}], (0, 0), {variable.name})" for k, variable in enumerate(self.variables)]
        names = [f"{role}_{dtype}" for role in ("x", "kept") for dtype in self.dtypes]
        head = [f"def tiles({', '.join(names[:3])}, vector, {', '.join(names[3:])}, line, out):"]
        lines = head + _indented(["me = kp.global_id()", f"kind = me % {KINDS}", *body])

        longest, sides = max(self.lengths), [max(v.shape[axis] for v in self.variables) for axis in (0, 1)]
        inputs = [self.laid_out(self.numbers((2, *self.sides()), dtype)) for dtype in self.dtypes]
        inputs.append(self.numbers((longest + 1,), "f32")[:: self.rng.choice((1, -1))])
        outputs = [self.numbers((KINDS, *self.sides()), dtype) for dtype in self.dtypes]
        outputs += [self.numbers((KINDS, longest), "f32"), self.numbers((KINDS, len(self.variables), *sides), "f32")]
        return Program("\n".join(lines), inputs, outputs)

    def sides(self):
        """A multiple of 8 makes the rows of 16-bit floats fit the fast copies."""
        longest = max(self.lengths)
        return [(longest + 8) // 8 * 8 if self.chance(0.6) else self.rng.randint(1, longest + 9) for _ in range(2)]

    def numbers(self, shape, dtype):
        numbers = small_numbers(shape, below=2 * SMALL + 1, seed=self.rng.getrandbits(32)) - SMALL
        return numbers.astype(getattr(kp, dtype).dtype)

    def laid_out(self, x):
        views = [x.swapaxes(1, 2), x[:, ::-1], x[..., ::-1], np.broadcast_to(x[:, :1], x.shape), x[..., :-3]]
        return self.rng.choice(views) if self.chance(0.4) else x

    # Statements, each as a list of lines

    def block(self, depth, count):
        nests, leaves = 3 * (depth < 2), bool(self.counters)
        choices = dict(definition=2, assignment=4, accumulation=3, swap=1, store=2, poke=0.5, leave=leaves)
        return [line for _ in range(count) for line in self.one_of(**choices, loop=nests, branch=nests / 2)(depth)]

    def inner_block(self, depth):
        outer = list(self.variables)
        lines = self.block(depth + 1, self.rng.choice((1, 1, 2, 3)))
        self.variables = outer
        return _indented(lines)

    def definition(self, depth):
        variable = _Variable(self.name("t"), self.shape(), self.rng.choice(("f32", *self.dtypes)))
        value = self.tile(variable.shape, variable.dtype, 2)
        self.variables.append(variable)
        return [f"{variable.name} = {value}"]

    def assignment(self, depth):
        name, shape, dtype = self.rng.choice(self.variables)
        return [f"{name} = {self.tile(shape, dtype, 2)}"]

    def accumulation(self, depth):
        name, shape, dtype = self.rng.choice(self.variables)
        return [f"{name} = {name} + {self.product(shape, dtype, 1)}"] if dtype in _WIDE else self.assignment(depth)

    def swap(self, depth):
        """Each value is needed after its variable has been overwritten."""
        pair = self.rng.sample(self.variables, 2)
        values = [self.tile(shape, dtype, self.rng.randint(0, 1)) for _, shape, dtype in pair]
        return [f"{pair[0].name}, {pair[1].name} = {', '.join(values)}"]

    def store(self, depth):
        shape, dtype = self.shape(), self.rng.choice(self.dtypes)
        if 1 in shape and self.chance(0.5):
            return [f"tile.store(line[me], {self.start()}, {self.tile(shape, dtype, 1)})"]
        return [f"tile.store(kept_{dtype}[me], ({self.start()}, {self.start()}), {self.tile(shape, dtype, 1)})"]

    def poke(self, depth):
        return [f"kept_{self.rng.choice(self.dtypes)}[me, 0, 0] = kind"]

    def leave(self, depth):
        return [f"if {self.condition()}:", *_indented([self.rng.choice(("break", "continue", "continue", "return"))])]

    def loop(self, depth):
        counter, iterations = self.name("k"), self.rng.choice(("kind", "kind + 1", "3 - kind", "2", "2 * kind + 1"))
        self.counters.append(counter)
        body = self.inner_block(depth)
        self.counters.pop()
        if self.chance(0.8):
            return [f"for {counter} in range({iterations}):", *body]
        return [f"{counter} = 0", f"while {counter} < {iterations}:", f"    {counter} += 1", *body]

    def branch(self, depth):
        lines = [f"if {self.condition()}:", *self.inner_block(depth)]
        return [*lines, "else:", *self.inner_block(depth)] if self.chance(0.5) else lines

    # Single numbers

    def varying(self):
        return self.rng.choice(("kind", *self.counters))

    def condition(self):
        if self.chance(0.1):
            return "kept_f32[me, 0, 0] > 0"
        return f"{self.varying()} {self.rng.choice(('==', '!=', '>'))} {self.rng.randint(0, 1)}"

    def start(self):
        step = 8 if self.for_tensor_cores and self.chance(0.7) else 1
        fixed = self.rng.choice((0, 0, 0, step, -step, step * self.rng.randint(-5, 5)))
        return f"{step * self.rng.choice((1, -1, 2))} * {self.varying()} + {fixed}" if self.chance(0.4) else str(fixed)

    def length(self, *beside):
        fitting = [n for n in self.lengths if n * max(beside, default=1) <= _MOST_ELEMENTS]
        return self.rng.choice(fitting) if self.chance(0.9) and fitting else 1

    def shape(self):
        height = self.length()
        return height, self.length(height)

    # Tiles, each as an expression of the given shape and dtype

    def tile(self, shape, dtype, depth):
        if self.chance(0.3 if depth else 0.7):
            names = [name for name, *kind in self.variables if kind == [shape, dtype]]
            names += [f"{name}.T" for name, *kind in self.variables if kind == [shape[::-1], dtype]]
            if names:
                return self.rng.choice(names)
        if not depth:
            return self.one_of(load=8, reload=2, constant=1, borrowed=4)(shape, dtype)
        choices = dict(arithmetic=3, masked=2, spread=1, cast=1, transposed=1, gather=0.3, reduction=6 * (1 in shape))
        return self.one_of(**choices, product=4)(shape, dtype, depth - 1)

    def load(self, shape, dtype):
        if 1 in shape and dtype == "f32" and self.chance(0.5):
            return f"tile.load({self.rng.choice(('vector', 'line[me]'))}, {self.start()}, {shape}, {self.fill()})"
        return self.window(f"x_{dtype}[{self.rng.choice(('0', '-1', 'kind % 2'))}]", shape)

    def reload(self, shape, dtype):
        return self.window(f"kept_{dtype}[me]", shape)

    def window(self, array, shape):
        turn, lengths = (".T", shape[::-1]) if self.chance(0.3) else ("", shape)
        return f"tile.load({array}, ({self.start()}, {self.start()}), {lengths}, {self.fill()}){turn}"

    def fill(self):
        return self.rng.choice((0, 0, 0, 0, 0, 1, -3, "kind"))

    def constant(self, shape, dtype):
        return f"tile.full({shape}, {self.rng.choice((0, 1, -2, 'kind'))}, kp.{dtype})"

    def borrowed(self, shape, dtype):
        """Whatever variable can be reduced and broadcast to the shape."""
        if not self.variables:
            return self.load(shape, dtype)
        text, lengths, source = self.rng.choice(self.variables)
        for axis in (0, 1):
            if lengths[axis] not in (1, shape[axis]):
                text = f"tile.{self.rng.choice(('min', 'max'))}({text}, {axis})"
        text = _converted(text, source, dtype)
        return text if lengths == shape else _fitted(f"({text} - {self.load(shape, dtype)})", dtype)

    def operands(self, shape, dtype, depth):
        """Two, of which one may be broadcast."""
        other = self.rng.choice((shape, shape, (shape[0], 1), (1, shape[1])))
        return self.rng.sample([self.tile(shape, dtype, depth), self.tile(other, dtype, depth)], 2)

    def arithmetic(self, shape, dtype, depth):
        (a, b), operator = self.operands(shape, dtype, depth), self.rng.choice(("+", "+", "-", "*", "min", "max"))
        return f"kp.{operator}({a}, {b})" if operator.isalpha() else _fitted(f"({a} {operator} {b})", dtype)

    def masked(self, shape, dtype, depth):
        rows, columns = f"tile.rows({shape[0]})", f"tile.columns({shape[1]})"
        masks = f"{columns} <= {rows} + {self.varying()}", f"{rows} % 3 == 1", f"{columns} > {self.varying()}"
        mask = self.rng.choice(masks) if self.chance(0.8) else f"{self.tile(shape, dtype, 0)} > 0"
        return f"kp.where({mask}, {', '.join(self.operands(shape, dtype, depth))})"

    def spread(self, shape, dtype, depth):
        """A row or a column that is broadcast by a tile whose elements make no difference."""
        line = self.tile(self.rng.choice(((shape[0], 1), (1, shape[1]))), dtype, depth)
        idle = self.tile(shape, dtype, 0)
        return self.rng.choice((f"({line} + {idle} * 0)", f"kp.where(kind < {KINDS}, {line}, {idle})"))

    def cast(self, shape, dtype, depth):
        source = self.rng.choice([other for other in self.dtypes if other != dtype])
        return _converted(self.tile(shape, source, depth), source, dtype)

    def transposed(self, shape, dtype, depth):
        return f"{self.tile(shape[::-1], dtype, depth)}.T"

    def gather(self, shape, dtype, depth):
        return _converted(f"vector[{self.tile(shape, 'i32', depth)} % len(vector)]", "f32", dtype)

    def reduction(self, shape, dtype, depth):
        axis = self.rng.choice([axis for axis in (0, 1) if shape[axis] == 1])
        whole = (shape[0], self.length(*shape)) if axis else (self.length(*shape), shape[1])
        name = self.rng.choice(("sum", "sum", "min", "max"))
        text = f"tile.{name}({self.tile(whole, dtype, depth)}, {axis})"
        return _converted(text, _total_of(dtype), dtype) if name == "sum" else text

    def product(self, shape, dtype, depth):
        inner = self.length(*shape)
        factor = self.narrow if self.chance(0.9 if self.for_tensor_cores else 0.3) else self.rng.choice(_WIDE)
        left, right = (
            self.load(lengths, factor) if self.chance(plain) else self.tile(lengths, factor, depth)
            for lengths, plain in (((shape[0], inner), 0.4), ((inner, shape[1]), 0.8 if self.for_tensor_cores else 0.4))
        )
        return _converted(f"({left} @ {right})", _total_of(factor), dtype)


def _total_of(dtype):
    return "i32" if dtype.startswith("i") else "f32"


def _converted(text, source, dtype):
    if source == dtype:
        return text
    return f"{text}.astype(kp.{dtype})" if dtype in _WIDE else _fitted(text, dtype)


def _fitted(text, dtype):
    """Back within `SMALL`, if the type is narrow. 16-bit floats come from f32, as they do in real kernels."""
    if dtype in _WIDE:
        return text
    return f"(({text}.astype(kp.i32) & {2 * SMALL - 1}) - {SMALL}).astype(kp.{_total_of(dtype)}).astype(kp.{dtype})"


def _indented(lines):
    return [f"    {line}" for line in lines]
