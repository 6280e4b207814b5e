"""The operators and methods of a tensor that are other spellings of functions."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

import tensor as T

if TYPE_CHECKING:
    from tensor._core.modes import DeviceLike
    from tensor._core.tensor import Tensor

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")

Operator = Callable[[Any, Any], "Tensor"]


def _method(name: str) -> Callable[..., Tensor]:
    """Looks the function up when called, since the functions import this module."""

    def method(self: Any, *args: Any, **options: Any) -> Tensor:
        return getattr(T, name)(self, *args, **options)  # type: ignore[no-any-return]

    method.__name__, method.__doc__ = name, f"`T.{name}` of this tensor."
    return method


def _reduction(name: str) -> Callable[..., Tensor]:
    def method(self: Any, axis: Any = None, **options: Any) -> Tensor:
        return getattr(T, name)(self, axis=axis, **options)  # type: ignore[no-any-return]

    method.__name__, method.__doc__ = name, f"`T.{name}` of this tensor."
    return method


def _operator(name: str, is_reflected: bool = False) -> Operator:
    def operator(self: Any, other: Any, /) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return getattr(T, name)(other, self) if is_reflected else getattr(T, name)(self, other)

    return operator


def _operators(name: str) -> tuple[Operator, Operator, Operator]:
    """Plain, reflected and in place."""

    def in_place(self: Any, other: Any, /) -> Any:
        result = getattr(T, name)(self, other)
        if result.dtype.kind != self.dtype.kind:
            raise TypeError(f"{name} gives {result.dtype} here, which cannot be written into a tensor of {self.dtype}")
        T._core.views.assign(self, result, is_spent=True)
        return self

    return _operator(name), _operator(name, is_reflected=True), in_place


class Methods:
    __slots__ = ()
    __array_ufunc__ = None  # or NumPy would compute `array + tensor`, on the host

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("abs"), _method("bitwise_invert")

    sum, prod, mean = _reduction("sum"), _reduction("prod"), _reduction("mean")
    var, std, max, min = _reduction("var"), _reduction("std"), _reduction("max"), _reduction("min")
    argmax, argmin, any, all = _reduction("argmax"), _reduction("argmin"), _reduction("any"), _reduction("all")
    astype, squeeze, clip = _method("astype"), _method("squeeze"), _method("clip")

    def __getitem__(self: Any, key: Any, /) -> Tensor:
        return T._ops.indexing.get_item(self, key)

    def __setitem__(self: Any, key: Any, value: Any, /) -> None:
        T._ops.indexing.set_item(self, key, value)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"the array API's version {api_version!r} is not one of {', '.join(API_VERSIONS)}")
        return T

    def reshape(self: Any, *shape: Any) -> Tensor:
        """Takes the lengths, or one sequence of them."""
        return T.reshape(self, _spread(shape))

    def transpose(self: Any, *axes: Any) -> Tensor:
        """A view with all the axes in this order, or reversed, as in NumPy."""
        return T.permute_dims(self, _spread(axes) or tuple(reversed(range(self.ndim))))

    def flatten(self: Any, start_axis: int = 0) -> Tensor:
        """With the axes from this one on merged."""
        return T.reshape(self, (*self.shape[:start_axis], int(np.prod(self.shape[start_axis:]))))

    def clone(self: Any) -> Tensor:
        """A contiguous copy, through which gradients pass."""
        return T.astype(self, self.dtype)

    def to(self: Any, device: DeviceLike) -> Tensor:
        """This tensor if it is on `device`, or else a copy there, through which gradients pass."""
        return T.asarray(self, device=device)

    def to_device(self, device: DeviceLike, /, *, stream: None = None) -> Tensor:
        if stream is not None:
            raise ValueError("to_device takes no stream")
        return self.to(device)

    @property
    def mT(self: Any) -> Tensor:
        return T.matrix_transpose(self)

    if TYPE_CHECKING:
        T: Tensor
    else:

        @property
        def T(self: Any) -> Tensor:
            if self.ndim != 2:
                raise ValueError(f".T is for matrices, and this has shape {self.shape}; use .mT or .transpose(axes)")
            return self.mT


# With NumPy's arrays and sequences, so that they get the function's error, and `==` is never just False.
_OPERANDS = (Methods, bool, int, float, np.generic, np.ndarray, list, tuple)


def _spread(given: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], tuple | list) else given
