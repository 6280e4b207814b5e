"""Turns each access to an array into accesses to its words, in the window that holds them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kernelpy.analysis.effects import accesses_by_buffer, spans_a_barrier, written_arrays
from kernelpy.backends.webgpu.shader.bits import divide
from kernelpy.backends.webgpu.shader.layout import Layout, unpack
from kernelpy.backends.webgpu.shader.shader_ir import Binding
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Const, Instr, Param, Program, Space, Value, const, constants
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import u32


class Accesses(Rewriter):
    def __init__(
        self, program: Program, has_float_atomics: bool, windows: Mapping[Buffer, int], window_bytes: int
    ) -> None:
        super().__init__(program)
        self.window_bytes = window_bytes
        accesses = accesses_by_buffer(program.body)
        self.layouts = {array: Layout(self.b, array, some, has_float_atomics) for array, some in accesses.items()}
        self.windows: dict[Buffer, list[Buffer]] = {}
        self.starts: dict[Buffer, Value] = {}
        self.bindings: list[Binding] = []
        self.atomic_arrays: list[Buffer] = []
        for array, layout in self.layouts.items():
            self.windows[array] = [layout.declare(array.name) for _ in range(windows.get(array, 1))]
            self.atomic_arrays += self.windows[array] * layout.is_atomic
        for array in filter(self.layouts.__contains__, program.arrays):
            self.bindings += [Binding(array, self.layouts[array].is_writable, words) for words in self.windows[array]]
            start = divide(self.b, Param(u32, array.slot, name=f"{array.name}_offset"), array.dtype.itemsize)
            self.starts[array], start.name = start, f"{array.name}_start"
        # Ordering storage makes a barrier slow, and matters only to an array that is written and accessed across one.
        self.orders_storage = any(spans_a_barrier(program.body, array) for array in written_arrays(program.body))

    def run(self) -> Program:
        return replace(super().run(), arrays=tuple(binding.words for binding in self.bindings))

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if isinstance(instr.target, Buffer):
            return self.access(instr, self.index(instr.target, args[0]), args[1:])
        if instr.op is ops.UNPACK:
            return unpack(self.b, args[0], instr.dtype, *constants(args[1:]))
        if instr.op is ops.BARRIER and not self.orders_storage:
            return self.b.emit(ops.SHARED_BARRIER)
        return super().instr(instr, args)

    def index(self, array: Buffer, offset: Value) -> Value:
        if array.space is Space.GLOBAL:
            return self.b.emit(ops.ADD, self.starts[array], self.b.cast(offset, u32))
        # wgpu refuses a constant index that is out of range, even where no thread gets to it.
        is_outside = isinstance(offset, Const) and not 0 <= offset.value < array.size
        return const(u32, 0) if is_outside else self.b.cast(offset, u32)

    def access(self, instr: Instr, index: Value, values: Sequence[Value]) -> Value:
        array = instr.buffer
        b, layout, windows = self.b, self.layouts[array], self.windows[array]
        if len(windows) == 1:
            return layout.access(windows[0], instr, index, values)
        length = self.window_bytes // array.dtype.itemsize
        chosen = b.emit(ops.QUOT, index, length)
        within = b.emit(ops.SUB, index, b.emit(ops.MUL, chosen, length))
        result = None if instr.op.effect is Effect.STORE else b.declare("element", layout.zero(instr))
        # The branches follow one another, so the depth of nesting does not grow with the array.
        for number, words in enumerate(windows):
            with b.when(b.emit(ops.EQ, chosen, number)):
                value = layout.access(words, instr, within, values)
                if result:
                    b.write(result, value)
        return b.read(result) if result else value
