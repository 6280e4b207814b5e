"""Statements that rebuild arrays: first a layout, then the elements under the indices that a kernel uses."""

from __future__ import annotations

import base64
import itertools
import math
import tempfile
import textwrap
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeGuard

import numpy as np
from numpy.lib.array_utils import byte_bounds

from kernelpy.ir.types import PACK_BYTES
from kernelpy.testing.snippets.literals import WIDTH, Values, bits, dtype_name, has_odd_nan, is_numeric, number

_MAX_LISTED = 64
_MAX_ASSIGNED = 12
_MAX_PACKED_BYTES = 8192


class Names(Protocol):
    """The script that the statements go into."""

    def reserve(self, hint: str) -> str: ...
    def expression(self, value: Any, hint: str) -> str: ...


def is_writable(value: object) -> TypeGuard[Values]:
    return isinstance(value, np.ndarray) and is_numeric(value.dtype)


def write_arrays(arrays: Mapping[str, Values], script: Names) -> Iterator[str]:
    """Binds these names to arrays with the same elements, strides, alignment and overlaps."""
    for group in _overlapping(arrays):
        if len(group) == 1 and (statements := _alone(group[0], np.asarray(arrays[group[0]]), script)):
            yield from statements
        else:
            yield from _in_one_buffer({name: np.asarray(arrays[name]) for name in group}, script)
    yield from (f"{name}.flags.writeable = False" for name, array in arrays.items() if not array.flags.writeable)


def _overlapping(arrays: Mapping[str, Values]) -> list[list[str]]:
    groups: list[list[str]] = []
    for name, array in arrays.items():
        met = [group for group in groups if any(np.may_share_memory(array, arrays[other]) for other in group)]
        groups = [group for group in groups if group not in met] + [[*itertools.chain(*met), name]]
    return groups


def _alone(name: str, array: Values, script: Names) -> list[str] | None:
    """The array by ordinary slicing, transposing and broadcasting, if those can make it."""
    dtype, core = dtype_name(array.dtype), _unbroadcast(array)
    layout = _slicing(core)
    if layout is None or (core.shape != array.shape and array.flags.writeable):
        return None
    base, view = layout
    elements, *patches = _elements(name, core, script)
    if view or "frombuffer" in elements or "np.load" in elements:
        statements = [f"{name} = np.zeros({base}, {dtype}){view}", f"{name}[...] = {elements}"]
    elif elements.startswith("["):
        statements = [f"{name} = np.array({elements}, {dtype})"]
    else:
        statements = [f"{name} = np.full({base}, {elements}, {dtype})"]
    broadcast = [f"{name} = np.broadcast_to({name}, {array.shape})"] * (core.shape != array.shape)
    return [*map(_wrapped, statements), *patches, *broadcast]


def _in_one_buffer(arrays: Mapping[str, Values], script: Names) -> Iterator[str]:
    lows, highs = zip(*map(byte_bounds, arrays.values()), strict=True)
    start = min(lows) - min(lows) % PACK_BYTES
    memory = script.reserve("memory")
    yield f"{memory} = np.zeros({max(highs) - start}, np.uint8)"
    for name, array in arrays.items():
        place = f"offset={array.ctypes.data - start}, strides={array.strides}"
        yield f"{name} = np.ndarray({array.shape}, {dtype_name(array.dtype)}, {memory}, {place})"
        elements, *patches = _elements(name, _unbroadcast(array), script)
        yield from (_wrapped(f"{name}[...] = {elements}"), *patches)


def _unbroadcast(array: Values) -> Values:
    return array[*(slice(None if stride or not array.size else 1) for stride in array.strides), ...]


def _slicing(array: Values) -> tuple[tuple[int, ...], str] | None:
    """The shape of a new array, and the slices and transposition that give it the layout of this one."""
    lead, misaligned = divmod(byte_bounds(array)[0] % PACK_BYTES, array.itemsize)
    if not array.size or (array.flags.c_contiguous and not lead and not misaligned):
        return array.shape, ""
    if not array.ndim or not array.flags.aligned or not all(array.strides):
        return None
    order = sorted(range(array.ndim), key=lambda axis: (-abs(array.strides[axis]), array.shape[axis] == 1))
    view = array.transpose(order)
    units = [*itertools.accumulate(map(abs, view.strides[:-1]), math.gcd), array.itemsize]
    shape, slices = [], []
    for axis, (count, stride, unit) in enumerate(zip(view.shape, view.strides, units, strict=True)):
        step, low = stride // unit, lead * (axis == array.ndim - 1)
        high = low + (count - 1) * abs(step)
        shape.append(units[axis - 1] // unit if axis else high + 1)
        if high >= shape[-1]:
            return None
        first, last = low or "", high if high + 1 < shape[-1] else ""
        start, stop = (first, last != "" and high + 1) if step > 0 else (last, str(low - 1) if low else "")
        slices.append(f"{start}:{stop or ''}" + f":{step}" * (step != 1))
    text = f"[{', '.join(slices)}]" * any(part != ":" for part in slices)
    if order != sorted(order):
        text += ".T" if order[::-1] == sorted(order) else f".transpose{tuple(np.argsort(order).tolist())}"
    return tuple(shape), text


def _elements(name: str, array: Values, script: Names) -> list[str]:
    """An expression that broadcasts to the array, then statements that set the elements which differ from it."""
    if not array.size:
        return ["0"]
    if not has_odd_nan(array):
        _, firsts, counts = np.unique(bits(array), return_index=True, return_counts=True)
        usual = firsts[counts.argmax()]
        if array.size - counts.max() <= min(_MAX_ASSIGNED, array.size // 8):
            others = np.argwhere(bits(array) != bits(array).flat[usual])
            patches = (f"{name}[{', '.join(map(str, index))}] = {number(array[*index])}" for index in others)
            return [number(array.flat[usual]), *patches]
        if array.size <= _MAX_LISTED:
            return [_listed(array)]
    return [_packed(array, script)]


def _listed(array: Values) -> str:
    return f"[{', '.join(map(_listed, array))}]" if array.ndim else number(array)


def _packed(array: Values, script: Names) -> str:
    dtype, data = dtype_name(array.dtype), zlib.compress(array.tobytes())
    if len(data) > _MAX_PACKED_BYTES:
        with tempfile.NamedTemporaryFile(prefix="kernelpy-", suffix=".npy", delete=False) as file:
            np.save(file, bits(array))  # the format has no name for bf16 or fp8
        return f"np.load(\n    {file.name!r}\n).view({dtype})"
    lines = "".join(f'    "{line}"\n' for line in textwrap.wrap(base64.b64encode(data).decode(), WIDTH - 6))
    unpack = f"{script.expression(zlib, 'zlib')}.decompress({script.expression(base64, 'base64')}.b64decode("
    return f"np.frombuffer({unpack}\n{lines})), {dtype}).reshape({array.shape})"


def _wrapped(statement: str) -> str:
    """Breaks the lines of a long list."""
    if "\n" in statement:
        return statement
    return textwrap.fill(statement.replace(" = ", "\0=\0"), WIDTH, subsequent_indent="    ").replace("\0", " ")
