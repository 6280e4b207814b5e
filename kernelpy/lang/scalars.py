"""Run-time numbers as kernel code sees them, and the typing of every operation on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.complex import COMPLEX, IMAG, REAL
from kernelpy.ir.nodes import Buffer, Const, Instr, Message, Shape, Value, broadcast, const, constants
from kernelpy.ir.ops import Op
from kernelpy.ir.tiles import Fill, Operands, Transpose
from kernelpy.ir.types import DType, as_dtype, bool_, f32, fixed, is_python_int, python_float, u64
from kernelpy.lang.promotion import Literal, common_type, float_for, joined_type, literal_const
from kernelpy.lang.tracer import current, intrinsic

_OF_BITS = (ops.POPCOUNT, ops.CLZ, ops.CTZ)  # their results depend on the width
_MAX_MULTIPLIED_POWER = 4  # beyond it, rounding errors could pass the bound that `pow` keeps
_SYMBOLS = {ops.FLOORDIV: "//", ops.MOD: "%", ops.AND: "&", ops.OR: "|", ops.XOR: "^", ops.NOT: "~"}
_SYMBOLS |= {ops.SHL: "<<", ops.SHR: ">>"}
_PARTS_HINT = "Use .real, .imag or abs()."

ON_COMPLEX: dict[Op, Callable[..., Scalar]] = {}  # the definitions in `lang.complex`
observers: list[Callable[[Any], Any]] = []  # `runtime.python` adds one


def _operator(op: Op, *, swapped: bool = False) -> Callable[[Scalar, Any], Scalar]:
    return (lambda a, b: apply(op, b, a)) if swapped else (lambda a, b: apply(op, a, b))


def _operators(op: Op) -> tuple[Callable[[Scalar, Any], Scalar], ...]:
    return _operator(op), _operator(op, swapped=True)


class Scalar:
    """A typed number in a kernel, or a tile of them.

    A variable that enters a loop as a literal is *provisional* the first time that the loop is read:
    its type is a guess, which gives way to the types that it meets. So `total = 0` becomes f32 at `total += x[i]`.
    """

    __slots__ = ("provisional", "value")
    __array_ufunc__ = None  # NumPy scalars defer to the reflected operators
    _ATTRIBUTES = ("dtype", "astype", "shape", "ndim", "T", "real", "imag", "conjugate", "conj")

    def __init__(self, value: Value, provisional: bool = False) -> None:
        self.value = value
        self.provisional = provisional

    @property
    def dtype(self) -> DType:
        return fixed(self.value.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Scalar:
        if not self.shape:
            return self
        return tile_op(ops.TILE_TRANSPOSE, Transpose(self.shape[1], self.shape[0], self.value), self.value.dtype)

    @property
    def real(self) -> Scalar:
        return Scalar(_part(self.value, REAL), self.provisional)

    @property
    def imag(self) -> Scalar:
        return Scalar(_part(self.value, IMAG), self.provisional)

    @intrinsic
    def conjugate(self) -> Scalar:
        return pair(self.real, -self.imag) if self.dtype.is_complex else self

    conj = conjugate

    @intrinsic
    def astype(self, dtype: object) -> Scalar:
        return cast(self, as_dtype(dtype))

    __add__, __radd__ = _operators(ops.ADD)
    __sub__, __rsub__ = _operators(ops.SUB)
    __mul__, __rmul__ = _operators(ops.MUL)
    __truediv__, __rtruediv__ = _operators(ops.DIV)
    __floordiv__, __rfloordiv__ = _operators(ops.FLOORDIV)
    __mod__, __rmod__ = _operators(ops.MOD)
    __and__, __rand__ = _operators(ops.AND)
    __or__, __ror__ = _operators(ops.OR)
    __xor__, __rxor__ = _operators(ops.XOR)
    __lshift__, __rlshift__ = _operators(ops.SHL)
    __rshift__, __rrshift__ = _operators(ops.SHR)
    __lt__, __gt__ = _operators(ops.LT)
    __le__, __ge__ = _operators(ops.LE)
    __eq__ = _operator(ops.EQ)  # type: ignore[assignment]
    __ne__ = _operator(ops.NE)  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __pow__(self, exponent: Any) -> Scalar:
        return power(self, exponent)

    def __rpow__(self, base: Any) -> Scalar:
        return power(base, self)

    def __neg__(self) -> Scalar:
        return apply(ops.NEG, self)

    def __pos__(self) -> Scalar:
        return cast(self, operation_type(ops.NEG, self.value.dtype))

    def __invert__(self) -> Scalar:
        return apply(ops.NOT, self)

    def __bool__(self) -> bool:
        return bool(constant(self, "this condition") if (known := observed(self)) is None else known)

    def __index__(self) -> int:
        return constant_int(self if (known := observed(self)) is None else known, "this number")

    def __float__(self) -> float:
        return float(constant(self, "this number") if (known := observed(self)) is None else known)

    def __format__(self, spec: str) -> str:
        return format(np.asarray(known).item(), spec) if spec and (known := observed(self)) is not None else repr(self)

    def __repr__(self) -> str:
        return f"<{describe(self)}>" if (known := observed(self)) is None else str(known)


Number = Scalar | Literal


def observed(thing: object) -> Any:
    """The contents of a number or an array, which are known only under `k.python`."""
    return observers[0](thing) if observers else None


def pair(real: object, imag: object) -> Scalar:
    """The complex number with these parts."""
    parts = [as_number(real), as_number(imag)]
    dtype, provisional = unify([*parts, 0j])
    values = tuple(convert(part, dtype.real) for part in parts)
    if all(isinstance(value, Const) for value in values):
        return Scalar(const(dtype, complex(*constants(values))), provisional)
    shape = broadcast(*(value.shape for value in values))
    values = tuple(_spread(value, shape) for value in values)
    return Scalar(current().instruction(COMPLEX, values, dtype), provisional)


def _part(value: Value, which: Op) -> Value:
    """It looks through casts, so that a part which is a constant is known as one."""
    b, dtype = current(), value.dtype.real
    if not value.dtype.is_complex:
        return value if which is REAL else _spread(const(dtype, 0), value.shape)
    if isinstance(value, Const):
        return const(dtype, value.value.real if which is REAL else value.value.imag)
    if isinstance(value, Instr) and value.op is COMPLEX:
        return value.args[which is IMAG]
    if isinstance(value, Instr) and value.op is ops.CAST:
        return b.cast(_part(value.args[0], which), dtype)
    return b.instruction(which, (value,), dtype)


def _spread(value: Value, shape: Shape) -> Value:
    """A number or a tile, broadcast to this shape."""
    if value.shape == shape:
        return value
    if not value.shape:
        return tile_op(ops.TILE_FILL, Fill.shaped(shape, value), value.dtype).value
    return current().emit(ops.SELECT, _spread(const(bool_, True), shape), value, const(value.dtype, 0))


def describe(thing: object) -> str:
    if isinstance(thing, Scalar):
        return f"a {thing.shape} tile of {thing.dtype}" if thing.shape else f"a value of type {thing.dtype}"
    return "None" if thing is None else getattr(type(thing), "_DESCRIPTION", f"a {type(thing).__name__}")


def is_number(thing: object) -> bool:
    return isinstance(thing, Scalar | int | float | complex | np.generic)


def is_complex(thing: object) -> bool:
    return thing.dtype.kind == "c" if isinstance(thing, Scalar | np.generic | np.ndarray) else type(thing) is complex


def as_number(thing: object) -> Number:
    """A NumPy scalar becomes a typed constant."""
    if isinstance(thing, np.generic):
        return Scalar(const(as_dtype(thing.dtype), thing))
    if isinstance(thing, Scalar | int | float | complex):
        return thing
    raise CompileError(f"expected a number, but this is {describe(thing)}", getattr(type(thing), "_HINT", ""))


_CONSTANT_HINT = "Use a literal, a global, or a parameter annotated kp.Const."


def constant(thing: Any, what: str, hint: str = _CONSTANT_HINT) -> Any:
    """The Python value of something that must be known at compile time."""
    if not isinstance(thing, Scalar):
        return thing
    if isinstance(thing.value, Const):
        return thing.value.value
    raise CompileError(f"{what} must be known at compile time", hint)


def constant_int(thing: Any, what: str, hint: str = _CONSTANT_HINT) -> int:
    number = constant(thing, what, hint)
    if not isinstance(number, int | np.integer):
        raise CompileError(f"{what} must be an integer, but it is {describe(thing)}")
    return int(number)


def convert(number: Number, dtype: DType) -> Value:
    """`number` in a type to which it promotes. A Python integer must fit that, as it must in NumPy."""
    if dtype.is_integer and not is_python_int(dtype):
        require_range(number, dtype.min, dtype.max, f"for {dtype}, which the operation takes", dtype)
    return cast(number, dtype).value


def require_range(number: Number, least: int, most: int, purpose: str, dtype: DType) -> None:
    """If `number` is a Python integer, checks that it lies between these."""
    if not (isinstance(number, Scalar) and is_python_int(number.value.dtype)):
        return
    if not (isinstance(number.value, Const) and least <= number.value.value <= most):
        text = f"the Python integer {{}} is out of range {purpose}. To wrap it, as a hash does, cast: kp.{dtype}(...)."
        limits = const(dtype.signed if least < 0 else dtype, least), const(dtype, most)
        current().emit(ops.CHECK_RANGE, number.value, *limits, target=Message(text, OverflowError))


def require_real(number: Number) -> None:
    if is_complex(number):
        raise CompileError("a complex number cannot be cast to a real type", _PARTS_HINT)


def cast(thing: object, dtype: DType) -> Scalar:
    number = as_number(thing)
    if not dtype.is_complex and dtype is not bool_:
        require_real(number)
    if not isinstance(number, Scalar):
        return Scalar(literal_const(number, dtype))
    if number.value.dtype is python_float and dtype.is_integer:  # a constant has more digits than it would at run time
        return Scalar(current().cast(current().cast(number.value, f32), dtype))
    return Scalar(current().cast(number.value, dtype))


def as_python(value: Value) -> Scalar:
    """A position, a length or the like, as one of Python's numbers."""
    return Scalar(current().cast(value, current().python_type(value.dtype)))


