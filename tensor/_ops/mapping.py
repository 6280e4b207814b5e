"""How an elementwise op is defined: a function of elements, the dtypes that it takes, and its gradients.

A gradient is a function of `g`, the result's gradient, and of those among `x`, `y` and `out` that its other parameters
name. Only those are saved. An op from complex numbers to complex numbers gives `g * slope`, as a real one does, and
this module makes that `g * conj(slope)`, which is PyTorch's convention.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

import kernelpy as kp
from kernelpy.interop.traces import Descriptor, contiguous
from tensor._core import fusion, tape
from tensor._core.dtypes import (
    DEFAULT_FLOAT,
    Number,
    common_dtype,
    require_castable,
    require_real,
    scalar,
    working_dtype,
)
from tensor._core.layouts import broadcast_shapes
from tensor._core.modes import modes
from tensor._core.oplog import Op, logged, logged_with_numbers
from tensor._core.orders import Order, dense, is_dense, order_of
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Function, Operand, Shape, Value, unchanged

Gradient = Callable[..., Tensor]
Gives = Callable[[kp.DType], kp.DType]  # the dtype of a result, from that of the operands

REAL_TYPE, COMPLEX_TYPE = operator.attrgetter("real"), operator.attrgetter("complex")
_MAX_PLANS = 1024  # of one op


class Unary(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x1: Tensor | Number, x2: Tensor | Number, /) -> Tensor: ...


class Domain(NamedTuple):
    description: str
    kinds: str
    others_become: kp.DType | None = None


ANY = Domain("any dtype", "biufc")
ORDERED = Domain("real numbers or bools", "biuf")
NUMBERS = Domain("numbers", "iufc")
REALS = Domain("real numbers", "iuf")
INTEGERS = Domain("integers", "iu")
BITS = Domain("integers or bools", "biu")
FLOATS = Domain("floats", "f", others_become=DEFAULT_FLOAT)
INEXACT = Domain("floats or complex numbers", "fc", others_become=DEFAULT_FLOAT)
BOOLS = Domain("bools", "b", others_become=kp.bool)


def unary(
    name: str,
    function: Function,
    domain: Domain,
    gradient: Gradient | None = None,
    *,
    test: bool = False,
    gives: Gives = unchanged,
) -> Unary:
    """A `test` gives bools. Without a gradient, the result requires none."""

    plans = _Plans(name, function, domain, test, gives)
    rule = gradient and _Rule.of(gradient)

    @logged
    def op(x: Tensor, /) -> Tensor:
        if not isinstance(x, Tensor):
            require_tensors(name, x)
        plan = plans.get((x._value.descriptor,)) or plans.add(x)
        out = Tensor(plan(x._value))
        if rule and x._edge is not None and modes.tracks_gradients:
            tape.derive(out, rule.applied(x, {"x": x, "out": out}, out.dtype.is_complex))
        return out

    return _named(op, name)  # type: ignore[no-any-return]


def binary(
    name: str, function: Function, domain: Domain, *gradients: Gradient, test: bool = False, gives: Gives = unchanged
) -> Binary:
    plans, rules = _Plans(name, function, domain, test, gives), list(map(_Rule.of, gradients))

    def op(x1: Any, x2: Any, /) -> Tensor:
        if modes.log is not None:  # `logged` would cost a call, and a log needs each number in its final type
            if not (isinstance(x1, Tensor) and isinstance(x2, Tensor)):
                dtype = _dtype_in(name, (x1, x2), domain)
                x1, x2 = (x if isinstance(x, Tensor) else operand_of(x, dtype, is_exact=test) for x in (x1, x2))
            return modes.log.call(for_log, (x1, x2), {})  # type: ignore[no-any-return]
        a = x1._value if isinstance(x1, Tensor) else x1
        b = x2._value if isinstance(x2, Tensor) else x2
        key = type(a) if a is x1 else a.descriptor, type(b) if b is x2 else b.descriptor
        if (plan := plans.get(key)) is None:
            plans.add(x1, x2)
            return op(x1, x2)
        out = Tensor(plan(a, b))
        if rules and tape.is_tracked(x1, x2):
            kept = [(x, rule) for x, rule in zip((x1, x2), rules, strict=True) if tape.is_tracked(x)]
            # As tensors of one float dtype, so that a gradient can pass either to any function.
            dtype = out.dtype if gives is unchanged else _dtype_in(name, (x1, x2), domain)
            wanted = {each for _, rule in kept for each in rule.saved}
            named = {each: _as_tensor(x, dtype, out.device) for each, x in (("x", x1), ("y", x2)) if each in wanted}
            named["out"] = out
            tape.derive(out, *[rule.applied(x, named, dtype.is_complex) for x, rule in kept])
        return out

    for_log = Op(op, takes_numbers=True)
    return _named(op, name)  # type: ignore[no-any-return]


class _Plans(dict[Any, Callable[..., Value]]):
    """For each kind of operands that an op has had, a function from their values or numbers to its result."""

    def __init__(self, name: str, function: Function, domain: Domain, test: bool, gives: Gives) -> None:
        self._name, self._function, self._domain, self._test, self._gives = name, function, domain, test, gives

    def add(self, *operands: Any) -> Callable[..., Value]:
        dtype = _dtype_in(self._name, operands, self._domain)
        tensors = [x for x in operands if isinstance(x, Tensor)]
        result = _result_of(self._name, tensors, kp.bool if self._test else self._gives(dtype))
        apply = fusion.Elementwise(self._function, len(operands), result).apply
        conversions = [_conversion(x, dtype, is_exact=self._test) for x in operands]

        def convert_and_apply(*given: Any) -> Value:
            return apply(*map(operator.call, conversions, given))

        key = tuple([x._value.descriptor if isinstance(x, Tensor) else type(x) for x in operands])
        if len(self) >= _MAX_PLANS:
            self.clear()
        self[key] = plan = apply if set(conversions) == {unchanged} else convert_and_apply
        return plan


def _conversion(operand: Any, dtype: kp.DType, *, is_exact: bool) -> Callable[[Any], Operand]:
    """What `operand_of` does to any operand like this one."""
    if not isinstance(operand, Tensor):
        dtype = dtype if is_exact else working_dtype(dtype)
        if type(operand) is not float or not dtype.is_float:
            return partial(scalar, dtype=dtype)
        make, most = dtype.dtype.type, dtype.max
        return lambda number: make(number) if -most <= number <= most else scalar(number, dtype)
    if operand.dtype is dtype:
        return unchanged
    return fusion.Elementwise(unchanged, 1, _result_of("astype", [operand], dtype)).apply


def _named(op: Any, name: str) -> Any:
    op.__name__ = op.__qualname__ = name
    op.__module__, op.__doc__ = "tensor", f"`{name}` of each element, with broadcasting."
    return op


class _Rule(NamedTuple):
    gradient: Gradient
    saved: tuple[str, ...]

    @staticmethod
    def of(gradient: Gradient) -> _Rule:
        code = gradient.__code__
        return _Rule(gradient, code.co_varnames[1 : code.co_argcount])

    def applied(self, operand: object, named: dict[str, Tensor], is_complex: bool) -> tuple[Any, ...]:
        """For `tape.derive`. A slope that depends on nothing is real."""
        gradient, saved = self
        if not saved:
            return operand, gradient
        return operand, _conjugating if is_complex else _keeping_zeros, gradient, *map(named.get, saved)


def _conjugating(grad: Tensor, gradient: Gradient, *saved: Tensor) -> Tensor:
    return conjugated(_keeping_zeros(conjugated(grad), gradient, *saved))


def conjugated(x: Tensor) -> Tensor:
    """`x` itself if it is real."""
    return conj(x) if x.dtype.is_complex else x


conj = unary("conj", kp.conj, NUMBERS, conjugated)


def _keeping_zeros(grad: Tensor, gradient: Gradient, *saved: Tensor) -> Tensor:
    """`gradient(grad, *saved)`, but 0 where a `grad` of 0 met an infinite or NaN slope."""
    product = gradient(grad, *saved)
    return _without_nans(product, grad, product)


def _without_nans(x: Tensor, grad: Tensor, product: Tensor) -> Tensor:
    """Testing `grad` alone would not do, since the derivative by a `grad` of 0 is still the slope."""
    out = mapped("where", _zero_for_nan, (x, grad, product), x.dtype)
    return tape.derive(out, (x, _without_nans, grad, product))


def _zero_for_nan(x: Any, grad: Any, product: Any) -> Any:
    return kp.where((grad == 0) & kp.isnan(product), 0, x)


def _as_tensor(operand: Tensor | Number, dtype: kp.DType, device: kp.Device) -> Tensor:
    if isinstance(operand, Tensor):
        return cast(operand, dtype)
    dtype = working_dtype(dtype)
    return Tensor(fusion.pending(unchanged, (scalar(operand, dtype),), contiguous((), dtype, device)))


def elementwise(
    name: str, function: Function, operands: Sequence[Any], domain: Domain = ANY, *, test: bool = False
) -> Tensor:
    """`function` of tensors and numbers, promoted to one dtype. It is not taped."""
    dtype = _dtype_in(name, operands, domain)
    converted = [operand_of(each, dtype, is_exact=test) for each in operands]
    return mapped(name, function, converted, kp.bool if test else dtype)


def _dtype_in(name: str, operands: Sequence[Any], domain: Domain) -> kp.DType:
    if (dtype := promoted(name, operands)).kind in domain.kinds:
        return dtype
    if "f" in domain.kinds:
        require_real(name, dtype)
    if domain.others_become is None:
        raise TypeError(f"{name} takes {domain.description}, not {dtype}; cast with astype")
    return domain.others_become


def promoted(name: str, operands: Sequence[Any]) -> kp.DType:
    dtypes, numbers = [], []
    for operand in operands:
        if isinstance(operand, Tensor):
            dtypes.append(operand.dtype)
        elif isinstance(operand, Number):
            numbers.append(operand)
        elif isinstance(operand, np.generic) and isinstance(number := operand.item(), Number):
            numbers.append(number)
        else:
            raise TypeError(f"{name} takes tensors and numbers, not {type(operand).__name__}; use T.asarray")
    return common_dtype(dtypes, numbers)


def operand_of(operand: Any, dtype: kp.DType, *, is_exact: bool = False) -> Tensor | np.generic:
    """Unless it `is_exact`, a number is not rounded to 16 bits, in which it might overflow."""
    if not isinstance(operand, Tensor):
        return scalar(operand, dtype if is_exact else working_dtype(dtype))  # type: ignore[no-any-return]
    return operand if operand.dtype is dtype else mapped("astype", unchanged, (operand,), dtype)


def mapped(
    name: str,
    function: Function,
    operands: Sequence[Tensor | np.generic],
    dtype: kp.DType,
    shape: Shape | None = None,
    order: Order | None = None,
) -> Tensor:
    """`function` of at most three operands, each in its own dtype, with 16-bit floats widened. It is not taped.

    `function` must be made once, since its kernels are cached by it. See `fusion.defer` for what it may do.
    """
    return _mapped((name, function, dtype, shape, order), *operands)


@logged_with_numbers
def _mapped(constants: tuple[Any, ...], *operands: Tensor | np.generic) -> Tensor:
    name, function, *of_result = constants
    result = _result_of(name, [x for x in operands if isinstance(x, Tensor)], *of_result)
    return Tensor(fusion.defer(function, tuple([x._value if isinstance(x, Tensor) else x for x in operands]), result))


def _result_of(
    name: str, tensors: Sequence[Tensor], dtype: kp.DType, shape: Shape | None = None, order: Order | None = None
) -> Descriptor:
    """By default it has the memory order of the first operand that has its shape, as in PyTorch."""
    if not tensors:
        raise TypeError(f"{name} needs at least one tensor; make one with T.asarray")
    device = require_tensors(name, *tensors)
    for x in tensors:
        shape = x.shape if shape is None or shape == x.shape else broadcast_shapes(shape, x.shape)
    assert shape is not None
    if order is None:
        for x in tensors:
            if x.shape == shape:
                order = order_of(x._value.descriptor)
                break
    return dense(shape, dtype, device, order or ())


def cast(x: Tensor, dtype: kp.DType) -> Tensor:
    """`x` itself if it has this dtype."""
    return x if x.dtype is dtype else copy(x, dtype, order=None)


@logged
def in_order(x: Tensor, order: Order) -> Tensor:
    """`x` itself if it lies in this order with no gaps."""
    return x if is_dense(x._value.descriptor, order) else copy(x, order=order)


@logged
def copy(x: Tensor, dtype: kp.DType | None = None, shape: Shape | None = None, order: Order | None = ()) -> Tensor:
    """A copy, cast and broadcast, in C order unless told; None keeps that of `x`. It costs nothing if it fuses."""
    require_castable(x.dtype, dtype := dtype or x.dtype)
    out = mapped("astype", unchanged, (x,), dtype, shape, order)
    return tape.derive(out, (x, unchanged)) if modes.tracks_gradients else out
