"""The side of a workgroup that holds the tiles, in the layout of the tensor cores, and multiplies them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from kernelpy.backends.cuda.tensor_cores.native import step, value_of
from kernelpy.backends.cuda.tensor_cores.rings import Cursor, Ring, last_use
from kernelpy.backends.cuda.tensor_cores.wgmma import Wgmma
from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Buffer,
    Id,
    Instr,
    Program,
    Space,
    Statement,
    Value,
    all_blocks,
    constants,
    fixed_buffer,
    instructions,
    position,
)
from kernelpy.ir.types import Layout, bf16, f32, i32, u16, u32
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.layouts import Axis
from kernelpy.passes.tiles.registers import Fragment, RegisterTiles
from kernelpy.passes.tiles.window import Window

T = TypeVar("T")


class Consumer(RegisterTiles):
    def __init__(self, program: Program, groups: int, rings: dict[Value, Ring]) -> None:
        super().__init__(program, (Axis(32 * groups, run=1, band=8, repeats=2), Axis(4, run=2, band=4)))
        self.groups = groups
        self.rings = rings
        self.thread = self.index(position(Id.LOCAL, 0, i32, (self.threads,)))
        self.cursors: dict[Value, Cursor] = {}
        self.boxes: dict[Value, tuple[Index, Index]] = {}
        self.instructions: dict[Wgmma, None] = {}
        homes = {statement: block for block in all_blocks(program.body) for statement in block}
        self.last_uses = {load: last_use(homes[load], load) for load in rings}  # type: ignore[index]
        products = (instr for instr in instructions(program.body) if instr.op is ops.TILE_DOT)
        self.factor_loads -= {product.args[3] for product in products if product.args[4] in rings} - rings.keys()

    def barrier(self) -> None:
        step(self.b, f"kp_barrier<{self.threads}>()")

    def statement(self, statement: Statement) -> None:
        super().statement(statement)
        for load, user in self.last_uses.items():
            if statement is user:
                step(self.b, "kp_release({0})", self.boxes[load][1])

    def tile_instr(self, instr: Instr, args: tuple[Value, ...]) -> None:
        if instr in self.rings:
            self.boxes[instr] = self.cursors[instr].wait(for_room=False)
        else:
            super().tile_instr(instr, args)

    def product(self, instr: Instr, args: tuple[Value, ...]) -> Fragment:
        (height, width, depth), (left, right, addend) = constants(args[:3]), args[3:]
        if right not in self.rings:
            return super().product(instr, args)
        b, blocks = self.b, -(-height // self.layout[0].period)
        totals = self.in_registers("totals", _in_fours(self.whole_blocks(addend, instr.shape, blocks), 2))
        wgmma = Wgmma(
            left.dtype, width, self.is_across(left, 0) if left in self.rings else None, self.is_across(right, 1)
        )
        self.instructions[wgmma] = None
        head = f"kp_multiply<{wgmma.name}, {blocks}, {4 * self.groups}, {width}, {depth}>"
        right_box = f"kp_Box<{self.rings[right].rows}, {wgmma.right_is_across:d}>{{{{0}}}}"
        if left in self.rings:
            left_box = f"kp_Box<{self.rings[left].rows}, {wgmma.left_is_across:d}>{{{{1}}}}"
            step(
                b,
                f"{head}({{2}}, {left_box}, {right_box})",
                self.boxes[right][0],
                self.boxes[left][0],
                buffers=(totals,),
            )
        else:
            rows = self.whole_blocks(left, (height, depth), blocks)
            pairs = [[self.paired(*row[k : k + 2]) for k in range(0, len(row), 2)] for row in rows]
            held = self.in_registers("pairs", _in_fours(pairs, 1))
            step(b, f"{head}({{1}}, kp_Held{{{{2}}}}, {right_box})", self.boxes[right][0], buffers=(totals, held))
        count = width // 4
        places = [[(r * count + c) for c in range(count)] for r in range(2 * blocks)]
        loaded = {place: self.load(totals, self.index(k)) for k, place in enumerate(_in_fours(places, 2))}
        return [[loaded[place] for place in row] for row in places][: self.counts(instr.shape)[0]]

    def is_across(self, load: Value, axis: int) -> bool:
        assert isinstance(load, Instr)
        return bool(axis != constants(load.args[2:3])[0])

    def whole_blocks(self, tile: Value, shape: tuple[int, ...], blocks: int) -> Fragment:
        fragment = self.fragment(tile, shape)
        return fragment + fragment[:1] * (2 * blocks - len(fragment))

    def in_registers(self, name: str, values: Sequence[Value]) -> Buffer:
        array = fixed_buffer(values[0].dtype, name, Space.LOCAL, [len(values)], i32)
        for place, value in enumerate(values):
            self.store(array, [self.index(place)], value)
        return array

    def paired(self, low: Value, high: Value) -> Value:
        """Two halves in one word. One instruction rounds both, if they come from f32."""
        b = self.b
        sources = [
            x.args[0] for x in (low, high) if isinstance(x, Instr) and x.op is ops.CAST and x.args[0].dtype is f32
        ]
        if len(sources) == 2:
            return value_of(b, u32, f"kp_pair<{low.dtype is bf16:d}>({{0}}, {{1}})", *sources)
        words = [b.cast(b.emit(ops.BITCAST, x, dtype=u16), u32) for x in (low, high)]
        return b.emit(ops.OR, words[0], b.emit(ops.SHL_WRAPPING, words[1], 16))

    def across_threads(self, combine: ops.Op, values: list[Value], axis: int) -> list[Value]:
        if axis == 0:
            return super().across_threads(combine, values, axis)
        for distance in (1, 2):  # a row lies in four neighbouring lanes
            lane = self.b.emit(ops.XOR, self.thread.value, distance)
            values = [
                self.b.emit(combine, x, self.b.emit(ops.SUBGROUP_SHUFFLE, x, lane, dtype=x.dtype)) for x in values
            ]
        return values

    def store_inside(self, window: Window, tile: Value) -> None:
        b, array, shape = self.b, window.buffer, window.shape
        assert array.type is not None
        if array.type.layout < Layout.ALIGNED or array.dtype.bits < 16 or window.is_transposed or shape[1] % 8:
            return super().store_inside(window, tile)
        with b.when((self.index(window.origin[-1]) % 2).equals(0)) as branch:
            for row, values in zip(self.places(0, shape[0]), self.fragment(tile, shape), strict=True):
                for k, column in list(enumerate(self.places(1, shape[1])))[::2]:
                    with self.if_real(shape, row, column, once=True):
                        pair = values[k : k + 2]
                        if array.dtype.is_half:
                            word = self.paired(*pair)
                            pair = [
                                b.emit(ops.BITCAST, b.cast(x, u16), dtype=array.dtype)
                                for x in (word, b.emit(ops.SHR_WRAPPING, word, 16))
                            ]
                        b.emit(ops.STORE_PACK, *window.indices(row, column), *pair, target=array)
        with b.inside(branch.otherwise):
            super().store_inside(window, tile)


def _in_fours(rows: Sequence[Sequence[T]], run: int) -> list[T]:
    """In the order of the tensor cores: a run from one row, then the same from the other row of its block."""
    return [
        item
        for upper, lower in zip(rows[::2], rows[1::2], strict=True)
        for start in range(0, len(upper), run)
        for item in (*upper[start : start + run], *lower[start : start + run])
    ]