def value_of(thing: object) -> Value:
    """A number's value. A literal on its own is a Python number."""
    number = as_number(thing)
    return number.value if isinstance(number, Scalar) else literal_const(number, common_type([], [number]))


def typed(thing: object) -> Value:
    """A number's value, in a type of a fixed width."""
    value = value_of(thing)
    return convert(Scalar(value), fixed(value.dtype))


def unify(numbers: Sequence[Number], rule: Callable[..., DType] = common_type) -> tuple[DType, bool]:
    """The type that `rule` gives these numbers together, and whether it is still provisional."""
    literals = [number for number in numbers if not isinstance(number, Scalar)]
    scalars = [number for number in numbers if isinstance(number, Scalar)]
    dtypes = [scalar.value.dtype for scalar in scalars]
    guesses = [{"f": 0.0, "c": 0j}.get(scalar.dtype.kind, 0) for scalar in scalars if scalar.provisional]
    if not (guesses and current().loops_guessing):
        return rule(dtypes, literals), False
    settled = [scalar.value.dtype for scalar in scalars if not scalar.provisional]
    # A float needs no help from a guess, and a guess that widened a 16-bit float could not be taken back.
    if has_float := any(dtype.is_inexact for dtype in settled):
        dtype = rule(settled, literals + [guess for guess in guesses if isinstance(guess, complex)])
    elif (dtype := joined_type(settled, literals + guesses)).real is python_float:
        dtype = fixed(dtype)  # most such variables end up as f32, and a right guess saves a reading
    try:
        current().guesses_overruled += rule(dtypes, literals) is not dtype
    except CompileError:
        current().guesses_overruled += 1
    return dtype, not has_float and dtype not in settled


