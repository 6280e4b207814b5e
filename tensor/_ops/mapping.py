"""How an elementwise op is defined: a function of elements, the dtypes that it takes, and its gradients.

A gradient is a function of `g`, the result's gradient, and of those among `x`, `y` and `out` that its other parameters
name. Only those are saved.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

import kernelpy as kp
from tensor._core import fusion, tape
from tensor._core.dtypes import DEFAULT_FLOAT, Number, common_dtype, scalar, working_dtype
from tensor._core.layouts import broadcast_shapes
from tensor._core.modes import modes
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Function, Operand, Shape, unchanged

Gradient = Callable[..., Tensor]


class Unary(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x1: Tensor | Number, x2: Tensor | Number, /) -> Tensor: ...


class Domain(NamedTuple):
    description: str
    kinds: str
    others_become: kp.DType | None = None


ANY = Domain("any dtype", "biuf")
NUMBERS = Domain("numbers", "iuf")
INTEGERS = Domain("integers", "iu")
BITS = Domain("integers or bools", "biu")
FLOATS = Domain("floats", "f", others_become=DEFAULT_FLOAT)
BOOLS = Domain("bools", "b", others_become=kp.bool)


def unary(
    name: str, function: Function, domain: Domain, gradient: Gradient | None = None, *, test: bool = False
) -> Unary:
    """A `test` gives bools. Without a gradient, the result requires none."""

    def op(x: Tensor, /) -> Tensor:
        out = elementwise(name, function, (x,), domain, test=test)
        if gradient is not None and tape.is_tracked(x):
            tape.derive(out, _rule(x, gradient, {"x": x, "out": out}))
        return out

    return _named(op, name)  # type: ignore[no-any-return]


def binary(name: str, function: Function, domain: Domain, *gradients: Gradient, test: bool = False) -> Binary:
    def op(x1: Tensor | Number, x2: Tensor | Number, /) -> Tensor:
        out = elementwise(name, function, (x1, x2), domain, test=test)
        if gradients and tape.is_tracked(x1, x2):
            # As tensors of one float dtype, so that a gradient can pass either to any function.
            named = {"x": _like(x1, out), "y": _like(x2, out), "out": out}
            tape.derive(out, _rule(x1, gradients[0], named), _rule(x2, gradients[1], named))
        return out

    return _named(op, name)  # type: ignore[no-any-return]


def _named(op: Any, name: str) -> Any:
    op.__name__ = op.__qualname__ = name
    op.__module__, op.__doc__ = "tensor", f"`{name}` of each element, with broadcasting."
    return op


def _rule(operand: object, gradient: Gradient, named: dict[str, Tensor]) -> tuple[Any, ...]:
    code = gradient.__code__
    saved = [named[name] for name in code.co_varnames[1 : code.co_argcount]]
    return (operand, _keeping_zeros, gradient, *saved) if saved else (operand, gradient)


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


def _like(operand: Tensor | Number, out: Tensor) -> Tensor:
    if isinstance(operand, Tensor):
        return cast(operand, out.dtype)
    dtype = working_dtype(out.dtype)
    return Tensor(fusion.constant(scalar(operand, dtype), (), dtype, out.device))


def elementwise(
    name: str, function: Function, operands: Sequence[Any], domain: Domain = ANY, *, test: bool = False
) -> Tensor:
    """`function` of tensors and numbers, promoted to one dtype. It is not taped."""
    dtype = promoted(name, operands)
    if dtype.kind not in domain.kinds:
        if domain.others_become is None:
            raise TypeError(f"{name} takes {domain.description}, not {dtype}; cast with astype")
        dtype = domain.others_become
    converted = [operand_of(each, dtype, is_exact=test) for each in operands]
    return mapped(name, function, converted, kp.bool if test else dtype)


def promoted(name: str, operands: Sequence[Any]) -> kp.DType:
    dtypes, numbers = [], []
    for operand in operands:
        if isinstance(operand, Tensor):
            dtypes.append(operand.dtype)
        elif isinstance(operand, int | float):
            numbers.append(operand)
        elif isinstance(operand, np.generic) and isinstance(number := operand.item(), int | float):
            numbers.append(number)
        else:
            raise TypeError(f"{name} takes tensors and numbers, not {type(operand).__name__}; use T.asarray")
    return common_dtype(dtypes, numbers)


def operand_of(operand: Any, dtype: kp.DType, *, is_exact: bool = False) -> Tensor | np.generic:
    """Unless it `is_exact`, a number is not rounded to 16 bits, in which it might overflow."""
    if not isinstance(operand, Tensor):
        number = operand.item() if isinstance(operand, np.generic) else operand
        return scalar(number, dtype if is_exact else working_dtype(dtype))  # type: ignore[no-any-return]
    return operand if operand.dtype is dtype else mapped("astype", unchanged, (operand,), dtype)


def mapped(
    name: str, function: Function, operands: Sequence[Tensor | np.generic], dtype: kp.DType, shape: Shape | None = None
) -> Tensor:
    """`function` of at most three operands, each in its own dtype, with 16-bit floats widened. It is not taped.

    `function` must be made once, since its kernels are cached by it. See `fusion.defer` for what it may do.
    """
    device, values = None, []
    for each in operands:
        value: Operand = each._value if isinstance(each, Tensor) else each
        values.append(value)
        if isinstance(each, Tensor):
            if device is not None and each.device is not device:
                require_tensors(name, *(each for each in operands if isinstance(each, Tensor)))
            device = each.device
            shape = each.shape if shape is None or shape == each.shape else broadcast_shapes(shape, each.shape)
    if device is None or shape is None:
        raise TypeError(f"{name} needs at least one tensor; make one with T.asarray")
    return Tensor(fusion.defer(function, tuple(values), shape, dtype, device))


def cast(x: Tensor, dtype: kp.DType) -> Tensor:
    """`x` itself if it has this dtype."""
    return x if x.dtype is dtype else copy(x, dtype)


def copy(x: Tensor, dtype: kp.DType | None = None, shape: Shape | None = None) -> Tensor:
    """A contiguous copy, cast and broadcast. Like any elementwise op, it costs nothing if it fuses."""
    out = mapped("astype", unchanged, (x,), dtype or x.dtype, shape)
    return tape.derive(out, (x, unchanged)) if modes.tracks_gradients else out
