"""The operators and methods of a tensor that are other spellings of ops. `Tensor` itself declares their types."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tensor import _backward
from tensor import _ops as ops
from tensor._core.modes import DeviceLike
from tensor._core.tensor import Tensor
from tensor._core.values import unchanged
from tensor._launches import deferrer, tape_launch
from tensor._ops.autocasting import autocast_f32
from tensor._ops.indexing import get_item, set_item
from tensor._ops.views import assign

Op = Callable[..., Tensor]

_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
# With NumPy's arrays and sequences, so that they get the op's error, and `==` is never just False.
_OPERANDS = (Tensor, bool, int, float, complex, np.generic, np.ndarray, list, tuple)


def _reduction(op: Op) -> Op:
    def method(self: Tensor, axis: Any = None, **options: Any) -> Tensor:
        return op(self, axis=axis, **options)

    method.__name__, method.__doc__ = op.__name__, op.__doc__
    return method


def _operator(op: Op, is_reflected: bool = False) -> Op:
    def operator(self: Tensor, other: Any, /) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return op(other, self) if is_reflected else op(self, other)

    return operator


def _operators(op: Op) -> tuple[Op, Op, Op]:
    """Plain, reflected and in place."""

    def in_place(self: Tensor, other: Any, /) -> Tensor:
        result = op(self, other)
        if result.dtype.kind != self.dtype.kind:
            raise TypeError(
                f"{op.__name__} gives {result.dtype} here, which cannot be written into a tensor of {self.dtype}"
            )
        assign(self, result, is_last_use=True)
        return self

    return _operator(op), _operator(op, is_reflected=True), in_place


def _part(name: str, position: int, of_real: Op) -> property:
    def read(self: Tensor) -> Tensor:
        return ops.view_as_real(self)[..., position] if self.dtype.is_complex else of_real(self)

    def write(self: Tensor, value: Any) -> None:
        if position and not self.dtype.is_complex:
            raise TypeError(f"a tensor of {self.dtype} has no imaginary parts to write")
        read(self)[...] = value

    return property(read, write, doc=f"The {name} parts, which of complex numbers are a view.")


class _Methods:
    __add__, __radd__, __iadd__ = _operators(ops.add)
    __sub__, __rsub__, __isub__ = _operators(ops.subtract)
    __mul__, __rmul__, __imul__ = _operators(ops.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(ops.divide)
    __rtruediv__ = autocast_f32(__rtruediv__)  # a reciprocal, in PyTorch
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(ops.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(ops.remainder)
    __pow__, __rpow__, __ipow__ = _operators(ops.pow)
    __matmul__, __rmatmul__, __imatmul__ = _operators(ops.matmul)
    __and__, __rand__, __iand__ = _operators(ops.bitwise_and)
    __or__, __ror__, __ior__ = _operators(ops.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(ops.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(ops.bitwise_left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(ops.bitwise_right_shift)
    __lt__, __le__, __gt__, __ge__ = map(_operator, (ops.less, ops.less_equal, ops.greater, ops.greater_equal))
    __eq__, __ne__ = _operator(ops.equal), _operator(ops.not_equal)  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = ops.negative, ops.positive, ops.abs, ops.bitwise_invert
    __getitem__, __setitem__ = get_item, set_item

    sum, prod, mean, var, std = map(_reduction, (ops.sum, ops.prod, ops.mean, ops.var, ops.std))
    max, min, argmax, argmin, any, all = map(_reduction, (ops.max, ops.min, ops.argmax, ops.argmin, ops.any, ops.all))
    astype, squeeze, clip, backward = ops.astype, ops.squeeze, ops.clip, _backward.backward
    split, chunk, logsumexp, scatter_add, swapaxes = ops.split, ops.chunk, ops.logsumexp, ops.scatter_add, ops.swapaxes
    topk, conj, mT = ops.topk, ops.conj, property(ops.matrix_transpose)
    real, imag = _part("real", 0, unchanged), _part("imaginary", 1, ops.imag)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in _API_VERSIONS:
            raise ValueError(f"the array API's version {api_version!r} is not one of {', '.join(_API_VERSIONS)}")
        return sys.modules["tensor"]

    __kernelpy_tape__, __kernelpy_defer__ = staticmethod(tape_launch), staticmethod(deferrer)

    def reshape(self: Any, *shape: Any) -> Tensor:
        """Takes the lengths, or one sequence of them."""
        return ops.reshape(self, _spread(shape))

    def transpose(self: Any, *axes: Any) -> Tensor:
        """A view with all the axes in this order, or reversed, as in NumPy."""
        return ops.permute_dims(self, _spread(axes) or tuple(reversed(range(self.ndim))))

    def flatten(self: Any, start_axis: int = 0) -> Tensor:
        """With the axes from this one on merged."""
        return ops.reshape(self, (*self.shape[:start_axis], int(np.prod(self.shape[start_axis:]))))

    def clone(self: Any) -> Tensor:
        """A contiguous copy, through which gradients pass."""
        return ops.astype(self, self.dtype)

    def masked_fill(self: Any, mask: Tensor, value: Any) -> Tensor:
        """A copy with `value` where `mask`, which broadcasts, is true. It keeps the dtype."""
        if isinstance(mask, Tensor) and mask.dtype.kind != "b":
            raise TypeError(f"masked_fill takes a mask of bools, not {mask.dtype}")
        if (out := ops.where(mask, value, self)).dtype.kind != self.dtype.kind:
            raise TypeError(f"masked_fill cannot put {value!r} in a tensor of {self.dtype}; cast with astype")
        return ops.astype(out, self.dtype, copy=False)

    def to(self: Any, device: DeviceLike) -> Tensor:
        """This tensor if it is on `device`, or else a copy there, through which gradients pass."""
        return ops.asarray(self, device=device)

    def to_device(self, device: DeviceLike, /, *, stream: None = None) -> Tensor:
        if stream is not None:
            raise ValueError("to_device takes no stream")
        return self.to(device)

    @property
    def T(self: Any) -> Tensor:
        if self.ndim != 2:
            raise ValueError(f".T is for matrices, and this has shape {self.shape}; use .mT or .transpose(axes)")
        return ops.matrix_transpose(self)


def attach() -> None:
    for name, member in vars(_Methods).items():
        if isinstance(member, FunctionType | property | staticmethod):
            setattr(Tensor, name, member)


def _spread(given: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], tuple | list) else given
