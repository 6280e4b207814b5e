"""The side of a workgroup that copies factors into shared memory."""

from __future__ import annotations

from kernelpy.backends.cuda.tensor_cores.native import step
from kernelpy.backends.cuda.tensor_cores.rings import Cursor
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Instr, Program, Value, const
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import i64, u16, u32
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.window import Window


class Producer(Rewriter):
    cursors: dict[Value, Cursor]

    def __init__(self, program: Program, b: Builder, *, has_few_registers: bool) -> None:
        super().__init__(program, b)
        self.words_in_flight = 4 if has_few_registers else 16

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr in self.cursors:
            self.fetch(self.cursors[instr], Window.of(self.b, instr, args))
        is_the_consumers = instr.shape or instr.op is ops.REPORT or instr.op.effect in (Effect.STORE, Effect.ATOMIC)
        return instr if is_the_consumers else super().instr(instr, args)

    def fetch(self, cursor: Cursor, window: Window) -> None:
        b, ring, array = self.b, cursor.ring, window.buffer
        batch, (top, left) = window.corner[:-2], (side.origin for side in window.sides)
        *batch_strides, down, across = (b.cast(stride, i64) for stride in array.strides)
        start = Index(b, const(i64, 0))
        for index, stride in zip(batch, batch_strides, strict=True):
            start += Index(b, b.cast(index, i64)) * Index(b, stride)
        box, signal = cursor.wait(for_room=True)
        bits = u16 if array.dtype.is_half else u32
        places = (
            window.fill if array.dtype.is_half else b.emit(ops.BITCAST, window.fill, dtype=u32),
            top,
            left,
            *batch[::-1],
        )
        holes = [f"{{{number}}}" for number in range(8 + len(places))]
        matrix = f"kp_Matrix<{bits}>{{(const {bits}*){holes[-1]} + {', '.join(holes[2:7])}}}"
        sizes = f"{ring.rows}, {ring.columns}, {self.words_in_flight}"
        call = f"kp_fetch<{sizes}>({', '.join([*holes[:2], ring.map_name, matrix, *holes[7:-1]])})"
        step(b, call, box, signal, start, *array.shape[-2:], down, across, *places, buffers=(array,))
