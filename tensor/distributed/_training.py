"""Gives every rank the same parameters, and then the same gradients."""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

import kernelpy as kp
from tensor import _ops as ops
from tensor import nn
from tensor._core.dtypes import BEYOND_NUMPY, working_dtype
from tensor._core.modes import no_grad, refuse_if_frozen
from tensor._core.tensor import Tensor, require_tensors
from tensor.distributed._ranks import MPI, Comm, group_of

Model = nn.Module | Mapping[str, Tensor] | Iterable[Tensor]
Host = np.ndarray[Any, Any]

_BUCKET_BYTES = 16 << 20
_MAX_IN_A_MESSAGE = 1 << 30  # before MPI 4, a count is a 32-bit integer


def broadcast_parameters(
    model: Model, *, root: int = 0, comm: Comm | None = None, bucket_bytes: int = _BUCKET_BYTES
) -> None:
    """Overwrites the parameters and buffers of each rank with those of `root`."""
    named, group = _named("broadcast_parameters", model), group_of(comm)
    if isinstance(model, nn.Module):
        named |= dict(model.named_buffers())
    if not 0 <= operator.index(root) < group.comm.size:
        raise ValueError(f"root is {root}, but the ranks are 0 to {group.comm.size - 1}")
    buckets = _buckets(named, bucket_bytes, lambda dtype: dtype)
    plan = [f"broadcast_parameters(root={root})", *(_described(*item) for item in named.items())]
    with group.agreed([*plan, *map(str, buckets)]):

        def start(host: Host) -> list[MPI.Request]:
            return [group.comm.Ibcast(part, root) for part in _messages(host.view(np.uint8))]

        _exchange(buckets, start)


def average_gradients(
    model: Model, *, weight: float = 1.0, comm: Comm | None = None, bucket_bytes: int = _BUCKET_BYTES
) -> None:
    """Overwrites each `.grad` with its mean over the ranks. Where their batches differ, `weight` is this one's size.

    The running statistics of a module's batch norms are averaged too, or each rank would evaluate a different model.
    """
    named, group = _named("average_gradients", model), group_of(comm)
    if not 0 <= weight < math.inf:
        raise ValueError(f"weight must be finite and at least 0, not {weight}")
    grads = {name: x.grad for name, x in named.items() if x.grad is not None}
    statistics = _running_statistics(model) if isinstance(model, nn.Module) else {}
    buckets = _buckets(grads | statistics, bucket_bytes, working_dtype)
    plan = [f"{_described(name, x)}, with {'a' if name in grads else 'no'} gradient" for name, x in named.items()]
    plan += [_described(*item) for item in statistics.items()]
    with group.agreed(["average_gradients", *plan, *map(str, buckets)], weight) as total:
        _exchange(buckets, partial(_start_average, group.comm, float(weight) / total))


def _running_statistics(model: nn.Module) -> dict[str, Tensor]:
    """Frozen ones are left out, since rounding would move them."""
    return {
        f"{path}.{name}".lstrip("."): x
        for path, module in model.named_modules()
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and module.training
        for name in ("running_mean", "running_var")
        if (x := getattr(module, name)) is not None
    }


def _start_average(comm: Comm, share: float, host: Host) -> list[MPI.Request]:
    if share:
        host *= share  # before the sum, which might overflow
    else:
        host[:] = 0  # the mean over an empty batch is NaN
    return [comm.Iallreduce(MPI.IN_PLACE, part) for part in _messages(host)]


class _Bucket:
    """Tensors of one dtype on one device, which travel as one array of `dtype`."""

    def __init__(self, first: str, dtype: kp.DType, device: kp.Device) -> None:
        self.first, self.dtype, self.device, self.nbytes = first, dtype, device, 0
        self.is_shared = device.capabilities.host_memory and dtype not in BEYOND_NUMPY
        self.tensors: list[Tensor] = []

    def __str__(self) -> str:
        return f"a bucket of {self.nbytes} bytes from {self.first}"

    def packed(self) -> Host:
        flat = ops.astype(ops.concat(self.tensors, axis=None), self.dtype, copy=False)
        return np.from_dlpack(flat) if self.is_shared else flat.numpy()

    def unpack(self, host: Host) -> None:
        flat, start = ops.from_dlpack(host) if self.is_shared else ops.asarray(host, device=self.device), 0
        for x in self.tensors:
            x[...] = ops.astype(ops.reshape(flat[start : start + x.size], x.shape), x.dtype, copy=False)
            start += x.size


def _buckets(named: Mapping[str, Tensor], most_bytes: int, sent_as: Callable[[kp.DType], kp.DType]) -> list[_Bucket]:
    """It also waits for the tensors, so that a kernel's error is raised before any rank starts to send."""
    if operator.index(most_bytes) < 1:
        raise ValueError(f"bucket_bytes must be at least 1, not {most_bytes}")
    buckets: list[_Bucket] = []
    latest: dict[tuple[kp.Device, kp.DType], _Bucket] = {}
    for name, x in named.items():
        if nbytes := x.size * sent_as(x.dtype).itemsize:
            bucket = latest.get((x.device, x.dtype))
            if bucket is None or bucket.nbytes + nbytes > most_bytes:
                buckets.append(bucket := _Bucket(name, sent_as(x.dtype), x.device))
                latest[x.device, x.dtype] = bucket
            bucket.tensors.append(x)
            bucket.nbytes += nbytes
    ops.evaluate(*named.values())
    for device in {device for device, _ in latest}:
        device.synchronize()
    return buckets


def _exchange(buckets: Iterable[_Bucket], start: Callable[[Host], list[MPI.Request]]) -> None:
    """One bucket travels while the next is packed, so the host holds two at most."""
    travelling: deque[tuple[_Bucket, Host, list[MPI.Request]]] = deque()

    def finish_all_but(count: int) -> None:
        while len(travelling) > count:
            bucket, host, requests = travelling.popleft()
            MPI.Request.Waitall(requests)
            bucket.unpack(host)

    with no_grad():
        for bucket in buckets:
            host = bucket.packed()
            travelling.append((bucket, host, start(host)))
            finish_all_but(1)
        finish_all_but(0)


def _messages(host: Host) -> Iterator[Host]:
    return (host[start : start + _MAX_IN_A_MESSAGE] for start in range(0, len(host), _MAX_IN_A_MESSAGE))


def _named(caller: str, model: Model) -> dict[str, Tensor]:
    refuse_if_frozen(caller, "call it between two recorded functions")
    if isinstance(model, nn.Module):
        return dict(model.named_parameters())
    if isinstance(model, Tensor):
        raise TypeError(f"{caller} takes a module or a collection of tensors, not one tensor; put it in a list")
    named = dict(model) if isinstance(model, Mapping) else {f"tensor {at}": x for at, x in enumerate(model)}
    if not named:  # such as a generator that is spent
        raise ValueError(f"{caller} got no tensors")
    for x in named.values():
        require_tensors(caller, x)
    return named


def _described(name: str, x: Tensor) -> str:
    return f"{name}, of {x.dtype} and shape {x.shape}"
