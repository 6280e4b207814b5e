"""Compares a raw kernel with a `@kernel` that does the same work."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from kernelpy.backends.device import Device
from kernelpy.ir.numerics import Array as NumpyArray
from kernelpy.ir.types import as_dtype
from kernelpy.runtime.arrays.array import asarray, viewing
from kernelpy.runtime.arrays.complex_views import floats_of
from kernelpy.runtime.arrays.views import View
from kernelpy.runtime.kernel import Kernel
from kernelpy.testing.bounds.accuracy import IEEE, WEBGPU, Accuracy, promised_by
from kernelpy.testing.findings import Finding
from kernelpy.testing.launch_case import Launch, LaunchCase, on_host

_MARGIN = np.full(256, 0x5A, np.uint8)  # WebGPU binds at multiples of this size


class RawLaunchCase(LaunchCase):
    """The interpreter runs the `@kernel`, and devices run the raw kernel, on contiguous copies."""

    def __init__(self, launch: Launch, reference: Kernel) -> None:
        names = [parameter.name for parameter in reference._parameters.declared]
        if unknown := [name for name in names if name not in launch.arguments]:
            raise TypeError(f"reference= takes {unknown[0]}, which is no parameter of {launch.kernel.__name__}")
        arguments = {name: launch.arguments[name] for name in names}
        super().__init__(Launch(reference, launch.grid, reference._workgroup, arguments))
        self._raw = launch
        changed = {*launch.kernel._options["writes"], *launch.kernel._options["updates"]}
        if unchecked := changed - set(names):
            raise TypeError(f"{launch.kernel.__name__} writes {min(unchecked)}, so reference= must take it too")

    def accuracy_on(self, device: Device) -> Accuracy:
        """Hand-written code may fuse and reorder, and calls the driver's maths functions."""
        if promised_by(device) is IEEE and not self._raw.kernel._options["fast_math"]:
            return Accuracy()
        return replace(WEBGPU, approximates=True)

    def run_on(self, device: Device) -> dict[str, Any]:
        kernel, grid, workgroup, given = self._raw
        values = {**on_host(given), **self.start.values}
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        by_view = {View.of(array): _Guarded(array, device) for array in arrays.values()}
        guarded = {name: by_view[View.of(array)] for name, array in arrays.items()}
        device.synchronize()  # an earlier launch's error is not this one's
        arguments = values | {name: each.array for name, each in guarded.items()}
        kernel._launch_general(grid, *arguments.values(), device, workgroup)
        outputs = [guarded[name] for name in self.outputs]
        for name, each in guarded.items():
            if each.is_corrupted(may_change=each in outputs):
                raise Finding(
                    f"{device} changed memory in or beside {name} that is no element of an output", (device.name,)
                )
        return {name: floats_of(guarded[name].array.numpy()) for name in self.outputs}


class _Guarded:
    """A copy on a device, between margins that show a write past its ends."""

    def __init__(self, array: NumpyArray, device: Device) -> None:
        dtype = as_dtype(array.dtype)
        elements = np.ascontiguousarray(array, dtype.dtype).reshape(-1).view(np.uint8)
        self._before = np.concatenate([_MARGIN, elements, _MARGIN])
        self._bytes = asarray(self._before, device=device)
        view = View.contiguous(self._bytes._address + len(_MARGIN), array.shape, dtype.itemsize)
        self.array = viewing(device, self._bytes._storage, dtype, view)

    def is_corrupted(self, *, may_change: bool) -> bool:
        changed = self._bytes.numpy() != self._before
        if may_change:
            changed[len(_MARGIN) : -len(_MARGIN)] = False
        return bool(changed.any())
