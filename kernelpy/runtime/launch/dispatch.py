"""Finds the launcher for a call, and makes new launchers."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from kernelpy import limits
from kernelpy.backends.compiling import compiler_lock
from kernelpy.backends.hooks import current_hook
from kernelpy.bounded import insert_bounded
from kernelpy.errors import DeviceError
from kernelpy.lang.vectors import Compound
from kernelpy.runtime import dynamo
from kernelpy.runtime.arrays.array import Array, unwrapped
from kernelpy.runtime.arrays.foreign import producer_of
from kernelpy.runtime.launch.binding import binder
from kernelpy.runtime.launch.layouts import layouts
from kernelpy.runtime.launch.plan import LaunchPlan
from kernelpy.runtime.launch.planner import CompletedLaunch, plan_launch, view_or_none
from kernelpy.runtime.launch.python_launcher import python_launcher
from kernelpy.runtime.launch.taping import deferrer_of
from kernelpy.runtime.parameters import Const, Parameter, Parameters, split
from kernelpy.runtime.structures import kind_of, parts_of, values_in
from kernelpy.signals import signals_held

COMPILE_AFTER = 500  # launches; compiling takes some milliseconds, a tenth of what the kernel took
_PREFER_AFTER = 16  # searches; where calls of two kinds take turns, preferring the last would always be wrong
_PLAIN = frozenset({int, float, np.ndarray})
_MAX_KEYS = 512
_MAX_LAUNCHERS = 8  # under one key


class Launcher:
    """A plan's Python launcher, and once that has been used often, its native one."""

    def __init__(self, plan: LaunchPlan, when_hot: Callable[[Launcher], None]) -> None:
        self.plan, self._when_hot = plan, when_hot
        self._python = python_launcher(plan)
        self.native: Callable[..., bool] | None = None
        self.python_launches = self.times_found = 0

    def attempt(self, *call: Any) -> bool:
        """Launches a bound call if it passes the guards."""
        if self.native and self.native(*call):
            return True
        if len(call) != self.plan.inputs or not self._python(*call):
            return False
        self.python_launches += 1
        if self.python_launches == COMPILE_AFTER:
            self._when_hot(self)
        return True


class _NoLauncher:
    native = None

    def attempt(self, *call: Any) -> bool:
        return False


NO_LAUNCHER = _NoLauncher()


