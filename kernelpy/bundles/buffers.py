"""The buffers of a bundle: one for each allocation that its graphs use, and what each holds at first."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelpy.analysis.certain_stores import Index
from kernelpy.backends.arena import allocation
from kernelpy.backends.device import Device, Storage
from kernelpy.backends.webgpu.browser import BROWSER
from kernelpy.ir.types import PACK_BYTES
from kernelpy.runtime.arrays.array import Array
from kernelpy.runtime.arrays.descriptors import require_dtype
from kernelpy.runtime.arrays.views import View

Json = dict[str, Any]


class Fill(NamedTuple):
    """A write that is certain to happen, so that no later read sees what those elements held before."""

    view: View
    elements: Callable[[], Iterable[Index]] = lambda: [()]  # costly, so it is called only if a read follows


@dataclass(eq=False)
class GpuBuffer:
    number: int
    device: Device
    storage: Storage
    used: set[View] = field(default_factory=set)
    # For each function, its fills and the views that it reads, in order and each once. A page may run any function
    # first, so none can count on the fills of another. Under None are the page's own reads.
    accesses: dict[str | None, dict[Fill | View, None]] = field(default_factory=dict)
    tensor: str | None = None  # the state that is all of it
    has_state: bool = False

    @property
    def lead(self) -> int:
        """Kernels were compiled for the alignment that imported memory has."""
        return self.storage.address % PACK_BYTES

    @property
    def nbytes(self) -> int:
        return -(-max(1, self.lead + self.storage.nbytes) // PACK_BYTES) * PACK_BYTES

    def offset_of(self, address: int) -> int:
        return address - self.storage.address + self.lead

    def contents(self) -> NDArray[np.uint8] | None:
        """Its published bytes, with zeros for the rest, which may be private. None if it needs no start."""
        if not (self.accesses or self.has_state):
            return None
        is_published = np.zeros(self.storage.nbytes, bool)
        for accesses in self.accesses.values():
            self._mark_first_reads(accesses, is_published)
        if not (is_published.any() or self.has_state):
            return None
        return self.device._read(self.storage, 0, self.storage.nbytes) * is_published

    def _mark_first_reads(self, accesses: Iterable[Fill | View], flags: NDArray[np.bool_]) -> None:
        is_filled, fills = np.zeros_like(flags), []
        for access in accesses:
            if isinstance(access, Fill):
                fills.append(access)
                continue
            while fills:
                view, elements = fills.pop()
                target = self._strided(view, is_filled)
                for index in elements():
                    target[index] = True
            self.bytes_of(access, flags)[...] |= ~self.bytes_of(access, is_filled)

    def is_all_used(self, view: View) -> bool:
        return 0 in view.shape or view in self.used or bool(self.bytes_of(view, self._covered_by(self.used)).all())

    def _covered_by(self, views: Iterable[View]) -> NDArray[np.bool_]:
        flags = np.zeros(self.storage.nbytes, bool)
        for view in views:
            self.bytes_of(view, flags)[...] = True
        return flags

    def bytes_of(self, view: View, flags: NDArray[Any]) -> NDArray[Any]:
        """The part of `flags`, which has an item for each byte, that lies in `view`. Repeated elements come once."""
        shape = [
            min(length, 1) if not stride else length for length, stride in zip(view.shape, view.strides, strict=True)
        ]
        return self._strided(view._replace(shape=tuple(shape)), flags)

    def _strided(self, view: View, flags: NDArray[Any]) -> NDArray[Any]:
        offset = view.address - self.storage.address
        return np.ndarray((*view.shape, view.itemsize), flags.dtype, flags, offset, (*view.strides, 1))


class Buffers:
    def __init__(self, temporaries: Container[Storage]) -> None:
        self._temporaries = temporaries
        self._buffers: dict[Storage, GpuBuffer] = {}
        self._weights: dict[str, NDArray[Any]] = {}
        self._function: str | None = None

    def of(self, device: Device, storage: Storage) -> GpuBuffer:
        if (block := allocation(storage)) not in self._buffers:
            BROWSER._require("an array's size in bytes", block.nbytes, "buffer_bytes")
            self._buffers[block] = GpuBuffer(len(self._buffers), device, block)
        return self._buffers[block]

    def use(self, device: Device, storage: Storage, access: Fill | View) -> None:
        """A plain view is read, so what it holds goes in the bundle, but for what the function has filled by now."""
        self._note(self.of(device, storage), access, is_use=True)

    def _note(self, buffer: GpuBuffer, access: Fill | View, *, is_use: bool) -> None:
        view = access.view if isinstance(access, Fill) else access
        if buffer.storage not in self._temporaries and 0 not in view.shape:
            buffer.accesses.setdefault(self._function, {})[access] = None
            if is_use:
                buffer.used.add(view)

    def is_all_used(self, array: Array) -> bool:
        buffer = self._buffers.get(allocation(array._storage))
        return buffer is not None and buffer.is_all_used(array._view)

    def output(self, name: str, array: Array) -> Json:
        self.use(array.device, array._storage, array._view)
        return self._view(name, array)

    def _view(self, name: str, array: Array) -> Json:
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

    def start_function(self, function: str, inputs: Mapping[str, Array]) -> list[Json]:
        for name, array in inputs.items():
            self._lasting(f"the input {name!r}", array)
            if array._view.overlaps_itself():
                raise ValueError(f"the input {name!r} holds some elements more than once, as a broadcast array does")
        for (name, array), (other_name, other) in itertools.combinations(inputs.items(), 2):
            if array._storage is other._storage and array._view.overlaps(other._view):
                raise ValueError(f"the inputs {name!r} and {other_name!r} overlap, so one would overwrite the other")
        self._function = function
        for array in inputs.values():
            self._note(self.of(array.device, array._storage), Fill(array._view), is_use=False)
        return [self._view(*item) for item in inputs.items()]

    def state(self, name: str, array: Array, *, is_public: bool) -> Json:
        """Unless it `is_public`, the elements whose present contents nothing reads start as zeros."""
        if name.startswith("__"):
            raise ValueError(f"{name!r} cannot name state, since the weights file reserves names that start with __")
        self._lasting(f"the state {name!r}", array)
        view, buffer = self._view(name, array), self.of(array.device, array._storage)
        self._function = None  # a page can read state before any run
        if is_public:
            self.use(array.device, array._storage, array._view)
        buffer.has_state |= array.size > 0
        if is_public or not array.size or (contents := buffer.contents()) is None:
            self._weights[name] = array.numpy()
        else:
            elements = np.ascontiguousarray(buffer.bytes_of(array._view, contents)).view(array.dtype.dtype)[..., 0]
            self._weights[name] = np.array(np.broadcast_to(elements, array.shape), order="C")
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
        for buffer in self._buffers.values():
            if buffer.tensor is None and (contents := buffer.contents()) is not None:
                buffer.tensor = f"__buffer_{buffer.number}"
                self._weights[buffer.tensor] = contents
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
