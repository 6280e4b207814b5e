"""The buffers of a bundle: one for each allocation that its graphs use, and what each holds at first."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from kernelpy.backends.arena import allocation
from kernelpy.backends.device import Device, Storage
from kernelpy.backends.webgpu.browser import BROWSER
from kernelpy.ir.types import PACK_BYTES
from kernelpy.runtime.arrays.array import Array
from kernelpy.runtime.arrays.descriptors import require_dtype
from kernelpy.runtime.arrays.views import View

Json = dict[str, Any]


@dataclass(eq=False)
class GpuBuffer:
    number: int
    device: Device
    storage: Storage
    needs_contents: bool = False  # or else a graph, or the page, always fills it first
    tensor: str | None = None  # the state that is all of it

    @property
    def lead(self) -> int:
        """Kernels were compiled for the alignment that imported memory has."""
        return self.storage.address % PACK_BYTES

    @property
    def nbytes(self) -> int:
        return -(-max(1, self.lead + self.storage.nbytes) // PACK_BYTES) * PACK_BYTES

    def offset_of(self, address: int) -> int:
        return address - self.storage.address + self.lead


class Buffers:
    def __init__(self, temporaries: Container[Storage]) -> None:
        self._temporaries = temporaries
        self._buffers: dict[Storage, GpuBuffer] = {}
        self._weights: dict[str, NDArray[Any]] = {}
        self._inputs: set[Storage] = set()  # of the current function

    def of(self, device: Device, storage: Storage) -> GpuBuffer:
        if (block := allocation(storage)) not in self._buffers:
            BROWSER._require("an array's size in bytes", block.nbytes, "buffer_bytes")
            self._buffers[block] = GpuBuffer(len(self._buffers), device, block)
        buffer = self._buffers[block]
        buffer.needs_contents |= block not in self._temporaries and block not in self._inputs
        return buffer

    def view(self, name: str, array: Array) -> Json:
        require_dtype(BROWSER, array.dtype, repr(name))
        buffer = self.of(array.device, array._storage)
        return {
            "name": name,
            "dtype": array.dtype.name,
            "shape": array.shape,
            "buffer": buffer.number,
            "offset": buffer.offset_of(array._address) if array.size else 0,
            "strides": array.strides,
        }

    def start_function(self, inputs: Mapping[str, Array]) -> list[Json]:
        for name, array in inputs.items():
            self._lasting(f"the input {name!r}", array)
            if array._view.overlaps_itself():
                raise ValueError(f"the input {name!r} holds some elements more than once, as a broadcast array does")
        for (name, array), (other_name, other) in itertools.combinations(inputs.items(), 2):
            if array._storage is other._storage and array._view.overlaps(other._view):
                raise ValueError(f"the inputs {name!r} and {other_name!r} overlap, so one would overwrite the other")
        self._inputs = {array._storage for array in inputs.values() if _is_whole(array)}
        return [self.view(*item) for item in inputs.items()]

    def state(self, name: str, array: Array) -> Json:
        if name.startswith("__"):
            raise ValueError(f"{name!r} cannot name state, since the weights file reserves names that start with __")
        self._lasting(f"the state {name!r}", array)
        view, buffer = self.view(name, array), self.of(array.device, array._storage)
        self._weights[name], buffer.needs_contents = array.numpy(), True
        if _is_whole(array):
            buffer.tensor = name
        return view

    def _lasting(self, what: str, array: Array) -> None:
        if allocation(array._storage) in self._temporaries:
            raise ValueError(f"{what} was made in the capture, so it holds nothing between runs; make it beforehand")

    def finish(self) -> tuple[list[Json], dict[str, NDArray[Any]]]:
        """Their entries in the manifest, and the tensors of the weights file."""
        self._refuse_overlaps()
        described: list[Json] = []
        for storage, buffer in self._buffers.items():
            if buffer.tensor is None and storage.nbytes and buffer.needs_contents:
                buffer.tensor = f"__buffer_{buffer.number}"
                self._weights[buffer.tensor] = buffer.device._read(storage, 0, storage.nbytes)
            initial = {} if buffer.tensor is None else {"tensor": buffer.tensor, "offset": buffer.lead}
            described.append({"bytes": buffer.nbytes, **initial})
        return described, self._weights

    def _refuse_overlaps(self) -> None:
        placed = [buffer for buffer in self._buffers.values() if buffer.device._has_pointers and buffer.storage.nbytes]
        spans = sorted((buffer.storage.address, buffer.storage.nbytes) for buffer in placed)
        if any(start + nbytes > following for (start, nbytes), (following, _) in itertools.pairwise(spans)):
            raise ValueError(
                "two arrays were imported separately from the same memory, which they would not share in a browser; "
                "import it once, and take views of that"
            )


def _is_whole(array: Array) -> bool:
    """Whether its elements, in C order, are the bytes of its allocation."""
    block = allocation(array._storage)
    dense = View.contiguous(block.address, array.shape, array.dtype.itemsize)
    return array.nbytes == block.nbytes and array._view.normalised() == dense.normalised()
