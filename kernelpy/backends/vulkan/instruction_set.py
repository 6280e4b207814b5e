"""The instruction for each op of a shader, by the kind of its operands."""

from __future__ import annotations

from kernelpy.backends.vulkan.numbers import Code, Glsl
from kernelpy.backends.webgpu.shader.shader_ir import COMPOSE, NARROW_HALVES, WIDEN_HALVES
from kernelpy.ir import ops
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType

_Table = dict[Op, Code | Glsl]

_ANY: _Table = {
    ops.SELECT: Code.Select,
    ops.BITCAST: Code.Bitcast,
    ops.ATOMIC_EXCHANGE: Code.AtomicExchange,
    COMPOSE: Code.CompositeConstruct,
    WIDEN_HALVES: Glsl.UnpackHalf2x16,
    NARROW_HALVES: Glsl.PackHalf2x16,
}
_BOOL: _Table = {
    ops.EQ: Code.LogicalEqual,
    ops.NE: Code.LogicalNotEqual,
    ops.AND: Code.LogicalAnd,
    ops.OR: Code.LogicalOr,
    ops.XOR: Code.LogicalNotEqual,
    ops.NOT: Code.LogicalNot,
}
_INTEGER: _Table = {
    ops.ADD: Code.IAdd,
    ops.SUB: Code.ISub,
    ops.MUL: Code.IMul,
    ops.EQ: Code.IEqual,
    ops.NE: Code.INotEqual,
    ops.AND: Code.BitwiseAnd,
    ops.OR: Code.BitwiseOr,
    ops.XOR: Code.BitwiseXor,
    ops.NOT: Code.Not,
    ops.SHL_WRAPPING: Code.ShiftLeftLogical,
    ops.POPCOUNT: Code.BitCount,
    ops.ATOMIC_ADD: Code.AtomicIAdd,
    ops.ATOMIC_AND: Code.AtomicAnd,
    ops.ATOMIC_OR: Code.AtomicOr,
    ops.ATOMIC_XOR: Code.AtomicXor,
}
_SIGNED: _Table = {
    ops.QUOT: Code.SDiv,
    ops.LT: Code.SLessThan,
    ops.LE: Code.SLessThanEqual,
    ops.MIN: Glsl.SMin,
    ops.MAX: Glsl.SMax,
    ops.SHR_WRAPPING: Code.ShiftRightArithmetic,
    ops.ATOMIC_MIN: Code.AtomicSMin,
    ops.ATOMIC_MAX: Code.AtomicSMax,
}
_UNSIGNED: _Table = {
    ops.QUOT: Code.UDiv,
    ops.LT: Code.ULessThan,
    ops.LE: Code.ULessThanEqual,
    ops.MIN: Glsl.UMin,
    ops.MAX: Glsl.UMax,
    ops.SHR_WRAPPING: Code.ShiftRightLogical,
    ops.ATOMIC_MIN: Code.AtomicUMin,
    ops.ATOMIC_MAX: Code.AtomicUMax,
}
_FLOAT: _Table = {
    ops.ADD: Code.FAdd,
    ops.SUB: Code.FSub,
    ops.MUL: Code.FMul,
    ops.DIV: Code.FDiv,
    ops.NEG: Code.FNegate,
    ops.EQ: Code.FOrdEqual,
    ops.LT: Code.FOrdLessThan,
    ops.LE: Code.FOrdLessThanEqual,
    ops.ABS: Glsl.FAbs,
    ops.FMA: Glsl.Fma,
    ops.SQRT: Glsl.Sqrt,
    ops.FLOOR: Glsl.Floor,
    ops.CEIL: Glsl.Ceil,
    ops.TRUNC: Glsl.Trunc,
    ops.RINT: Glsl.RoundEven,
    ops.EXP: Glsl.Exp,
    ops.EXP2: Glsl.Exp2,
    ops.LOG: Glsl.Log,
    ops.LOG2: Glsl.Log2,
    ops.SIN: Glsl.Sin,
    ops.COS: Glsl.Cos,
    ops.ATOMIC_ADD: Code.AtomicFAddEXT,
}
_BY_KIND = {"b": _BOOL, "i": _INTEGER | _SIGNED, "u": _INTEGER | _UNSIGNED, "f": _FLOAT}
_CONVERSIONS = {
    "ii": Code.SConvert,
    "uu": Code.UConvert,
    "ff": Code.FConvert,
    "iu": Code.Bitcast,
    "ui": Code.Bitcast,
    "if": Code.ConvertSToF,
    "uf": Code.ConvertUToF,
    "fi": Code.ConvertFToS,
    "fu": Code.ConvertFToU,
}


def opcode(op: Op, operand: DType, result: DType) -> Code | Glsl:
    if op in (ops.CAST, ops.TO_INTEGER):
        return _CONVERSIONS[operand.kind + result.kind]
    return _ANY[op] if op in _ANY else _BY_KIND[operand.kind][op]
