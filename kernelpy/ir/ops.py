"""The op table: each primitive's type rule, effect, evaluation, derivative and accuracy.

The verifier, the constant folder, the interpreter and `passes.vjp` read these rows. An op is *legal* for a
backend that can emit it directly. `passes.expand` replaces any other with its definition from the maths library.

A derivative takes the gradient `g` of the result, the result `y` and the operands, and gives the gradient of each
operand. It is written `g * slope` or `g / divisor`, which are 0 wherever `g` is, even if the slope is infinite.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kernelpy.ir import numerics, special
from kernelpy.ir.numerics import computed_in_f32, elementwise, in_double

Derivative = Callable[..., Any]


class Rule(enum.Enum):
    """How an op's operands and result are typed."""

    SAME = enum.auto()  # operands and result have one type
    MARK = enum.auto()  # as SAME, for an annotation that is removed before any backend sees it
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
    REPORT = enum.auto()  # reports to the host, or ends the thread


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
    partial: bool = False  # undefined for some operands, so it must not be speculated
    combine: Op | None = None  # what an atomic or a group operation applies
    derivative: Derivative | None = None  # on floats

    def __call__(self, *terms: Any) -> Any:
        """Applies the op within a derivative, where some operands may be Python numbers."""
        return next(term for term in terms if not isinstance(term, int | float)).apply(self, *terms)

    def __repr__(self) -> str:
        return self.name


TABLE: dict[str, Op] = {}


def _row(name: str, *fields: Any, **options: Any) -> Op:
    TABLE[name] = Op(name, *fields, **options)
    return TABLE[name]


def _function(name: str, evaluate: Callable[..., Any], derivative: Derivative | None, arity: int = 1) -> Op:
    return _row(name, Rule.SAME, "f", arity, in_double(evaluate), exact=False, cost=25, derivative=derivative)


def _atomic(name: str, kinds: str, combine: Op | None = None) -> Op:
    return _row(f"atomic_{name}", Rule.READ, kinds, effect=Effect.ATOMIC, cost=20, combine=combine)


def _collective(name: str, combine: Op | None, derivative: Derivative | None = None) -> Op:
    options = {"effect": Effect.COLLECTIVE, "combine": combine, "derivative": derivative}
    return _row(name, Rule.SAME, "biuf", 1, exact=False, cost=20, **options)


def _block_dot(types: str) -> Op:
    return _row(f"block_dot_{types}", Rule.VOID, effect=Effect.COLLECTIVE, cost=1000)


def zero_derivative(g: Any, y: Any, *operands: Any) -> tuple[None, ...]:
    """The derivative of a step function."""
    return (None,) * len(operands)


def _unchanged(g: Any, y: Any, x: Any) -> Any:
    return g


def _of_select(g: Any, y: Any, condition: Any, a: Any, b: Any) -> Any:
    return None, SELECT(condition, g, 0), SELECT(condition, 0, g)


def _of_minimum(g: Any, y: Any, a: Any, b: Any) -> Any:
    share = SELECT(EQ(a, b), g * 0.5, g)
    return SELECT(LT(b, a), 0, share), SELECT(LT(a, b), 0, share)


def _of_maximum(g: Any, y: Any, a: Any, b: Any) -> Any:
    return _of_minimum(g, y, b, a)


def _split_among_ties(total: Op, g: Any, y: Any, x: Any) -> Any:
    is_chosen = OR(EQ(x, y), ISNAN(x))
    return SELECT(is_chosen, total(g) / total(is_chosen.like(g)), 0)


def _signed(g: Any, x: Any) -> Any:
    return SELECT(EQ(x, 0), 0, SELECT(LT(x, 0), -g, g))


def _of_copysign(g: Any, y: Any, a: Any, b: Any) -> Any:
    return _signed(g, a) * COPYSIGN(1, b), None


def _of_remainder(g: Any, y: Any, a: Any, b: Any) -> Any:
    return g, g * RINT((y - a) / b)


def _of_power(g: Any, y: Any, a: Any, b: Any) -> Any:
    return SELECT(EQ(b, 0), 0, g * (b * POW(a, b - 1))), SELECT(AND(EQ(a, 0), LE(0, b)), 0, g * (y * LOG(a)))


def _of_atan2(g: Any, y: Any, a: Any, b: Any) -> Any:
    radius = HYPOT(a, b)
    return g * (b / radius / radius), g * (-a / radius / radius)


def _of_hypot(g: Any, y: Any, a: Any, b: Any) -> Any:
    return SELECT(EQ(y, 0), 0, g * (a / y)), SELECT(EQ(y, 0), 0, g * (b / y))


