"""The `cpu` device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary, ref

from kernelpy.backends.compiling import Job
from kernelpy.backends.cpu import amx, commands, interrupts, jit
from kernelpy.backends.cpu.compiled import Compiled
from kernelpy.backends.cpu.exclusion import Updater, run_updates
from kernelpy.backends.cpu.explaining import explain
from kernelpy.backends.cpu.kernel import CpuKernel
from kernelpy.backends.cpu.machine import host
from kernelpy.backends.cpu.pool import Pool, thread_count
from kernelpy.backends.device import Executable, Launch, NativeCall, Replay, Step, Storage, Translation, Zeroing
from kernelpy.backends.explanation import Explanation
from kernelpy.backends.host import LIMITS, HostDevice


class CpuDevice(HostDevice):
    def __init__(self) -> None:
        self._machine, self._threads = host(), thread_count()
        adapter = f"{self._machine.model}, {self._machine.vector_bits}-bit vectors, {self._threads} threads"
        super().__init__("cpu", adapter, jit.VERSION, LIMITS, is_software=False)
        self.capabilities = replace(
            self.capabilities,
            cores=self._threads,
            vector_bits=self._machine.vector_bits,
            matrix_dtypes=frozenset(row.a for row in amx.instructions(self._machine)),
            hides_latency=False,
            on_chip_shared_memory=False,
            tiles_in_registers=False,
            fast_atomics=False,
            fast_exp_keeps_nan=True,
            host_memory=True,
        )
        self._pool = Pool(self._machine, self._threads)
        self._kernels: WeakKeyDictionary[Executable, CpuKernel] = WeakKeyDictionary()

    def _compile(self, translation: Translation) -> Executable:
        self._require_room(translation.unoptimised)
        kernel = CpuKernel(translation, self._machine, self._pool, self._threads)
        if kernel.has_atomics:
            updater = Updater(kernel)
            self._kernels[updater] = kernel
            return updater
        has_native_call = False

        def run(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
            nonlocal has_native_call
            kernel.run(block, grid)
            if not has_native_call and (small := kernel.small.compiled) and (known := this()):
                has_native_call, most = True, kernel.max_small_threads
                self._native_calls[known] = NativeCall(small.library["run_all"], ["block"], small.reports.fail, most)

        this = ref(run)
        self._kernels[run] = kernel
        return run

    def _kernel_for(self, launch: Launch) -> CpuKernel:
        run = launch.run
        return run.kernel_for(launch.storages) if isinstance(run, Updater) else self._kernels[run]

    def _job_for_launch(self, launch: Launch, is_captured: bool) -> Job | None:
        if launch.run not in self._kernels:
            return None
        kernel = self._kernels[launch.run] if is_captured else self._kernel_for(launch)
        return kernel.job(kernel.choice(launch.block, launch.grid, is_next=not is_captured))

    def _prepare(self, launch: Launch) -> None:
        if launch.run in self._kernels:
            kernel = self._kernel_for(launch)
            kernel.prepared(kernel.choice(launch.block, launch.grid, is_next=True), launch.block, launch.grid)

    def _explain(self, translation: Translation, launch: Launch) -> Explanation:
        return explain(self._kernel_for(launch), translation, launch.block, launch.grid)

    def _every_schedule(self, launch: Launch) -> Iterator[Callable[[bytes], None]]:
        return self._kernels[launch.run].every_way(launch.block, launch.grid)

    def _zero(self, storage: Storage) -> None:
        if storage.nbytes < commands.MIN_SHARED_ZEROS:
            super()._zero(storage)
        else:
            self._commands([Zeroing(storage)])()

    def _link(self, steps: Sequence[Step]) -> Replay:
        launches = [(self._kernels[step.run], step.block) for step in steps if isinstance(step, Launch)]
        updating, idle = [(kernel, block) for kernel, block in launches if kernel.has_atomics], [self._commands(steps)]
        if not updating:
            return idle[0]

        def replay(is_plain: bool) -> None:
            try:
                run = idle.pop()
            except IndexError:  # another thread is replaying the graph, and using its private copies
                run = self._commands(steps)
            try:
                run()
            finally:
                idle.append(run)

        return partial(run_updates, updating, replay, wants_plain=False)

    def _commands(self, steps: Sequence[Step]) -> Replay:
        listed: list[commands.Command] = []
        owners: list[Compiled | None] = []
        kept = []
        for step in steps:
            if isinstance(step, Launch):
                kernel = self._kernels[step.run]
                compiled, division = kernel.prepared(kernel.choice(step.block, step.grid), step.block, step.grid)
                some, needed = compiled.commands(step.block, division)
                kept.append(needed)
            else:
                compiled, some = None, [commands.zeroing(self._machine, step.storage.address, step.storage.nbytes)]
            listed += some
            owners += [compiled] * len(some)

        def error(position: int, status: int, kept: object = kept) -> BaseException:
            owner, launch = owners[position], listed[position].arguments
            return owner.reports.error(launch, status) if owner else interrupts.raised.pop(launch)  # only by a signal

        return commands.link(self._machine, self._pool, listed, error)


def open_device(index: int) -> CpuDevice:
    return CpuDevice()
