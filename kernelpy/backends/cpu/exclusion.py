"""Says when a launch's updates may be plain: if no other process can see their memory, and no other launch updates it.

A launch that comes later, from another Python thread, then waits for it. Launches with real atomics run side by side.
A signal handler's launch cannot wait for the one that it interrupts, so that one stores its updates before it polls.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence

import numpy as np

from kernelpy.analysis.effects import buffers, use_counts
from kernelpy.backends.cpu.kernel import CpuKernel
from kernelpy.backends.device import Storage
from kernelpy.ir import ops
from kernelpy.ir.nodes import Space
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import instructions

Launches = Sequence[tuple[CpuKernel, bytes]]  # each with its argument block


class _Running:
    def __init__(self, launches: Launches) -> None:
        self.launches = launches
        self.lock = threading.RLock()  # held while its updates may be plain

    def addresses(self) -> set[range]:
        return {span for kernel, block in self.launches for span in kernel.updated_addresses(block)}


_running: dict[_Running, None] = {}  # the oldest first
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)


class Updater:
    """The executable of a kernel that has atomics."""

    def __init__(self, atomic: CpuKernel) -> None:
        program, uses = atomic.program, use_counts(atomic.program.body)
        updated = buffers(program.body, Space.GLOBAL, Effect.ATOMIC)
        self._positions = [position for position, array in enumerate(program.arrays) if array in updated]
        # A kernel that sees an old value may be waiting for another launch, which must then not wait for it.
        atomics = (instr for instr in instructions(program.body) if instr.op.effect is Effect.ATOMIC)
        may_wait = any(i.buffer in updated and (i in uses or i.op is ops.ATOMIC_EXCHANGE) for i in atomics)
        self._atomic, self._plain = atomic, atomic if may_wait else atomic.with_plain_updates()

    def kernel_for(self, storages: Sequence[Storage]) -> CpuKernel:
        return self._plain if all(_is_private(storages[position]) for position in self._positions) else self._atomic

    def __call__(self, block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
        def run(is_plain: bool) -> None:
            (self._plain if is_plain else self._atomic).run(block, grid)

        run_updates([(self._atomic, block)], run, wants_plain=self.kernel_for(storages) is not self._atomic)


def _is_private(storage: Storage) -> bool:
    """Whether NumPy allocated it, as it does for our own arrays. Any other memory may be shared."""
    owner = storage.memory
    while isinstance(owner, np.ndarray) and not owner.flags.owndata:
        owner = owner.base
    return isinstance(owner, np.ndarray)


def run_updates(launches: Launches, run: Callable[[bool], None], *, wants_plain: bool) -> None:
    """`run` is told whether its updates may be plain."""
    own = _Running(launches)
    try:
        # It never waits while it holds the lock: a signal handler may be waiting for it, above the launch in its way.
        with own.lock:
            _running[own] = None
            older = _older_rivals(own) if len(_running) > 1 else ()
            if wants_plain and not older:
                return run(True)
        for rival in older:
            with rival.lock:
                pass
        run(False)
    finally:
        _running.pop(own, None)


def _older_rivals(own: _Running) -> list[_Running]:
    updated, everyone = own.addresses(), list(_running)
    return [
        older
        for older in everyone[: everyone.index(own)]
        if any(max(a.start, b.start) < min(a.stop, b.stop) for b in older.addresses() for a in updated)
    ]
