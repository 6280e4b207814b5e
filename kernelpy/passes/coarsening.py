"""Thread coarsening: one GPU thread does the work of several neighbours, so that it can move 16 bytes at a time.

    out[i] = f(x[i])   ->   if i to i + 3 are all in range: p = load_pack(x, i); store_pack(out, i, f(p[0]), ...)
                            else: run the original body for each of them, so that edges and errors behave as before

An access is *contiguous* if its last index is the thread's position along the last axis, and its other indices are the
same for the neighbours. Only those become packs.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from kernelpy.analysis.effects import accesses_by_buffer, written_arrays
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Cell, Const, Id, Instr, Param, Position, Program, Space, Value, const, position
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Hoister, Rewriter
from kernelpy.ir.traversal import instructions, loops
from kernelpy.ir.types import PACK_BYTES, Layout, bool_, i32, pack

_MAX_COST = 2000  # beyond this a kernel is bound by arithmetic, and copies only cost compile time
_SMALLEST_PACK_BYTES = 4

Row = tuple[Buffer, tuple[Value, ...]]  # an array, and the indices before the last


def coarsen_threads(program: Program) -> Program:
    if program.workgroup is not None or loops(program.body):
        return program
    lane_id = position(Id.GLOBAL, len(program.grid) - 1, program.grid[0].dtype, None)
    contiguous, common = _contiguous_accesses(program, lane_id)
    count = PACK_BYTES // max((row[0].dtype.itemsize for row in contiguous.values()), default=PACK_BYTES)
    contiguous = {
        instr: row for instr, row in contiguous.items() if row[0].dtype.itemsize * count >= _SMALLEST_PACK_BYTES
    }
    accesses = sum(isinstance(instr.target, Buffer) for instr in instructions(program.body)) - common
    cost = sum(instr.op.cost for instr in instructions(program.body))
    # Accesses that are not contiguous coalesce worse after coarsening.
    if not contiguous or 2 * len(contiguous) < accesses or cost * count > _MAX_COST:
        return program
    return _coarsen(program, lane_id, contiguous, count)


def _contiguous_accesses(program: Program, lane_id: Position) -> tuple[dict[Instr, Row], int]:
    """The row of each contiguous access, and the number of loads that read one element for all the neighbours."""
    own_row = tuple(position(Id.GLOBAL, axis, lane_id.dtype, None) for axis in range(lane_id.axis))
    same_for_neighbours: set[Value] = set()

    def is_same(value: Value) -> bool:
        return value in same_for_neighbours or (isinstance(value, Const | Param | Position) and value is not lane_id)

    for instr in instructions(program.body):
        if instr.op.effect is Effect.NONE and not instr.op.partial and all(map(is_same, instr.args)):
            same_for_neighbours.add(instr)
    accesses = {array: some for array, some in accesses_by_buffer(program.body).items() if array.space is Space.GLOBAL}

    contiguous: dict[Instr, Row] = {}
    written = written_arrays(program.body)
    for buffer, instrs in accesses.items():
        if buffer.type is None or buffer.type.layout < Layout.ALIGNED or not buffer.shape:
            continue
        last = len(buffer.shape) - 1
        rows = {
            instr: (buffer, instr.args[:last])
            for instr in instrs
            if instr.op.effect is not Effect.ATOMIC and instr.args[last] is lane_id
            if all(map(is_same, instr.args[:last]))
        }
        # A written array is held in registers, so no other access and no other thread may touch those elements.
        if buffer not in written or (len(rows) == len(instrs) and set(rows.values()) == {(buffer, own_row)}):
            contiguous |= rows
    loads = (instr for instrs in accesses.values() for instr in instrs if instr.op is ops.LOAD)
    return contiguous, sum(all(map(is_same, load.args)) for load in loads)


@dataclass
class _Element:
    """One neighbour's element of a row, held in a register."""

    value: Cell
    is_written: Cell


def _coarsen(program: Program, lane_id: Position, contiguous: dict[Instr, Row], count: int) -> Program:
    b, dtype = Builder(), lane_id.dtype
    coarse_id = position(Id.GROUP, lane_id.axis, dtype, (count,) * len(program.grid))
    first = b.emit(ops.MUL, coarse_id, count)
    first.name = "first"
    hoist = Hoister(program, b, set(instructions(program.body)))
    indices = {row: tuple(map(hoist.value, row[1])) for row in contiguous.values()}

    lengths = [program.grid[-1], *(buffer.shape[-1] for buffer, _ in indices)]
    fits = [b.emit(ops.LT, first, b.emit(ops.SUB, length, count - 1)) for length in lengths]
    for (buffer, _), outer in indices.items():
        fits += [b.emit(ops.IN_RANGE, *pair) for pair in zip(outer, buffer.shape, strict=False)]

    with b.when(b.all_of(fits)) as branch:
        loaded = {row for instr, row in contiguous.items() if instr.op is ops.LOAD}
        stored = {row for instr, row in contiguous.items() if instr.op is ops.STORE}
        elements = {
            row: _into_registers(b, row[0], (*outer, first), count, row in loaded) for row, outer in indices.items()
        }
        for lane in range(count):
            copy = _Neighbour(program, b, {instr: elements[row][lane] for instr, row in contiguous.items()})
            copy.values[lane_id] = b.emit(ops.ADD, first, lane)
            copy.block(program.body)
        for row, outer in indices.items():
            if row in stored:
                _write_back(b, row[0], outer, first, elements[row])

    with b.inside(branch.otherwise), b.counting(const(dtype, count), "lane") as loop:
        with b.when(b.emit(ops.LT, loop.index, b.emit(ops.SUB, program.grid[-1], first))):
            original = Rewriter(program, b)
            original.values[lane_id] = b.emit(ops.ADD, first, loop.index)
            original.block(program.body)
    return replace(program, body=b.block, coarsening=count)


def _into_registers(b: Builder, buffer: Buffer, start: tuple[Value, ...], count: int, load: bool) -> list[_Element]:
    values: list[Value] = [const(buffer.dtype, 0)] * count
    if load:
        packed = b.emit(ops.LOAD_PACK, *start, dtype=pack(buffer.dtype, count), target=buffer)
        packed.name = f"{buffer.name}_pack"
        values = [b.emit(ops.UNPACK, packed, const(i32, lane), dtype=buffer.dtype) for lane in range(count)]
    return [_Element(b.declare(buffer.name, value), b.declare("written", const(bool_, False))) for value in values]


def _write_back(b: Builder, buffer: Buffer, outer: tuple[Value, ...], first: Value, elements: list[_Element]) -> None:
    values = [b.read(element.value) for element in elements]
    written = [b.read(element.is_written) for element in elements]
    with b.when(b.all_of(written)) as branch:
        b.emit(ops.STORE_PACK, *outer, first, *values, target=buffer)
    with b.inside(branch.otherwise):
        for lane, (value, is_written) in enumerate(zip(values, written, strict=True)):
            with b.when(is_written):
                b.emit(ops.STORE, *outer, b.emit(ops.ADD, first, lane), value, target=buffer)


class _Neighbour(Rewriter):
    def __init__(self, program: Program, builder: Builder, elements: dict[Instr, _Element]) -> None:
        super().__init__(program, builder)
        self.elements = elements

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        element = self.elements.get(instr)
        if element is None:
            return super().instr(instr, args)
        if instr.op is ops.STORE:
            self.b.write(element.value, args[-1])
            self.b.write(element.is_written, True)
        return self.b.read(element.value)
