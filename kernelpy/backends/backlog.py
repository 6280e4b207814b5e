"""Lets a step go on while its kernels compile, so that they compile in parallel.

From the first launch whose kernel is not ready, the thread's launches wait in a *backlog*, as they would in a GPU's
stream. It is a launch hook, so it hears of all that needs them to have run, such as a read.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from kernelpy.backends import hooks
from kernelpy.backends.arena import Part
from kernelpy.backends.compiling import Job, worker_count
from kernelpy.backends.device import Device, Executable, Launch, Step, Storage
from kernelpy.interrupts import uninterrupted

if TYPE_CHECKING:
    from kernelpy.backends.workers import Compilations

R = TypeVar("R")

_SPARE_BYTES = 1 << 30  # that may be set aside, beyond the most that has been in use

# Each hears of the storages that dropped launches would have written, and whether the backlog allocated each.
when_abandoned: list[Callable[[dict[Storage, bool]], None]] = []


class _ThisThread(threading.local):
    may_defer = False


this_thread = _ThisThread()


def call_deferring(function: Callable[..., R], /, *args: Any, **keywords: Any) -> R:
    """Its launches may wait. So no other library or thread may use their arrays before `finish_launches`."""
    outer = this_thread.may_defer
    try:
        this_thread.may_defer = True
        return function(*args, **keywords)
    finally:
        this_thread.may_defer = outer


def can_defer(hook: hooks.LaunchHook | None) -> bool:
    return this_thread.may_defer and (hook.can_wait if hook else not hooks.active) and worker_count() > 0


def defer(device: Device, launch: Launch, *, is_urgent: bool) -> None:
    """Takes a launch that `can_defer`. One that is urgent has to run now, so that its error is raised in its place."""
    hook = hooks.current_hook()
    is_captured = hook is not None and not isinstance(hook, Backlog)
    job = launch.run.job if isinstance(launch.run, Pending) else device._job_for_launch(launch, is_captured)
    if hook is None:
        if job is None or is_urgent:
            return device._perform(launch)
        hooks.install(hook := Backlog())
    assert isinstance(hook, WaitingHook)
    hook.expect(job)
    if job is not None and isinstance(hook, Backlog):
        hook.append(device, launch)
    else:
        hook.take(device, launch)
    if is_urgent and isinstance(hook, Backlog):
        hook.drain()
    return None


@contextmanager
def at_once() -> Iterator[None]:
    """A block whose launches are not recorded and do not wait, though they follow those that share their arrays."""
    outer = this_thread.may_defer
    try:
        this_thread.may_defer = False
        with nullcontext() if has_backlog() else hooks.using_hook(None):
            yield
    finally:
        this_thread.may_defer = outer


def has_backlog() -> bool:
    return isinstance(hooks.current_hook(), Backlog)


def finish_launches() -> None:
    """Runs this thread's backlog, and ends it."""
    if isinstance(hook := hooks.current_hook(), Backlog):
        hook.give_way()


def finish_launches_unless_interrupted() -> None:
    """Ctrl-C is not to wait for the compiler. The launches then run when this thread next needs them."""
    if not isinstance(sys.exception(), KeyboardInterrupt):
        finish_launches()
    elif isinstance(hook := hooks.current_hook(), Backlog):
        hook.stop_workers()


def stop_deferring() -> None:
    """For the rest of this `call_deferring`."""
    this_thread.may_defer = False
    finish_launches()