def _over(bessel: Any, x: Any) -> Any:
    """`j1(x) / x` or `i1(x) / x`, which tend to a half."""
    return SELECT(LT(ABS(x), 2.0**-30), 0.5, bessel / x)


ADD = _row("add", Rule.SAME, "iuf", 2, np.add, derivative=lambda g, y, a, b: (g, g))
SUB = _row("sub", Rule.SAME, "iuf", 2, np.subtract, derivative=lambda g, y, a, b: (g, -g))
MUL = _row("mul", Rule.SAME, "iuf", 2, np.multiply, derivative=lambda g, y, a, b: (g * b, g * a))
DIV = _row("div", Rule.SAME, "f", 2, np.divide, cost=8, derivative=lambda g, y, a, b: (g / b, g * (-y / b)))
FLOORDIV = _row("floordiv", Rule.SAME, "iuf", 2, computed_in_f32(np.floor_divide), cost=25, derivative=zero_derivative)
MOD = _row("mod", Rule.SAME, "iuf", 2, computed_in_f32(np.remainder), cost=25, derivative=_of_remainder)
FMOD = _row("fmod", Rule.SAME, "iuf", 2, computed_in_f32(np.fmod), cost=25, derivative=_of_remainder)
POW = _row("pow", Rule.SAME, "iuf", 2, numerics.power, exact=False, cost=50, derivative=_of_power)
NEG = _row("neg", Rule.SAME, "iuf", 1, np.negative, derivative=lambda g, y, x: -g)
ABS = _row("abs", Rule.SAME, "iuf", 1, np.abs, derivative=lambda g, y, x: _signed(g, x))
MIN = _row("min", Rule.SAME, "iuf", 2, numerics.minimum, derivative=_of_minimum)
MAX = _row("max", Rule.SAME, "iuf", 2, numerics.maximum, derivative=_of_maximum)
FMA = _row("fma", Rule.SAME, "f", 3, numerics.fma, derivative=lambda g, y, a, b, c: (g * b, g * a, g))
SQRT = _row("sqrt", Rule.SAME, "f", 1, np.sqrt, cost=8, derivative=lambda g, y, x: g / (y + y))
FLOOR = _row("floor", Rule.SAME, "f", 1, np.floor, derivative=zero_derivative)
CEIL = _row("ceil", Rule.SAME, "f", 1, np.ceil, derivative=zero_derivative)
TRUNC = _row("trunc", Rule.SAME, "f", 1, np.trunc, derivative=zero_derivative)
RINT = _row("rint", Rule.SAME, "f", 1, np.rint, derivative=zero_derivative)
TF32 = _row("tf32", Rule.SAME, "f", 1, in_double(numerics.tf32))  # rounds to 11 significant bits, ties to even
COPYSIGN = _row("copysign", Rule.SAME, "f", 2, np.copysign, derivative=_of_copysign)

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
SELECT = _row("select", Rule.SELECT, "biuf", 3, np.where, derivative=_of_select)
CAST = _row("cast", Rule.CONVERT, "biuf", 1, numerics.cast, derivative=_unchanged)
BITCAST = _row("bitcast", Rule.CONVERT, "iuf", 1, np.ndarray.view)

# Indexing, of (index, length).
WRAP = _row("wrap", Rule.SAME, "i", 2, lambda index, length: np.where(index < 0, index + length, index))
IN_RANGE = _row("in_range", Rule.TEST, "iu", 2, lambda index, length: (index >= 0) & (index < length))

