"""The shapes that expressions take. `expressions` fills their holes:

| Hole | Holds |
|---|---|
| `T`, `width` | The type that is wanted, and its bits |
| `x`, `literal`, `small` | A value of that type; a literal that fits it; a whole number below 16 |
| `a`, `b` | Two values that promote to it; `b` may be a literal |
| `settled`, `bits` | A value with bits that devices agree on: of that type, or of any type as wide |
| `int`, `short`, `float`, `bool`, `if` | An i32; a narrower integer; any float; a bool; a condition |
"""

from __future__ import annotations

from functools import cache

from kernelpy.ir.types import DType, bool_, i32
from kernelpy.testing.programs.program import Grade

Forms = tuple[str, ...]

# As values, `and` and `or` would join the types of their operands; so a condition is passed on under `not`.
LOGIC = ("{if} and {if}", "{if} or {if}", "not {if}", "{if} and not {if} or {if}")
INTEGER_TESTS = ("{x} & 1", "{x} % 3", "{x} % 3 == 1", "{x} & 6 != 2", "{x} % 5 in (0, 3)", "{x}")
FLOAT_TESTS = ("kp.isnan({x})", "math.isinf({x})", "kp.isfinite({x})", "kp.signbit({settled})", "{x}")

# Arithmetic on a position `i`, of which the compiler knows the range, and the CPU the stride between lanes.
AFFINE_INDICES = (
    *("{i} + {c}", "{i} - {c}", "{c} - {i}", "{i} + n") * 2,
    *("{i} * {c}", "{i} * {c} + {j}", "{i} << 2", "-{i}", "~{i}", "abs({i} - {c})", "{i} // {c}", "{i} >> 1"),
    *("{i} % {c}", "{i} & 15", "{i} | 3", "{i} ^ 1", "min({i}, {c})", "max({i} - {c}, 0)", "max({i}, {c} - {j})"),
    *("{i} if {j} < {c} else {j} - 1", "{i} if {j} != {c} else n", "{i} + 2147483630", "{i} * 65536 * 1024"),
    *("kp.i32(kp.i8({i} + 120))", "kp.i32(kp.u32({i} - {c}) >> 1)", "kp.i32(kp.i64({i}) * {c} // 2)"),
)
# Ways to bring any index into range.
INDICES = (
    "{i} % {length}",
    "{i} % {length}",
    "-1 - {i} % {length}",
    "{i} % {length} - {length}",
    "min(max({i}, 0), {length} - 1)",
    "kp.clip({i}, -{length}, {length} - 1)",
    "kp.u32({i}) % kp.u32({length})",
    "kp.i64({i}) % {length}",
    "kp.u8({i} % {length})",
)

_CHOICES = (
    "{x} if {if} else {x}",
    "kp.where(not {if}, {a}, {b})",
    "min({a}, {b})",
    "max({a}, {b})",
    "({x}, {x}, {T}({literal}))[{int} % 6 - 3]",
)
_BITWISE = ("{a} & {b}", "{a} | {b}", "{a} ^ {b}", "{b} ^ {a}", "~{x}")
_RING = ("{a} + {b}", "{a} - {b}", "{b} - {a}", "{a} * {b}", "{x} * {literal} + {x}", "-{x}")
_DIVISIONS = ("{a} // {b}", "{a} % {b}", "kp.fmod({a}, {b})", "{x} // {literal}", "{x} % {literal}")
_INTEGER = (
    *_DIVISIONS,
    "{x} // ({x} % 9 - {T}(2))",
    "sum(divmod({x}, {x} >> {width} // 2))",
    "{a} << {b}",
    "{a} >> {b}",
    "{x} << {x} % ({width} + 2)",
    "{x} >> {x} % ({width} + 2)",
    "{x} << 3",
    "{x} >> 2",
    "{x} ** 3",
    "{x} ** ({x} % 6 - 1)",
    "abs({x})",
    "kp.sign({x})",
    "kp.popcount({x})",
    "kp.clz({x})",
    "kp.ctz({x})",
    "kp.bitcast({bits}, {T})",
    "{T}({float})",
)
_PYTHON_INT = ("{bool} + {bool}", "{bool} * 5 - {bool}", "-{bool}", "int(tame({float}))", "round(tame({float}))")
_DEFAULT_INT = tuple(f"kp.i32({form})" for form in _PYTHON_INT)
_EXACT_FLOAT = (
    *(f"kp.{name}({{x}})" for name in ("floor", "ceil", "trunc", "rint", "sign")),
    "-{x}",
    "abs({x})",
    "math.copysign({x}, {settled})",
    "kp.clip({x}, -3, 2.5)",
    "{small} * {small}",
    "{small} - {small} * 0.25",
    "kp.fma({small}, {small}, {small})",
)
_ROUNDED = (
    *_DIVISIONS,
    "{a} / {b}",
    "{a} / {b}",
    "{x} ** 2",
    "kp.fma({x}, {a}, {b})",
    "math.sqrt(abs({x}))",
    "kp.sqrt({x})",
    "kp.rsqrt(abs({x}))",
    "kp.bitcast({bits}, {T})",
)
_DEFAULT_FLOAT = ("{T}({short} / {short})", "{T}({short} * 0.3)", "{T}(kp.sqrt({int} % 1000))", "{T}(float({int}))")
_FUNCTIONS = (
    *(f"kp.{name}({{x}})" for name in ("sin", "cos", "tan", "atan", "tanh", "asinh", "erf", "erfc", "cbrt")),
    *(f"kp.{name}(squash({{x}}) * 5)" for name in ("exp", "exp2", "expm1", "sinh", "cosh")),
    *(f"math.{name}(abs({{x}}))" for name in ("log", "log2", "log10", "log1p")),
    *(f"math.{name}(squash({{x}}))" for name in ("asin", "acos", "atanh")),
    *(f"kp.{name}(squash({{x}}) * 12)" for name in ("lgamma", "gamma", "j0", "j1", "i0", "i1")),
    "kp.erfinv(squash({x}))",
    "kp.exp({x})",
    "kp.log({x})",
    "kp.acosh(abs({x}) + 1)",
    "kp.atan2({x}, {x})",
    "kp.hypot({a}, {b})",
    "abs({x}) ** squash({x})",
    "{x} ** {small}",
)
_MULTIPLIED_POWERS = ("{x} ** 3", "{x} ** 4", "{x} ** -1")


@cache
def of(dtype: DType, grade: Grade, default_float: DType) -> list[Forms]:
    """Families of forms, each as likely as the next."""
    if dtype is bool_:
        return [_CHOICES, _BITWISE]
    if dtype.is_integer:
        return [_CHOICES, _BITWISE, _RING, _RING, _INTEGER, _INTEGER + _DEFAULT_INT * (dtype is i32)]
    families: list[Forms] = [_CHOICES, _EXACT_FLOAT]
    if grade >= Grade.IEEE:
        families += [_RING, _RING, _ROUNDED + _DEFAULT_FLOAT * (dtype is default_float)]
    if grade >= Grade.LIBRARY:
        families += [_FUNCTIONS + _MULTIPLIED_POWERS * (grade is Grade.BOUNDED)] * 4
    return families
