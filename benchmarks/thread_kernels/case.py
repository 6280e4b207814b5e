"""One launch with its data, and how to run it on a device or in Numba."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernelpy as kp
from benchmarks.data import check, poisoned
from benchmarks.machine import require_module
from benchmarks.timing import Times, compare, wall_clock

_WARM_UP = 12  # launches, in which the CPU compiles and times its other schedules


@dataclass(frozen=True)
class Case:
    kernel: kp.Kernel
    grid: int | tuple[int, ...]
    inputs: tuple[Any, ...]  # NumPy arrays and numbers
    out: NDArray[Any]  # as it is before the launch
    peer_name: str  # a module of `peers`, and a function in it
    tolerance: float = 0
    peer_inputs: tuple[Any, ...] | None = None  # where they differ from ours
    accumulates: bool = False  # the kernel adds to `out`, so each run clears it first
    is_summed: bool = False  # the result is the sum of `out`

    @property
    def arguments(self) -> tuple[Any, ...]:
        return *self.inputs, self.out

    def ours(self, device: str | kp.Device) -> Callable[[], kp.Array]:
        """Copies the data to the device. Each call of the result does the work once, without waiting for a GPU."""
        *inputs, out = (_uploaded(x, device) if isinstance(x, np.ndarray) else x for x in self.arguments)

        def run() -> kp.Array:
            if self.accumulates:
                _clear[out.size](out.reshape(out.size))
            self.kernel[self.grid](*inputs, out)
            return kp.lib.sum(out, keepdims=True) if self.is_summed else out

        return run

    def peer(self) -> Callable[[], NDArray[Any]]:
        module, name = self.peer_name.split(".")
        function = getattr(require_module(f"benchmarks.thread_kernels.peers.{module}"), name)
        inputs = self.peer_inputs or self.inputs
        out = poisoned(1, dtype=self.out.dtype.type) if self.is_summed else self.out.copy("K")

        def run() -> NDArray[Any]:
            function(*inputs, out)
            return out

        return run


@dataclass(frozen=True)
class Workload:
    make: Callable[..., Case]
    size: tuple[int, ...]
    small_size: tuple[int, ...]  # small enough for the interpreter

    def __call__(self, is_small: bool = False) -> Case:
        return self.make(*(self.small_size if is_small else self.size))

    def against_numba(self, *size: int) -> Times:
        require_module("numba")  # before the data, which take a while to make
        case = self.make(*size)
        ours, peer = case.ours("cpu"), case.peer()
        check(ours().numpy(), peer(), case.tolerance)
        for _ in range(_WARM_UP):
            ours()
        return compare(wall_clock(ours), wall_clock(peer))


def uniform(*shape: int, dtype: type = np.float64, seed: int = 0) -> NDArray[Any]:
    """Seeded, since the time of many of these kernels depends on their data."""
    return np.random.default_rng(seed).random(shape, dtype)


def _uploaded(array: NDArray[Any], device: str | kp.Device) -> kp.Array:
    """Keeps Fortran order, which `kp.asarray` would turn into C order."""
    return kp.asarray(array.T, device=device).T if array.flags.fnc else kp.asarray(array, device=device)


@kp.kernel
def _clear(x):
    x[kp.global_id()] = 0
