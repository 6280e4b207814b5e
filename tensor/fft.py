"""Fourier transforms: the array API standard's extension, and NumPy's functions for two axes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from kernelpy import lib
from kernelpy.interop.traces import Descriptor, Traced
from tensor._core import tape
from tensor._core.dtypes import DEFAULT_FLOAT, as_dtype, working_dtype
from tensor._core.modes import DeviceLike
from tensor._core.oplog import logged
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Shape, stored
from tensor._ops.creation import zeros
from tensor._ops.elementwise import where
from tensor._ops.joining import concat, roll
from tensor._ops.mapping import cast
from tensor._ops.ranges import arange
from tensor._ops.shaping import reshape, sliced

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Integers = Sequence[int] | None
Norm = str | None

_RECENT_TRACES = 16  # each keeps its tables alive, so they are not among the thousands of `call_traced`
_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}
_ADJOINTS = {
    lib.fftn: lib.ifftn,
    lib.ifftn: lib.fftn,
    lib.rfftn: lib.ifftn,  # of which the tape keeps the real part
    lib.ihfftn: lib.fftn,
    lib.irfftn: lib.rfftn,  # with weights, since most inputs count twice
    lib.hfftn: lib.ihfftn,
}


def fft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The discrete Fourier transform along an axis, which is first padded with zeros or cut to the length `n`."""
    return _along_one(lib.fftn, x, n, axis, norm)


def ifft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `fft`."""
    return _along_one(lib.ifftn, x, n, axis, norm)


def rfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The first `n // 2 + 1` elements of `fft` of real numbers. The others are their conjugates."""
    return _along_one(lib.rfftn, x, n, axis, norm)


def irfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfft`: `n` real numbers, by default `2 * (length - 1)`."""
    return _along_one(lib.irfftn, x, n, axis, norm)


def hfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The real `fft` of a Hermitian sequence whose first half is `x`. `n` is as in `irfft`."""
    return _along_one(lib.hfftn, x, n, axis, norm)


def ihfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return _along_one(lib.ihfftn, x, n, axis, norm)


def fftn(x: Tensor, /, s: Integers = None, axes: Integers = None, norm: Norm = "backward") -> Tensor:
    """`fft` along several axes, by default all, with the lengths `s`. A length of -1 is that of the axis."""
    return _along_several(lib.fftn, x, s, axes, norm)


def ifftn(x: Tensor, /, s: Integers = None, axes: Integers = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `fftn`."""
    return _along_several(lib.ifftn, x, s, axes, norm)


def rfftn(x: Tensor, /, s: Integers = None, axes: Integers = None, norm: Norm = "backward") -> Tensor:
    """`rfft` along the last of the axes, and then `fft` along the others."""
    return _along_several(lib.rfftn, x, s, axes, norm)


def irfftn(x: Tensor, /, s: Integers = None, axes: Integers = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfftn`, where `s` has the lengths of the result."""
    return _along_several(lib.irfftn, x, s, axes, norm)


def fft2(x: Tensor, /, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = "backward") -> Tensor:
    """`fftn`, by default along the last two axes."""
    return _along_several(lib.fftn, x, s, axes, norm)


def ifft2(x: Tensor, /, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = "backward") -> Tensor:
    """The inverse of `fft2`."""
    return _along_several(lib.ifftn, x, s, axes, norm)


def rfft2(x: Tensor, /, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = "backward") -> Tensor:
    """`rfftn`, by default along the last two axes."""
    return _along_several(lib.rfftn, x, s, axes, norm)


def irfft2(x: Tensor, /, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = "backward") -> Tensor:
    """The inverse of `rfft2`."""
    return _along_several(lib.irfftn, x, s, axes, norm)


def _along_one(function: Callable[..., Any], x: Tensor, n: int | None, axis: int, norm: Norm) -> Tensor:
    if n is not None and operator.index(n) < 1:
        raise ValueError(f"a transform needs at least 1 point, but n is {n}")
    return _transform(function, x, None if n is None else (operator.index(n),), (operator.index(axis),), norm)


def _along_several(function: Callable[..., Any], x: Tensor, s: Integers, axes: Integers, norm: Norm) -> Tensor:
    return _transform(function, x, _hashable(s), _hashable(axes), norm)


def _hashable(given: Integers) -> Shape | None:
    return None if given is None else tuple(map(operator.index, given))


@logged
def _transform(function: Callable[..., Any], x: Tensor, s: Shape | None, axes: Shape | None, norm: Norm) -> Tensor:
    require_tensors("a Fourier transform", x)
    array = x._array()
    out = Tensor(stored(_traced(function, array._descriptor, s, axes, norm).run([array])))
    if not tape.is_tracked(x):
        return out
    axes = normalize_axis_tuple(range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes, x.ndim)
    lengths = [out.shape[axis] for axis in axes]
    if function in (lib.rfftn, lib.ihfftn):
        lengths[-1] = x.shape[axes[-1]] if s is None or s[-1] == -1 else s[-1]
    return tape.derive(out, (x, _gradient, _ADJOINTS[function], tuple(lengths), axes, _OPPOSITE_NORMS[norm], x.shape))


@lru_cache(_RECENT_TRACES)
def _traced(function: Callable[..., Any], _: Descriptor, s: Shape | None, axes: Shape | None, norm: Norm) -> Traced:
    return Traced(partial(function, s=s, axes=axes, norm=norm))


def _gradient(grad: Tensor, adjoint: Callable[..., Any], s: Shape, axes: Shape, norm: Norm, shape: Shape) -> Tensor:
    out = _transform(adjoint, grad, s, axes, norm)
    if adjoint in (lib.rfftn, lib.ihfftn):
        k = arange(out.shape[axes[-1]], device=out.device)
        k = reshape(k, (-1, *[1] * (out.ndim - 1 - axes[-1])))
        out = where((k > 0) & (k < s[-1] - k), out + out, out)
    for axis in axes:
        out = _resized(out, axis, shape[axis])
    return out


def _resized(x: Tensor, axis: int, length: int) -> Tensor:
    if length <= x.shape[axis]:
        return sliced(x, axis, 0, length)
    shape = *x.shape[:axis], length - x.shape[axis], *x.shape[axis + 1 :]
    return concat([x, zeros(shape, dtype=x.dtype, device=x.device)], axis=axis)


def fftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    """The frequency of each element of `fft` of `n` samples that are `d` apart. The negative ones come last."""
    k = arange(operator.index(n), device=device)
    return _frequencies(where(k < (n + 1) // 2, k, k - n), n, d, dtype)


def rfftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    """The same for `rfft`."""
    return _frequencies(arange(operator.index(n) // 2 + 1, device=device), n, d, dtype)


def _frequencies(k: Tensor, n: int, d: float, dtype: Any) -> Tensor:
    if n < 1 or d == 0:
        raise ValueError(f"frequencies need at least 1 sample and a spacing that is not 0, but n is {n} and d is {d}")
    if not (dtype := DEFAULT_FLOAT if dtype is None else as_dtype(dtype)).is_float:
        raise TypeError(f"frequencies are real floats, not {dtype}")
    return cast(cast(k, working_dtype(dtype)) * (1 / (n * d)), dtype)


def fftshift(x: Tensor, /, axes: int | Integers = None) -> Tensor:
    """Rolls these axes, by default all, so that the frequency 0 is in the middle."""
    return _rolled_halfway("fftshift", x, axes, 1)


def ifftshift(x: Tensor, /, axes: int | Integers = None) -> Tensor:
    """The inverse of `fftshift`, from which it differs for an odd length."""
    return _rolled_halfway("ifftshift", x, axes, -1)


def _rolled_halfway(name: str, x: Tensor, given: int | Integers, sign: int) -> Tensor:
    require_tensors(name, x)
    axes = normalize_axis_tuple(range(x.ndim) if given is None else given, x.ndim, allow_duplicate=True)
    return roll(x, tuple(sign * (x.shape[axis] // 2) for axis in axes), axis=axes)