_LN2, _ERF_SLOPE = math.log(2), 2 / math.sqrt(math.pi)
EXP = _function("exp", np.exp, lambda g, y, x: g * y)
EXP2 = _function("exp2", np.exp2, lambda g, y, x: g * (y * _LN2))
EXPM1 = _function("expm1", np.expm1, lambda g, y, x: g * EXP(x))
LOG = _function("log", np.log, lambda g, y, x: g / x)
LOG2 = _function("log2", np.log2, lambda g, y, x: g / (x * _LN2))
LOG10 = _function("log10", np.log10, lambda g, y, x: g / (x * math.log(10)))
LOG1P = _function("log1p", np.log1p, lambda g, y, x: g / (x + 1))
SIN = _function("sin", np.sin, lambda g, y, x: g * COS(x))
COS: Op = _function("cos", np.cos, lambda g, y, x: g * -SIN(x))
TAN = _function("tan", np.tan, lambda g, y, x: g * (y * y + 1))
ASIN = _function("asin", np.arcsin, lambda g, y, x: g / SQRT((1 - x) * (x + 1)))
ACOS = _function("acos", np.arccos, lambda g, y, x: g / -SQRT((1 - x) * (x + 1)))
ATAN = _function("atan", np.arctan, lambda g, y, x: g / (x * x + 1))
ATAN2 = _function("atan2", np.arctan2, _of_atan2, 2)
SINH = _function("sinh", np.sinh, lambda g, y, x: g * COSH(x))
COSH: Op = _function("cosh", np.cosh, lambda g, y, x: g * SINH(x))
TANH = _function("tanh", np.tanh, lambda g, y, x: g * ((1 - y) * (y + 1)))
ASINH = _function("asinh", np.arcsinh, lambda g, y, x: g / HYPOT(x, 1))
ACOSH = _function("acosh", np.arccosh, lambda g, y, x: g / (SQRT(x - 1) * SQRT(x + 1)))
ATANH = _function("atanh", np.arctanh, lambda g, y, x: g / ((1 - x) * (x + 1)))
ERF = _function("erf", elementwise(math.erf), lambda g, y, x: g * (EXP(-x * x) * _ERF_SLOPE))
ERFC = _function("erfc", elementwise(math.erfc), lambda g, y, x: g * (EXP(-x * x) * -_ERF_SLOPE))
ERFINV = _function("erfinv", elementwise(special.erfinv), lambda g, y, x: g * (EXP(y * y) / _ERF_SLOPE))
LGAMMA = _function("lgamma", elementwise(special.lgamma), lambda g, y, x: g * DIGAMMA(x))
GAMMA = _function("gamma", elementwise(special.gamma), lambda g, y, x: g * (y * DIGAMMA(x)))
DIGAMMA: Op = _function("digamma", elementwise(special.digamma), None)  # only derivatives use it
J0: Op = _function("j0", elementwise(partial(special.bessel_j, 0)), lambda g, y, x: g * -J1(x))
J1: Op = _function("j1", elementwise(partial(special.bessel_j, 1)), lambda g, y, x: g * (J0(x) - _over(y, x)))
I0: Op = _function("i0", elementwise(partial(special.bessel_i, 0)), lambda g, y, x: g * I1(x))
I1: Op = _function("i1", elementwise(partial(special.bessel_i, 1)), lambda g, y, x: g * (I0(x) - _over(y, x)))
CBRT = _function("cbrt", np.cbrt, lambda g, y, x: g / (y * y * 3))
HYPOT: Op = _function("hypot", np.hypot, _of_hypot, 2)

# What hardware offers. The maths library builds the total ops above from these.
QUOT = _row("quot", Rule.SAME, "iu", 2, numerics.quotient, cost=20, partial=True)  # divisor not 0 or -1
SHL_WRAPPING = _row("shl_wrapping", Rule.SAME, "iu", 2, lambda x, count: x << (count & (8 * x.itemsize - 1)))
SHR_WRAPPING = _row("shr_wrapping", Rule.SAME, "iu", 2, lambda x, count: x >> (count & (8 * x.itemsize - 1)))
TO_INTEGER = _row("to_integer", Rule.CONVERT, "f", 1, numerics.cast)  # any integer if the float does not fit
FMA_EXACT = _row("fma_exact", Rule.SAME, "f", 3, numerics.fma)  # fused even where a driver splits `fma`
# `div`, for a divisor from 2**-30 to 2**30 and a dividend below that, which is tiny only if the quotient is exact.
DIV_MODERATE = _row("div_moderate", Rule.SAME, "f", 2, np.divide, cost=8)
FENCE = _row("fence", Rule.SAME, "if", 1, np.copy)  # its operand, hidden from a driver that rearranges arithmetic

# Each is its first operand, and differs only in its derivative. Only `passes.vjp` meets them.
DETACH = _row("detach", Rule.MARK, "f", 1, derivative=zero_derivative)
WITH_SLOPE = _row("with_slope", Rule.MARK, "f", 3, derivative=lambda g, y, value, x, slope: (g, g * slope, None))
# (otherwise, then, value). The exception: it is `then` if a gradient passes through `value`.
IF_ACTIVE = _row("if_active", Rule.MARK, "f", 3, derivative=zero_derivative)

# Cells. `declare` opens the cell's scope and gives its first value.
DECLARE = _row("declare", Rule.VOID, arity=1, effect=Effect.CELL, cost=0)
READ = _row("read", Rule.READ, arity=0, effect=Effect.CELL, cost=0)
WRITE = _row("write", Rule.VOID, arity=1, effect=Effect.CELL, cost=0)

