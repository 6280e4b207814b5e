"""The geometry of a strided view: where its elements lie, and whether two views share any."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from kernelpy.ir.types import PACK_BYTES, ArrayType, DType, Layout, i32

# Inactive vector lanes may point a little past an array's ends, and their offsets must not wrap.
MAX_NEAR_OFFSET = i32.max - 4096
_MAX_OVERLAP_WORK = 10_000_000
_PLACEHOLDER_BASE = 1 << 62  # NumPy refuses address 0, and a view may reach below its first element


def strides_nest(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    """Whether each axis steps over all the finer ones, as in any slice or transpose. Then no elements coincide."""
    extent = itemsize
    for stride, length in sorted(zip(map(abs, strides), shape, strict=True)):
        if length > 1 and stride < extent:
            return False
        extent += stride * (length - 1)
    return True


class View(NamedTuple):
    address: int  # of the first element; it and the strides are in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @staticmethod
    def of(array: np.ndarray[Any, Any]) -> View:
        return View(array.ctypes.data, array.shape, array.strides, array.itemsize).normalised()

    @staticmethod
    def contiguous(address: int, shape: tuple[int, ...], itemsize: int) -> View:
        strides = tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(address, shape, strides, itemsize).normalised()

    def at(self, address: int) -> View:
        return View(address, *self[1:])

    def normalised(self) -> View:
        """The same view, with the strides that never matter set so that they cannot change its layout."""
        is_empty, last = 0 in self.shape, len(self.shape) - 1
        strides = tuple(
            stride if length > 1 and not is_empty else self.itemsize * (axis == last)
            for axis, (length, stride) in enumerate(zip(self.shape, self.strides, strict=True))
        )
        return self._replace(strides=strides)

    def span(self) -> tuple[int, int]:
        """The lowest address of any element, and the address after the highest."""
        if 0 in self.shape:
            return self.address, self.address
        extents = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(n for n in extents if n < 0), sum(n for n in extents if n > 0)
        return self.address + below, self.address + above + self.itemsize

    def parts(self) -> View:
        """Complex numbers as floats, with one more axis."""
        half = self.itemsize // 2
        return View(self.address, (*self.shape, 2), (*self.strides, half), half)

    def words(self, dtype: DType) -> tuple[int, ...]:
        """Its slots in an argument block."""
        address, shape, strides, itemsize = self.parts() if dtype.is_complex else self
        return address, *shape, *(stride // itemsize for stride in strides)

    @property
    def opaque_type(self) -> str:
        """A type of NumPy's with this size."""
        return "c16" if self.itemsize == 16 else f"u{self.itemsize}"

    def array_type(self, dtype: DType, *, alignment_matters: bool) -> ArrayType:
        layout = Layout.ROWS if self.strides[-1:] in ((), (self.itemsize,)) else Layout.STRIDED
        if layout and alignment_matters and not any(n % PACK_BYTES for n in (self.address, *self.strides[:-1])):
            layout = Layout.ALIGNED
        start, stop = self.span()
        return ArrayType(dtype, len(self.shape), layout, far=(stop - start) // dtype.real.itemsize > MAX_NEAR_OFFSET)

    def placeholder(self, owner: object = None) -> _Placeholder:
        """A NumPy array with this geometry and no memory, so that NumPy can slice it and test it for overlap."""
        return described(self.at(self.address + _PLACEHOLDER_BASE), self.opaque_type, owner).view(_Placeholder)

    @staticmethod
    def of_placeholder(array: np.ndarray[Any, Any]) -> View:
        return View(array.ctypes.data - _PLACEHOLDER_BASE, array.shape, array.strides, array.itemsize).normalised()

    def overlaps(self, other: View) -> bool:
        (start, stop), (other_start, other_stop) = self.span(), other.span()
        if start >= other_stop or other_start >= stop or start == stop or other_start == other_stop:
            return False
        try:
            return bool(np.shares_memory(self.placeholder(), other.placeholder(), max_work=_MAX_OVERLAP_WORK))  # type: ignore[arg-type, unused-ignore]
        except np.exceptions.TooHardError:
            return True

    def overlaps_itself(self) -> bool:
        """Two elements that coincide differ first along some axis; shifting both puts one at 0 there."""
        if strides_nest(self.shape, self.strides, self.itemsize):
            return False
        for axis, (length, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            if length > 1 and 0 not in self.shape:
                first = self._replace(shape=self.shape[axis + 1 :], strides=self.strides[axis + 1 :])
                rest = View(self.address + stride, (length - 1, *first.shape), self.strides[axis:], self.itemsize)
                if first.overlaps(rest):
                    return True
        return False


def described(view: View, dtype: str, owner: object = None) -> np.ndarray[Any, Any]:
    """A NumPy array over whatever is at the view's address. It keeps `owner` alive."""
    interface = {"data": (view.address, False), "typestr": dtype, "shape": view.shape, "strides": view.strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}, owner=owner))


class _Placeholder(np.ndarray[Any, Any]):
    def __repr__(self) -> str:
        """Shows no elements, since a debugger that read them would crash."""
        return f"<placeholder of shape {self.shape}>"

    __str__ = __repr__
