"""Lowers tiles for the tensor cores of sm_80 and later.

A workgroup splits in two. The *producer* follows the kernel's control flow, which never depends on a
tile, and only copies factors of products into shared memory. The *consumers* do the rest. Each load
has a `Ring` of boxes, so the producer runs ahead: into later trips of a loop, and into the next thread
of the grid, since a workgroup stays to run many. `tiles.cuh` has the instructions for each architecture.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from kernelpy.analysis.effects import escapes, memory_bytes, use_counts, written_arrays
from kernelpy.analysis.uniformity import Divergence
from kernelpy.backends.cuda.wgmma import Wgmma
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import (
    Block,
    Buffer,
    For,
    Id,
    Instr,
    Loop,
    Native,
    Position,
    Program,
    Space,
    Statement,
    Value,
    all_blocks,
    const,
    constants,
    fixed_buffer,
    instructions,
    operands,
    position,
    walk,
)
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import DType, Layout, bf16, f32, i32, i64, pack, u16, u32
from kernelpy.passes.tiles.indices import Index, round_up
from kernelpy.passes.tiles.layouts import Axis
from kernelpy.passes.tiles.registers import Fragment, RegisterTiles, factor_loads, flat
from kernelpy.passes.tiles.spreading import shapes
from kernelpy.passes.tiles.window import Window

WARPGROUP = 128
_MAX_SIDE = 256
_MAX_RANK = 5
_MAX_ACCUMULATORS = 128 * 256
_MAX_STAGES = 4
_PANEL_COLUMNS = 64
_BOX_ALIGNMENT = 1024
_BAND = 8  # rows of the grid that run together, so that their factors meet in the second-level cache
_REGISTERS = {2: (224, 56), 3: (160, 32)}  # of a consumer and of the producer, for this many warpgroups of consumers


@dataclass
class Ring:
    """The boxes of one load, each with a signal that it is full and one that it is empty."""

    array: Buffer
    rows: int
    columns: int
    repeats: bool  # whether the load is in a loop
    number: int
    stages: int = 1
    start: int = 0
    signals: int = 0

    @property
    def box_bytes(self) -> int:
        return 2 * self.rows * self.columns

    @property
    def map_name(self) -> str:
        return f"kp_map{self.number}"


@dataclass(frozen=True)
class Pipeline:
    """What a kernel on the tensor cores needs from its source text and its launch."""

    rings: Sequence[Ring]
    box_bytes: int
    instructions: Sequence[Wgmma]
    is_persistent: bool  # if so, launch no more workgroups than run at once


def lower_for_tensor_cores(program: Program, shared_bytes: int) -> tuple[Program, Pipeline] | None:
    """None if the kernel has no product that they can do, or its threads might part ways."""
    if program.grid[0].dtype is not i32 or _may_split(program):
        return None
    height = max(shape[0] for shape in shapes(program))
    groups = 3 if height == 192 else min(2, -(-height // 64))
    rings = _rings(program, 64 * groups)
    if not rings or height > _MAX_SIDE:
        return None
    # The first try finds how much shared memory the consumers take for themselves.
    room = shared_bytes - memory_bytes(_Consumer(program, groups, rings).lowered().body, Space.SHARED)
    box_bytes = _allot(list(rings.values()), room - 2 * _BOX_ALIGNMENT)
    if box_bytes is None:
        return None
    consumer = _Consumer(program, groups, rings)
    lowered = consumer.lowered()
    loops = [loop for loop in walk(program.body) if isinstance(loop, For | Loop)]
    varying = Divergence(program, lambda value: isinstance(value, Position))
    # Threads of uneven length are better dealt out by the hardware.
    is_even = not any(loop in varying for loop in loops)
    return lowered, Pipeline(list(rings.values()), box_bytes, list(consumer.instructions), is_even)


def _may_split(program: Program) -> bool:
    """Whether one thread could end, or take its own way, and leave the others waiting."""
    instrs, written = list(instructions(program.body)), written_arrays(program.body)
    checks = [instr for instr in instrs if instr.op is ops.CHECK]
    is_watched = any(isinstance(s, Loop) or (isinstance(s, For) and s.index.dtype.bits > 32) for s in walk(program.body))
    sees_writes = any(instr.op is ops.LOAD and not instr.shape and instr.buffer in written for instr in instrs)
    return sees_writes or any(check.shape or is_watched for check in checks)


def _last_use(block: Block, value: Value) -> Statement:
    return next(outer for outer in reversed(block) if any(value in operands(inner) for inner in walk([outer])))


def _rings(program: Program, period: int) -> dict[Value, Ring]:
    """For each load that goes only into products which the tensor cores can do."""
    homes = {statement: block for block in all_blocks(program.body) for statement in block}
    loads, uses = factor_loads(program), use_counts(program.body)
    repeated = {s for loop in walk(program.body) if isinstance(loop, For | Loop) for s in walk(loop.body)}

    def can_stage(load: Value) -> bool:
        if load not in loads or not isinstance(load, Instr) or not 2 <= len(load.buffer.shape) <= _MAX_RANK:
            return False
        block = homes[load]
        held = block[block.index(load) : block.index(_last_use(block, load)) + 1]
        return uses[load] == 1 and not any(map(escapes, held))  # a break would skip its release

    rings: dict[Value, Ring] = {}
    for product in (instr for instr in instructions(program.body) if instr.op is ops.TILE_DOT):
        (height, width, depth), (left, right, _) = constants(product.args[:3]), product.args[3:]
        fits = width % 16 == depth % 16 == 0 and max(width, depth) <= _MAX_SIDE and height > 1
        if fits and left.dtype.is_half and round_up(height, period) * width <= _MAX_ACCUMULATORS and can_stage(right):
            for load, shape in ((left, (round_up(height, period), depth)), (right, (depth, width))):
                if can_stage(load):
                    assert isinstance(load, Instr)
                    rows, columns = shape[::-1] if constants(load.args[2:3])[0] else shape
                    rings[load] = Ring(load.buffer, rows, round_up(columns, _PANEL_COLUMNS), load in repeated, len(rings))
    return rings


def _allot(rings: Sequence[Ring], room: int) -> int | None:
    """Gives each ring as many stages as fit, and its place. Returns the bytes that they take."""
    for stages in range(_MAX_STAGES, 0, -1):
        end = 0
        for ring in rings:
            ring.stages, ring.start = stages if ring.repeats else min(stages, 2), end
            end += ring.stages * ring.box_bytes
        for ring in rings:
            ring.signals, end = end, end + 16 * ring.stages
        if end <= room:
            return end + _BOX_ALIGNMENT
    return None


def _step(b: Builder, template: str, *args: Value | Index, buffers: tuple[Buffer, ...] = ()) -> None:
    b.emit(ops.NATIVE_STEP, *(x.value if isinstance(x, Index) else x for x in args), target=Native(template, buffers))


def _value(b: Builder, dtype: DType, template: str, *args: Value) -> Value:
    return b.emit(ops.NATIVE_VALUE, *args, dtype=dtype, target=Native(template))


class _Cursor:
    """One side's place in a ring."""

    def __init__(self, b: Builder, ring: Ring) -> None:
        self.b, self.ring = b, ring
        self.count = b.declare(f"{ring.array.name}_boxes", const(u32, 0))

    def wait(self, *, for_room: bool) -> tuple[Index, Index]:
        """Takes the next box. Returns its address, and the signal to give when done with it."""
        b, ring = self.b, self.ring
        count, base = Index(b, b.read(self.count)), Index(b, _value(b, u32, "kp_boxes(kp_shared)"))
        b.write(self.count, ((count + 1) % (2 * ring.stages)).value)
        stage = count % ring.stages
        full = base + ring.signals + stage * 16
        empty = full + 8
        # Waiting for the phase before the first returns at once, so every box starts empty.
        _step(b, "kp_await({0}, {1})", empty if for_room else full, (count // ring.stages + int(for_room)) % 2)
        return base + ring.start + stage * ring.box_bytes, full if for_room else empty


@contextmanager
def _each_thread_of_the_grid(copy: Rewriter) -> Iterator[None]:
    """A loop over this workgroup's share of the grid."""
    b, program = copy.b, copy.program
    grid = [Index(b, b.cast(length, u32)) for length in program.grid]
    first, stride = Index(b, position(Id.GROUP, 0, u32, (1,))), Index(b, _value(b, u32, "gridDim.x"))
    total = math.prod(grid[1:], start=grid[0])
    with b.counting(((total - first - 1) // stride + 1).value, "turn") as loop:
        number, indices = Index(b, loop.index) * stride + first, []
        if len(grid) > 1:
            number, within = number // (grid[-2] * grid[-1]), number % (grid[-2] * grid[-1])
            top, within = within // (grid[-1] * _BAND) * _BAND, within % (grid[-1] * _BAND)
            height = (grid[-2] - top).min(_BAND)
            indices = [top + within % height, within // height]
        for axis, index in enumerate([number, *indices][-len(grid) :]):
            copy.values[position(Id.GLOBAL, axis, i32, None)] = b.cast(index.value, i32)
        yield


class _Producer(Rewriter):
    def __init__(self, program: Program, builder: Builder, rings: dict[Value, Ring]) -> None:
        super().__init__(program, builder)
        self.cursors = {load: _Cursor(builder, ring) for load, ring in rings.items()}

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr in self.cursors:
            self.fetch(self.cursors[instr], Window.of(self.b, instr, args))
        is_the_consumers = instr.shape or instr.op is ops.REPORT or instr.op.effect in (Effect.STORE, Effect.ATOMIC)
        return instr if is_the_consumers else super().instr(instr, args)

    def fetch(self, cursor: _Cursor, window: Window) -> None:
        b, ring, array = self.b, cursor.ring, window.buffer
        *batch, top, left = window.origin
        *batch_strides, down, across = (b.cast(stride, i64) for stride in array.strides)
        start = Index(b, const(i64, 0))
        for index, stride in zip(batch, batch_strides, strict=True):
            start += Index(b, b.cast(index, i64)) * Index(b, stride)
        args = (*cursor.wait(for_room=True), start, *array.shape[-2:], down, across, window.fill, top, left, *batch[::-1])
        holes = [f"{{{number}}}" for number in range(len(args) + 1)]
        matrix = f"kp_Matrix{{{holes[-1]} + {', '.join(holes[2:7])}}}"
        call = f"kp_fetch<{ring.rows}, {ring.columns}>({', '.join([*holes[:2], ring.map_name, matrix, *holes[7:-1]])})"
        _step(b, call, *args, buffers=(array,))


class _Consumer(RegisterTiles):
    def __init__(self, program: Program, groups: int, rings: dict[Value, Ring]) -> None:
        super().__init__(program, (Axis(32 * groups, run=1, band=8, repeats=2), Axis(4, run=2, band=4)))
        self.groups = groups
        self.rings = rings
        self.thread = self.index(position(Id.LOCAL, 0, i32, (self.threads,)))
        self.boxes: dict[Value, tuple[Index, Index]] = {}
        self.instructions: dict[Wgmma, None] = {}
        homes = {statement: block for block in all_blocks(program.body) for statement in block}
        self.last_uses = {load: _last_use(homes[load], load) for load in rings}  # type: ignore[index]

    def lowered(self) -> Program:
        b, program, threads = self.b, self.program, self.threads + WARPGROUP
        thread = Index(b, position(Id.LOCAL, 0, u32, (threads,)))
        with b.when(thread.equals(0)):
            base = Index(b, _value(b, u32, "kp_boxes(kp_shared)"))
            for ring in self.rings.values():
                for offset in range(ring.signals, ring.signals + 16 * ring.stages, 16):
                    _step(b, f"kp_open_signal({{0}}, {WARPGROUP})", base + offset)
                    _step(b, f"kp_open_signal({{0}}, {4 * self.groups})", base + (offset + 8))
        b.emit(ops.BARRIER)
        with b.when(thread < self.threads) as roles:
            self.set_registers(is_consumer=True)
            self.cursors = {load: _Cursor(b, ring) for load, ring in self.rings.items()}
            with _each_thread_of_the_grid(self):
                self.block(program.body)
        with b.inside(roles.otherwise):
            self.set_registers(is_consumer=False)
            producer = _Producer(program, b, self.rings)
            with _each_thread_of_the_grid(producer):
                producer.block(program.body)
        grid = (*program.grid, const(i32, threads))
        return replace(program, body=b.block, grid=grid, workgroup=(threads,), hardware_threads=threads)

    def set_registers(self, *, is_consumer: bool) -> None:
        if self.groups in _REGISTERS:
            _step(self.b, f"kp_set_registers<{_REGISTERS[self.groups][not is_consumer]}, {is_consumer:d}>()")

    def barrier(self) -> None:
        _step(self.b, f"kp_barrier<{self.threads}>()")

    def statement(self, statement: Statement) -> None:
        super().statement(statement)
        for load, last_use in self.last_uses.items():
            if statement is last_use:
                _step(self.b, "kp_release({0})", self.boxes[load][1])

    def tile_instr(self, instr: Instr, args: tuple[Value, ...]) -> None:
        if instr in self.rings:
            self.boxes[instr] = self.cursors[instr].wait(for_room=False)
        elif instr in self.windows or not any(instr is p.args[3] for p in self.products()):
            super().tile_instr(instr, args)
        else:
            self.factor_loads.discard(instr)
            super().tile_instr(instr, args)

    def products(self) -> list[Instr]:
        return [i for i in instructions(self.program.body) if i.op is ops.TILE_DOT and i.args[4] in self.rings]

    def product(self, instr: Instr, args: tuple[Value, ...]) -> Fragment:
        (height, width, depth), (left, right, addend) = constants(args[:3]), args[3:]
        if right not in self.rings:
            return super().product(instr, args)
        b, blocks = self.b, -(-height // self.layout[0].period)
        totals = self.in_registers("totals", _in_fours(self.whole_blocks(addend, instr.shape, blocks), 2))
        wgmma = Wgmma(left.dtype, width, self.is_across(left, 0) if left in self.rings else None, self.is_across(right, 1))
        self.instructions[wgmma] = None
        head = f"kp_multiply<{wgmma.name}, {blocks}, {4 * self.groups}, {width}, {depth}>"
        right_box = f"kp_Box<{self.rings[right].rows}, {wgmma.right_is_across:d}>{{{{0}}}}"
        if left in self.rings:
            left_box = f"kp_Box<{self.rings[left].rows}, {wgmma.left_is_across:d}>{{{{1}}}}"
            _step(b, f"{head}({{2}}, {left_box}, {right_box})", self.boxes[right][0], self.boxes[left][0], buffers=(totals,))
        else:
            rows = self.whole_blocks(left, (height, depth), blocks)
            pairs = [[self.paired(*row[k : k + 2]) for k in range(0, len(row), 2)] for row in rows]
            held = self.in_registers("pairs", _in_fours(pairs, 1))
            _step(b, f"{head}({{1}}, kp_Held{{{{2}}}}, {right_box})", self.boxes[right][0], buffers=(totals, held))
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
        sources = [x.args[0] for x in (low, high) if isinstance(x, Instr) and x.op is ops.CAST and x.args[0].dtype is f32]
        if len(sources) == 2:
            return _value(b, u32, f"kp_pair<{low.dtype is bf16:d}>({{0}}, {{1}})", *sources)
        words = [b.cast(b.emit(ops.BITCAST, x, dtype=u16), u32) for x in (low, high)]
        return b.emit(ops.OR, words[0], b.emit(ops.SHL_WRAPPING, words[1], 16))

    def across_threads(self, combine: ops.Op, values: list[Value], axis: int) -> list[Value]:
        if axis == 0:
            return super().across_threads(combine, values, axis)
        for distance in (1, 2):  # a row lies in four neighbouring lanes
            lane = self.b.emit(ops.XOR, self.thread.value, distance)
            values = [self.b.emit(combine, x, self.b.emit(ops.SUBGROUP_SHUFFLE, x, lane, dtype=x.dtype)) for x in values]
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
                            pair = [b.emit(ops.BITCAST, b.cast(x, u16), dtype=array.dtype) for x in (word, b.emit(ops.SHR_WRAPPING, word, 16))]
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
