"""Two-stage sums, for a small gradient that many threads add to.

In one f32 word, such a sum loses digits and a GPU's threads queue. So the backward kernel adds to a temporary, and
`add_partial_sums` adds that to the gradient. On a GPU each element has a row of words there, among which the threads
take turns. On the CPU it has one f64, since a vector of threads adds to one address in a single step.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

import kernelpy as kp
from kernelpy.ir.types import DType, as_dtype, f32, f64
from kernelpy.runtime.arrays.array import Array, unwrapped
from kernelpy.runtime.kernel import kernel

_FEW_THREADS = 4096  # lose little in one word, and take less time than a second launch
_MAX_ELEMENTS = 256
_MAX_WORDS = 2**24
_THREADS_PER_WORD = 512
_WORKGROUP, _WORDS_PER_THREAD = 256, 64  # of the second stage


def thread_count(grid: Any) -> int:
    """A bad grid has none, and is left for the launch to refuse."""
    try:
        return operator.index(math.prod(grid) if isinstance(grid, tuple | list) else grid)
    except TypeError:
        return 0


def are_many(threads: int) -> bool:
    return threads > _FEW_THREADS


def is_small(gradient: Any) -> bool:
    try:
        array = unwrapped(gradient)
        is_array = isinstance(array, Array | np.ndarray)
        return is_array and 0 < array.size <= _MAX_ELEMENTS and as_dtype(array.dtype) in (f32, f64)
    except (BufferError, TypeError):  # the launch says which argument is wrong
        return False


def partial_sums_type(gradient: Any, threads: int, is_cpu: bool) -> tuple[tuple[int, ...], DType]:
    """The shape and the dtype of the temporary. The length of a row is a power of two."""
    array = unwrapped(gradient)
    if is_cpu:
        return array.shape, f64
    wanted, room = (threads - 1) // _THREADS_PER_WORD, _MAX_WORDS // array.size
    return (*array.shape, 1 << min(wanted.bit_length(), room.bit_length() - 1)), as_dtype(array.dtype)


def add_partial_sums(sums: Array, gradient: Any) -> None:
    rows = sums.reshape(unwrapped(gradient).size, -1)
    elements, words = rows.shape
    if words == 1:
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
    element = kp.global_id()
    index = _index(element, gradient.shape)
    gradient[index] = gradient[index] + gradient.dtype(rows[element, 0])  # `+=` would be atomic


@kernel(workgroup=_WORKGROUP, checked=False)
def _add_rows(rows: Any, gradient: Any) -> None:
    element, total = kp.global_id(0), rows.dtype(0)
    for word in range(kp.global_id(1), rows.shape[1], kp.grid_size(1)):
        total += rows[element, word]
    total = kp.group_sum(total)
    if kp.local_id(1) == 0:
        kp.atomic_add(gradient, _index(element, gradient.shape), total)
