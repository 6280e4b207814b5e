"""The state of random numbers: a stream for each device, and for each forked process."""

from __future__ import annotations

import hashlib
import operator
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

import kernelpy as kp
from tensor import _ops as ops
from tensor._core.modes import modes, refuse_under_jit, unrecorded
from tensor._core.tensor import Tensor

Key = np.ndarray[Any, Any]  # two u32

_SEED, _STREAM = "seed", "stream."  # the names in a saved state


class _Forks:
    """Tells forked processes apart, in a way that repeats from run to run."""

    count = 0
    lineage: tuple[int, ...] = ()  # which child this process is, which its parent was, and so on

    @classmethod
    def before(cls) -> None:
        cls.count += 1

    @classmethod
    def after_in_child(cls) -> None:
        cls.lineage += (cls.count,)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_Forks.before, after_in_child=_Forks.after_in_child)


class Generator:
    """A source of random numbers. Without a seed, the system gives one.

    The device that draws first gets the seed's own numbers. Each other device, and each forked process, gets an
    independent stream.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._states: dict[kp.Device, Tensor] = {}  # recorded steps use these, so they are only ever written in place
        self._restart(_hashed(int.from_bytes(os.urandom(8)) if seed is None else seed), {})

    def seed(self, seed: int) -> Generator:
        """Starts again on every device, in steps that `T.jit` has recorded too."""
        refuse_under_jit("seeding", "seed before the step")
        self._restart(_hashed(seed), {})
        return self

    def get_state(self) -> dict[str, Tensor]:
        """A copy of the state, as tensors on the CPU. `T.save` takes it as it is."""
        refuse_under_jit("get_state", "call it between steps")
        self._follow_fork()
        keys = self._starts | {device.name: self._states[device].numpy() for device in self._started}
        named = {_SEED: self._key} | {_STREAM + name: key for name, key in keys.items()}
        return {name: ops.asarray(key, device="cpu") for name, key in named.items()}

    def set_state(self, state: Mapping[str, Tensor]) -> Generator:
        """Takes what `get_state` gave. Each device then draws what it would have drawn next."""
        refuse_under_jit("set_state", "call it between steps")
        if not isinstance(state, Mapping) or _SEED not in state:
            raise ValueError(f"set_state takes the dict that get_state gives, which has a {_SEED!r}")
        for name, x in state.items():
            if name != _SEED and not str(name).startswith(_STREAM):
                raise ValueError(f"{name!r} is not part of a generator's state")
            if not isinstance(x, Tensor) or (x.shape, x.dtype) != ((2,), kp.u32):
                raise ValueError(f"{name!r} of a generator's state must be a tensor of two u32")
        keys = {name.removeprefix(_STREAM): x.numpy() for name, x in state.items() if name != _SEED}
        self._restart(state[_SEED].numpy(), keys)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.get_state(),)

    def _restart(self, key: Key, starts: dict[str, Key]) -> None:
        self._key = key
        self._starts = starts  # of the streams that devices have, by name
        self._started: set[kp.Device] = set()  # those whose state has been set to that start
        self._lineage = _Forks.lineage

    def _follow_fork(self) -> None:
        if self._lineage is not _Forks.lineage:
            self._restart(_hashed(*self._key, 0, *_Forks.lineage), {})

    def _state(self, device: kp.Device) -> Tensor:
        if (recording := modes.recording) is not None:
            recording.preparations[self, device] = partial(self._state, device)
        self._follow_fork()
        if device not in self._started:
            number = len(self._starts)
            start = self._starts.setdefault(device.name, _hashed(*self._key, number) if number else self._key)
            with unrecorded():
                state = ops.asarray(start, device=device)
                if self._states.setdefault(device, state) is not state:
                    self._states[device][...] = state
            self._started.add(device)
        return self._states[device]


def _hashed(*numbers: int) -> Key:
    """So that neighbouring seeds start far apart."""
    return np.frombuffer(hashlib.sha256(b" ".join(b"%d" % operator.index(n) for n in numbers)).digest(), "<u4", 2)


def _restored(state: Mapping[str, Tensor]) -> Generator:
    return Generator(0).set_state(state)
