"""Each op in CUDA C. `{0}` is an operand, `$T` the result's type, and `$f` the suffix of an f32 function."""

from __future__ import annotations

import math

from kernelpy.backends.casts import is_plain_cast
from kernelpy.backends.gpu.printer import decimal
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const
from kernelpy.ir.ops import Effect, Op
from kernelpy.ir.types import DType, PackType, bf16, bool_, f16, f32

_ANY = {
    ops.EQ: "{0} == {1}",
    ops.NE: "{0} != {1}",
    ops.LT: "{0} < {1}",
    ops.LE: "{0} <= {1}",
    ops.MIN: "kp_min({0}, {1})",
    ops.MAX: "kp_max({0}, {1})",
    ops.SELECT: "{0} ? {1} : {2}",
    ops.BITCAST: "kp_bits<$T>({0})",
}
_BOOL = {ops.AND: "{0} && {1}", ops.OR: "{0} || {1}", ops.XOR: "{0} != {1}", ops.NOT: "!{0}"}
_INTEGER = {
    ops.ADD: "kp_add({0}, {1})",
    ops.SUB: "kp_sub({0}, {1})",
    ops.MUL: "kp_mul({0}, {1})",
    ops.NEG: "kp_sub($T(0), {0})",
    ops.FENCE: "kp_fence({0})",
    ops.QUOT: "{0} / {1}",
    ops.AND: "{0} & {1}",
    ops.OR: "{0} | {1}",
    ops.XOR: "{0} ^ {1}",
    ops.NOT: "~{0}",
    ops.SHL_WRAPPING: "kp_shl({0}, {1})",
    ops.SHR_WRAPPING: "kp_shr({0}, {1})",
}
# NVRTC may simplify any of these to a negation, which ptxas 13 does in 32 bits: -(-32768) would then be 32768.
_MAY_NEGATE = ops.ADD, ops.SUB, ops.MUL, ops.SHL_WRAPPING
_WORD = {ops.POPCOUNT: "$T(__popc({0}))", ops.CLZ: "$T(__clz({0}))", ops.CTZ: "$T(__clz(__brev({0})))"}
_ARITHMETIC = {ops.ADD: "{0} + {1}", ops.SUB: "{0} - {1}", ops.MUL: "{0} * {1}"}
_FLOAT = _ARITHMETIC | {
    ops.DIV: "{0} / {1}",
    ops.NEG: "-{0}",
    ops.ABS: "fabs$f({0})",
    ops.FMA: "fma$f({0}, {1}, {2})",
    ops.FMA_EXACT: "fma$f({0}, {1}, {2})",
    ops.SQRT: "sqrt$f({0})",
    ops.FLOOR: "floor$f({0})",
    ops.CEIL: "ceil$f({0})",
    ops.TRUNC: "trunc$f({0})",
    ops.RINT: "rint$f({0})",
    ops.COPYSIGN: "copysign$f({0}, {1})",
    ops.ISNAN: "isnan({0})",
}
_F32 = {ops.DIV_MODERATE: "kp_divide({0}, {1})"}
# The library's arithmetic must stay exact in a kernel that is compiled with fast maths.
_UNFUSED = {
    ops.ADD: "__$padd_rn({0}, {1})",
    ops.SUB: "__$psub_rn({0}, {1})",
    ops.MUL: "__$pmul_rn({0}, {1})",
    ops.DIV: "__$pdiv_rn({0}, {1})",
    ops.SQRT: "__$psqrt_rn({0})",
}
_APPROXIMATE_F32 = {
    ops.EXP: "kp_exp({0})",
    ops.EXP2: "kp_exp2({0})",
    ops.LOG: "__logf({0})",
    ops.LOG2: "__log2f({0})",
    ops.LOG10: "__log10f({0})",
    ops.SIN: "__sinf({0})",
    ops.TANH: "kp_tanh({0})",
    ops.COS: "__cosf({0})",
}
_INTEGER_NAMES = {"i32": "int", "u32": "uint", "i64": "ll", "u64": "ull"}
_ATOMICS = {
    ops.ATOMIC_ADD: "atomicAdd",
    ops.ATOMIC_MIN: "atomicMin",
    ops.ATOMIC_MAX: "atomicMax",
    ops.ATOMIC_AND: "atomicAnd",
    ops.ATOMIC_OR: "atomicOr",
    ops.ATOMIC_XOR: "atomicXor",
    ops.ATOMIC_EXCHANGE: "atomicExch",
}
_EMULATED_ATOMIC_ADDS = {
    (ops.ATOMIC_ADD_EXACT, f32): "kp_atomic_add_exact({0}, {1})",
    (ops.ATOMIC_ADD, f16): "kp_atomic_add_f16({0}, {1})",
    (ops.ATOMIC_ADD, bf16): "kp_atomic_add_bf16({0}, {1})",
}
WORDS = " ".join(
    [
        *_ATOMICS.values(),
        *(t.replace("$f", f) for t in (*_FLOAT.values(), *_APPROXIMATE_F32.values()) for f in ("", "f")),
    ]
)


