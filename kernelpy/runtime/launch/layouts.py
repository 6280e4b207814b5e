"""Where CPython and NumPy keep the fields that a launcher reads straight from memory.

No offset is trusted until it has been checked on sample objects in this process. If any is wrong, as it may be in a
new release of either, nothing is read from memory: every launch uses the Python launcher and NumPy's own attributes.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_int, c_ssize_t
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from kernelpy.runtime.arrays.array import Array
from kernelpy.runtime.arrays.descriptors import ArrayDescriptor

C_CONTIGUOUS, ALIGNED, WRITEABLE = 0x001, 0x100, 0x400  # bits of a NumPy array's flags

_HEADER = object.__basicsize__
_TYPE = _HEADER - 8
# Those of PyArrayObject, in NumPy's C interface.
_NUMPY = {"data": 0, "ndim": 8, "shape": 16, "strides": 24, "dtype": 40, "flags": 48}


class Layouts(NamedTuple):
    """Offsets in bytes from the start of an object."""

    type: int
    numpy: dict[str, int]
    slots: dict[str, int]  # of `kp.Array` and its descriptor, by name


@cache
def layouts() -> Layouts | None:
    if ctypes.sizeof(c_ssize_t) != 8 or sys.implementation.name != "cpython":
        return None
    numpy = {name: _HEADER + offset for name, offset in _NUMPY.items()}
    samples = np.zeros((3, 5, 7), np.int16)[1:, ::-2], np.frombuffer(bytes(88), np.float64)
    if not all(_is_laid_out(sample, numpy) for sample in samples):
        return None
    try:
        return Layouts(_TYPE, numpy, _slot_offsets(Array) | _slot_offsets(ArrayDescriptor))
    except ValueError:
        return None


def _is_laid_out(array: np.ndarray[Any, Any], offsets: dict[str, int]) -> bool:
    words = _words(array)
    if words.get(_TYPE) != id(np.ndarray) or not set(offsets.values()) <= words.keys():
        return False
    ndim, flags = (c_int.from_address(id(array) + offsets[name]).value for name in ("ndim", "flags"))
    found = words[offsets["data"]], ndim, words[offsets["dtype"]], flags
    if found != (array.ctypes.data, array.ndim, id(array.dtype), array.flags.num):
        return False
    # Only now is it safe to follow the two pointers that lie between those fields.
    rows = {name: tuple((c_ssize_t * ndim).from_address(words[offsets[name]])) for name in ("shape", "strides")}
    return rows == {"shape": array.shape, "strides": array.strides}


def _slot_offsets(kind: Any) -> dict[str, int]:
    """Puts a marker in each slot of a blank instance, and looks for it. A `ValueError` says that one was not found."""
    blank, markers = object.__new__(kind), {name: object() for name in kind.__slots__ if name != "__weakref__"}
    for name, marker in markers.items():
        setattr(blank, name, marker)
    words = list(_words(blank).values())
    return {name: 8 * words.index(id(marker)) for name, marker in markers.items()}


def _words(thing: object) -> dict[int, int]:
    """The object's own memory, by offset."""
    words = (c_ssize_t * (type(thing).__basicsize__ // 8)).from_address(id(thing))
    return {8 * at: word for at, word in enumerate(words)}
