"""One piece of work with its data, and how to check and time it against PyTorch or Triton."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import kernelpy as kp
from benchmarks.gpu import require_torch
from benchmarks.machine import require_device, require_module
from benchmarks.timing import Timer, Times, compare, wall_clock

_TOLERANCE = 2**-6  # a few roundings to bf16
_BATCH_SECONDS = 0.01


class Case(NamedTuple):
    """Each side takes the inputs as its own arrays, allocates its results, and returns one or a tuple of them."""

    inputs: Sequence[Any]  # tensors
    ours: Callable[..., Any]
    peers: Sequence[Callable[..., Any]]  # the ways to write it in PyTorch

    def on(self, device: kp.Device) -> Callable[[], Any]:
        """Each call of the result does our side's work once, without waiting for a GPU."""
        return partial(self.ours, *(kp.asarray(kp.from_dlpack(x), device=device) for x in self.inputs))


class Peer(NamedTuple):
    """How PyTorch runs a case. The fastest of these ways counts."""

    name: str
    is_eager: bool = True
    is_compiled: bool = True


BEST = Peer("PyTorch's best")


@dataclass(frozen=True)
class Workload:
    make: Callable[..., Case]  # takes torch and a size, and puts the data on torch's default device
    size: tuple[int, ...]
    small_size: tuple[int, ...]
    target: float | None
    peer: Peer = BEST
    in_triton: str | None = None  # a module of `peers`, and a function in it

    def against_pytorch(self, *size: int) -> Times:
        torch = require_torch()
        case = self._on_gpu(torch, size)
        eager = [*case.peers] if self.peer.is_eager else []
        compiled = [torch.compile(f, dynamic=False) for f in case.peers] if self.peer.is_compiled else []
        return checked_and_timed(torch, case, eager + compiled)

    def against_triton(self, *size: int) -> Times:
        torch, (module, name) = require_torch(), self.in_triton.split(".")
        peer = getattr(require_module(f"benchmarks.tile_kernels.peers.{module}"), name)
        return checked_and_timed(torch, self._on_gpu(torch, size), [peer])

    def _on_gpu(self, torch: ModuleType, size: tuple[int, ...]) -> Case:
        torch.cuda.empty_cache()  # what earlier rows left there is of no use to our allocator
        torch.manual_seed(0)
        with torch.device("cuda"):
            return self.make(torch, *size)


def checked_and_timed(torch: ModuleType, case: Case, peers: Sequence[Callable[..., Any]]) -> Times:
    device = require_device("cuda")
    ours, theirs = case.on(device), [partial(peer, *case.inputs) for peer in peers]
    torch.cuda.synchronize()
    results = ours()
    device.synchronize()
    for peer in theirs:
        check(torch, results, peer())
    return against_fastest(torch, ours, theirs)


def against_fastest(torch: ModuleType, ours: Callable[[], object], peers: Sequence[Callable[[], object]]) -> Times:
    def wait() -> None:
        require_device("cuda").synchronize()
        torch.cuda.synchronize()

    timers = [_batched(peer, torch.cuda.synchronize) for peer in peers]
    return compare(_batched(ours, wait), min(timers, key=lambda each: min(each(), each(), each())))


def _batched(call: Callable[[], object], wait: Callable[[], object]) -> Timer:
    """In batches that are long enough to hide the wait."""
    trial = wall_clock(call, 3, wait)
    return wall_clock(call, max(3, round(_BATCH_SECONDS / min(trial(), trial()))), wait)


def check(torch: ModuleType, ours: Any, theirs: Any) -> None:
    """Integers must be equal. Sums of both signs cancel, so a float's error is set against the largest of its row."""
    ours, theirs = (x if isinstance(x, tuple) else (x,) for x in (ours, theirs))
    for array, expected in zip(ours, theirs, strict=True):
        got = torch.from_dlpack(array if expected.is_cuda else kp.asarray(array, device="cpu"))
        if got.shape != expected.shape:
            raise AssertionError(f"a result has the shape {tuple(got.shape)}, not {tuple(expected.shape)}")
        allowed = _TOLERANCE * expected.abs().amax(-1, keepdim=True) if expected.is_floating_point() else 0
        if wrong := int((~((got.float() - expected.float()).abs() <= allowed)).sum()):
            raise AssertionError(f"{wrong} of {got.numel()} elements are wrong")


def normal(torch: ModuleType, *shape: int, deviation: float = 1) -> Any:
    return torch.randn(shape, dtype=torch.bfloat16).mul_(deviation)


def like(x: kp.Array) -> kp.Array:
    return kp.empty(x.shape, x.dtype, x.device)


def blocks(length: int, block: int) -> int:
    return (length + block - 1) // block
