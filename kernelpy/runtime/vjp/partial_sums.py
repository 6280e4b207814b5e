"""The temporary that takes a gradient's many terms, and the launch that then adds it to the gradient.

`passes/vjp/sums.py` describes its two forms.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from kernelpy.ir.types import DType, as_dtype, f32, f64
from kernelpy.lang.intrinsics.threads import atomic_add, global_id, grid_size, group_sum, local_id
from kernelpy.passes.vjp.sums import WORDS
from kernelpy.runtime.arrays.array import Array, unwrapped
from kernelpy.runtime.arrays.complex_views import floats_of
from kernelpy.runtime.kernel import kernel

_SMALL = 256  # elements, at which threads would queue
_MAX_COLUMNS = 2**20  # of all the elements together, unless that leaves an element none
_THREADS_PER_COLUMN = 512
_WORKGROUP, _WORDS_PER_THREAD = 256, 64  # of the second stage


def thread_count(grid: Any) -> int:
    """A bad grid has none, and is left for the launch to refuse."""
    try:
        return operator.index(math.prod(grid) if isinstance(grid, tuple | list) else grid)
    except TypeError:
        return 0


def gains_from_partial_sums(gradient: Any) -> bool:
    """An f64 has digits to spare, so it gains only speed, and only if it is small."""
    try:
        array = floats_of(gradient)
        if not isinstance(array, Array | np.ndarray) or not array.size:
            return False
        dtype = as_dtype(array.dtype)
    except (BufferError, TypeError):  # the launch says which argument is wrong
        return False
    return dtype is f32 or (dtype is f64 and array.size <= _SMALL)


def partial_sums_type(gradient: Any, threads: int, in_f64: bool) -> tuple[tuple[int, ...], DType]:
    """The shape and the dtype of the temporary."""
    array = floats_of(gradient)
    if in_f64:
        return array.shape, f64
    wanted, room = (threads - 1) // _THREADS_PER_COLUMN, max(_MAX_COLUMNS // array.size, 1)
    return (*array.shape, WORDS, 1 << min(wanted.bit_length(), room.bit_length() - 1)), as_dtype(array.dtype)


def add_partial_sums(sums: Array, gradient: Any) -> None:
    rows = sums.reshape(floats_of(gradient).size, -1)
    elements, words = rows.shape
    if as_dtype(unwrapped(gradient).dtype).is_complex:
        gradient = floats_of(gradient)
    if words <= _WORDS_PER_THREAD:
        _add_words[elements](rows, gradient)
    else:
        _add_rows[elements, -(-words // _WORDS_PER_THREAD)](rows, gradient)


def _index(number: Any, shape: Any) -> Any:
    index: tuple[Any, ...] = ()
    for length in shape[::-1]:
        number, index = number // length, (number % length, *index)
    return index


@kernel(checked=False)
def _add_words(rows: Any, gradient: Any) -> None:
    element, total = global_id(), rows.dtype(0)
    for word in rows[element]:
        total += word
    if total != 0:
        index = _index(element, gradient.shape)
        gradient[index] = gradient.dtype(gradient[index] + total)  # `+=` would be atomic


@kernel(workgroup=_WORKGROUP, checked=False)
def _add_rows(rows: Any, gradient: Any) -> None:
    element, total = global_id(0), rows.dtype(0)
    for word in range(global_id(1), rows.shape[1], grid_size(1)):
        total += rows[element, word]
    total = group_sum(total)
    if local_id(1) == 0:
        atomic_add(gradient, _index(element, gradient.shape), total)