class Dispatcher:
    """The launchers of one kernel.

    A call first tries one launcher, which has been busy lately. Then it tries the few under its *dispatch key*, which
    has the type or the layout of each argument, and the hash of each constant. Then it takes the general path.
    """

    def __init__(self, name: str, signature: inspect.Signature, general: Callable[..., CompletedLaunch | None]) -> None:
        self._signature, self._general = signature, general
        self._launchers: dict[Hashable, dict[Hashable, Launcher]] = {}  # by dispatch key, and by `CompletedLaunch.key`
        self._key: Callable[..., Hashable] | None = None
        self._preferred: list[Callable[..., bool]] = []  # one at most; machine code holds the list and sees changes
        self.bind: Callable[..., None] = binder(name, signature, self._search, self._preferred)
        self.with_grid: Callable[[Any], Callable[..., None]] = partial(partial, self.bind)

    def launch(self, *call: Any) -> None:
        """For a call that is bound already."""
        if not (self._preferred and self._preferred[0](*call)):
            self._search(*call)

    def _search(self, *call: Any) -> None:
        self.find(*call)

    def find(self, *call: Any) -> Launcher | _NoLauncher:
        """Launches a bound call, and gives the launcher that took it."""
        for launcher in self._launchers.get(self._key(*call), {}).values() if self._key else ():
            if launcher.attempt(*call):
                launcher.times_found += 1
                if launcher.times_found % _PREFER_AFTER == 0:
                    self._prefer(launcher)
                return launcher
        self._launch_and_plan(call)
        if hook := current_hook():
            hook.launched(self, call)
        return NO_LAUNCHER

    @dynamo.untraced
    def _launch_and_plan(self, call: tuple[Any, ...]) -> None:
        if (example := self._general(*call)) is None:
            return
        self._key = self._key or _key_function(example.parameters)
        key, own_key = self._key(*call), example.key()
        if own_key not in self._launchers.get(key, ()) and (plan := plan_launch(example)):
            launcher = Launcher(plan, self._start_compiling)
            with compiler_lock:  # other threads may be reading the old dictionary
                newest_first = [(own_key, launcher), *self._launchers.get(key, {}).items()]
                insert_bounded(self._launchers, key, dict(newest_first[:_MAX_LAUNCHERS]), _MAX_KEYS)
            if not self._preferred:
                self._prefer(launcher)

    def _prefer(self, launcher: Launcher) -> None:
        self._preferred[:] = [launcher.native or launcher.attempt]

    @dynamo.untraced
    def _start_compiling(self, launcher: Launcher) -> None:
        """A program that has not used the CPU has yet to load LLVM, which its launches are not to wait for.

        Python waits for the thread at exit, and a fork waits for its lock.
        """
        if launcher.plan.device.family == "cpu":
            self._compile(launcher)
        elif threading.main_thread().is_alive():
            with suppress(RuntimeError):  # the system has no thread to spare
                threading.Thread(target=self._compile, args=(launcher,), name="kernelpy launcher", daemon=False).start()

    def _compile(self, launcher: Launcher) -> None:
        # A program that never asked for the CPU is not to fail for want of LLVM.
        with signals_held(), compiler_lock, suppress(ImportError, OSError, DeviceError):
            if not (found := layouts()):
                return
            from kernelpy.runtime.launch.native_launcher import Emitter, native_binding

            launcher.native = Emitter(found).compile(launcher.plan)
            self._prefer(launcher)
            counts = _positional_counts(self._signature)
            # `torch.compile` warns of a builtin that it does not know, so PyTorch's tensors keep Python's binding.
            if counts and isinstance(self.with_grid, partial) and not launcher.plan.has_foreign_arrays:
                self.with_grid = native_binding(counts, self._preferred, self._search, self.bind)


def _positional_counts(signature: inspect.Signature) -> range:
    """How many objects, with the grid, a call may have if they are all positional and none is left to its default."""
    named, rest_at = split(signature)
    if any(parameter.kind is parameter.KEYWORD_ONLY for parameter in named):
        return range(0)
    return range(1 + len(named), 2 + (len(named) if rest_at is None else limits.PARAMETERS.most))


def _key_function(parameters: Parameters) -> Callable[..., Hashable]:
    """A function from a bound call to its dispatch key. It is generated, since a loop would double its time."""
    names, parts, of_value = [], [], "{0}._descriptor.dispatch_key if type({0}) is Array else kind({0})"
    for position, parameter in enumerate(parameters.declared):
        part = "hashed({0})" if parameter.annotation is Const else of_value
        is_rest, name = parameter is parameters.rest, f"a{position}"
        names.append(f"*{name}, " if is_rest else f"{name}, ")
        parts.append(f"*[{part.format('each')} for each in {name}], " if is_rest else f"{part.format(name)}, ")
    scope: dict[str, Any] = {"Array": Array, "kind": _kind, "hashed": _hashed}
    exec(f"def key(*call): _, {''.join(names)}_, _ = call; return ({''.join(parts)})", scope)
    return scope["key"]  # type: ignore[no-any-return]


def _kind(argument: Any) -> Hashable:
    kind: Any = None if type(argument) in _PLAIN else kind_of(argument)
    if kind and not isinstance(argument, Compound | np.ndarray | np.void):
        values = values_in(argument, kind)
        return kind, *map(_field_key, parts_of("", kind, len(values)), values)
    if deferrer_of(argument):
        return None
    producer = producer_of(type(argument))
    array = view_or_none(producer, argument) if producer else unwrapped(argument)
    return array._descriptor.dispatch_key if isinstance(array, Array) else type(argument)


def _field_key(field: Parameter, value: object) -> Hashable:
    return _hashed(value) if field.annotation is Const else _kind(value)


def _hashed(constant: object) -> int:
    try:
        return hash(constant)
    except Exception:  # a constant may be anything
        return 0
