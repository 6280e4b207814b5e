"""`T.jit`: records a step once for each signature, and replays it."""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, Generic, TypeVar, overload

import numpy as np

import kernelpy as kp
from tensor import _ops as ops
from tensor._core.modes import DeviceLike, chosen_device, modes
from tensor._core.tensor import Tensor, require_tensors
from tensor._transforms import trees
from tensor._transforms.reach import reachable_device
from tensor._transforms.replays import Replay, is_copied

R = TypeVar("R")

_MAX_SIGNATURES = 32  # each recording holds the memory of a step
_MAX_VARIANTS = 3  # of one signature, as for a model in training and in evaluation
_RECORDINGS_BEFORE_WARNING = 5


class Jitted(Generic[R]):
    """A function under `T.jit`. `recordings` counts the calls that ran its Python."""

    def __init__(self, f: Callable[..., R], device: DeviceLike | None) -> None:
        functools.update_wrapper(self, f, updated=())
        self.recordings = 0
        self._f = f
        self._device = None if device is None else kp.device(device)
        self._replays: dict[Hashable, list[Replay]] = {}
        self._misses = 0  # in a row
        self._lock = threading.RLock()  # calls share the memory of a recording

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy records afresh, since replays use the original's memory. A decorated function goes by its name."""
        name = getattr(self, "__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_named else (Jitted, (self._f, self._device))

    def __call__(self, *args: Any, **keywords: Any) -> R:
        if modes.recording is not None:
            return self._f(*args, **keywords)
        arguments: list[Any] = []
        structure = trees.flatten((args, keywords), arguments)
        device = self._device_of(arguments)
        arguments = [ops.asarray(x, device=device) if isinstance(x, np.ndarray) else x for x in arguments]
        signature = structure, device, modes.tracks_gradients, modes.fuses, *map(signature_of, arguments)
        with self._lock:
            return self._run(signature, structure, arguments, device)  # type: ignore[no-any-return]

    def _run(self, signature: Hashable, structure: Hashable, arguments: list[Any], device: kp.Device) -> Any:
        variants, mismatch = self._replays.get(signature, []), "its arguments changed in shape, dtype or Python value"
        for replay in reversed(variants):
            if (found := replay.mismatch()) is None:
                self._misses = 0
                return replay.run(arguments)
            mismatch = found
        replay = Replay(self._f, structure, arguments, device)
        result = replay.finish(arguments)
        if not replay.can_recur():
            mismatch = replay.mismatch() or mismatch
        self._remember(signature, [each for each in (replay, *variants) if each.can_recur()], mismatch)
        return result

    def _device_of(self, arguments: list[Any]) -> kp.Device:
        if tensors := [x for x in arguments if isinstance(x, Tensor)]:
            home = require_tensors("a function under T.jit", *tensors)
            if self._device not in (None, home):
                raise ValueError(f"T.jit was given the device {self._device}, but an argument is on {home}")
            return home
        return self._device or reachable_device(self._f, arguments) or chosen_device(None)

    def _remember(self, signature: Hashable, variants: list[Replay], mismatch: str) -> None:
        self._replays.pop(signature, None)
        self._replays[signature] = variants[:_MAX_VARIANTS]
        if len(self._replays) > _MAX_SIGNATURES:
            del self._replays[next(iter(self._replays))]
        self.recordings += 1
        self._misses += 1
        if self._misses == _RECORDINGS_BEFORE_WARNING:
            warnings.warn(
                f"T.jit has recorded {getattr(self, '__name__', self._f)} {self._misses} times in a row, because "
                f"{mismatch}. Pass what changes as a tensor, and update state in place.",
                RuntimeWarning,
                stacklevel=4,
            )


@overload
def jit(f: Callable[..., R], /, *, device: DeviceLike | None = ...) -> Jitted[R]: ...
@overload
def jit(*, device: DeviceLike | None = ...) -> Callable[[Callable[..., R]], Jitted[R]]: ...
def jit(f: Callable[..., Any] | None = None, /, *, device: DeviceLike | None = None) -> Any:
    """Records the launches of `f`, backward pass and optimiser included, and replays them on later calls.

    It runs where its tensor arguments are; or else on `device`; or else where the tensors that it names are.
    """
    if f is None:
        return functools.partial(jit, device=device)
    if not callable(f):
        raise TypeError(f"T.jit takes a function, not {type(f).__name__}")
    return Jitted(f, device)


def signature_of(argument: Any) -> Hashable:
    if is_copied(argument):
        return argument.shape, argument.dtype
    if isinstance(argument, Tensor) and not argument.is_leaf:
        raise ValueError("no gradient flows out of T.jit, so an argument that requires one must be a leaf; detach it")
    if isinstance(argument, int | float | str | np.generic):
        return type(argument).__name__, repr(argument)  # 0.0 equals -0.0, and NaN equals nothing
    return id(argument)
