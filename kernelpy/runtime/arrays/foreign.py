"""Foreign arrays: those of PyTorch, CuPy, JAX and other DLPack producers, which a launch takes without a copy.

None of these libraries is imported here. A program that has one of their arrays has imported it already.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from kernelpy.backends.device import Device, Executable, Storage
from kernelpy.ir.types import ALL_DTYPES, PACK_BYTES, DType, as_dtype
from kernelpy.runtime import devices
from kernelpy.runtime.arrays import dlpack
from kernelpy.runtime.arrays.descriptors import Access, ArrayDescriptor, StreamOwner, check_shape, descriptor_of
from kernelpy.runtime.arrays.views import View

ArrayParts = tuple[ArrayDescriptor, Storage, int]

_REMEMBERED = 4096
READ_ONLY = "is read-only; pass a copy"


class DroppedGradientError(BufferError, ValueError):
    """Autograd would not see the launch. It is a `BufferError` too, as is every refusal to view an array."""


class Producer:
    """How to use the arrays of one library. This base class serves any library that has DLPack."""

    def view(self, array: Any) -> ArrayParts:
        """The same memory as a `kp.Array`, or a `BufferError` that says why it cannot be one."""
        descriptor, storage, address = dlpack.take(array)
        access = Access.READ_ONLY if _is_of_jax(array) else descriptor.access  # its capsules do not say so
        return descriptor_of(descriptor.device, descriptor.dtype, descriptor.view, access, self), storage, address

    def why_read_only(self, array: Any) -> str:
        """It follows "which" in a message."""
        return "is a JAX array, and so immutable; write to another kind of array" if _is_of_jax(array) else READ_ONLY

    def detached(self, array: Any) -> Any:
        """The same values, with no gradient to lose."""
        return array

    def mark_written(self, array: Any) -> None:
        pass

    def ordered(self, run: Executable, device: Device, is_alone: bool) -> Executable:
        """`run`, in order with the library's own work on a GPU. `is_alone` if all of the arrays are the library's."""

        def run_and_wait(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
            run(block, grid, storages)
            device.synchronize()  # DLPack makes us wait for the producer, but has no way to make it wait for us

        return run_and_wait

    def wait_for_stream(self, device: Device) -> None:
        """Makes the device's own stream wait for the library's."""


class _CuPy(Producer):
    """Its stream is ours already, so its arrays need not remember whose they are."""

    def view(self, array: Any) -> ArrayParts:
        address = (data := array.data).ptr
        descriptor = _describe_cupy(array.shape, array.strides, array.dtype, data.device_id, address % PACK_BYTES)
        return descriptor, Storage(array, address + descriptor.start, descriptor.stop - descriptor.start), address


class _Torch(Producer):
    """Reads a tensor's own attributes, which takes a fraction of the time of its `__dlpack__`."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._descriptor = lru_cache(_REMEMBERED)(self._describe)

    def view(self, array: Any) -> ArrayParts:
        try:
            address, shape, strides = array.data_ptr(), array.shape, array.stride()
        except RuntimeError as error:
            raise BufferError(f"this tensor is not a strided view of memory ({error})") from None
        if (requires_grad := array.requires_grad) and self._torch.is_grad_enabled():
            raise DroppedGradientError(
                "this tensor requires grad, and autograd cannot follow a plain launch; make the kernel an op with "
                "kp.interop.torch_op, or else pass the tensor's detach() or launch under torch.no_grad()"
            )
        descriptor = self._descriptor(shape, strides, array.dtype, array.device, address % PACK_BYTES, requires_grad)
        if array.is_neg():
            raise BufferError("this tensor is negated lazily; pass its .resolve_neg()")
        if descriptor.dtype.is_complex and array.is_conj():
            raise BufferError("this tensor is conjugated lazily; pass its .resolve_conj()")
        if not address and descriptor.size:
            raise BufferError(f"this {type(array).__name__} has no memory of its own")
        return descriptor, Storage(array, address + descriptor.start, descriptor.stop - descriptor.start), address

    def _describe(self, shape: Any, strides: Any, kind: Any, place: Any, shift: int, has_grad: bool) -> ArrayDescriptor:
        if place.type not in ("cpu", "cuda"):
            raise BufferError(f"this tensor is on {place}; move it to cpu or cuda")
        dtype = _dtype(str(kind).removeprefix("torch."))
        view = View(shift, tuple(shape), tuple(stride * dtype.itemsize for stride in strides), dtype.itemsize)
        name = "cpu" if place.type == "cpu" else f"cuda:{place.index}"
        return _checked(name, dtype, view, Access.READ_ONLY if has_grad else Access.IMPORTED, self)

    def why_read_only(self, array: Any) -> str:
        return "requires grad, and autograd cannot follow a kernel; pass its .detach(), or make the kernel an op"

    def detached(self, array: Any) -> Any:
        return (array.detach() if array.requires_grad else array).resolve_conj()

    def mark_written(self, array: Any) -> None:
        """So that autograd refuses a backward pass that had saved the old contents."""
        self._torch.autograd.graph.increment_version(array)

    def ordered(self, run: Executable, device: Device, is_alone: bool) -> Executable:
        return device._on_stream(run, self._stream_on(device), is_alone)

    def wait_for_stream(self, device: Device) -> None:
        device._wait_for(self._stream_on(device)())

    def _stream_on(self, device: Device) -> partial[int]:
        # `torch.cuda.current_stream` gives the same, in the time of a whole launch.
        return partial(self._torch._C._cuda_getCurrentRawStream, dlpack.place_of(device)[1])


