"""Matrices of 8-bit or 4-bit codes, with a scale for each block of 32: their layout, and the ways in and out.

A *channel* is a row or a column, whichever the blocks run along. An element is its code times its block's scale.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy import Const, kernel
from kernelpy.lib.operands import DeviceOption, Operand, Place, Shape, as_dtype, dtype_of
from kernelpy.lib.schedules import ceil_div

BLOCK = 32  # neighbours along a channel, which share a scale
PANEL = 64  # channels whose words lie side by side, so that a thread for each channel reads memory in order

# The codes that a block's extreme may get. With so few, the rest of the block often fits another one better.
_EXTREMES = {8: (127.0,), 4: (-8.0, -8.6, -8.3, -7.7, -7.4, -7.0, -6.6, 7.0, 7.4)}
# A fit may overshoot the extreme, but not these, which leave room to round within each type.
_LARGEST = {kp.f8e4m3: 448.0, kp.f8e5m2: 57344.0, kp.f16: 65504.0, kp.bf16: 3.39e38, kp.f32: 3.40282e38}
_NAN_BITS = 0x7FC00000


class Packing(NamedTuple):
    """Finds codes and scales in `words`, which has a row for each panel. Positions may be tiles."""

    bits: int

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def block_words(self) -> int:
        """Those of the codes. The scale follows them."""
        return BLOCK // self.per_word

    def word(self, words: Any, panel: Any, block: Any, number: Any, lane: Any) -> Any:
        return words[panel, (block * (self.block_words + 1) + number) * PANEL + lane]

    def scale(self, words: Any, panel: Any, block: Any, lane: Any) -> Any:
        return kp.bitcast(self.word(words, panel, block, self.block_words, lane), kp.f32)

    def code(self, word: Any, field: Any) -> Any:
        return kp.f32(word << kp.i32(32 - self.bits * (field + 1)) >> (32 - self.bits))

    def element(self, words: Any, panel: Any, lane: Any, step: Any) -> Any:
        word = self.word(words, panel, step // BLOCK, step % BLOCK // self.per_word, lane)
        return self.code(word, step % self.per_word) * self.scale(words, panel, step // BLOCK, lane)


@dataclass(frozen=True, eq=False)
class Quantized:
    """Stands for a matrix whose blocks run along `axis`. It comes from `quantize`."""

    data: Any  # i32, by panel, block, word and lane
    shape: tuple[int, int]
    bits: int
    axis: int

    def __post_init__(self) -> None:
        wanted = _data_shape(self.shape, self.bits, self.axis)
        if self.data.shape != wanted or dtype_of(self.data) is not kp.i32:
            raise ValueError(
                f"a matrix of shape {self.shape} in {self.bits} bits along axis {self.axis} needs i32 data of shape "
                f"{wanted}, but has {dtype_of(self.data)} of shape {self.data.shape}"
            )

    @property
    def T(self) -> Quantized:
        """The transpose, on the same data."""
        return Quantized(self.data, self.shape[::-1], self.bits, 1 - self.axis)


def _data_shape(shape: Shape, bits: int, axis: int) -> Shape:
    if len(shape) != 2 or not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError(f"only a matrix can be quantised, but the shape is {shape}")
    if type(bits) is not int or bits not in _EXTREMES:
        raise ValueError(f"a quantised matrix has 8 or 4 bits for each element, not {bits!r}")
    if type(axis) is not int or axis not in (0, 1):
        raise ValueError(f"blocks run along axis 0 or 1 of a matrix, not {axis!r}")
    return ceil_div(shape[1 - axis], PANEL), ceil_div(shape[axis], BLOCK), Packing(bits).block_words + 1, PANEL


def by_panel(data: Operand) -> Operand:
    """The view that `Packing` takes."""
    return data.reshape(len(data), math.prod(data.shape[1:]))


def quantize(x: Any, bits: int = 8, axis: int = -1, *, device: DeviceOption = None) -> Quantized:
    """A matrix of floats in 8 or 4 bits. Products are fastest, and most exact, if they sum along `axis`."""
    place = Place.of(device, x)
    x, bits, axis = place.to_device(x), operator.index(bits), operator.index(axis)
    if not dtype_of(x).is_float:
        raise TypeError(f"quantize takes floats, not {dtype_of(x)}; cast them")
    axis += 2 * (axis in (-2, -1))
    data = place.empty(_data_shape(x.shape, bits, axis), kp.i32)
    largest = _LARGEST.get(dtype_of(x), _LARGEST[kp.f32])
    _quantize[(*data.shape[:2], PANEL)](x if axis else x.T, data, largest, Packing(bits), device=place.device)
    return Quantized(place.to_caller(data), x.shape, bits, axis)


@kernel
def _quantize(channels: Any, data: Any, largest: float, packing: Const) -> None:
    panel, block, lane, bits = kp.global_id(0), kp.global_id(1), kp.global_id(2), packing.bits
    values, extreme, is_finite = kp.local(BLOCK, kp.f32), kp.f32(0), True
    if (channel := panel * PANEL + lane) < len(channels):
        for k in range(min(BLOCK, channels.shape[1] - block * BLOCK)):
            values[k] = value = kp.f32(channels[channel, block * BLOCK + k])
            extreme = value if abs(value) > abs(extreme) else extreme
            is_finite = is_finite and math.isfinite(value)
    for k in range(BLOCK):
        values[k] = values[k] / extreme if is_finite and extreme != 0 else 0
    multiplier, step = _best_fit(values, bits)
    peak = kp.i32(1)
    for number in range(packing.block_words):
        codes = [
            kp.i32(_rounded(values[number * packing.per_word + k], multiplier, bits)) for k in range(packing.per_word)
        ]
        data[panel, block, number, lane] = sum([(code & (2**bits - 1)) << (k * bits) for k, code in enumerate(codes)])
        peak = max(peak, *[abs(code) for code in codes])
    most = kp.f32(largest) / kp.f32(peak)
    scale = kp.clip(extreme * step, -most, most)
    data[panel, block, packing.block_words, lane] = kp.bitcast(scale, kp.i32) if is_finite else _NAN_BITS


def _rounded(value: Any, multiplier: Any, bits: int) -> Any:
    return kp.clip(kp.rint(value * multiplier), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _best_fit(values: Any, bits: int) -> tuple[Any, Any]:
    """For values whose extreme is 1: the multiplier that gives their codes, and the scale, by least squares."""
    multipliers = _EXTREMES[bits]
    best_multiplier, best_step, best_gain = kp.f32(multipliers[0]), kp.f32(1 / multipliers[0]), kp.f32(0)
    if len(multipliers) > 1:
        for number in range(len(multipliers)):
            multiplier, overlap, norm = kp.f32(multipliers[number]), kp.f32(0), kp.f32(0)
            for value in values:
                code = _rounded(value, multiplier, bits)
                overlap, norm = overlap + code * value, norm + code * code
            if overlap * overlap > best_gain * norm:
                best_multiplier, best_step, best_gain = multiplier, overlap / norm, overlap * overlap / norm
    return best_multiplier, best_step


def dequantize(q: Quantized, rows: Any = None, *, dtype: Any = kp.f32, device: DeviceOption = None) -> Any:
    """The matrix that `q` stands for, or those of its rows that a vector of integers names."""
    if not isinstance(q, Quantized):
        raise TypeError(f"dequantize takes what quantize gives, not {type(q).__name__}")
    if not (dtype := as_dtype(dtype)).is_float:
        raise TypeError(f"dequantize gives floats, not {dtype}")
    place = Place.of(device, q.data, rows)
    indices = [] if rows is None else [place.to_device(rows)]
    if indices and (indices[0].ndim != 1 or not dtype_of(indices[0]).is_integer):
        raise TypeError(f"rows are a vector of integers, not {dtype_of(indices[0])} of shape {indices[0].shape}")
    out = place.empty((len(indices[0]) if indices else q.shape[0], q.shape[1]), dtype)
    words = by_panel(place.to_device(q.data))
    _dequantize[out.shape](words, out, q.shape[0], Packing(q.bits), q.axis, *indices, device=place.device)
    return place.to_caller(out)


@kernel
def _dequantize(words: Any, out: Any, height: int, packing: Const, axis: Const, *indices: Any) -> None:
    row, column = kp.global_id(0), kp.global_id(1)
    if indices:
        index = indices[0][row]
        row = row.dtype(index)
        assert index >= 0 and index.dtype(row) == index and 0 <= row < height, f"there is no row {index} among {height}"
    channel, step = (row, column) if axis else (column, row)
    out[kp.global_id(0), column] = packing.element(words, channel // PANEL, channel % PANEL, step)
