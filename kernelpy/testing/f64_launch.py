"""Interprets a launch with every float widened to f64, so that finite differences of it mean something."""

from __future__ import annotations

import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

import numpy as np

from kernelpy.backends.reference.interpreter import Interpreter
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Cell, Const, Instr, Param, Program, Value, const
from kernelpy.ir.numerics import Array
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import DType, f64
from kernelpy.ir.updates import AtomicUpdate
from kernelpy.runtime import devices
from kernelpy.runtime.arrays.complex_views import floats_of
from kernelpy.runtime.signature import declare
from kernelpy.testing.launch_case import LaunchCase, LoopLimitedChecker
from kernelpy.testing.stages import has_counted_lengths, stages_of


class F64Launch:
    def __init__(self, case: LaunchCase, max_iterations: float) -> None:
        self._program, self._max_iterations = _Widen(case.program).run(), max_iterations
        self._take_arguments(case)
        self._launches: list[tuple[bytes, tuple[int, ...]]] = []  # none, for an empty grid

        def note(block: bytes, grid: tuple[int, ...], storages: object) -> None:
            self._launches.append((block, grid))

        case.specialisation.launch(devices.device("reference"), *case.read_arguments(case.given), note)

    def _take_arguments(self, case: LaunchCase) -> None:
        declared = declare("", case.specialisation.signature, list(case.given.values))[1]
        self.slots = {name: each.slot for name, each in declared.items() if isinstance(each, Buffer | Param)}
        self.dtypes: dict[str, DType] = {name: declared[name].dtype.real for name in self.slots}
        given = {name: np.asarray(case.given.values[name]) for name in self.slots}
        self.complex = {name for name, x in given.items() if x.dtype.kind == "c"}  # their values have an axis of parts
        self.values = {
            slot: np.array(floats_of(given[name]), _wide(self.dtypes[name]).dtype) for name, slot in self.slots.items()
        }

    def run(self, changes: Mapping[int, Array]) -> dict[int, Array]:
        """The arguments after a launch in which these have changed, all by slot."""
        values = {slot: np.array(value) for slot, value in {**self.values, **changes}.items()}
        for block, grid in self._launches:
            with redirect_stdout(io.StringIO()):
                _OnValues(self._program, block, grid, values, self._max_iterations).run()
        return values


class F64Stages(F64Launch):
    """A backward launch that is made of several."""

    def __init__(self, case: LaunchCase, max_iterations: float) -> None:
        self._take_arguments(case)
        self._stages: list[tuple[F64Launch, dict[int, int]]] = []  # each with the slot here of each of its own
        for launch, slots in stages_of(case):
            stage = F64Launch(LaunchCase(launch), max_iterations)
            if has_counted_lengths(case):  # the next stage may need its result in order to be described
                launch.kernel[launch.grid](*launch.arguments.values(), device="reference")
            self._stages.append((stage, dict(zip(stage.slots.values(), slots, strict=True))))

    def run(self, changes: Mapping[int, Array]) -> dict[int, Array]:
        values = {**self.values, **changes}
        for stage, slots in self._stages:
            results = stage.run({own: values[slot] for own, slot in slots.items() if slot in values})
            values |= {slots[own]: result for own, result in results.items()}
        return values


class _OnValues(LoopLimitedChecker):
    def __init__(
        self, program: Program, block: bytes, grid: tuple[int, ...], values: Mapping[int, Array], max_iterations: float
    ) -> None:
        super().__init__(program, block, grid, (), max_iterations)
        self.by_slot = values

    access = Interpreter.access  # races are looked for in the launch as it was given

    def argument(self, buffer: Buffer, shape: tuple[int, ...]) -> Array:
        return self.by_slot[buffer.slot]

    def free_value(self, value: Value) -> Any:
        if not isinstance(value, Param) or value.dtype is not f64:
            return super().free_value(value)
        return self.by_slot[value.slot - value.part].flat[value.part]


def _wide(dtype: DType) -> DType:
    return f64 if dtype.is_float else dtype


class _Widen(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.buffers: dict[Buffer, Buffer] = {}

    def value(self, old: Value) -> Value:
        if old.dtype.is_float and isinstance(old, Const):
            return const(f64, old.value)
        return replace(old, dtype=f64) if old.dtype.is_float and isinstance(old, Param) else super().value(old)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b, target = self.b, instr.target
        if instr.op is ops.TF32:
            return args[0]
        if instr.op is ops.BITCAST:
            return b.cast(b.emit(instr.op, b.cast(args[0], instr.args[0].dtype), dtype=instr.dtype), _wide(instr.dtype))
        if isinstance(op := instr.op, AtomicUpdate):
            inner, inputs = _Widen(self.program), tuple(Value(_wide(each.dtype)) for each in op.inputs)
            inner.values.update(zip(op.inputs, inputs, strict=True))
            inner.block([*op.steps])
            op = replace(op, inputs=inputs, steps=tuple(instructions(inner.b.block)), result=inner.value(op.result))
        if isinstance(target, Cell):
            target = self.cells.setdefault(target, Cell(_wide(target.dtype), target.name))
        elif isinstance(target, Buffer):
            target = self.buffers.setdefault(target, replace(target, dtype=_wide(target.dtype)))
        return b.instruction(op, args, _wide(instr.dtype), target)
