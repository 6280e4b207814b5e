"""What the producer and the consumers have in common, as each is spread over its threads."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from kernelpy.backends.cuda.architectures import Architecture
from kernelpy.backends.cuda.tensor_cores import clusters, ptx
from kernelpy.backends.cuda.tensor_cores.allocation import ALIGNMENT, Allocation
from kernelpy.backends.cuda.tensor_cores.maps import Maps
from kernelpy.backends.cuda.tensor_cores.registers import WARP
from kernelpy.backends.cuda.tensor_cores.stages import Cursor
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Instr, Program, SharedLayout, Value, const
from kernelpy.ir.ops import Effect
from kernelpy.ir.tiles import Move
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import u32
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.layouts import Layout
from kernelpy.passes.tiles.products import MultiplyingTiles
from kernelpy.passes.tiles.registers import flat


class Workgroup(NamedTuple):
    architecture: Architecture
    allocation: Allocation
    memory: Buffer  # of all the rings
    maps: Maps
    copies: dict[SharedLayout, Instr]  # the load that fills each
    stores: dict[Buffer, SharedLayout]  # the arrays that TMA writes, with the panels that it reads
    multicast: Container[SharedLayout]  # the tiles that a cluster shares
    checks_tiles: bool
    thrift: int

    def base(self, b: Builder) -> Index:
        start = Index(b, ptx.compute(b, u32, "mov.u32 %0, %1;", buffers=(self.memory,)))
        return start.round_up(ALIGNMENT)


class Side(MultiplyingTiles):
    def __init__(self, program: Program, layout: Layout, group: Workgroup) -> None:
        super().__init__(program, layout, thrift=group.thrift, shuffle_width=WARP)
        self.group, self.architecture = group, group.architecture
        self.copied = {Move.of(x.args).tile for x in instructions(program.body) if x.op is ops.ASYNC_COPY}
        self.factor_loads |= {load for load in self.copied if isinstance(load, Instr) and load.op is ops.TILE_LOAD}
        self.cursors: dict[SharedLayout, Cursor] = {}

    def begin(self) -> None:
        """Emits what lasts from one thread of the grid to the next."""
        self.cursors = self.new_cursors()

    def end(self) -> None:
        """Emits what must come before a thread ends."""
        if self.group.multicast:
            clusters.synchronise(self.b)

    def new_cursors(self) -> dict[SharedLayout, Cursor]:
        base = self.group.base(self.b)
        rings = self.group.allocation.rings
        names = {ring: layout.name for layout, ring in reversed(rings.items())}
        cursors = {ring: Cursor(self.b, base, names[ring], ring) for ring in dict.fromkeys(rings.values())}
        return {layout: cursors[ring] for layout, ring in rings.items()}

    def tile_instr(self, instr: Instr, args: tuple[Value, ...]) -> None:
        if instr.op is not ops.CHECK:
            return super().tile_instr(instr, args)
        b, test = self.b, instr.args[0]
        # Of `is_inside | (0 < length)`, the scalar nearly always settles it. A branch for each element would be slow.
        settling = [x for x in test.args if not x.shape] if isinstance(test, Instr) and test.op is ops.OR else []
        passed = [*map(self.value, settling)] or dict.fromkeys(flat(self.fragment(args[0], instr.shape)))
        with b.when(b.emit(ops.NOT, b.all_of([*passed]))):
            super().tile_instr(instr, args)

    def guarded(self, instr: Instr, row: Index, column: Index, *operands: Value) -> Value:
        """A thread that fails the check of a tile goes on, since its warp needs it. So it keeps inside the arrays."""
        b = self.b
        if instr.op is ops.CHECK:
            with b.when(b.all_of([*self.real_tests(instr.shape, row, column), b.emit(ops.NOT, operands[0])])):
                return self.report(instr, operands[1:])
        if not self.group.checks_tiles:
            return super().guarded(instr, row, column, *operands)
        loaded = b.declare(instr.name, const(instr.dtype, 0)) if instr.op.effect is Effect.LOAD else None
        with b.when(self.is_in_range(instr.buffer, operands)):
            result = super().guarded(instr, row, column, *operands)
            if loaded:
                b.write(loaded, result)
        return b.read(loaded) if loaded else result

    def report(self, check: Instr, details: Sequence[Value]) -> Value:
        return self.b.emit(ops.REPORT, *details, target=check.message)

    def is_in_range(self, array: Buffer, indices: tuple[Value, ...]) -> Value:
        b, pairs = self.b, zip(indices, array.shape, strict=False)
        return b.all_of([b.emit(ops.IN_RANGE, b.cast(index, length.dtype), length) for index, length in pairs])
