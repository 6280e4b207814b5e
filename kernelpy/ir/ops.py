"""The op table: each primitive's type rule, effect, evaluation and accuracy.

The verifier, the constant folder and the interpreter read these rows. A backend spells the ops
that it has; `passes.expand` replaces the rest with their definitions from the maths library.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelpy.ir import numerics
from kernelpy.ir.numerics import elementwise, halves_in_single, in_double


class Rule(enum.Enum):
    """How an op's operands and result are typed."""

    SAME = enum.auto()  # operands and result have one type
    TEST = enum.auto()  # operands have one type; the result is a bool
    SELECT = enum.auto()  # a bool, then two operands of the result's type
    SHUFFLE = enum.auto()  # an operand of the result's type, then an i32
    CONVERT = enum.auto()  # the instruction names its result type
    READ = enum.auto()  # the result has the type of the instruction's cell or buffer
    VOID = enum.auto()  # no result
    TILE = enum.auto()  # the first two operands are the rows and the columns; the instruction names its type


class Effect(enum.Enum):
    NONE = enum.auto()
    CELL = enum.auto()
    LOAD = enum.auto()
    STORE = enum.auto()
    ATOMIC = enum.auto()
    COLLECTIVE = enum.auto()  # every thread of the workgroup takes part
    REPORT = enum.auto()  # talks to the host, or ends the thread


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    name: str
    rule: Rule
    kinds: str = "biuf"  # the kinds of dtype that it takes
    arity: int | None = None
    evaluate: Callable[..., Any] | None = None
    effect: Effect = Effect.NONE
    exact: bool = True  # on floats, every IEEE device gives the bits of `evaluate`
    cost: int = 1  # roughly, in additions
    partial: bool = False  # undefined for some operands, so it must stay behind its guards
    combine: Op | None = None  # what an atomic or a group operation applies

    def __repr__(self) -> str:
        return self.name


TABLE: dict[str, Op] = {}


def _row(name: str, *fields: Any, **options: Any) -> Op:
    TABLE[name] = Op(name, *fields, **options)
    return TABLE[name]


def _function(name: str, evaluate: Callable[..., Any], arity: int = 1) -> Op:
    return _row(name, Rule.SAME, "f", arity, in_double(evaluate), exact=False, cost=25)


def _atomic(name: str, kinds: str, combine: Op | None = None) -> Op:
    return _row(f"atomic_{name}", Rule.READ, kinds, effect=Effect.ATOMIC, cost=20, combine=combine)


def _collective(name: str, combine: Op | None) -> Op:
    return _row(name, Rule.SAME, "biuf", 1, effect=Effect.COLLECTIVE, exact=False, cost=20, combine=combine)


ADD = _row("add", Rule.SAME, "iuf", 2, np.add)
SUB = _row("sub", Rule.SAME, "iuf", 2, np.subtract)
MUL = _row("mul", Rule.SAME, "iuf", 2, np.multiply)
DIV = _row("div", Rule.SAME, "f", 2, np.divide, cost=8)
FLOORDIV = _row("floordiv", Rule.SAME, "iuf", 2, halves_in_single(np.floor_divide), cost=25)
MOD = _row("mod", Rule.SAME, "iuf", 2, halves_in_single(np.remainder), cost=25)
FMOD = _row("fmod", Rule.SAME, "iuf", 2, halves_in_single(np.fmod), cost=25)
POW = _row("pow", Rule.SAME, "iuf", 2, numerics.power, exact=False, cost=50)
NEG = _row("neg", Rule.SAME, "iuf", 1, np.negative)
ABS = _row("abs", Rule.SAME, "iuf", 1, np.abs)
MIN = _row("min", Rule.SAME, "iuf", 2, numerics.minimum)
MAX = _row("max", Rule.SAME, "iuf", 2, numerics.maximum)
FMA = _row("fma", Rule.SAME, "f", 3, numerics.fma)
SQRT = _row("sqrt", Rule.SAME, "f", 1, np.sqrt, cost=8)
FLOOR = _row("floor", Rule.SAME, "f", 1, np.floor)
CEIL = _row("ceil", Rule.SAME, "f", 1, np.ceil)
TRUNC = _row("trunc", Rule.SAME, "f", 1, np.trunc)
RINT = _row("rint", Rule.SAME, "f", 1, np.rint)
TF32 = _row("tf32", Rule.SAME, "f", 1, in_double(numerics.tf32))  # rounds to 11 significant bits, ties to even
COPYSIGN = _row("copysign", Rule.SAME, "f", 2, np.copysign)

