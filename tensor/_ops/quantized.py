"""Quantised matrices: weights in 8 or 4 bits, which products and look-ups unpack as they read them."""

from __future__ import annotations

import copy
from typing import Any

import kernelpy as kp
from kernelpy import lib
from kernelpy.interop.traces import contiguous
from tensor._core import fusion, tape
from tensor._core.dtypes import as_dtype, product_dtype
from tensor._core.modes import DeviceLike
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Product, stored
from tensor._ops.mapping import cast
from tensor._ops.shaping import reshape

_BITS = {"int8": 8, "int4": 4}


class QuantizedTensor:
    """A constant matrix of floats, held as codes with a scale for each 32 along `axis`. `T.quantize` makes one."""

    __slots__ = ("axis", "data", "dtype", "format", "shape")
    __array_ufunc__ = None
    _conversion_hint = "call its .dequantize()"  # for the error of an op that takes only plain tensors
    ndim = 2
    requires_grad = False

    def __init__(self, data: Tensor, shape: tuple[int, int], format: str, axis: int, dtype: Any = kp.f32) -> None:
        require_tensors("QuantizedTensor", data)
        self.data, self.shape, self.format, self.axis, self.dtype = data, shape, format, axis, as_dtype(dtype)
        if not self.dtype.is_float:
            raise TypeError(f"a quantised tensor stands for floats, not for {self.dtype}")
        self._matrix()  # which checks the rest

    def _matrix(self) -> lib.Quantized:
        return lib.Quantized(self.data._array(), self.shape, bits_of(self.format), self.axis)

    @property
    def device(self) -> kp.Device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.size * self.data.dtype.itemsize

    @property
    def mT(self) -> QuantizedTensor:
        """The transpose, on the same data."""
        turned = copy.copy(self)  # a new one would check the data, which makes `T.jit` run all that is pending
        turned.shape, turned.axis = self.shape[::-1], 1 - self.axis
        return turned

    T = mT

    def to(self, device: DeviceLike, /) -> QuantizedTensor:
        return QuantizedTensor(self.data.to(device), self.shape, self.format, self.axis, self.dtype)

    def detach(self) -> QuantizedTensor:
        """Another handle on the same data."""
        return QuantizedTensor(self.data.detach(), self.shape, self.format, self.axis, self.dtype)

    def dequantize(self) -> Tensor:
        return Tensor(stored(lib.dequantize(self._matrix(), dtype=self.dtype)))

    def __len__(self) -> int:
        return self.shape[0]

    def __matmul__(self, other: Any, /) -> Tensor:
        return multiply(self, other) if isinstance(other, Tensor | QuantizedTensor) else NotImplemented

    def __rmatmul__(self, other: Any, /) -> Tensor:
        return multiply(other, self) if isinstance(other, Tensor) else NotImplemented

    def __repr__(self) -> str:
        return f"<quantised tensor of {self.dtype} {self._layout()}, on {self.device}>"

    def _layout(self) -> str:
        return f"with shape {self.shape} as {self.format} along axis {self.axis}"


def bits_of(format: str) -> int:
    if not isinstance(format, str) or format not in _BITS:
        raise ValueError(f"the quantised formats are {' and '.join(map(repr, _BITS))}, not {format!r}")
    return _BITS[format]


def quantize(x: Tensor, /, format: str = "int8", *, axis: int = -1) -> QuantizedTensor:
    """A matrix as "int8" or "int4". `axis` is the one that products sum along: -1 for `linear`, and 0 for `x @ w`."""
    require_tensors("quantize", x)
    matrix = lib.quantize(x._array(), bits_of(format), axis)
    return QuantizedTensor(Tensor(stored(matrix.data)), matrix.shape, format, matrix.axis, x.dtype)


def multiply(x: Tensor | QuantizedTensor, weight: Tensor | QuantizedTensor) -> Tensor:
    """A product with one quantised operand. It has the dtype of the other, which alone gets a gradient."""
    if isinstance(x, QuantizedTensor):
        if not isinstance(weight, Tensor):
            raise TypeError("a quantised tensor multiplies a plain tensor; call .dequantize() on one operand")
        if weight.ndim == 0 or weight.shape[-min(2, weight.ndim)] != x.shape[1]:
            raise ValueError(f"matmul cannot multiply the shapes {x.shape} and {weight.shape}")
        return multiply(weight, x.mT) if weight.ndim == 1 else multiply(weight.mT, x.mT).mT
    assert isinstance(weight, QuantizedTensor)
    require_tensors("matmul", x, weight.data)
    if not x.dtype.is_float:
        raise TypeError(f"a quantised tensor multiplies floats, not {x.dtype}; cast with astype")
    if x.shape[-1:] != weight.shape[:1]:
        raise ValueError(f"matmul cannot multiply the shapes {x.shape} and {weight.shape}")
    return _multiply(cast(x, product_dtype(x.dtype)), weight.data, weight.shape, weight.format, weight.axis)


@logged
def _multiply(x: Tensor, data: Tensor, shape: tuple[int, int], format: str, axis: int) -> Tensor:
    fusion.evaluate(x._value)
    fusion.evaluate(data._value)
    result = contiguous((*x.shape[:-1], shape[1]), x.dtype, x.device)
    out = Tensor(fusion.defer(Product(quantized=(shape, bits_of(format), axis)), (x._value, data._value), result))
    return tape.derive(out, (x, _gradient, data, shape, format, axis))


def _gradient(grad: Tensor, data: Tensor, shape: tuple[int, int], format: str, axis: int) -> Tensor:
    return multiply(grad, QuantizedTensor(data, shape, format, axis).mT)


def rows_of(weight: QuantizedTensor, indices: Tensor) -> Tensor:
    return _rows(indices, weight.data, weight.shape, weight.format, weight.axis, weight.dtype)


@logged
def _rows(indices: Tensor, *parts: Any) -> Tensor:
    weight = QuantizedTensor(*parts)
    rows = lib.dequantize(weight._matrix(), reshape(indices, -1)._array(), dtype=weight.dtype)
    return Tensor(stored(rows.reshape((*indices.shape, weight.shape[1]))))
