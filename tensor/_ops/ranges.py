"""Tensors that follow from positions: ranges, grids, the identity and triangles."""

from __future__ import annotations

import math
import operator
from typing import Any, Literal

import numpy as np

import kernelpy as kp
from tensor._core.dtypes import (
    DEFAULT_FLOAT,
    Number,
    Real,
    as_dtype,
    common_dtype,
    index_dtype,
    require_castable,
    scalar,
    working_dtype,
)
from tensor._core.layouts import as_shape
from tensor._core.modes import DeviceLike, chosen_device
from tensor._core.oplog import logged, logged_with_numbers
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import stored
from tensor._ops import complex_numbers
from tensor._ops.elementwise import where
from tensor._ops.mapping import cast
from tensor._ops.shaping import broadcast_arrays, reshape


def arange(
    start: float, /, stop: float | None = None, step: float = 1, *, dtype: Any = None, device: DeviceLike | None = None
) -> Tensor:
    """From `start` up to but without `stop`, or from 0 up to the only number; of i32, or f32 if any is a float."""
    start, stop, step = _numbers("arange", Real, *((0, start) if stop is None else (start, stop)), step)
    if step == 0 or not all(map(math.isfinite, (start, stop, step))):
        raise ValueError(f"arange cannot go from {start} to {stop} in steps of {step}")
    natural = common_dtype((kp.i32,), (start, stop, step))
    count = math.ceil(max(0, _over(start, stop, step) if natural.is_float else -((start - stop) // step)))
    dtype, last = natural if dtype is None else as_dtype(dtype), start + (count - 1) * step
    if dtype.is_inexact:
        return cast(_spaced(count, (start, step, last), max(1, count - 1), dtype.real, device), dtype)
    if dtype is kp.bool or start % 1 or step % 1:
        raise TypeError(f"a range from {start} in steps of {step} cannot be of {dtype}")
    if count and not dtype.min <= min(start, last) <= max(start, last) <= dtype.max:
        raise OverflowError(f"a range from {start} to {last} does not fit {dtype}; give a wider dtype")
    numbers = [np.uint64(int(each) % 2**64).astype(dtype.dtype) for each in (start, step)]
    return _counted((count, dtype, chosen_device(device)), *numbers)


@logged_with_numbers
def _counted(result: tuple[int, kp.DType, kp.Device], start: np.generic, step: np.generic) -> Tensor:
    out = kp.empty(*result)
    _count[out.size](out, start, step)
    return Tensor(stored(out))


@kp.kernel
def _count(out: Any, start: Any, step: Any) -> None:
    out[kp.global_id()] = start + out.dtype(kp.global_id()) * step


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: DeviceLike | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced numbers, by default f32 or c64. `start` is exact, and so is `stop` as an `endpoint`."""
    (count,), (start, stop) = as_shape(num), _numbers("linspace", Number, start, stop)
    natural = common_dtype((DEFAULT_FLOAT,), (start, stop))
    dtype = natural if dtype is None else as_dtype(dtype)
    if not dtype.is_inexact:
        raise TypeError(f"linspace makes floats, not {dtype}; cast with astype, or use arange")
    require_castable(natural, dtype)
    intervals = max(1, count - bool(endpoint))

    def line(first: float, last: float) -> Tensor:
        return _spaced(count, (first, _over(first, last, intervals), last), intervals, dtype.real, device)

    real = line(start.real, stop.real)
    return complex_numbers.complex(real, line(start.imag, stop.imag)) if dtype.is_complex else real


def _over(start: float, stop: float, divisor: float) -> float:
    return (stop - start) / divisor if math.isfinite(stop - start) else stop / divisor - start / divisor


@logged
def _spaced(count: int, line: tuple[float, ...], intervals: int, dtype: kp.DType, device: DeviceLike | None) -> Tensor:
    out = kp.empty(count, dtype, chosen_device(device))
    _space[count](out, *[scalar(each, working_dtype(dtype)) for each in line], intervals)
    return Tensor(stored(out))


@kp.kernel
def _space(out: Any, first: Any, step: Any, last: Any, intervals: Any) -> None:
    """It counts from the nearer end, so that both are exact."""
    i = kp.global_id()
    end, steps = (first, i) if i <= intervals // 2 else (last, i - intervals)
    out[i] = kp.fma(step.dtype(steps), step, end) if steps else end  # the step may have overflowed


def _numbers(name: str, kinds: Any, *given: Any) -> list[Any]:
    numbers = [each.item() if isinstance(each, np.generic) else each for each in given]
    for each in numbers:
        if not isinstance(each, kinds):
            wanted = "real numbers" if isinstance(each, complex) else "Python numbers"
            raise TypeError(f"{name} takes {wanted}, not {type(each).__name__}")
    return numbers


def meshgrid(*arrays: Tensor, indexing: Literal["xy", "ij"] = "xy") -> list[Tensor]:
    """Views that repeat each vector along the axes of the others. With "xy", the first two axes are swapped."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing is 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    vectors = []
    for axis, x in zip(axes, arrays, strict=True):
        require_tensors("meshgrid", x)
        if x.ndim != 1:
            raise ValueError(f"meshgrid takes tensors with one axis, not one of shape {x.shape}")
        vectors.append(reshape(x, x.shape + (1,) * (len(arrays) - 1 - axis)))
    return broadcast_arrays(*vectors)


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: DeviceLike | None = None
) -> Tensor:
    """Ones on the diagonal `k` above the main one, and zeros elsewhere; by default of f32."""
    rows, columns = as_shape((n_rows, n_rows if n_cols is None else n_cols))
    diagonal, column = _diagonal(rows, columns, k, chosen_device(device))
    return cast(column == diagonal, DEFAULT_FLOAT if dtype is None else as_dtype(dtype))


def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros above the diagonal `k`, which counts up from the main one."""
    diagonal, column = _diagonal_of("tril", x, k)
    return where(column <= diagonal, x, False)


def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros below the diagonal `k`, which counts up from the main one."""
    diagonal, column = _diagonal_of("triu", x, k)
    return where(column >= diagonal, x, False)


def _diagonal_of(name: str, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    device = require_tensors(name, x)
    if x.ndim < 2:
        raise ValueError(f"{name} takes matrices, not a tensor of shape {x.shape}")
    return _diagonal(x.shape[-2], x.shape[-1], k, device)


def _diagonal(rows: int, columns: int, k: int, device: kp.Device) -> tuple[Tensor, Tensor]:
    """The column in which each row meets the diagonal, and that of each element."""
    positions = arange(max(rows, columns), dtype=index_dtype(rows + columns), device=device)
    return positions[:rows, None] + max(-rows, min(operator.index(k), columns)), positions[:columns]
