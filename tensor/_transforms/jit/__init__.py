"""`T.jit`: replays the launches of a step.

A plain step (`steps.py`) runs its Python at every call. Its ops are noted in a `log.py`, and compared with the
`entries.py` of earlier calls, which its `tree.py` keeps. They give `promises.py`, until `sequences.py` replays them.
A `frozen.py` step runs its Python once, in a capture that `replays.py` holds.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, Generic, TypeVar, overload

import kernelpy as kp
from tensor._core.modes import DeviceLike, modes
from tensor._ops.autocasting import with_own_casts
from tensor._transforms.jit.arguments import Arguments
from tensor._transforms.jit.frozen import FrozenStep
from tensor._transforms.jit.steps import Step

R = TypeVar("R")


class Jitted(Generic[R]):
    """A function under `T.jit`."""

    def __init__(self, f: Callable[..., R], device: DeviceLike | None, frozen: bool = False) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f = f
        self._device = None if device is None else kp.device(device)
        self._step = (FrozenStep if frozen else Step)(with_own_casts(f))

    @property
    def recordings(self) -> int:
        """How many calls have met new ops, or for a frozen step, have run its Python."""
        return self._step.recordings

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy records afresh. A decorated function goes by its name."""
        name = getattr(self, "__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_named else (Jitted, (self._f, self._device, isinstance(self._step, FrozenStep)))

    def __call__(self, *args: Any, **keywords: Any) -> R:
        if modes.recording is not None:
            return self._f(*args, **keywords)
        arguments = Arguments(args, keywords, self._device, self._step.usual_device)
        try:
            return self._step.call(arguments)  # type: ignore[no-any-return]
        finally:
            arguments.write_back()


@overload
def jit(f: Callable[..., R], /, *, device: DeviceLike | None = ..., frozen: bool = ...) -> Jitted[R]: ...
@overload
def jit(*, device: DeviceLike | None = ..., frozen: bool = ...) -> Callable[[Callable[..., R]], Jitted[R]]: ...
def jit(f: Callable[..., Any] | None = None, /, *, device: DeviceLike | None = None, frozen: bool = False) -> Any:
    """`f`, with its results and its side effects, for less of the host's time when its ops repeat from call to call.

    With `frozen`, its Python runs only once for each signature, so a replay sees no change to Python's state. NumPy
    arguments become tensors, on the device of the tensor arguments or else on `device`.
    """
    if f is None:
        return functools.partial(jit, device=device, frozen=frozen)
    if not callable(f):
        raise TypeError(f"T.jit takes a function, not {type(f).__name__}")
    return Jitted(f, device, frozen)
