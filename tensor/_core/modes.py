"""The settings of one thread, and the blocks that change them."""

from __future__ import annotations

import ctypes
import functools
import inspect
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

import kernelpy as kp
from kernelpy.interop.launches import backlog, open_hooks
from tensor._core.recording import Recording

DeviceLike = str | kp.Device

DEFAULT_DEVICE = "cpu"
_SET_BY_BLOCKS: tuple[str, ...] = "tracks_gradients", "is_backward", "fuses", "device", "autocast"
_SET_BY_BLOCKS += "recording", "step", "log", "effects", "watched"
# `next(iterator)`, with three more arguments that it ignores.
_advance = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 5)(("PyIter_Next", ctypes.pythonapi))


class _Modes(threading.local):
    def __init__(self) -> None:
        self.tracks_gradients = True
        self.is_backward = False
        self.fuses = os.environ.get("KERNELPY_FUSION") != "0"
        self.device: DeviceLike = DEFAULT_DEVICE
        self.autocast: Any = None  # the dtype of the block, and its casts
        self.recording: Recording | None = None  # of a frozen step
        self.step: Any = None  # the call under plain `T.jit`
        self.log: Any = None  # of that call; it is hidden while an op runs
        self.effects: Any = None  # of the op that the log is running for the first time
        self.clock = self.last_read = 0  # it advances with each fused launch, and each read by the host
        self.watched: list[weakref.ref[Any]] = []  # pending values that hold much more memory than they need
        self.outer_values: dict[str, list[object]] = {name: [] for name in _SET_BY_BLOCKS}
        self.restorers = {name: _restorer(self, name, stack) for name, stack in self.outer_values.items()}


def _restorer(owner: _Modes, name: str, stack: list[object]) -> Callable[..., None]:
    """An `__exit__` that pops a mode's value and sets it, with no Python code for Ctrl-C to interrupt."""
    restores = map(setattr, itertools.repeat(owner), itertools.repeat(name), map(list.pop, itertools.repeat(stack)))
    return functools.partial(_advance, restores)


modes = _Modes()


class _Exit:
    """Gives a `with` statement the restorer of this thread. `ExitStack` asks the class instead, for a function."""

    def __get__(self, setting: Setting | None, owner: type) -> Callable[..., None]:
        if setting is None:
            return lambda setting, *error: modes.restorers[setting._name](*error)
        return modes.restorers[setting._name]


class Setting:
    """A block, or a decorator, within which a mode has this value."""

    def __init__(self, name: str, value: object) -> None:
        self._name, self._value = name, value

    def __enter__(self) -> None:
        current, name, value = modes.__dict__, self._name, self._value
        modes.outer_values[name] += (current[name],)  # no calls, since Python raises Ctrl-C after one
        current[name] = value

    __exit__ = _Exit()

    def __call__(self, f: Callable[..., Any]) -> Any:
        def call(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
            with self:
                return function(*args, **keywords)

        def generate(*args: Any, **keywords: Any) -> Generator[Any, Any, Any]:
            """The mode holds while the generator runs, and not between its items."""
            generator = f(*args, **keywords)
            resume, given = generator.send, None
            while True:
                try:
                    item = call(resume, given)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, given = generator.send, (yield item)
                except BaseException as error:
                    resume, given = generator.throw, error

        if inspect.isgeneratorfunction(f):
            return functools.wraps(f)(generate)
        return functools.wraps(f)(lambda *args, **keywords: call(f, *args, **keywords))


without_autocast = Setting("autocast", None)


def no_grad() -> Any:
    """A block, or a decorator, within which results do not require gradients."""
    return Setting("tracks_gradients", False)


def enable_grad() -> Any:
    """Undoes `no_grad` within a block."""
    return Setting("tracks_gradients", True)


def is_grad_enabled() -> bool:
    """Whether ops are taped, as they are outside `no_grad`."""
    return modes.tracks_gradients


def fusion(enabled: bool) -> Any:
    """A block within which ops are fused, or else each is launched as it is called."""
    return Setting("fuses", bool(enabled))


def default_device(device: DeviceLike) -> Any:
    """A block within which new tensors and modules are made on this device, unless they name another."""
    return Setting("device", kp.device(device))


def chosen_device(device: DeviceLike | None) -> kp.Device:
    return kp.device(modes.device if device is None else device)


def unrecorded() -> Any:
    """A block that runs now and once, even under `T.jit`: for making state that later steps update in place."""
    # Ctrl-C can leave a generator's block open, so the usual case has none.
    return _outside_hooks() if open_hooks else Setting("log", None)


@contextmanager
def _outside_hooks() -> Iterator[None]:
    paused = backlog.at_once() if modes.recording is None else modes.recording.graph.paused()
    with paused, Setting("recording", None), Setting("log", None):
        yield


def refuse_if_frozen(action: str, way_out: str) -> None:
    if modes.recording is not None:
        raise kp.CaptureError(f"a frozen T.jit cannot record {action}, since a replay runs no Python; {way_out}")