AND = _row("and", Rule.SAME, "biu", 2, np.bitwise_and)
OR = _row("or", Rule.SAME, "biu", 2, np.bitwise_or)
XOR = _row("xor", Rule.SAME, "biu", 2, np.bitwise_xor)
NOT = _row("not", Rule.SAME, "biu", 1, np.invert)
SHL = _row("shl", Rule.SAME, "iu", 2, np.left_shift)
SHR = _row("shr", Rule.SAME, "iu", 2, np.right_shift)
POPCOUNT = _row("popcount", Rule.SAME, "iu", 1, numerics.popcount)
CLZ = _row("clz", Rule.SAME, "iu", 1, numerics.leading_zeros)
CTZ = _row("ctz", Rule.SAME, "iu", 1, numerics.trailing_zeros)

EQ = _row("eq", Rule.TEST, "biuf", 2, np.equal)
NE = _row("ne", Rule.TEST, "biuf", 2, np.not_equal)
LT = _row("lt", Rule.TEST, "iuf", 2, np.less)
LE = _row("le", Rule.TEST, "iuf", 2, np.less_equal)
ISNAN = _row("isnan", Rule.TEST, "f", 1, np.isnan)
SELECT = _row("select", Rule.SELECT, "biuf", 3, np.where)
CAST = _row("cast", Rule.CONVERT, "biuf", 1, numerics.cast)
BITCAST = _row("bitcast", Rule.CONVERT, "iuf", 1, np.ndarray.view)

# Indexing, of (index, length).
WRAP = _row("wrap", Rule.SAME, "i", 2, lambda index, length: np.where(index < 0, index + length, index))
IN_RANGE = _row("in_range", Rule.TEST, "iu", 2, lambda index, length: (index >= 0) & (index < length))

EXP = _function("exp", np.exp)
EXP2 = _function("exp2", np.exp2)
EXPM1 = _function("expm1", np.expm1)
LOG = _function("log", np.log)
LOG2 = _function("log2", np.log2)
LOG10 = _function("log10", np.log10)
LOG1P = _function("log1p", np.log1p)
SIN = _function("sin", np.sin)
COS = _function("cos", np.cos)
TAN = _function("tan", np.tan)
ASIN = _function("asin", np.arcsin)
ACOS = _function("acos", np.arccos)
ATAN = _function("atan", np.arctan)
ATAN2 = _function("atan2", np.arctan2, 2)
SINH = _function("sinh", np.sinh)
COSH = _function("cosh", np.cosh)
TANH = _function("tanh", np.tanh)
ASINH = _function("asinh", np.arcsinh)
ACOSH = _function("acosh", np.arccosh)
ATANH = _function("atanh", np.arctanh)
ERF = _function("erf", elementwise(math.erf))
ERFC = _function("erfc", elementwise(math.erfc))
CBRT = _function("cbrt", np.cbrt)
HYPOT = _function("hypot", np.hypot, 2)

# What hardware offers. The maths library builds the total ops above from these.
QUOT = _row("quot", Rule.SAME, "iu", 2, numerics.quotient, cost=20, partial=True)  # divisor not 0 or -1
SHL_WRAPPING = _row("shl_wrapping", Rule.SAME, "iu", 2, lambda x, count: x << (count & (8 * x.itemsize - 1)))
SHR_WRAPPING = _row("shr_wrapping", Rule.SAME, "iu", 2, lambda x, count: x >> (count & (8 * x.itemsize - 1)))
TO_INTEGER = _row("to_integer", Rule.CONVERT, "f", 1, numerics.cast)  # any integer if the float does not fit
FMA_EXACT = _row("fma_exact", Rule.SAME, "f", 3, numerics.fma)  # fused even where a driver splits `fma`
FENCE = _row("fence", Rule.SAME, "if", 1, np.copy)  # its operand, hidden from a driver that rearranges arithmetic

# Cells. `declare` opens the cell's scope and gives its first value.
DECLARE = _row("declare", Rule.VOID, arity=1, effect=Effect.CELL, cost=0)
READ = _row("read", Rule.READ, arity=0, effect=Effect.CELL, cost=0)
WRITE = _row("write", Rule.VOID, arity=1, effect=Effect.CELL, cost=0)