# Memory. Operands are one index for each axis of the buffer, then the values.
LOAD = _row("load", Rule.READ, effect=Effect.LOAD, cost=2)
STORE = _row("store", Rule.VOID, effect=Effect.STORE, cost=2)
# (old, new): the store that ends an augmented assignment, with its load. Only `passes.updates` meets it.
UPDATE = _row("update", Rule.VOID, effect=Effect.STORE, cost=2)
LOAD_PACK = _row("load_pack", Rule.CONVERT, effect=Effect.LOAD, cost=2)
STORE_PACK = _row("store_pack", Rule.VOID, effect=Effect.STORE, cost=2)
UNPACK = _row("unpack", Rule.CONVERT, "V", 2)  # (pack, constant position)
ATOMIC_ADD = _atomic("add", "iuf", ADD)
ATOMIC_ADD_EXACT = _atomic("add_exact", "f", ADD)  # keeps subnormals even where the hardware's atomic flushes them
# To the two words and many columns of a gradient's partial sums, whose indices are 0. See `passes.vjp.sums`.
ATOMIC_ADD_PARTIAL = _atomic("add_partial", "f", ADD)
ATOMIC_MIN = _atomic("min", "iuf", MIN)
ATOMIC_MAX = _atomic("max", "iuf", MAX)
ATOMIC_AND = _atomic("and", "iu", AND)
ATOMIC_OR = _atomic("or", "iu", OR)
ATOMIC_XOR = _atomic("xor", "iu", XOR)
ATOMIC_EXCHANGE = _atomic("exchange", "iuf")
ATOMIC_CAS = _atomic("cas", "iuf")  # compares bits
ATOMICS = (ATOMIC_ADD, ATOMIC_MIN, ATOMIC_MAX, ATOMIC_AND, ATOMIC_OR, ATOMIC_XOR, ATOMIC_EXCHANGE, ATOMIC_CAS)

BARRIER = _row("barrier", Rule.VOID, arity=0, effect=Effect.COLLECTIVE)
SHARED_BARRIER = _row("shared_barrier", Rule.VOID, arity=0, effect=Effect.COLLECTIVE)  # need not order global memory
GROUP_SUM: Op = _collective("group_sum", ADD, lambda g, y, x: GROUP_SUM(g))
GROUP_MIN = _collective("group_min", MIN, lambda g, y, x: _split_among_ties(GROUP_SUM, g, y, x))
GROUP_MAX = _collective("group_max", MAX, lambda g, y, x: _split_among_ties(GROUP_SUM, g, y, x))
GROUP_SCAN = _collective("group_scan", ADD)
GROUP_FIRST = _collective("group_first", None)  # the first thread's operand

# A subgroup is this many consecutive threads of a workgroup, in C order. The last one may be cut short.
SUBGROUP_SIZE = 32
SUBGROUP_SUM: Op = _collective("subgroup_sum", ADD, lambda g, y, x: SUBGROUP_SUM(g))
SUBGROUP_MIN = _collective("subgroup_min", MIN, lambda g, y, x: _split_among_ties(SUBGROUP_SUM, g, y, x))
SUBGROUP_MAX = _collective("subgroup_max", MAX, lambda g, y, x: _split_among_ties(SUBGROUP_SUM, g, y, x))
SUBGROUP_SCAN = _collective("subgroup_scan", ADD)
# (value, lane). The lane wraps, and one that the subgroup lacks gives 0.
SUBGROUP_SHUFFLE = _row("subgroup_shuffle", Rule.SHUFFLE, arity=2, effect=Effect.COLLECTIVE, cost=4)
SUBGROUP_BALLOT = _row("subgroup_ballot", Rule.CONVERT, "b", 1, effect=Effect.COLLECTIVE, cost=4)  # to u32
IN_SUBGROUP = (SUBGROUP_SUM, SUBGROUP_MIN, SUBGROUP_MAX, SUBGROUP_SCAN, SUBGROUP_SHUFFLE, SUBGROUP_BALLOT)
SCANS = (GROUP_SCAN, SUBGROUP_SCAN)
# (a, b), where the workgroup is one vector. The instruction's `LaneOrder` says which of their lanes each lane takes.
SHUFFLE_LANES = _row("shuffle_lanes", Rule.CONVERT, arity=2, effect=Effect.COLLECTIVE)
# Also there: the i32 that starts at an element of a narrow array. The lanes take the same word, or neighbouring ones.
LOAD_WORD = _row("load_word", Rule.CONVERT, effect=Effect.LOAD, cost=2)
# (a, b, total): adds to the total the products of the narrow numbers in two such words.
DOT_U8_I8 = _row("dot_u8_i8", Rule.CONVERT, "i", 3)
DOT_I16 = _row("dot_i16", Rule.CONVERT, "i", 3)
DOT_BF16 = _row("dot_bf16", Rule.CONVERT, "i", 3)  # flushes subnormals
DOTS = (DOT_U8_I8, DOT_I16, DOT_BF16)
# (indices). It stands for where an element is, and loads nothing.
PLACE = _row("place", Rule.READ, effect=Effect.LOAD, cost=0)
# (place). Asks a CPU to bring that of each lane into its cache. It may lie outside the array.
PREFETCH = _row("prefetch", Rule.VOID, arity=1, effect=Effect.COLLECTIVE)
# Each adds a product to some rows of an array. `passes.tiles.block_products.BlockDot` names the operands.
BLOCK_DOT_BF16 = _block_dot("bf16")  # flushes subnormals, but not those of the array
BLOCK_DOT_I8_I8 = _block_dot("i8_i8")
BLOCK_DOT_I8_U8 = _block_dot("i8_u8")
BLOCK_DOT_U8_I8 = _block_dot("u8_i8")
BLOCK_DOT_U8_U8 = _block_dot("u8_u8")
BLOCK_DOTS = (BLOCK_DOT_BF16, BLOCK_DOT_I8_I8, BLOCK_DOT_I8_U8, BLOCK_DOT_U8_I8, BLOCK_DOT_U8_U8)