def updating(dtype: DType, operand: Any) -> Any:
    """The right side of an augmented assignment to an element. The result wraps in the array's type in any case."""
    if not (isinstance(operand, Scalar) and is_python_int(operand.value.dtype)):
        return operand
    return Scalar(convert(operand, fixed(unify([Scalar(const(dtype, 0)), operand])[0])))


def operation_type(op: Op, dtype: DType) -> DType:
    """The type in which `op` works on operands of `dtype`."""
    if dtype.kind in op.kinds or (dtype.is_complex and op in ON_COMPLEX):
        return dtype
    if dtype.is_complex:
        if op in (ops.LT, ops.LE, ops.MIN, ops.MAX):
            raise CompileError("complex numbers have no order", "Compare their .real, .imag or abs().")
        raise CompileError(f"{_SYMBOLS.get(op, f'{op}()')} does not take complex numbers", _PARTS_HINT)
    if dtype.is_float:
        hint = "Cast with int(...) or kp.bitcast."
        raise CompileError(f"bit operations need integers, but this is {fixed(dtype)}", hint)
    return current().python_type(current().default_int) if "i" in op.kinds else float_for(dtype)


def apply(op: Op, *operands: object) -> Scalar:
    numbers = [as_number(operand) for operand in operands]
    dtype, provisional = unify(numbers)
    dtype = operation_type(op, dtype)
    if dtype.is_complex:
        value = ON_COMPLEX[op](*(cast(number, dtype) for number in numbers)).value
        return Scalar(value, provisional and value.dtype.is_inexact)
    if op in _OF_BITS:
        dtype = fixed(dtype)
    elif op.rule is ops.Rule.TEST and dtype.is_integer and dtype is not u64:  # a comparison needs no common width
        dtypes = (number.value.dtype for number in numbers if isinstance(number, Scalar))
        dtype = current().python_type(fixed(dtype)) if any(map(is_python_int, dtypes)) else dtype
    result = current().emit(op, *(convert(number, dtype) for number in numbers))
    return Scalar(result, provisional and result.dtype is dtype)