_ANY, _CUPY = Producer(), _CuPy()
_torch_producer = lru_cache(1)(_Torch)


def _producer_of(kind: type) -> Producer | None:
    """None unless `kind` is the array of another library, other than NumPy."""
    if not hasattr(kind, "__dlpack__") or hasattr(kind, "__kernelpy_array__"):
        return None
    if issubclass(kind, np.ndarray | np.generic):  # scalars have DLPack too, from NumPy 2.6 on
        return None
    if any(base.__module__ == "kernelpy.runtime.arrays.array" for base in kind.__mro__):
        return None
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        return _torch_producer(torch)
    return _CUPY if (cupy := sys.modules.get("cupy")) and issubclass(kind, cupy.ndarray) else _ANY


producer_of: Callable[[type], Producer | None] = lru_cache(256)(_producer_of)


def with_stream_sync(run: Executable, device: Device, producers: Sequence[StreamOwner | None]) -> Executable:
    """`run`, ordered with the producer of each of its arrays."""
    distinct = dict.fromkeys(() if device._in_host_memory else producers)
    for producer in filter(None, distinct):
        run = producer.ordered(run, device, len(distinct) == 1)
    return run


def _is_of_jax(array: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(array, jax.Array)


@lru_cache(_REMEMBERED)
def _describe_cupy(shape: Any, strides: Any, kind: Any, index: int, shift: int) -> ArrayDescriptor:
    dtype = _dtype(kind.name)
    return _checked(f"cuda:{index}", dtype, View(shift, shape, strides, dtype.itemsize), Access.IMPORTED, None)


def _dtype(name: str) -> DType:
    try:
        return as_dtype(name)
    except TypeError:
        raise BufferError(f"kernels have no dtype {name}; the dtypes are {', '.join(map(str, ALL_DTYPES))}") from None


def _checked(device: str, dtype: DType, view: View, access: Access, producer: Producer | None) -> ArrayDescriptor:
    check_shape(view.shape)
    view = view.normalised()
    if 0 not in view.shape and any(n % dtype.itemsize for n in (view.address, *view.strides)):
        raise BufferError(f"this memory is not aligned for {dtype}; pass a copy")
    return descriptor_of(devices.device(device), dtype, view, access, producer)
