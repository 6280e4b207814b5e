"""The ops that a shader has, and the order of the passes that make one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from kernelpy.analysis.effects import buffers, memory_bytes
from kernelpy.backends.casts import is_plain_cast
from kernelpy.backends.device import Translation
from kernelpy.backends.webgpu.shader.halves import convert_halves
from kernelpy.backends.webgpu.shader.legalise_types import legalise_types
from kernelpy.backends.webgpu.shader.memory import Accesses
from kernelpy.backends.webgpu.shader.reports import Reports
from kernelpy.backends.webgpu.shader.shader_ir import LOG, Dialect, Shader
from kernelpy.backends.webgpu.shader.split_int64 import can_split_int64, split_int64
from kernelpy.backends.webgpu.shader.workarounds import apply_workarounds, detect_truncated_loops, select_from_tables
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Program, Space
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType, f16, f32
from kernelpy.passes.pipeline import lower
from kernelpy.passes.target import Stopping, Target

_ANY = {ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.EQ, ops.NE, ops.LT, ops.LE, ops.SELECT, ops.BITCAST, ops.FENCE}
_LOGICAL = {ops.AND, ops.OR, ops.XOR, ops.NOT}
_INTEGER = {ops.QUOT, ops.MIN, ops.MAX, ops.SHL_WRAPPING, ops.SHR_WRAPPING}
_WORD = {ops.POPCOUNT, ops.CLZ, ops.CTZ}
_FLOAT = {ops.DIV, ops.ABS, ops.FMA, ops.SQRT, ops.FLOOR, ops.CEIL, ops.TO_INTEGER}
_F32 = {ops.TRUNC, ops.RINT}  # without AVX-512, lavapipe gets these wrong in f64
_APPROXIMATE_F32 = {ops.EXP, ops.EXP2, ops.LOG, ops.LOG2, ops.SIN, ops.COS}


def _is_legal(op: Op, operand: DType, result: DType, fast: bool) -> bool:
    if op is ops.CAST:
        return is_plain_cast(operand, result)
    if op in _ANY or op in _LOGICAL:
        return True
    if operand.is_integer:
        return op in _INTEGER or (operand.bits == 32 and op in _WORD)
    return op in _FLOAT or (operand is f32 and (op in _F32 or (fast and op in _APPROXIMATE_F32)))


def _is_legal_with_f16(op: Op, operand: DType, result: DType, fast: bool) -> bool:
    return (op is ops.CAST and {operand, result} == {f16, f32}) or _is_legal(op, operand, result, fast)


TARGET = Target(_is_legal, Stopping.NOTHING, is_gpu=True, launches_spare_groups=True)


@cache
def _target(dialect: Dialect) -> Target:
    return replace(
        TARGET,
        is_legal=_is_legal_with_f16 if dialect.converts_f16 else _is_legal,
        shuffle_width=dialect.shuffle_width,
        shared_bytes=dialect.shared_bytes,
        most_shared_bytes=dialect.shared_bytes,
        proves_uniformity=dialect.proves_uniformity,
    )


def to_shader(translation: Translation, dialect: Dialect) -> Shader:
    return _shader(lower(translation.optimised, _target(dialect), translation.library), dialect, {}, 0)


def windowed(plain: Shader, dialect: Dialect, windows: Mapping[Buffer, int], window_bytes: int) -> Shader:
    """The same kernel, with the same sites, for arrays that each need the given number of windows."""
    return _shader(plain.program, dialect, windows, window_bytes)


def _shader(program: Program, dialect: Dialect, windows: Mapping[Buffer, int], window_bytes: int) -> Shader:
    accesses = Accesses(program, dialect.has_float_atomics, windows, window_bytes)
    reports = Reports(convert_halves(accesses.run(), dialect))
    main = apply_workarounds(reports.run())
    main = legalise_types(
        select_from_tables(detect_truncated_loops(main)) if dialect.is_lavapipe else main, dialect.shuffle_width
    )
    if has_split_int64 := not dialect.has_int64 and can_split_int64(program):
        main = split_int64(main)
    return Shader(
        program,
        main,
        [routine._replace(program=legalise_types(routine.program, 1)) for routine in reports.routines.values()],
        accesses.bindings,
        {LOG, *accesses.atomic_arrays},
        list(reports.sites),
        has_log=LOG in buffers(main.body, Space.GLOBAL),
        shared_bytes=memory_bytes(main.body, Space.SHARED),
        has_split_int64=has_split_int64,
    )
