"""Writes a matrix product with a thread for each tile of its result, and with whatever users do to its factors.

Only such programs are reshaped for the tensor cores: transposed, coarsened, run in clusters, or looked ahead in.
"""

from __future__ import annotations

from random import Random

from kernelpy.ir.types import DType, bf16, f8e4m3, f16, f32, i8, i16, i32, u8
from kernelpy.testing.programs.program import Data, Fill, Grade, Program
from kernelpy.testing.programs.reducible import ReducibleProgram, optional, suite
from kernelpy.testing.programs.tiles.expressions import Expressions, Shape, converted, total_of

Place = tuple[str, str]  # of a tile, by the names of its row and its column

_SHAPES = (16, 128), (64, 16), (64, 64), (64, 128), (128, 32), (128, 64), (128, 128), (48, 80)
_TYPES = f16, bf16, f16, bf16, i8, u8, f8e4m3, f32
_MOST_ELEMENTS = 1 << 17  # of the result


def generate(seed: int, number: int) -> ReducibleProgram:
    return _Writer(Random(f"products/{seed}/{number}")).program()


class _Writer(Expressions):
    def __init__(self, random: Random) -> None:
        super().__init__(random, for_tensor_cores=True)
        self.narrow, self.depth = self.pick(*_TYPES), self.pick(32, 64)
        self.total = total_of(self.narrow)
        self.arguments: dict[str, Data] = {}
        self.tile_shape: Shape = self.pick(*_SHAPES)
        height, width = self.tile_shape
        down = self.random.randint(1, 5)
        self.grid = down, self.random.randint(1, min(5, _MOST_ELEMENTS // (down * height * width)))
        self.extents = {"i": down * height, "j": self.grid[1] * width, "k": self.pick(1, 2, 3, 7) * self.depth, "0": 64}

    def program(self) -> ReducibleProgram:
        height, width = self.tile_shape
        before, terms = self.attention() if self.narrow.is_half and self.chance(0.3) else ([], self.terms())
        end = self.pick(self.extents["k"], self.extents["k"], f"min(i + 1, {self.extents['k']})" if before else 1)
        body = [
            f"i, j = kp.global_id(0) * {height}, kp.global_id(1) * {width}",
            f"total = kp.tile.full({self.tile_shape}, 0, kp.{self.total})",
            *before,
            suite(f"for k in range(0, {end}, {self.depth})", *terms),
            *(optional(f"total = {self.finishing()}") for _ in range(self.pick(0, 1, 1, 3))),
            self.result(),
        ]
        source = suite("def generated(...)", *body) + "\n"
        return ReducibleProgram(Program(source, self.grid, None, True, self.arguments, fills_gpu=True, has_tiles=True))

    def terms(self) -> list[str]:
        (height, width), tf32 = self.tile_shape, ", tf32=True" * (self.narrow is f32)
        sides = (("i", "k"), (height, self.depth)), (("k", "j"), (self.depth, width))
        pairs = [", ".join(self.factor(*side) for side in sides) for _ in range(self.pick(1, 1, 2))]
        return [f"total = total + kp.tile.dot({pair}{tf32})" for pair in pairs]

    def attention(self) -> tuple[list[str], list[str]]:
        """Two products, of which the second takes the first's result."""
        (height, width), keys = self.tile_shape, self.depth
        mask = f"i + kp.tile.rows({height}) >= k + kp.tile.columns({keys})"
        weights = converted(f"kp.where({mask}, scores, 0)" if self.chance(0.5) else "scores", f32, self.narrow)
        return [f"query = {self.factor(('i', '0'), (height, 64))}"], [
            f"scores = query @ {self.factor(('0', 'k'), (64, keys))}",
            f"total = -total + {weights} @ {self.factor(('k', 'j'), (keys, width))}",
        ]

    def factor(self, place: Place, shape: Shape) -> str:
        write = self.one_of(placed=6, cut=1, picked=1, windowed=2, scaled=2)
        if self.chance(0.5):
            return f"{write(place[::-1], shape[::-1], self.narrow)}.T"
        return str(write(place, shape, self.narrow))

    def placed(self, place: Place, shape: Shape, dtype: DType) -> str:
        return f"kp.tile.load({self.matrix(place, dtype)}, ({', '.join(place)}), {shape}, {self.pick(0, 0, 0, 0, 1)})"

    def cut(self, place: Place, shape: Shape, dtype: DType) -> str:
        """From a tile that is deeper."""
        start, axis = self.pick(0, 32, 32, 8), int(place[0] in "ij")
        whole = (shape[0], shape[1] + 32) if axis else (shape[0] + 32, shape[1])
        steps = f"{start}:{start + shape[axis]}"
        return self.placed(place, whole, dtype) + (f"[:, {steps}]" if axis else f"[{steps}, :]")

    def picked(self, place: Place, shape: Shape, dtype: DType) -> str:
        array = self.matrix(place, dtype)
        rows, columns = f"{place[0]} + kp.tile.rows({shape[0]})", f"{place[1]} + kp.tile.columns({shape[1]})"
        return f"{array}[({rows}) * 3 % len({array}), ({columns}) % {array}.shape[1]]"

    def windowed(self, place: Place, shape: Shape, dtype: DType) -> str:
        """As a convolution gathers: each run of columns comes from a row further on, and some lie outside."""
        array, run = self.matrix(place, dtype), self.pick(4, 8, 16, 16, 24, 64)
        columns, shift = f"({place[1]} + kp.tile.columns({shape[1]}))", self.pick(0, 0, 0, 8, 3)
        start = f"({place[0]} + kp.tile.rows({shape[0]}) - {self.pick(0, 5)})"
        row = (
            f"({self.pick(start, f'{start} % len({array})', f'{start} * 40 // {array}.shape[1]')} + {columns} // {run})"
        )
        limit = self.pick(f"{array}.shape[1]", f"{array}.shape[1] // 16 * 16")
        inside = f"({row} >= 0) & ({row} < len({array})) & ({columns} % {run} + {shift} < {limit})"
        column = f"({columns} % {run} + {shift})"
        column += f" % {array}.shape[1]" * (run + shift > self.arguments[array].shape[1] or self.chance(0.2))
        loaded = f"{array}[kp.where({inside}, {row}, 0), {column}]"
        return self.pick(f"kp.where({inside}, {loaded}, 0)", f"kp.where(~({inside}), 0, {loaded})")

    def scaled(self, place: Place, shape: Shape, dtype: DType) -> str:
        codes, scales = self.placed(place, shape, i8), self.placed(place, (shape[0], 1), f32)
        return converted(f"({codes}.astype(kp.i32) * {scales}.astype(kp.i32))", i32, dtype)

    def finishing(self) -> str:
        (height, width), dtype = self.tile_shape, self.total
        if self.chance(0.2):
            return f"kp.where(i + kp.tile.rows({height}) < j + kp.tile.columns({width}), total, 0)"
        if self.chance(0.15):
            return f"total - kp.tile.max(total, {self.pick(0, 1)})"
        place, shape = self.pick((("i", "j"), self.tile_shape), (("0", "j"), (1, width)), (("i", "0"), (height, 1)))
        return self.pick("total + {}", "kp.max(total, {})").format(self.placed(place, shape, dtype))

    def result(self) -> str:
        adds = self.chance(0.15)
        dtype = self.total if adds else self.pick(self.total, bf16, f16, i16, i8)
        place, turn = self.pick((("i", "j"), ""), (("i", "j"), ""), (("j", "i"), ".T"))
        value = converted(f"total{turn}", self.total, dtype)
        out = self.matrix(place, dtype, Grade.PORTABLE)
        return f"kp.tile.{'atomic_add' if adds else 'store'}({out}, ({', '.join(place)}), {value})"

    def matrix(self, place: Place, dtype: DType, grade: Grade | None = None) -> str:
        """A new argument. Most stop within the last tile, at a length that suits the fast copies."""
        shortfalls = 0, 0, 0, 0, 16, 16, 3, -16 if grade is None else 0
        shape = tuple(self.extents[axis] - self.pick(*shortfalls) or 8 for axis in place)
        name, seed = f"x{len(self.arguments)}", self.random.randrange(1000)
        self.arguments[name] = Data(dtype, shape, (1, 1), False, 0, Fill.TINY, seed, grade, self.chance(0.5))
        return name
