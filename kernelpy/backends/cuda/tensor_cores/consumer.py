"""The side of a workgroup that holds the tiles, in the layout of the tensor cores, and multiplies them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from kernelpy.backends.cuda.tensor_cores.native import step, value_of
from kernelpy.backends.cuda.tensor_cores.rings import Cursor, Ring, last_use
from kernelpy.backends.cuda.tensor_cores.streams import Stream, stream_in
from kernelpy.backends.cuda.tensor_cores.wgmma import Wgmma
from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Breakable,
    Buffer,
    Id,
    Instr,
    Program,
    Shape,
    Space,
    Statement,
    Value,
    const,
    constants,
    fixed_buffer,
    is_const,
    position,
)
from kernelpy.ir.tiles import Access
from kernelpy.ir.traversal import all_blocks, instructions
from kernelpy.ir.types import Layout, bf16, f32, i32, u16, u32
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.layouts import Axis
from kernelpy.passes.tiles.products import MultiplyingTiles
from kernelpy.passes.tiles.registers import Fragment
from kernelpy.passes.tiles.spreading import is_tf32
from kernelpy.passes.tiles.window import Window, is_masked, is_of_whole_matrix

T = TypeVar("T")


class Consumer(MultiplyingTiles):
    def __init__(self, program: Program, groups: int, rings: dict[Value, Ring]) -> None:
        super().__init__(program, (Axis(32 * groups, run=1, band=8, repeats=2), Axis(4, run=2, band=4)))
        self.groups = groups
        self.rings = rings
        self.thread = self.index(position(Id.LOCAL, 0, i32, (self.threads,)))
        self.cursors: dict[Value, Cursor] = {}
        self.boxes: dict[Value, tuple[Index, Index]] = {}
        self.instructions: dict[Wgmma, None] = {}
        homes = {statement: block for block in all_blocks(program.body) for statement in block}
        self.last_uses = {load: last_use(homes[load], load) for load in homes if load in rings}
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

    def region(self, old: Breakable) -> None:
        stream = stream_in(old, self.rings)
        return super().region(old) if stream is None else self.overlap(old, stream)

    def overlap(self, loop: Breakable, stream: Stream) -> None:
        """Each product starts before the last has ended, so its boxes are released a trip late."""
        b, (read, product, write) = self.b, stream
        self.access_cell(read, ())
        totals, loads = self.accumulators(read, product.shape), product.args[3:5]
        owed = [b.declare("owed", const(u32, 0)) for _ in loads]

        def release_owed() -> None:
            with b.when(b.emit(ops.NE, b.read(owed[0]), 0)):
                for cell in owed:
                    step(b, "kp_release({0})", b.read(cell))

        with b.inside(self.open_region(loop).body):
            self.block([statement for statement in loop.body if statement not in stream])
            self.multiply(product, totals, unfinished=1)
            release_owed()
            for cell, load in zip(owed, loads, strict=True):
                b.write(cell, self.boxes[load][1].value)
        step(b, f"kp_finish_products<0, {totals.size}>({{0}})", buffers=(totals,))
        release_owed()
        self.fragments[product] = self.accumulated(totals, product.shape)
        self.access_cell(write, (product,))

    def product(self, instr: Instr, args: tuple[Value, ...]) -> Fragment:
        if args[4] not in self.rings:
            return super().product(instr, args)
        totals = self.accumulators(args[5], instr.shape)
        self.multiply(instr, totals, unfinished=0)
        return self.accumulated(totals, instr.shape)

    def multiply(self, product: Instr, totals: Buffer, unfinished: int) -> None:
        (height, width, depth), (left, right) = constants(product.args[:3]), map(self.value, product.args[3:5])
        is_held, sizes = left not in self.rings, f"{self.blocks(height)}, {4 * self.groups}, {width}, {depth}"
        if is_tf32(product):
            head, box, tail = f"kp_multiply_tf32<{sizes}, {is_held:d}>", "kp_Words", ""
        else:
            wgmma = Wgmma(left.dtype, width, None if is_held else self.is_across(left, 0), self.is_across(right, 1))
            self.instructions[wgmma] = None
            head = f"kp_multiply<{wgmma.name}, {sizes}, {unfinished}, {is_const(product.args[5], 0):d}>"
            box, tail = "kp_Box", ", kp_warpgroup"
        right_box, right_at = f"{box}<{self.box_form(right, 1)}>{{{{0}}}}{tail}", self.boxes[right][0]
        if is_held:
            held, operand = self.held_factor(product, self.whole_blocks(left, (height, depth)))
            step(self.b, f"{head}({{1}}, {operand}, {right_box})", right_at, buffers=(totals, held))
        else:
            left_box = f"{box}<{self.box_form(left, 0)}>{{{{1}}}}"
            step(self.b, f"{head}({{2}}, {left_box}, {right_box})", right_at, self.boxes[left][0], buffers=(totals,))

    def held_factor(self, product: Instr, rows: Fragment) -> tuple[Buffer, str]:
        """The left factor's registers, and how the call passes them."""
        if is_tf32(product):
            return self.in_registers("factors", _in_fours(rows, 2)), "{2}"
        pairs = [[self.paired(*row[k : k + 2]) for k in range(0, len(row), 2)] for row in rows]
        return self.in_registers("pairs", _in_fours(pairs, 1)), "kp_Held{{2}}"

    def box_form(self, load: Value, axis: int) -> str:
        return f"{self.rings[load].rows}, {self.is_across(load, axis):d}"

    def accumulators(self, tile: Value, shape: Shape) -> Buffer:
        return self.in_registers("totals", _in_fours(self.whole_blocks(tile, shape), 2))

    def accumulated(self, totals: Buffer, shape: Shape) -> Fragment:
        height, width = self.counts(shape)
        places = [[(r, c) for c in range(width)] for r in range(2 * self.blocks(shape[0]))]
        loaded = {place: self.load(totals, self.index(k)) for k, place in enumerate(_in_fours(places, 2))}
        return [[loaded[place] for place in row] for row in places[:height]]

    def blocks(self, height: int) -> int:
        """Of 16 rows, for each warp."""
        return -(-height // self.layout[0].period)

    def is_across(self, load: Value, axis: int) -> bool:
        assert isinstance(load, Instr)
        return bool(axis != constants(load.args[2:3])[0])

    def whole_blocks(self, tile: Value, shape: Shape) -> Fragment:
        fragment = self.fragment(tile, shape)
        return fragment + fragment[:1] * (2 * self.blocks(shape[0]) - len(fragment))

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
            values = [self.b.emit(combine, x, self.from_neighbour(x, distance)) for x in values]
        return values

    def from_neighbour(self, value: Value, distance: int) -> Value:
        lane = self.b.emit(ops.XOR, self.thread.value, distance)
        return self.b.emit(ops.SUBGROUP_SHUFFLE, value, lane, dtype=value.dtype)

    def store_inside(self, instr: Instr, window: Window, access: Access) -> None:
        """A row's four lanes write whole sectors of 32 bytes, which memory takes much faster than parts of them."""
        b, array, shape, tile = self.b, window.buffer, window.shape, access.value
        assert array.type is not None
        is_plain = instr.op is ops.TILE_STORE and is_of_whole_matrix(instr) and not is_masked(instr)
        can_pack = array.type.layout is Layout.ALIGNED and array.dtype.bits >= 16 and not window.is_transposed
        if not (is_plain and can_pack) or shape[1] % 32:
            return super().store_inside(instr, window, access)
        run = 8 if array.dtype.is_half else 2
        with b.when((self.index(window.sides[-1].origin) % run).equals(0)) as branch:
            for row, values in zip(self.places(0, shape[0]), self.fragment(tile, shape), strict=True):
                for k in range(0, len(values), run):
                    column, part = self.coordinate(1) * run + 4 * k, values[k : k + run]
                    part = self.eight_in_a_row(part) if array.dtype.is_half else part
                    with self.if_real((shape[0], 8), row, column, once=True):
                        b.emit(ops.STORE_PACK, *window.indices(row, column), *part, target=array)
        with b.inside(branch.otherwise):
            super().store_inside(instr, window, access)

    def eight_in_a_row(self, halves: Sequence[Value]) -> list[Value]:
        """Four lanes with a pair from each of four groups of columns trade, until each has one whole group."""
        b, words = self.b, [self.paired(*halves[k : k + 2]) for k in range(0, 8, 2)]
        for distance, low in ((1, 0), (1, 2), (2, 0), (2, 1)):
            is_high = b.emit(ops.NE, b.emit(ops.AND, self.thread.value, distance), 0)
            got = self.from_neighbour(b.emit(ops.SELECT, is_high, words[low], words[low + distance]), distance)
            words[low] = b.emit(ops.SELECT, is_high, got, words[low])
            words[low + distance] = b.emit(ops.SELECT, is_high, words[low + distance], got)
        bits = (b.cast(b.emit(ops.SHR_WRAPPING, word, shift), u16) for word in words for shift in (0, 16))
        return [b.emit(ops.BITCAST, half, dtype=halves[0].dtype) for half in bits]


def _in_fours(rows: Sequence[Sequence[T]], run: int) -> list[T]:
    """In the order of the tensor cores: a run from one row, then the same from the other row of its block."""
    return [
        item
        for upper, lower in zip(rows[::2], rows[1::2], strict=True)
        for start in range(0, len(upper), run)
        for item in (*upper[start : start + run], *lower[start : start + run])
    ]
