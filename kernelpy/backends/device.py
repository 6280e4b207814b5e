"""What the runtime asks of a backend."""

from __future__ import annotations

import itertools
import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from ctypes import c_int64
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from kernelpy.analysis.effects import memory_bytes
from kernelpy.backends.capabilities import Capabilities
from kernelpy.backends.compiling import Job
from kernelpy.backends.explanation import Explanation
from kernelpy.backends.raw import RawSource
from kernelpy.backends.stopwatch import HostStopwatch, Stopwatch
from kernelpy.errors import DeviceError
from kernelpy.ir.nodes import Program, Space
from kernelpy.ir.types import as_dtype
from kernelpy.passes.target import Library
from kernelpy.passes.tiles.rules import has_tiles

Bytes = NDArray[np.uint8]
SLOT_BYTES = 8


class Storage:
    """One allocation. A kernel's argument block holds `address` plus a view's offset in bytes."""

    __slots__ = ("__weakref__", "address", "memory", "nbytes")

    def __init__(self, memory: Any, address: int, nbytes: int) -> None:
        self.memory = memory
        self.address = address
        self.nbytes = nbytes


class Usage:
    """The bytes in a device's live storages, as of the last `collect`.

    Freeing a storage only appends a weak reference to a list. Python code in a finaliser would swallow Ctrl-C.
    """

    def __init__(self) -> None:
        self.nbytes = self.peak = 0
        self.aside = 0  # the part of `nbytes` that no array has any more, and that a backlog frees on demand
        self.limit: int | None = None
        self._freed: list[Any] = []
        self._sizes: dict[weakref.ref[Storage], int] = {}

    def spare(self, nbytes: int) -> int:
        """What the limit leaves for idle memory after this allocation, or a `MemoryError`."""
        assert self.limit is not None
        self.collect()
        if self.nbytes + nbytes > self.limit:
            raise MemoryError(
                f"cannot allocate {nbytes} bytes: {self.nbytes} are in use, and the memory_limit is {self.limit}"
            )
        return self.limit - self.nbytes - nbytes

    def add(self, storage: Storage) -> None:
        if self._freed:
            self.collect()
        self._sizes[weakref.ref(storage, self._freed.append)] = storage.nbytes
        self.nbytes += storage.nbytes
        if self.nbytes > self.peak:
            self.note_peak()

    def set_aside(self, change: int) -> None:
        self.aside += change
        self.collect()
        self.note_peak()

    def note_peak(self) -> None:
        self.peak = max(self.peak, self.nbytes - self.aside)

    def collect(self) -> None:
        while self._freed:
            try:
                nbytes = self._sizes.pop(self._freed.pop())
            except IndexError:  # another thread was first
                return
            self.nbytes -= nbytes


class Translation(NamedTuple):
    """One specialisation of a kernel, before any device has seen it."""

    unoptimised: Program  # as the front end wrote it
    optimised: Program
    library: Library

    def job(self, build: Callable[..., Any], *args: Any) -> Job:
        """`build(translation, *args)`, for a GPU. It leaves out the program as written, which takes time to send."""
        program = self.optimised
        return Job(program.name, 2 if has_tiles(program) else 0.15, build, self._replace(unoptimised=program), *args)


# Runs a kernel, given the argument block, a grid without zeros, and the storage of each array
# argument. In host memory, a NumPy array has one only if the kernel has atomics.
Executable = Callable[[bytes, tuple[int, ...], tuple[Storage, ...]], None]


class Launch(NamedTuple):
    """A call of an executable, yet to be made."""

    name: str
    nbytes: int  # of the arrays that it reads, plus those that it writes
    run: Executable
    block: bytes
    grid: tuple[int, ...]
    storages: tuple[Storage, ...]
    written: tuple[bool, ...] = ()  # whether each of those is

    @property
    def written_storages(self) -> Iterable[Storage]:
        return itertools.compress(self.storages, self.written)

    def using(self, storages: tuple[Storage, ...]) -> Launch:
        return self._replace(storages=storages)


