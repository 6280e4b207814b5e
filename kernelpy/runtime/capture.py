"""`kp.capture`: records launches once, to run them many times for less."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kernelpy.backends import hooks
from kernelpy.backends.arena import Arena, GraphPool, allocation
from kernelpy.backends.backlog import WaitingHook, resolved
from kernelpy.backends.device import Device, Launch, Replay, Step, Storage
from kernelpy.backends.hooks import CaptureError, refuse_in_capture, using_hook
from kernelpy.runtime import devices

before_replay: list[Callable[[], None]] = []  # for a library that defers work on arrays which a graph may read


class Graph:
    """The launches of a `kp.capture` block. It keeps their arrays and kernels alive."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.launches = 0  # in each replay
        self._steps: list[Step] = []
        self._replay: Replay = _unfinished
        self._recorder: _Recorder | None = None  # while the capture is open
        self._when_closed: list[Callable[[], None]] = []
        self._temporaries: set[Storage] | None = None  # what it allocated, once a capture for export has finished

    def replay(self) -> None:
        """Runs the launches on what their arrays hold now. On a GPU it returns before they have run."""
        for prepare in before_replay:
            prepare()
        if hooks.active and (hook := hooks.current_hook()) and self._replay not in (_unfinished, _for_export):
            refuse_in_capture("the replay of a graph", "make its launches again instead")
            for step in self._steps:
                hook.take(self.device, step)
        else:
            self._replay()
            self.device._launches.value += self.launches

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside the capture, a block whose work happens at once and is not recorded, on ordinary memory."""
        recorder = self._recorder
        if recorder is None or recorder.thread != threading.get_ident():
            raise CaptureError("a graph can be paused only inside its capture, by the thread that captures")
        if hooks.current_hook() is not recorder:
            refuse_in_capture("a pause of another graph", "pause the innermost one")
        with using_hook(recorder.outer):
            yield

    def __repr__(self) -> str:
        return f"<graph of {self.launches} launches on {self.device}>"

    def _finish(self, recorder: _Recorder) -> None:
        steps = list(map(resolved, recorder.steps))
        if recorder.target:
            self._replay, self._temporaries = _for_export, recorder.temporaries
        else:
            self._replay = self.device._link(steps) if steps else lambda: None
        self._steps, self.launches = steps, sum(isinstance(step, Launch) for step in steps)


def _unfinished() -> None:
    raise CaptureError("this graph cannot be replayed, because its capture is still open or ended with an error")


def _for_export() -> None:
    raise CaptureError("this graph was captured for export, so only a browser can run it; pass it to kp.export")


class _Recorder(WaitingHook):
    def __init__(self, graph: Graph, pool: GraphPool | None, target: Device | None) -> None:
        super().__init__()
        self.graph, self._pool = graph, pool
        self._device: Device | None = None
        self.arena: Arena | None = None
        self.target = target
        self.temporaries: set[Storage] = set()
        self.steps: list[Step] = []
        self.thread, self.outer = threading.get_ident(), hooks.current_hook()

    def is_on(self, device: Device) -> bool:
        """The first device that it is asked about is its own."""
        if self._device is None:
            self._device = self.graph.device = device
            can_split = device._has_pointers and not self.target
            self.arena = Arena(device, self._pool, can_split=can_split) if self._pool else None
        return device is self._device

    def take(self, device: Device, step: Step) -> None:
        if not self.is_on(device):
            raise CaptureError(f"a capture on {self._device} cannot record {step.name} on {device}; use one device")
        self.steps.append(self.arena.detached(step) if self.arena else step)

    def met_host_work(self, what: str, way_out: str) -> None:
        raise CaptureError(f"a capture cannot record {what}; {way_out}")

    def allocate(self, device: Device, nbytes: int) -> Storage:
        arena = self.arena if nbytes and self.is_on(device) else None  # an empty array may only be checking a dtype
        storage = arena.allocate(nbytes) if arena else device._allocate(nbytes)
        if self.target:
            self.temporaries.add(allocation(storage))
        return storage


def current_graph() -> Graph | None:
    """The graph that this thread is capturing, unless it is paused."""
    hook = hooks.current_hook()
    return hook.graph if isinstance(hook, _Recorder) else None


@contextmanager
def capture(
    device: str | Device | None = "cpu", *, reuse_memory: bool | GraphPool = False, for_export: bool = False
) -> Iterator[Graph]:
    """Records this thread's launches on device arrays, and its `kp.zeros`, without running them.

    With `reuse_memory`, arrays that are made in the capture take the memory of those made and dropped before them;
    and if it is a `GraphPool`, that of the pool's other graphs. A `device` of None is the first that the block uses.
    With `for_export`, kernels are compiled for a browser, and the graph is for `kp.export` alone.
    """
    refuse_in_capture("another capture", "end the first before starting the second")
    graph = Graph(devices.device("reference" if device is None else device))  # until one is used
    pool = reuse_memory if isinstance(reuse_memory, GraphPool) else GraphPool() if reuse_memory else None
    target = devices.browser() if for_export else None
    graph._recorder = recorder = _Recorder(graph, pool, target)
    if device is not None:
        recorder.is_on(graph.device)
    try:
        with using_hook(recorder):
            yield graph
        recorder.wait_for_kernels()
    finally:
        recorder.stop_workers()
        graph._recorder = None
        if recorder.arena:
            recorder.arena.close()
        while graph._when_closed:
            graph._when_closed.pop()()
    graph._finish(recorder)
