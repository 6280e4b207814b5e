"""Rounds a quotient of integers to an integer exactly, where a float would lose digits on the way.

int(math.ceil(n / 2))  ->  n // 2 + (n % 2 != 0)
"""

from __future__ import annotations

from typing import Any

from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, Instr, Value
from kernelpy.ir.ops import Op
from kernelpy.ir.types import is_python_int, python_float
from kernelpy.lang.scalars import Scalar, apply, as_python, cast
from kernelpy.lang.tracer import current


def rounded_quotient(value: Value) -> Scalar | None:
    """`int(value)`, if that is `a / b` of two integers, perhaps inside `floor`, `ceil`, `trunc` or `rint`."""
    rounding = ops.TRUNC
    if isinstance(value, Instr) and value.op in (ops.FLOOR, ops.CEIL, ops.TRUNC, ops.RINT):
        rounding, value = value.op, value.args[0]
    if not (isinstance(value, Instr) and value.op is ops.DIV and value.dtype is python_float):
        return None
    a, b = map(_integer, value.args)
    return None if a is None or b is None else _divide(rounding, a, b)


def _integer(value: Value) -> Scalar | int | None:
    """The Python integer from which a float was made."""
    if isinstance(value, Const):
        return int(value.value) if float(value.value).is_integer() and abs(value.value) <= 2**53 else None
    if not (isinstance(value, Instr) and value.op is ops.CAST and value.args[0].dtype.is_integer):
        return None
    source, b = value.args[0], current()
    if is_python_int(source.dtype):
        return Scalar(source)
    return as_python(source) if source.dtype.bits >= 32 else cast(Scalar(source), b.python_type(b.default_int))


def _divide(rounding: Op, a: Any, b: Any) -> Any:
    floor = a // b
    if rounding is ops.FLOOR:
        return floor
    remainder = a % b
    if rounding is ops.RINT:
        below, above = apply(ops.ABS, remainder), apply(ops.ABS, b - remainder)
        return floor + ((below > above) | ((below == above) & (floor & 1 == 1)))
    return floor + ((remainder != 0) & (True if rounding is ops.CEIL else floor < 0))