def type_name(dtype: DType) -> str:
    return f"kp_Pack<{stored_name(dtype.element)}, {dtype.count}>" if isinstance(dtype, PackType) else dtype.name


def stored_name(dtype: DType) -> str:
    """A NumPy bool can be any byte, which a C++ bool cannot."""
    return "u8" if dtype is bool_ else dtype.name


def constant(value: Const) -> str:
    dtype, number = value.dtype, value.value
    if dtype is bool_:
        return "true" if number else "false"
    if dtype.is_narrow_float:
        return f"{dtype}({value.scalar.view(dtype.unsigned.dtype):#x})"
    if dtype.is_float:
        if math.isfinite(number):
            return decimal(value) + "f" * (dtype is f32)
        return f"kp_bits<{dtype}>({dtype.unsigned}({value.scalar.view(dtype.unsigned.dtype):#x}))"
    if dtype.bits < 32:
        return f"{dtype}({number})"
    suffix = "u" * (dtype.kind == "u") + "ll" * (dtype.bits == 64)
    return f"{number + 1}{suffix} - 1" if number == dtype.min < 0 else f"{number}{suffix}"


def op_template(op: Op, operand: DType, result: DType, fast: bool = False, *, unfused: bool = False) -> str | None:
    template = _template(op, operand, result, fast, unfused)
    if template is None:
        return None
    if result.is_integer and result.bits < 32 and not template.startswith(("kp_", "$T")):
        template = f"$T({template})"  # C computes it as an int
    if result.is_integer and result.bits == 16 and (op in _MAY_NEGATE or (op is ops.CAST and operand.bits > 16)):
        template = f"kp_fence({template})"
    is_single = operand is f32
    return template.replace("$T", result.name).replace("$f", "f" * is_single).replace("$p", "f" if is_single else "d")


def _template(op: Op, operand: DType, result: DType, fast: bool, unfused: bool) -> str | None:
    if op is ops.CAST:
        if {operand, result} == {f16, f32}:
            return "kp_widen({0})" if operand is f16 else "kp_narrow({0})"
        if (operand, result) == (f32, bf16):
            return "kp_narrow_bf16({0})"
        return "$T({0})" if is_plain_cast(operand, result) else None
    if op.effect is Effect.ATOMIC:
        return _EMULATED_ATOMIC_ADDS.get((op, operand))
    if op is ops.TO_INTEGER:
        return f"__{'float' if operand is f32 else 'double'}2{_INTEGER_NAMES[result.name]}_rz({{0}})"
    if operand is bool_:
        tables = [_BOOL]
    elif operand.is_integer:
        tables = (
            [_ARITHMETIC] * (operand.kind == "u" and operand.bits >= 32) + [_WORD] * (operand.bits == 32) + [_INTEGER]
        )
    else:
        tables = [_UNFUSED] * unfused + ([_APPROXIMATE_F32] * fast + [_F32]) * (operand is f32) + [_FLOAT]
    return next((table[op] for table in (*tables, _ANY) if op in table), None)


def combiner(op: Op, dtype: DType) -> str:
    """A lambda that applies a binary op."""
    template = op_template(op, dtype, dtype)
    assert template is not None
    return f"[]({dtype} a, {dtype} b) {{ return {template.format('a', 'b')}; }}"


def atomic(op: Op, dtype: DType) -> str:
    """A template of an address, then the operands."""
    if op is ops.ATOMIC_CAS:
        return "kp_cas({0}, {1}, {2})" if dtype.bits >= 32 else f"kp_narrow_cas<{dtype}>({{0}}, {{1}}, {{2}})"
    if (op, dtype) in _EMULATED_ATOMIC_ADDS:
        return _EMULATED_ATOMIC_ADDS[op, dtype]
    is_extremum = op in (ops.ATOMIC_MIN, ops.ATOMIC_MAX)
    if is_extremum and dtype.is_float:
        assert op.combine is not None
        return f"kp_update({{0}}, {{1}}, {combiner(op.combine, dtype)})"
    if is_extremum or dtype.bits == 32 or dtype.kind == "u" or (dtype.is_float and op is ops.ATOMIC_ADD):
        return f"{_ATOMICS[op]}({{0}}, {{1}})"
    return f"kp_bits<{dtype}>({_ATOMICS[op]}((u64*){{0}}, kp_bits<u64>({{1}})))"  # CUDA has it only for u64
