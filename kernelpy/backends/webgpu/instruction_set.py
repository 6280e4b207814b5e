"""Each op of a shader in WGSL."""

from __future__ import annotations

from kernelpy.backends.gpu.printer import decimal
from kernelpy.backends.webgpu.shader.shader_ir import (
    EXCHANGED,
    FOUND,
    HALF_OPS,
    NARROW_HALVES,
    TRY_EXCHANGE,
    WIDEN_HALVES,
)
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType, PackType, bool_

_OPS = {
    ops.ADD: "{0} + {1}",
    ops.SUB: "{0} - {1}",
    ops.MUL: "{0} * {1}",
    ops.DIV: "{0} / {1}",
    ops.QUOT: "{0} / {1}",
    ops.NEG: "-{0}",
    ops.EQ: "{0} == {1}",
    ops.NE: "{0} != {1}",
    ops.LT: "{1} > {0}",  # `a < b, c > d` would read as a template
    ops.LE: "{0} <= {1}",
    ops.AND: "{0} & {1}",
    ops.OR: "{0} | {1}",
    ops.XOR: "{0} ^ {1}",
    ops.NOT: "~{0}",
    ops.SHL_WRAPPING: "{0} << {1}",
    ops.SHR_WRAPPING: "{0} >> {1}",
    ops.POPCOUNT: "countOneBits({0})",
    ops.CLZ: "countLeadingZeros({0})",
    ops.CTZ: "countTrailingZeros({0})",
    ops.SELECT: "select({2}, {1}, {0})",
    ops.MIN: "min({0}, {1})",
    ops.MAX: "max({0}, {1})",
    ops.FMA: "fma({0}, {1}, {2})",
    ops.RINT: "round({0})",
    **{op: f"{op}({{0}})" for op in (ops.ABS, ops.SQRT, ops.FLOOR, ops.CEIL, ops.TRUNC)},
    **{op: f"{op}({{0}})" for op in (ops.EXP, ops.EXP2, ops.LOG, ops.LOG2, ops.SIN, ops.COS)},
    ops.CAST: "$T({0})",
    ops.TO_INTEGER: "$T({0})",
    ops.BITCAST: "bitcast<$T>({0})",
    ops.UNPACK: "{0}[{1}]",
    ops.BARRIER: "storageBarrier(); workgroupBarrier()",
    ops.SHARED_BARRIER: "workgroupBarrier()",
    ops.SUBGROUP_SHUFFLE: "subgroupShuffle({0}, {1})",
    ops.SUBGROUP_BALLOT: "subgroupBallot({0})[0]",
    WIDEN_HALVES: "unpack2x16float({0})",
    NARROW_HALVES: "pack2x16float({0})",
    HALF_OPS[ops.ADD]: "f32(f16({0}) + f16({1}))",
    HALF_OPS[ops.SUB]: "f32(f16({0}) - f16({1}))",
    HALF_OPS[ops.MUL]: "f32(f16({0}) * f16({1}))",
    FOUND: "{0}.old_value",
    EXCHANGED: "{0}.exchanged",
}
_BOOL = {ops.XOR: "{0} != {1}", ops.NOT: "!{0}"}
ATOMICS = {
    ops.LOAD: "atomicLoad",
    ops.STORE: "atomicStore",
    ops.ATOMIC_ADD: "atomicAdd",
    ops.ATOMIC_MIN: "atomicMin",
    ops.ATOMIC_MAX: "atomicMax",
    ops.ATOMIC_AND: "atomicAnd",
    ops.ATOMIC_OR: "atomicOr",
    ops.ATOMIC_XOR: "atomicXor",
    ops.ATOMIC_EXCHANGE: "atomicExchange",
    TRY_EXCHANGE: "atomicCompareExchangeWeak",
}
_SUFFIXES = {"i32": "i", "u32": "u", "f32": "f", "i64": "li", "u64": "lu", "f64": "lf"}
WORDS = " ".join([*_OPS.values(), *ATOMICS.values(), "workgroupUniformLoad"])


def type_name(dtype: DType) -> str:
    return f"vec{dtype.count}<{dtype.element}>" if isinstance(dtype, PackType) else dtype.name


def constant(value: Const) -> str:
    dtype, number = value.dtype, value.value
    if dtype is bool_:
        return "true" if number else "false"
    suffix = _SUFFIXES[dtype.name]
    if dtype.is_float:
        return decimal(value) + suffix
    return f"{number + 1}{suffix} - 1{suffix}" if number == dtype.min < 0 else f"{number}{suffix}"


def op_template(op: Op, result: DType) -> str:
    return (_BOOL[op] if result is bool_ and op in _BOOL else _OPS[op]).replace("$T", result.name)
