"""Each op in LLVM IR, for scalars and vectors alike. A narrow float is held as its bits."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from kernelpy.backends.casts import is_plain_cast
from kernelpy.backends.cpu.assembly import I1, I32, Function, Operand, Type
from kernelpy.backends.cpu.machine import Machine
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const
from kernelpy.ir.ops import Op
from kernelpy.ir.tables import Lookup
from kernelpy.ir.types import DType, bool_, f16, f32, f64

_FAST = "reassoc contract afn arcp nsz "  # not nnan or ninf, which would make a NaN poison

# For signed, unsigned and float operands. A leading `@` marks an intrinsic.
_OPCODES: dict[Op, tuple[str, str, str]] = {
    ops.ADD: ("add", "add", "fadd"),
    ops.SUB: ("sub", "sub", "fsub"),
    ops.MUL: ("mul", "mul", "fmul"),
    ops.DIV: ("", "", "fdiv"),
    ops.QUOT: ("sdiv", "udiv", ""),
    ops.AND: ("and", "and", ""),
    ops.OR: ("or", "or", ""),
    ops.XOR: ("xor", "xor", ""),
    ops.SHL_WRAPPING: ("shl", "shl", ""),
    ops.SHR_WRAPPING: ("ashr", "lshr", ""),
    ops.EQ: ("icmp eq", "icmp eq", "fcmp oeq"),
    ops.NE: ("icmp ne", "icmp ne", "fcmp une"),
    ops.LT: ("icmp slt", "icmp ult", "fcmp olt"),
    ops.LE: ("icmp sle", "icmp ule", "fcmp ole"),
    ops.ISNAN: ("", "", "fcmp uno"),
    ops.NEG: ("sub", "sub", "fneg"),
    ops.NOT: ("xor", "xor", ""),
    ops.ABS: ("", "", "@fabs"),
    ops.MIN: ("@smin", "@umin", "@minimum"),
    ops.MAX: ("@smax", "@umax", "@maximum"),
    ops.FMA: ("", "", "@fma"),
    ops.FMA_EXACT: ("", "", "@fma"),
    ops.SQRT: ("", "", "@sqrt"),
    ops.FLOOR: ("", "", "@floor"),
    ops.CEIL: ("", "", "@ceil"),
    ops.TRUNC: ("", "", "@trunc"),
    ops.RINT: ("", "", "@rint"),
    ops.COPYSIGN: ("", "", "@copysign"),
    ops.POPCOUNT: ("@ctpop", "@ctpop", ""),
    ops.CLZ: ("@ctlz", "@ctlz", ""),
    ops.CTZ: ("@cttz", "@cttz", ""),
}


def _opcode(op: Op, dtype: DType) -> str:
    return _OPCODES.get(op, ("", "", ""))[2 if dtype.is_float else dtype.kind != "i"]


def is_legal(machine: Machine, op: Op, operand: DType, result: DType, fast: bool) -> bool:
    if op is ops.CAST:
        return is_plain_cast(operand, result) or (machine.converts_f16 and {operand, result} == {f16, f32})
    if op in ops.ATOMICS:
        return operand.is_integer
    return op is ops.TO_INTEGER or op in ops.DOTS or bool(_opcode(op, operand))


def element(dtype: DType) -> str:
    return "i1" if dtype is bool_ else "float" if dtype is f32 else "double" if dtype is f64 else f"i{dtype.bits}"


def stored_element(dtype: DType) -> str:
    return "i8" if dtype is bool_ else element(dtype)


def constant(value: Const) -> Operand:
    type = Type(element(value.dtype))
    if value.dtype is bool_:
        return type.constant("true" if value.value else "false")
    if value.dtype.is_float and not value.dtype.is_narrow_float:
        return type.constant("0x" + struct.pack(">d", value.value).hex().upper())
    return type.constant(value.scalar.view(value.dtype.signed.dtype))


def emit_op(f: Function, op: Op, args: Sequence[Operand], operand: DType, result: DType, fast: bool = False) -> Operand:
    """Nothing here yields poison, which would spread from a lane that is switched off to the masks."""
    x = args[0]
    if op is ops.SELECT:
        return f.select(*args)
    if isinstance(op, Lookup):
        return _look_up(f, op, x)
    if op is ops.BITCAST:
        return f.convert("bitcast", x, element(result))
    if op is ops.CAST:
        return _cast(f, x, operand, result)
    if op is ops.TO_INTEGER:
        return _to_integer(f, x, result)
    text, flags = _opcode(op, operand), _FAST if fast and result.is_float else ""
    if op in (ops.CLZ, ops.CTZ):
        return f.intrinsic(text[1:], x, I1.constant("false"))
    if text.startswith("@"):
        return f.intrinsic(text[1:], *args, flags=flags if op in (ops.SQRT, ops.FMA) else "")
    if op is ops.NEG:
        return f.emit(x.type, f"fneg {x}") if operand.is_float else f.binary(text, x.type.constant(0), x)
    if op in (ops.NOT, ops.ISNAN):
        return f.binary(text, x, -1 if op is ops.NOT else x)
    if op in (ops.SHL_WRAPPING, ops.SHR_WRAPPING):
        return f.binary(text, x, f.binary("and", args[1], operand.bits - 1))
    if op is ops.QUOT and x.type.width and operand.bits <= 32 and args[1].text.startswith("%"):
        # No vector unit divides integers, but a quotient of doubles truncates to the right one.
        return _to_integer(f, f.binary("fdiv", *(_cast(f, arg, operand, f64) for arg in args)), result)
    return f.binary(f"{text} {flags}".rstrip(), x, args[1])


def emit_reduction(f: Function, op: Op, vector: Operand, dtype: DType) -> Operand:
    """Combines the lanes of a vector in a tree."""
    while half := vector.type.width // 2:
        vector = emit_op(f, op, [f.shuffle(vector, range(start, start + half)) for start in (0, half)], dtype, dtype)
    return f.extract(vector, I32.constant(0))


def _look_up(f: Function, op: Lookup, index: Operand) -> Operand:
    words = ", ".join(f"i32 {word}" for word in op.words.view("i4").tolist())
    f.module.definitions[op.name] = f"@{op.name} = private unnamed_addr constant [{len(op.words)} x i32] [{words}]"
    inside = f.intrinsic("umin", index, index.type.constant(op.last))
    address = f.emit(index.type.of("ptr"), f"getelementptr i32, ptr @{op.name}, {inside}")
    if index.type.width:
        return f.masked("gather", index.type, address, index.type.of("i1").constant("true"))
    return f.load(index.type, address)


def _to_integer(f: Function, x: Operand, dtype: DType) -> Operand:
    result = f.convert("fptosi" if dtype.kind == "i" else "fptoui", x, element(dtype))
    return f.emit(result.type, f"freeze {result}")


def _cast(f: Function, x: Operand, source: DType, dtype: DType) -> Operand:
    if source is f16:
        return f.convert("fpext", f.convert("bitcast", x, "half"), "float")
    if dtype is f16:
        return f.convert("bitcast", f.convert("fptrunc", x, "half"), "i16")
    if source.is_float:
        opcode = "fpext" if dtype is f64 else "fptrunc"
    elif dtype.is_float:
        opcode = "sitofp" if source.kind == "i" else "uitofp"
    else:
        opcode = "trunc" if dtype.bits < source.bits else "sext" if source.kind == "i" else "zext"
    return f.convert(opcode, x, element(dtype))
