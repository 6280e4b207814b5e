"""What GPUs share: a launch returns before it runs, so its failed checks and prints are read later from a log."""

from __future__ import annotations

import atexit
import itertools
import operator
import os
import sys
import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernelpy.backends.device import Bytes, Device, Replay, Step
from kernelpy.backends.gpu import log
from kernelpy.backends.hooks import refuse_wait_in_capture
from kernelpy.backends.reports import Site
from kernelpy.errors import DeviceError

_KERNELS_BETWEEN_WAITS = 64


class ForkGuard:
    """A GPU driver does not survive `fork`: in the child it hangs or fails obscurely."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._owner = 0

    def check(self) -> None:
        """Call this before the driver is first used in a process, and again for each device."""
        self._owner = self._owner or os.getpid()
        if self._owner != os.getpid():
            raise DeviceError(
                f"{self._kind} was in use before this process forked, and cannot be used after. "
                'Start processes with multiprocessing.get_context("spawn").'
            )

    acquire = __enter__ = check  # in a child, it stands in for the lock of each device

    def __exit__(self, *exception: object) -> None:
        pass


class GpuDevice(Device):
    def __init__(
        self, name: str, adapter: str, driver: str, limits: Mapping[str, int], guard: ForkGuard, *, is_software: bool
    ) -> None:
        super().__init__(name, adapter, driver, limits, is_software=is_software)
        self._lock = threading.RLock()  # held for every use of the driver
        self._kernel_numbers = itertools.count(1)
        self._serial_numbers = itertools.chain.from_iterable(itertools.repeat(range(1, 2**32)))
        self._unreported: dict[int, tuple[str, Sequence[Site]]] = {}  # kernels that may have written to the log
        self._in_external_graphs: dict[
            int, tuple[str, Sequence[Site]]
        ] = {}  # those that another library's graph replays
        atexit.register(self._report_unread)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: self._disown(guard))

    def _disown(self, guard: Any) -> None:
        self._lock = guard
        atexit.unregister(self._report_unread)

    def _report_unread(self) -> None:
        """Python prints what this raises. After Ctrl-C it does not wait, since a kernel may be what was stuck."""
        if (self._unreported or self._in_external_graphs) and not isinstance(
            getattr(sys, "last_value", None), KeyboardInterrupt
        ):
            self.synchronize()

    def synchronize(self) -> None:
        refuse_wait_in_capture()
        with self._lock:
            self._finish()
            unreported = self._unreported | self._in_external_graphs
            self._unreported.clear()
            if unreported:
                log.drain(self._read_log, self._clear_log, unreported)

    def _link(self, steps: Sequence[Step]) -> Replay:
        """Records the steps by sending them as usual, while the backend holds them back."""
        reporters: dict[int, tuple[str, Sequence[Site]]] = {}

        def work() -> None:
            self._send(steps)
            reporters.update(self._unreported)
            if reporters:  # serial numbers repeat, so a kernel that failed would stop at once in the next replay
                self._zero_log_word(4 * log.LAYOUT["KP_FAULTED_LAUNCH"])

        with self._lock:
            earlier = self._unreported.copy()
            self._unreported.clear()
            try:
                submit = self._record(work)
            finally:
                self._unreported.update(earlier)

        def replay() -> None:
            with self._lock:
                self._unreported.update(reporters)
                submit()

        return replay

    def _register(self, name: str, sites: Sequence[Site]) -> tuple[int, tuple[str, Sequence[Site]]]:
        """The number that marks the kernel's records in the log, and its entry in `_unreported`."""
        number = next(self._kernel_numbers)
        if number % _KERNELS_BETWEEN_WAITS == 0:
            self._release_finished_kernels()
        return number, (name, sites)

    def _require_along_axes(self, what: str, needed: tuple[int, ...], most: tuple[int, ...]) -> None:
        if any(map(operator.gt, needed, most)):
            raise DeviceError(f"{what} is {needed} along x, y and z, but the limit on {self} is {most}")

    def _release_finished_kernels(self) -> None:
        """Frees what is kept for launches that may still be running, in a program that never waits for them."""
        with self._lock:
            self._finish()
            if log.is_empty(self._read_log):
                self._unreported.clear()

    @abstractmethod
    def _finish(self) -> None:
        """Waits for all launches so far."""

    @abstractmethod
    def _record(self, work: Callable[[], None]) -> Replay:
        """Calls `work` and runs nothing. The result submits all that it sent. Both are called under the lock."""

    @abstractmethod
    def _zero_log_word(self, offset: int) -> None:
        """Does not wait, so it can be recorded."""

    @abstractmethod
    def _read_log(self, start: int, stop: int) -> Bytes: ...

    @abstractmethod
    def _clear_log(self, nbytes: int) -> None: ...