# Tiles. `ir/tiles.py` names their operands.
TILE_FILL = _row("tile_fill", Rule.TILE)
TILE_INDEX = _row("tile_index", Rule.TILE)  # each element's row plus its column
TILE_TRANSPOSE = _row("tile_transpose", Rule.TILE)
TILE_GATHER = _row("tile_gather", Rule.TILE)
TILE_DOT = _row("tile_dot", Rule.TILE)
TILE_SUM = _row("tile_sum", Rule.TILE, combine=ADD)
TILE_MIN = _row("tile_min", Rule.TILE, combine=MIN)
TILE_MAX = _row("tile_max", Rule.TILE, combine=MAX)
TILE_LOAD = _row("tile_load", Rule.TILE, effect=Effect.LOAD)
TILE_STORE = _row("tile_store", Rule.TILE, effect=Effect.STORE)
TILE_ATOMIC_ADD = _row("tile_atomic_add", Rule.TILE, effect=Effect.ATOMIC, cost=20, combine=ADD)

# Tiles on tensor cores. The target is a `SharedLayout`, which has a ring of stages, or a `MatrixInstruction`.
CONVERT_LAYOUT = _row("convert_layout", Rule.TILE)  # to the target, or to registers if there is none
ASYNC_COPY = _row("async_copy", Rule.TILE, effect=Effect.COLLECTIVE)  # starts to fill the next stage from a load
WAIT = _row("wait", Rule.TILE, effect=Effect.COLLECTIVE)  # the tile of the oldest copy that has not been waited for
RELEASE = _row("release", Rule.TILE, effect=Effect.COLLECTIVE)  # lets a copy refill the oldest stage that is in use
MMA = _row("mma", Rule.TILE)  # starts a product, whose result only another `mma` or an `mma_wait` may take
MMA_WAIT = _row("mma_wait", Rule.TILE, effect=Effect.COLLECTIVE)
TAKE_TURN = _row("take_turn", Rule.VOID, arity=0, effect=Effect.COLLECTIVE)  # waits for the warpgroup before this one
PASS_TURN = _row("pass_turn", Rule.VOID, arity=0, effect=Effect.COLLECTIVE)

# Inline assembly, which the instruction's `Native` holds. Its text numbers the results, the operands and the addresses
# of the buffers, in that order. Several results are a pack.
ASM = _row("asm", Rule.CONVERT)
ASM_VOLATILE = _row("asm_volatile", Rule.CONVERT, effect=Effect.COLLECTIVE)

# Reports. Operands after a check's condition fill the holes in the instruction's message.
CHECK = _row("check", Rule.VOID, effect=Effect.REPORT)  # reports and ends the thread unless the condition holds
# (Python integer, least, most). `passes.python_integers` makes it a `check`, unless that is sure to pass.
CHECK_RANGE = _row("check_range", Rule.VOID, arity=3, effect=Effect.REPORT)
REPORT = _row("report", Rule.VOID, effect=Effect.REPORT, cost=20)  # prints, or reports a fault and goes on
FAULTED = _row("faulted", Rule.CONVERT, arity=0, effect=Effect.REPORT)  # whether any thread has reported a fault
EXIT = _row("exit", Rule.VOID, arity=0, effect=Effect.REPORT)  # ends the thread of a launch that has failed
RESULT = _row("result", Rule.VOID, arity=1, effect=Effect.REPORT)  # ends a library routine with its value