def tile_op(op: Op, operands: Operands, dtype: DType, target: Buffer | None = None) -> Scalar:
    return Scalar(current().instruction(op, operands.args(), dtype, target))


def power(base: object, exponent: object) -> Scalar:
    """`base ** exponent`, by multiplying where the exponent is a small constant."""
    numbers = as_number(base), as_number(exponent)
    dtype, provisional = unify(numbers)
    if dtype.is_complex:
        return apply(ops.POW, *numbers)
    x, y = (convert(number, operation_type(ops.POW, dtype)) for number in numbers)
    b = current()
    count = y.value if isinstance(y, Const) else 0
    if count == -1 and dtype.is_float:
        return Scalar(b.emit(ops.DIV, 1, x), provisional)
    if count not in range(1, 3 if dtype.is_narrow_float else _MAX_MULTIPLIED_POWER + 1):
        return Scalar(b.emit(ops.POW, x, y), provisional)
    result = x if count == 1 else b.emit(ops.MUL, x, x)
    if count > 2:
        result = b.emit(ops.MUL, result, x if count == 3 else result)
    return Scalar(result, provisional)


def truth(thing: Any) -> Value | bool:
    """The condition that `if thing` tests: a Python bool if it is known now."""
    if not is_number(thing):
        return bool(thing if isinstance(thing, tuple) and thing else current().guards.observe(bool, thing))
    value = convert(as_number(thing), bool_)
    return bool(value.value) if isinstance(value, Const) else value


def negate(thing: Any) -> Scalar | bool:
    condition = truth(thing)
    return not condition if isinstance(condition, bool) else Scalar(current().emit(ops.NOT, condition))


def select(condition: Any, if_true: object, if_false: object) -> Number:
    """One of two numbers that are both evaluated already."""
    numbers, test = (as_number(if_true), as_number(if_false)), truth(condition)
    if isinstance(test, bool) and not any(isinstance(number, Scalar) for number in numbers):
        return numbers[not test]
    dtype, provisional = unify(numbers)
    values = [convert(number, dtype) for number in numbers]
    if isinstance(test, bool):
        if not values[test].shape:  # or the tile that is not chosen still gives its shape
            return Scalar(values[not test], provisional)
        test = const(bool_, test)
    return Scalar(current().emit(ops.SELECT, test, *values), provisional)
