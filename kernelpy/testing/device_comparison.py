"""Compares what devices computed with what the interpreter did."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelpy.backends.device import Device
from kernelpy.ir import ops
from kernelpy.ir.nodes import Program
from kernelpy.ir.numerics import Array, is_float
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import DType
from kernelpy.testing.bounds.accuracy import IEEE, Accuracy
from kernelpy.testing.bounds.intervals import Interval, contains, exactly, flushed, is_inexact
from kernelpy.testing.coverage import Coverage
from kernelpy.testing.findings import Finding, describe, first
from kernelpy.testing.launch_case import LaunchCase


def compare_devices(case: LaunchCase, devices: Sequence[Device], coverage: Coverage) -> None:
    results = {device: case.run_on(device) for device in devices}
    for device, arrays in results.items():
        coverage.expect(device.name)
        for name in case.outputs:
            _compare(case, device, name, arrays[name], coverage)
    if _has_one_result(case.program):
        _compare_bits(case, {device.name: results[device] for device in devices if case.accuracy_on(device) is IEEE})


def same_bits(a: Array, b: Array) -> Array:
    """All NaNs count as equal."""
    a, b = (x.astype(x.dtype.newbyteorder("=")) if not x.dtype.isnative else x for x in (a, b))
    same: Array = np.asarray(a.view(f"u{a.itemsize}") == b.view(f"u{b.itemsize}"))
    return np.asarray(same | np.isnan(a) & np.isnan(b)) if is_float(a.dtype) else same


def allowed_distance(bounds: Interval, values: Array, towards: Array, wrong: Array) -> float:
    """How far the interval of the first wrong element reaches from its value, on the side of the other value."""
    index = first(wrong)
    end = bounds[0 if towards[index] < values[index] else -1, np.argmax(wrong)]
    return float(np.nan_to_num(abs(end - float(values[index])), posinf=np.inf))


def _compare(case: LaunchCase, device: Device, name: str, actual: Array, coverage: Coverage) -> None:
    expected, is_written = case.results[name], case.stamps[name] != 0
    same = same_bits(actual, expected)
    coverage.add_equal(device.name, name, same & is_written)
    if same.all():
        return
    accuracy = case.accuracy_on(device)
    bounds = _allowed(case.bounds(name, accuracy), case.arrays[name].dtype, accuracy, case.program)
    wrong = ~same & ~(is_inexact(bounds) & contains(bounds, exactly(actual)[0])).reshape(same.shape)
    if wrong.any():
        index = first(wrong)
        lines = [
            describe(
                case.label(name),
                wrong,
                {device.name: actual, "reference": expected},
                allowed_distance(bounds, expected, actual, wrong),
            )
        ]
        if is_written[index] and same_bits(actual, case.start.floats[name])[index]:
            lines.append(f"It held that value before the launch, so {device} may never have written it.")
        raise Finding("\n".join([*lines, case.origin(name, index)]), (device.name,))
    coverage.add_bounded(device.name, name, ~same & is_written, (actual, expected), bounds, case.arrays[name].dtype)


def _allowed(bounds: Interval, dtype: DType, accuracy: Accuracy, program: Program) -> Interval:
    return flushed(bounds, dtype) if dtype.is_float and (accuracy.is_relaxed or program.fast_math) else bounds


def _has_one_result(program: Program) -> bool:
    """Whether IEEE devices promise each other the same bits, even where the interpreter's maths functions differ."""
    return not any(
        instr.fast
        or instr.op.effect is Effect.ATOMIC
        or (instr.op.combine is ops.ADD and instr.dtype.is_float)
        or (instr.op in (ops.BITCAST, ops.COPYSIGN) and instr.args[0].dtype.is_float)  # these can see a NaN's bits
        for instr in instructions(program.body)
    )


def _compare_bits(case: LaunchCase, results: Mapping[str, Mapping[str, Any]]) -> None:
    for pair, name in itertools.product(itertools.pairwise(results), case.outputs):
        values = {device: results[device][name] for device in pair}
        if (wrong := ~same_bits(*values.values())).any():
            raise Finding(f"{describe(case.label(name), wrong, values, 0)}\n{case.origin(name, first(wrong))}", pair)