# Memory. Operands are one index for each axis of the buffer, then the values.
LOAD = _row("load", Rule.READ, effect=Effect.LOAD, cost=2)
STORE = _row("store", Rule.VOID, effect=Effect.STORE, cost=2)
LOAD_PACK = _row("load_pack", Rule.CONVERT, effect=Effect.LOAD, cost=2)
STORE_PACK = _row("store_pack", Rule.VOID, effect=Effect.STORE, cost=2)
UNPACK = _row("unpack", Rule.CONVERT, "V", 2)  # (pack, constant position)
ATOMIC_ADD = _atomic("add", "iuf", ADD)
ATOMIC_MIN = _atomic("min", "iuf", MIN)
ATOMIC_MAX = _atomic("max", "iuf", MAX)
ATOMIC_AND = _atomic("and", "iu", AND)
ATOMIC_OR = _atomic("or", "iu", OR)
ATOMIC_XOR = _atomic("xor", "iu", XOR)
ATOMIC_EXCHANGE = _atomic("exchange", "iuf")
ATOMIC_CAS = _atomic("cas", "iuf")  # compares bits

BARRIER = _row("barrier", Rule.VOID, arity=0, effect=Effect.COLLECTIVE)
SHARED_BARRIER = _row("shared_barrier", Rule.VOID, arity=0, effect=Effect.COLLECTIVE)  # need not order global memory
GROUP_SUM = _collective("group_sum", ADD)
GROUP_MIN = _collective("group_min", MIN)
GROUP_MAX = _collective("group_max", MAX)
GROUP_SCAN = _collective("group_scan", ADD)
GROUP_FIRST = _collective("group_first", None)  # the first thread's operand

# A subgroup is this many consecutive threads of a workgroup, in C order. The last one may be cut short.
SUBGROUP_SIZE = 32
SUBGROUP_SUM = _collective("subgroup_sum", ADD)
SUBGROUP_MIN = _collective("subgroup_min", MIN)
SUBGROUP_MAX = _collective("subgroup_max", MAX)
SUBGROUP_SCAN = _collective("subgroup_scan", ADD)
# (value, lane). The lane wraps, and one that the subgroup lacks gives 0.
SUBGROUP_SHUFFLE = _row("subgroup_shuffle", Rule.SHUFFLE, arity=2, effect=Effect.COLLECTIVE, cost=4)
SUBGROUP_BALLOT = _row("subgroup_ballot", Rule.CONVERT, "b", 1, effect=Effect.COLLECTIVE, cost=4)  # to u32
IN_SUBGROUP = (SUBGROUP_SUM, SUBGROUP_MIN, SUBGROUP_MAX, SUBGROUP_SCAN, SUBGROUP_SHUFFLE, SUBGROUP_BALLOT)
SCANS = (GROUP_SCAN, SUBGROUP_SCAN)

# Tiles. After the rows and the columns of the result come the operands shown, each broadcast as it needs.
TILE_FILL = _row("tile_fill", Rule.TILE)  # (value)
TILE_INDEX = _row("tile_index", Rule.TILE)  # (): each element's row plus its column
TILE_TRANSPOSE = _row("tile_transpose", Rule.TILE)  # (tile)
TILE_DOT = _row("tile_dot", Rule.TILE)  # (depth, a, b, addend, whether a and b are rounded to TF32)
TILE_SUM = _row("tile_sum", Rule.TILE, combine=ADD)  # (its rows, its columns, tile)
TILE_MIN = _row("tile_min", Rule.TILE, combine=MIN)
TILE_MAX = _row("tile_max", Rule.TILE, combine=MAX)
TILE_LOAD = _row("tile_load", Rule.TILE, effect=Effect.LOAD)  # (is transposed, fill, an index for each axis)
TILE_STORE = _row("tile_store", Rule.TILE, effect=Effect.STORE)  # (is transposed, tile, an index for each axis)

# What a backend's own lowering says in its own language. The instruction's `Native` has the text.
NATIVE_VALUE = _row("native_value", Rule.CONVERT)
NATIVE_STEP = _row("native_step", Rule.VOID, effect=Effect.COLLECTIVE)

# Reports. Operands after a check's condition fill the holes in the instruction's message.
CHECK = _row("check", Rule.VOID, effect=Effect.REPORT)  # reports and ends the thread unless the condition holds
REPORT = _row("report", Rule.VOID, effect=Effect.REPORT, cost=20)  # prints, or reports a fault and goes on
FAULTED = _row("faulted", Rule.CONVERT, arity=0, effect=Effect.REPORT)  # whether any thread has reported a fault
EXIT = _row("exit", Rule.VOID, arity=0, effect=Effect.REPORT)  # ends the thread of a launch that has failed
RESULT = _row("result", Rule.VOID, arity=1, effect=Effect.REPORT)  # ends a library routine with its value