class Pending:
    """Stands for an executable while a job compiles it."""

    def __init__(self, job: Job, executable: Callable[[], Executable]) -> None:
        self.job, self.executable = job, executable

    def __call__(self, block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
        self.executable()(block, grid, storages)


def resolved(step: Step) -> Step:
    is_pending = isinstance(step, Launch) and isinstance(step.run, Pending)
    return step._replace(run=step.run.executable()) if is_pending else step  # type: ignore[union-attr, call-arg]


class WaitingHook(hooks.LaunchHook):
    """Its steps need their kernels only later."""

    can_wait = True

    def __init__(self) -> None:
        self._compilations: Compilations | None = None

    def expect(self, job: Job | None) -> None:
        """The next step needs this job, if any. Each call also gives work to the workers that are idle."""
        if job is not None:
            if self._compilations is None:
                from kernelpy.backends.workers import Compilations  # most programs need none of its imports

                self._compilations = Compilations(worker_count())
            self._compilations.add(job)
        if self._compilations is not None:
            self._compilations.advance()

    def wait_for_kernels(self) -> None:
        if self._compilations is not None:
            self._compilations.wait()

    def stop_workers(self) -> None:
        if self._compilations is not None:
            self._compilations.pause()


class Backlog(WaitingHook):
    """The memory of an array that is dropped may still be needed by a step that waits. So it is *set aside* for later
    arrays of the backlog, and returns to the device once the steps have run.
    """

    def __init__(self) -> None:
        super().__init__()
        self._steps: deque[tuple[Device, Step]] = deque()
        self._used: set[Storage] = set()  # by those
        self._is_draining = False
        self._leased: dict[weakref.ref[Storage], tuple[Device, Storage]] = {}
        self._dropped: list[weakref.ref[Storage]] = []  # any thread may add to it at any moment
        self._set_aside: defaultdict[tuple[Device, int], list[Storage]] = defaultdict(list)

    def take(self, device: Device, step: Step) -> None:
        if this_thread.may_defer and self._steps:
            return self.append(device, step)
        if not self._used.isdisjoint(map(self._detached, step.storages)):
            self.drain()
        return device._perform(step)

    def append(self, device: Device, step: Step) -> None:
        self._used.update(storages := tuple(map(self._detached, step.storages)))
        self._steps.append((device, step.using(storages)))

    def _detached(self, storage: Storage) -> Storage:
        """A step holds the block, so that the array can still be dropped."""
        return self._leased.get(weakref.ref(storage), (None, storage))[1]

    def met_host_work(self, what: str, way_out: str) -> None:
        self.give_way()

    def met_upload(self) -> None:
        if this_thread.may_defer:  # or else it is to memory that no step has
            self.drain()

    def give_way(self) -> None:
        if self._is_draining:
            return
        try:
            self.drain()
        finally:
            self.stop_workers()
            if not self._steps:  # after Ctrl-C they are kept, for whatever needs them next
                hooks.remove(self)

    def drain(self) -> None:
        if self._is_draining:  # this is a signal handler, whose launches go ahead as another thread's would
            return
        could_defer = this_thread.may_defer
        try:
            self._is_draining, this_thread.may_defer = True, False
            self.wait_for_kernels()
            while self._steps:
                device, step = self._steps[0]
                if isinstance(step := resolved(step), Launch):
                    device._prepare(step)
                uninterrupted(self._run_first, device, step)
        except Exception:
            self._abandon()
            raise
        finally:
            self._is_draining, this_thread.may_defer = False, could_defer
        self._release()

    def _run_first(self, device: Device, step: Step) -> None:
        try:
            device._perform(step)
            self._steps.popleft()
        except BaseException:  # it may have half run
            self._abandon()
            raise

    def _abandon(self) -> None:
        written = {storage for _, step in self._steps for storage in step.written_storages}
        self._steps.clear()
        leases = {lease: True for user, (_, block) in self._leased.items() if block in written and (lease := user())}
        self._release()
        for hear in when_abandoned if written else ():
            hear(dict.fromkeys(written, False) | leases)

    def allocate(self, device: Device, nbytes: int) -> Storage:
        self._collect()
        if not (this_thread.may_defer and nbytes):
            return device._allocate(nbytes)
        if alike := self._set_aside[device, nbytes]:
            block = alike.pop()
            device._usage.set_aside(-nbytes)
        else:
            block = self._new_block(device, nbytes)
        lease = Part(block, nbytes)
        self._leased[weakref.ref(lease, self._dropped.append)] = device, block
        return lease

    def _new_block(self, device: Device, nbytes: int) -> Storage:
        if device._usage.aside <= device.peak_memory + _SPARE_BYTES:
            with suppress(MemoryError):
                return device._allocate(nbytes)
        self.drain()
        return device._allocate(nbytes)

    def _collect(self) -> None:
        while self._dropped:
            device, block = self._leased.pop(self._dropped.pop())
            if block in self._used:
                self._set_aside[device, block.nbytes].append(block)
                device._usage.set_aside(block.nbytes)

    def _release(self) -> None:
        self._used = set()
        self._collect()
        while self._set_aside:
            (device, nbytes), blocks = self._set_aside.popitem()
            device._usage.aside -= nbytes * len(blocks)
