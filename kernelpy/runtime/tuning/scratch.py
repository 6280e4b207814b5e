"""Scratch copies of a call's arguments, on which candidates can run again and again and be compared."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelpy.backends.device import Device
from kernelpy.ir.types import PACK_BYTES, DType, bf16, bool_, f8e4m3, f8e5m2, f16, f32, f64
from kernelpy.runtime.arguments import Arguments, ArrayArgument
from kernelpy.runtime.arrays.array import Array, viewing
from kernelpy.runtime.signature import Alias

# Room for sums in another order: half the digits, or a few roundings of a 16-bit float.
_TOLERANCES = {f64: 2**-26, f32: 2**-12, f16: 2**-8, bf16: 2**-5, f8e4m3: 2**-3, f8e5m2: 2**-2}

Results = dict[str, NDArray[Any]]  # the written arrays, by name


class _Copy:
    """A device array with the strides and the alignment that the kernel would see, and its first contents."""

    def __init__(self, device: Device, argument: ArrayArgument, is_poisoned: bool) -> None:
        view = argument.copied_view(0) if argument.needs_copy(device._in_host_memory) else argument.view
        start, stop = view.span()
        origin = start - start % PACK_BYTES
        self._bytes = np.zeros(stop - origin, np.uint8)
        self.contents = np.ndarray(view.shape, argument.dtype.dtype, self._bytes, view.address - origin, view.strides)
        self.contents[...] = _poison(view.shape, argument.dtype) if is_poisoned else np.asarray(argument.array)
        storage = device._allocate(len(self._bytes))
        moved = view._replace(address=storage.address + view.address - origin)
        self.array = viewing(device, storage, argument.dtype, moved)
        self.restore()

    def restore(self) -> None:
        self.array.device._write(self.array._storage, self._bytes)


def _poison(shape: tuple[int, ...], dtype: DType) -> Any:
    """An output may hold the right answer already, and then the candidate that skips most of it would win."""
    if dtype.is_inexact:
        return np.nan
    return np.random.default_rng(0).integers(0, 2 if dtype is bool_ else 128, shape, "u1")


class ScratchArguments:
    """`given` is the call, with a copy in place of each array that is written or is not on the device."""

    def __init__(
        self, device: Device, arguments: Arguments, given: Sequence[Any], read: Set[str], written: Set[str]
    ) -> None:
        self.given = list(given)
        self._outputs: dict[str, _Copy] = {}
        for position, (type, value) in enumerate(zip(arguments.signature.arguments, arguments.values, strict=True)):
            if isinstance(type, Alias):
                self.given[position] = self.given[type.position]
            elif isinstance(value, ArrayArgument) and (value.name in written or not isinstance(value.array, Array)):
                copy = _Copy(device, value, is_poisoned=value.name in written - read)
                self.given[position] = copy.array
                if value.name in written:
                    self._outputs[value.name] = copy
        self.is_in_place = bool(read & written)

    def restore(self) -> None:
        for copy in self._outputs.values():
            copy.restore()

    def results(self) -> Results:
        return {name: copy.array.numpy() for name, copy in self._outputs.items()}

    def results_of(self, function: Callable[..., object], positions: Sequence[int]) -> Results:
        """What `function` leaves in NumPy copies of the arguments at these positions."""
        self.restore()
        on_host = {id(value): value.numpy() for value in self.given if isinstance(value, Array)}
        returned = function(*(on_host.get(id(self.given[position]), self.given[position]) for position in positions))
        if isinstance(returned, np.ndarray) and not any(np.may_share_memory(returned, x) for x in on_host.values()):
            raise TypeError("expected returned a new array; write the results into its arguments, as in out[...] = x")
        return {name: on_host[id(copy.array)] for name, copy in self._outputs.items()}

    def difference(self, actual: Results, expected: Results, tolerance: float | None) -> str | None:
        """The first element on which they disagree, if any."""
        for name, copy in self._outputs.items():
            ours, theirs, dtype = actual[name], expected[name], copy.array.dtype
            if dtype.is_inexact:
                agrees = _is_close(ours, theirs, _TOLERANCES[dtype.real] if tolerance is None else tolerance)
            else:
                agrees = np.asarray(ours == theirs)
            if not agrees.all():
                index = np.unravel_index(agrees.argmin(), agrees.shape)
                return f"{name}[{', '.join(map(str, index))}] is {ours[index]!s}, not {theirs[index]!s}"
        return None


def _is_close(actual: NDArray[Any], expected: NDArray[Any], tolerance: float) -> NDArray[np.bool_]:
    """A sum that cancels keeps the error of its terms, for whose size that of the median element stands.

    One huge element, such as a mask's, would raise an average until anything passed.
    """
    with np.errstate(all="ignore"):
        wide = np.complex128 if actual.dtype.kind == "c" else np.float64
        actual, expected = actual.astype(wide), expected.astype(wide)
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
        usual = float(np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0.0
        return np.asarray(np.isclose(actual, expected, tolerance, tolerance * usual, equal_nan=True))
