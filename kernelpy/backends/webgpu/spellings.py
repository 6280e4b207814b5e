"""Each op in WGSL.

WGSL has no type narrower than 32 bits that every adapter takes. A narrow integer is held in 32 bits,
extended by its sign or by zeros, and a half is held as its bits.
"""

from __future__ import annotations

import math

from kernelpy.backends.gpu.printer import decimal
from kernelpy.backends.hardware import is_plain_cast
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType, bool_, f32, i32, u32

_ANY = {
    ops.ADD: "{0} + {1}",
    ops.SUB: "{0} - {1}",
    ops.MUL: "{0} * {1}",
    ops.EQ: "{0} == {1}",
    ops.NE: "{0} != {1}",
    ops.LT: "{1} > {0}",  # `a < b, c > d` would read as a template
    ops.LE: "{0} <= {1}",
    ops.AND: "{0} & {1}",
    ops.OR: "{0} | {1}",
    ops.SELECT: "select({2}, {1}, {0})",
}
_BOOL = {ops.XOR: "{0} != {1}", ops.NOT: "!{0}"}
_INTEGER = {
    ops.NEG: "$T() - {0}",
    ops.QUOT: "{0} / {1}",
    ops.MIN: "min({0}, {1})",
    ops.MAX: "max({0}, {1})",
    ops.XOR: "{0} ^ {1}",
    ops.NOT: "~{0}",
    ops.SHL_WRAPPING: "{0} << {1}",
    ops.SHR_WRAPPING: "{0} >> {1}",
}
_WORD = {ops.POPCOUNT: "countOneBits({0})", ops.CLZ: "countLeadingZeros({0})", ops.CTZ: "countTrailingZeros({0})"}
_FLOAT = {
    ops.DIV: "{0} / {1}",
    ops.NEG: "-{0}",
    ops.NE: "!({0} == {1})",  # `!=` is false for NaN on some drivers
    ops.ABS: "abs({0})",
    ops.FMA: "fma({0}, {1}, {2})",
    ops.SQRT: "sqrt({0})",
    ops.FLOOR: "floor({0})",
    ops.CEIL: "ceil({0})",
    ops.TO_INTEGER: "$T({0})",
}
_F32 = {ops.TRUNC: "trunc({0})", ops.RINT: "round({0})"}  # without AVX-512, lavapipe gets these wrong in f64
_APPROXIMATE_F32 = {op: f"{op}({{0}})" for op in (ops.EXP, ops.EXP2, ops.LOG, ops.LOG2, ops.SIN, ops.COS)}
_MAY_OVERFLOW = (ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.NOT, ops.SHL_WRAPPING, ops.CAST, ops.BITCAST)
_SUFFIXES = {"i32": "i", "u32": "u", "f32": "f", "i64": "li", "u64": "lu", "f64": "lf"}
WORDS = " ".join(text for table in (_ANY, _INTEGER, _WORD, _FLOAT, _F32, _APPROXIMATE_F32) for text in table.values())


def held_as(dtype: DType) -> DType:
    return dtype if dtype is bool_ or dtype.bits >= 32 else i32 if dtype.kind == "i" else u32


def normalised(template: str, dtype: DType) -> str:
    """Extends the low bits of a word to a value of `dtype`."""
    if dtype.bits >= 32 or dtype is bool_:
        return template
    spare = 32 - dtype.bits
    return f"(({template}) << {spare}u) >> {spare}u" if dtype.kind == "i" else f"({template}) & {2**dtype.bits - 1:#x}u"


def from_word(dtype: DType) -> str:
    """A template that reads a value of at most 32 bits from the low bits of a u32."""
    if dtype is bool_:
        return "({0} & 0xffu) != 0u"
    return normalised("{0}" if held_as(dtype) is u32 else f"bitcast<{held_as(dtype)}>({{0}})", dtype)


def to_bits(dtype: DType) -> str:
    """A template for a value's bits as a u32 or a u64, with zeros above them."""
    if dtype is bool_:
        return "u32({0})"
    unsigned = held_as(dtype).unsigned
    bits = "{0}" if held_as(dtype) is unsigned else f"bitcast<{unsigned}>({{0}})"
    return normalised(bits, dtype.unsigned) if dtype.kind == "i" else bits


def fence(dtype: DType) -> str:
    """A template for a number that the driver cannot recognise."""
    if dtype.is_integer:
        return f"{{0}} ^ {held_as(dtype)}(kp_args.zero)"
    return f"kp_{dtype}({to_bits(dtype)})"


def constant(value: Const, *, opaque: bool = False) -> str:
    dtype, number = value.dtype, value.value
    if dtype is bool_:
        return "true" if number else "false"
    suffix = _SUFFIXES[held_as(dtype).name]
    if dtype.is_integer:
        return f"{number + 1}{suffix} - 1{suffix}" if number == held_as(dtype).min < 0 else f"{number}{suffix}"
    bits = f"{value.scalar.view(dtype.unsigned.dtype):#x}{_SUFFIXES[held_as(dtype.unsigned).name]}"
    if dtype.is_half:
        return bits
    # WGSL has no literal for infinity or NaN, and drivers lose the sign of a literal zero.
    if opaque or not abs(number) < dtype.max or (number == 0 and math.copysign(1, number) < 0):
        return f"kp_{dtype}({bits})"
    return decimal(value) + suffix


def spelling(op: Op, operand: DType, result: DType, fast: bool = False) -> str | None:
    template = _template(op, operand, result, fast)
    if template is None:
        return None
    template = template.replace("$T", held_as(result).name)
    return normalised(template, result) if op in _MAY_OVERFLOW else template


def _template(op: Op, operand: DType, result: DType, fast: bool) -> str | None:
    if op is ops.CAST:
        return _cast(held_as(operand), held_as(result)) if is_plain_cast(operand, result) else None
    if op is ops.BITCAST:
        return "{0}" if held_as(operand) is held_as(result) else "bitcast<$T>({0})"
    if op is ops.FENCE:
        return fence(operand)
    if operand is bool_:
        tables = [_BOOL]
    elif operand.is_integer:
        tables = [_WORD] * (operand.bits == 32) + [_INTEGER]
    else:
        tables = [_APPROXIMATE_F32] * (fast and operand is f32) + [_F32] * (operand is f32) + [_FLOAT]
    return next((table[op] for table in (*tables, _ANY) if op in table), None)


def _cast(source: DType, dtype: DType) -> str:
    if source is dtype:
        return "{0}"
    if source is bool_ and dtype.bits == 64:
        return "$T(u32({0}))"
    if source is i32 and dtype.is_integer and dtype.bits == 64:
        return "kp_i64({0})" if dtype.kind == "i" else "$T(kp_i64({0}))"
    if source.is_integer and dtype.is_integer and source.kind != dtype.kind and source.bits != dtype.bits:
        return f"$T({source.kind}{dtype.bits}({{0}}))"  # change the width first, so that the sign extends as it should
    return "$T({0})"