class DriverCall(NamedTuple):
    """What a GPU's driver needs around a `NativeCall`."""

    begin: Callable[[], int | None]  # gives the stream; or None, and then only the executable can launch
    end: Callable[[], None]  # is owed once `begin` has given a stream
    block_address: int  # where the argument block must be during the call


class NativeCall(NamedTuple):
    """An executable as one call of a C function, which a native launcher can make without Python.

    The function takes 64-bit words, and returns a status of 0 if all is well. "block" stands for the address of the
    argument block, and "groups" for the number of workgroups, which `linear_grid.group_counter` also gives.
    """

    function: int  # its address
    arguments: Sequence[int | Literal["block", "groups", "stream"]]
    fail: Callable[[int, int], NoReturn]  # given the block's address and the status
    most_groups: int  # a larger launch is left to the executable
    coarsening: int = 1
    group_threads: int = 1
    resident_groups: int = 0  # if not 0, no more than these are launched
    driver: DriverCall | None = None


class Zeroing(NamedTuple):
    storage: Storage
    name: str = "kp.zeros"

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes

    @property
    def storages(self) -> tuple[Storage, ...]:
        return (self.storage,)

    @property
    def written_storages(self) -> Iterable[Storage]:
        return self.storages

    def using(self, storages: tuple[Storage, ...]) -> Zeroing:
        return Zeroing(storages[0])


Step = Launch | Zeroing
Replay = Callable[[], None]


