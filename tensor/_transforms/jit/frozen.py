"""A step under `T.jit(frozen=True)`, which is recorded once for each signature, and then replayed."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from kernelpy.interop.launches import backlog, uninterrupted
from tensor._core.modes import modes
from tensor._core.oplog import catch_up
from tensor._core.tensor import Tensor
from tensor._ops.autocasting import get_autocast_dtype
from tensor._transforms import trees
from tensor._transforms.jit.arguments import Arguments
from tensor._transforms.jit.replays import Replay, SharedMemory, is_copied

_MAX_SIGNATURES = 32
_MAX_VARIANTS = 3  # of one signature, as for gradients that are there or not
_RECORDINGS_BEFORE_WARNING = 5


class FrozenStep:
    usual_device = None

    def __init__(self, f: Callable[..., Any]) -> None:
        self._f = f
        self.recordings = 0
        self._replays: dict[Hashable, list[Replay]] = {}
        self._memory = SharedMemory()
        self._misses = 0  # in a row
        self._lock = threading.RLock()  # calls share memory

    def call(self, arguments: Arguments) -> Any:
        leaves: list[Any] = []
        structure = trees.flatten((arguments.args, arguments.keywords), leaves)
        settings = modes.tracks_gradients, modes.fuses, modes.device, get_autocast_dtype()
        signature = structure, *settings, *map(signature_of, leaves)
        catch_up()
        with self._lock:
            variants = self._replays.get(signature, [])
            mismatch = "its arguments changed in shape, dtype or Python value"
            for replay in reversed(variants):
                if (found := replay.mismatch()) is None:
                    self._misses = 0
                    return replay.run(leaves)
                mismatch = found
            replay, result = uninterrupted(self._record_and_run, structure, leaves, arguments)
            variants = self._replays.get(signature, [])
            if not replay.can_recur():
                mismatch = replay.mismatch() or mismatch
            self._remember(signature, [each for each in (replay, *variants) if each.can_recur()], mismatch)
            return result

    def _record_and_run(self, structure: Any, leaves: list[Any], arguments: Arguments) -> tuple[Replay, Any]:
        """Between the two, the tensors that the step has made hold nothing."""
        replay = backlog.call_deferring(Replay, self._f, structure, leaves, arguments.device, self._memory)
        if replay.keeps_tensors:  # which lie in the shared memory, where other replays would overwrite them
            self._replays, self._memory = {}, SharedMemory()
        return replay, replay.finish(leaves)

    def _remember(self, signature: Hashable, variants: list[Replay], mismatch: str) -> None:
        self._replays.pop(signature, None)
        self._replays[signature] = variants[:_MAX_VARIANTS]
        if len(self._replays) > _MAX_SIGNATURES:
            del self._replays[next(iter(self._replays))]
        self.recordings += 1
        self._misses += 1
        if self._misses == _RECORDINGS_BEFORE_WARNING:
            warnings.warn(
                f"the frozen step {getattr(self._f, '__name__', self._f)} has been recorded {self._misses} times in "
                f"a row, because {mismatch}. Pass what changes as a tensor and update state in place, or unfreeze it.",
                RuntimeWarning,
                stacklevel=4,
            )


def signature_of(argument: Any) -> Hashable:
    if is_copied(argument):
        like = argument._value.descriptor
        return like.shape, like.dtype.name, like.device.name, argument._value.memory.stands_for_numpy
    if isinstance(argument, Tensor) and not argument.is_leaf:
        raise ValueError(
            "no gradient flows out of a frozen step, so an argument that needs one must be a leaf; detach it"
        )
    if isinstance(argument, int | float | complex | str | np.generic):
        return type(argument).__name__, repr(argument)  # 0.0 equals -0.0, and NaN equals nothing
    return id(argument)
