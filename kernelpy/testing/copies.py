"""Copies of a launch's arguments that keep their strides, their alignment and the memory that they share."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from kernelpy.backends.device import Device
from kernelpy.ir.numerics import Array as NumpyArray
from kernelpy.ir.types import as_dtype
from kernelpy.runtime.arrays.array import Array, asarray, viewing
from kernelpy.runtime.arrays.complex_views import floats_of
from kernelpy.runtime.arrays.views import View

_MARGIN = 64  # bytes on each side, which show a write past the ends; also the alignment that is kept
_MARGIN_BYTE = 0x5A
_MAX_MIRRORED_BYTES = 64 << 20  # with its margins and gaps, a larger array might not fit where it alone would


class Copies:
    """`values` has each argument by name, with every array replaced."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.values = dict(arguments)
        self._regions: list[_Region] = []
        arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray) and value.size}
        clusters: list[dict[str, NumpyArray]] = []
        reached = 0
        for name in sorted(arrays, key=lambda name: byte_bounds(arrays[name])):
            start, stop = byte_bounds(arrays[name])
            if start >= reached:
                clusters.append({})
            clusters[-1][name], reached = arrays[name], max(reached, stop)
        for cluster in sorted(clusters, key=min):  # by name, so that copies of copies are in the same order
            self._regions.append(_Region(cluster))
            self.values |= self._regions[-1].views

    @property
    def floats(self) -> dict[str, Any]:
        return {name: floats_of(value) for name, value in self.values.items()}

    def upload(self, device: Device) -> dict[str, Any]:
        """The arguments for a launch. From NumPy arrays a GPU would get contiguous copies, with other strides."""
        values = dict(self.values)
        for region in self._regions if not device._in_host_memory else ():
            values |= region.upload(device)
        return values

    def download(self) -> None:
        for region in self._regions:
            region.download()

    def corrupted(self, before: Copies, written: list[str]) -> str | None:
        """An array in or beside which some byte has changed that is no element of the `written` ones."""
        for region, original in zip(self._regions, before._regions, strict=True):
            restored = region.bytes.copy()
            for name in region.views.keys() & written:
                region.view_of(restored, name)[...] = original.views[name]
            if not np.array_equal(restored, original.bytes):
                return min(region.views)
        return None


class _Region:
    """The memory under arrays whose spans overlap."""

    def __init__(self, arrays: Mapping[str, NumpyArray]) -> None:
        starts, stops = zip(*map(byte_bounds, arrays.values()), strict=True)
        start, size = min(starts), max(stops) - min(starts)
        front = _MARGIN + start % _MARGIN
        total = -(-(front + size + _MARGIN) // _MARGIN) * _MARGIN
        spare = np.full(total + _MARGIN, _MARGIN_BYTE, np.uint8)
        self.bytes = spare[-spare.ctypes.data % _MARGIN :][:total]
        ctypes.memmove(self.bytes.ctypes.data + front, start, size)
        self._originals = arrays
        self._origin = start - front
        self._mirror: Array | None = None
        self.views = {name: self.view_of(self.bytes, name) for name in arrays}
        for name, view in self.views.items():
            view.flags.writeable = arrays[name].flags.writeable

    def view_of(self, memory: NumpyArray, name: str) -> NumpyArray:
        array = self._originals[name]
        return np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - self._origin, array.strides)

    def upload(self, device: Device) -> dict[str, Array]:
        dtype, *others = {view.dtype for view in self.views.values()}
        places = (n for view in self.views.values() for n in (view.ctypes.data, *View.of(view).strides))
        is_plain = dtype.isnative and not others and not any(n % dtype.itemsize for n in places)
        if not is_plain or len(self.bytes) > _MAX_MIRRORED_BYTES:
            return {}
        self._mirror = asarray(self.bytes, device=device)
        storage = self._mirror._storage
        shift = storage.address - self.bytes.ctypes.data
        geometry = {name: View.of(view) for name, view in self.views.items()}
        return {
            name: viewing(device, storage, as_dtype(dtype), view._replace(address=view.address + shift))
            for name, view in geometry.items()
        }

    def download(self) -> None:
        if self._mirror is not None:
            self.bytes[:] = self._mirror.numpy()