class Device(ABC):
    """Somewhere that kernels run. A device compares equal to its name."""

    name: str
    info: Mapping[str, Any]  # `adapter`, `driver` and `limits`
    capabilities: Capabilities  # a backend replaces the fields in which it differs from a portable GPU
    is_software: bool  # whether it only imitates the kind of device that it stands for
    _in_host_memory = False
    _has_pointers = True  # or else each storage is bound by itself, and has its own addresses

    def __init__(self, name: str, adapter: str, driver: str, limits: Mapping[str, int], *, is_software: bool) -> None:
        self.name = name
        threads = limits.get("guaranteed_workgroup_threads", limits["workgroup_threads"])  # whatever the kernel
        limits = {"guaranteed_workgroup_threads": threads, **limits}
        self.info = {"adapter": adapter, "driver": driver, "limits": limits}
        self.capabilities = Capabilities(
            workgroup_threads=threads, shared_bytes=limits["shared_bytes"], max_arrays=limits.get("arrays")
        )
        self.is_software = is_software
        self._launches = c_int64()  # which machine code can add to
        self._native_calls = weakref.WeakKeyDictionary[Executable, NativeCall]()
        self._usage = Usage()

    @property
    def family(self) -> str:
        """The kind of device whose arithmetic and limits it has: its own, or "webgpu" for `vulkan`."""
        return self.name.partition(":")[0]

    @property
    def launches(self) -> int:
        """How many kernels it has been given to run."""
        return self._launches.value

    @property
    def memory_used(self) -> int:
        """The bytes that live arrays and graphs hold. Idle blocks of a pool and imported memory do not count."""
        self._usage.collect()
        return self._usage.nbytes - self._usage.aside

    @property
    def peak_memory(self) -> int:
        """The most that `memory_used` has been since `reset_peak_memory`."""
        return self._usage.peak

    def reset_peak_memory(self) -> None:
        self._usage.peak = self.memory_used

    @property
    def memory_idle(self) -> int:
        """The bytes that the pool keeps for later arrays."""
        return self._idle_in_pool() + self._usage.aside

    def _idle_in_pool(self) -> int:
        return 0

    @property
    def memory_limit(self) -> int | None:
        """The most for `memory_used` and `memory_idle` together, or None. Past it, an allocation is a `MemoryError`."""
        return self._usage.limit

    @memory_limit.setter
    def memory_limit(self, nbytes: int | None) -> None:
        if nbytes is not None:
            if (nbytes := operator.index(nbytes)) < self.memory_used:
                raise ValueError(f"the memory_limit of {self} cannot be {nbytes}: {self.memory_used} bytes are in use")
            self._trim(nbytes - self.memory_used)
        self._usage.limit = nbytes

    def release_memory(self) -> None:
        """Gives the pool's idle memory back to the driver or the system."""
        self._trim(0)

    def _trim(self, most_idle: int) -> None:  # noqa: B027
        """Frees idle memory until no more than these bytes are left."""

    def supports(self, dtype: object) -> bool:
        """Whether kernels on this device can use `dtype`."""
        try:
            as_dtype(dtype)
        except TypeError:
            return False
        return True

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all launches so far, and raises the first error that any of them met."""

    @abstractmethod
    def _compile(self, translation: Translation) -> Executable: ...

    def _job_for_kernel(self, translation: Translation) -> Job | None:
        """The part of `_compile` that a worker can do, after which `_load` does the rest."""
        return None

    def _load(self, translation: Translation, built: Any) -> Executable:
        raise NotImplementedError

    def _job_for_launch(self, launch: Launch, is_captured: bool) -> Job | None:
        """Likewise for `_prepare`, which then finds the result by itself."""
        return None

    def _prepare(self, launch: Launch) -> None:  # noqa: B027
        """Does any compiling that the executable has put off until it sees this launch."""

    def _explain(self, translation: Translation, launch: Launch) -> Explanation:
        raise DeviceError(f"{self} compiles nothing, so there is nothing to explain")

    def _every_schedule(self, launch: Launch) -> Iterator[Callable[[bytes], None]]:
        """For the fuzzer: other ways to run this launch, each of which takes the block of one with the same sizes."""
        return iter(())

    def _compile_raw(self, raw: RawSource) -> Executable:
        raise DeviceError(f"{self} runs no hand-written source")

    @abstractmethod
    def _allocate(self, nbytes: int) -> Storage: ...

    @abstractmethod
    def _write(self, storage: Storage, data: Bytes) -> None:
        """Copies `data` to the start of `storage`, after the launches so far."""

    @abstractmethod
    def _read(self, storage: Storage, start: int, stop: int) -> Bytes:
        """A copy of these bytes after the launches so far, or the first error that they met."""

    @abstractmethod
    def _zero(self, storage: Storage) -> None: ...

    def _perform(self, step: Step) -> None:
        self._send([step])
        self._launches.value += isinstance(step, Launch)

    def _send(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Launch):
                step.run(step.block, step.grid, step.storages)
            else:
                self._zero(step.storage)

    def _link(self, steps: Sequence[Step]) -> Replay:
        """A function that runs these steps, of which there is at least one. The caller keeps them alive."""
        return partial(self._send, steps)

    def _stream(self) -> int | None:
        """The stream that launches go on, as DLPack numbers it."""
        return None

    def _hand_over(self, stream: int | None) -> None:  # noqa: B027
        """Makes another library's stream, as DLPack numbers it, wait for the launches so far."""

    def _wait_for(self, stream: int) -> None:  # noqa: B027
        """Makes later launches wait for what another library has sent to its stream."""

    def _on_stream(self, run: Executable, stream: Callable[[], int], is_alone: bool) -> Executable:
        """`run` on another library's stream. It is ordered with ours too, unless all its arrays are that library's."""
        return run

    def _stopwatch(self) -> Stopwatch:
        return HostStopwatch(self.synchronize)

    def _require(self, what: str, needed: int, limit_name: str) -> None:
        limit = self.info["limits"][limit_name]
        if needed > limit:
            raise DeviceError(f"{what} is {needed}, but the limit on {self.name} is {limit} ({limit_name})")

    def _require_room(self, program: Program) -> None:
        threads = int(np.prod(program.workgroup or 1, dtype=object))
        self._require(f"the workgroup size of {program.name}", threads, "workgroup_threads")
        for space in (Space.SHARED, Space.LOCAL):
            needed = memory_bytes(program.body, space)
            self._require(f"the {space.value} memory of {program.name} in bytes", needed, f"{space.value}_bytes")

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, str) and other in (self.name, f"{self.name}:0"))

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<device {self.name}: {self.info['adapter']}{', software' * self.is_software}>"
