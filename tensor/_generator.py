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
from tensor._core.modes import modes, refuse_if_frozen, unrecorded
from tensor._core.oplog import catch_up, turns
from tensor._core.tensor import Tensor

Key = np.ndarray[Any, Any]  # two u32

_SEED, _FORKS, _STREAM = "seed", "forks", "stream."  # the names in a saved state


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
        self._loaded: dict[kp.Device, Key] = {}  # the start to which each state was last set
        self._lineage = _Forks.lineage
        self._restart(_hashed(int.from_bytes(os.urandom(8)) if seed is None else seed), {})

    def seed(self, seed: int) -> Generator:
        """Starts again on every device, in steps that `T.jit` has recorded too."""
        refuse_if_frozen("seeding", "seed before the step")
        self._restart(_hashed(seed), {})
        return self

    def get_state(self) -> dict[str, Tensor]:
        """A copy of the state, as tensors on the CPU. `T.save` takes it as it is."""
        refuse_if_frozen("get_state", "call it between steps")
        self._follow_fork()
        keys = dict(self._starts)
        for device, start in self._loaded.items():
            current = self._states[device].numpy()
            if start is keys.get(device.name, self._key) and (current != start).any():
                keys[device.name] = current
        named = {_SEED: self._key, _FORKS: np.uint32(_Forks.count - self._forks_before)}
        named |= {_STREAM + name: key for name, key in keys.items()}
        return {name: ops.asarray(np.asarray(x), device="cpu") for name, x in named.items()}

    def set_state(self, state: Mapping[str, Tensor]) -> Generator:
        """Takes what `get_state` gave. Each device then draws what it would have drawn next."""
        refuse_if_frozen("set_state", "call it between steps")
        if not isinstance(state, Mapping) or not {_SEED, _FORKS} <= state.keys():
            raise ValueError(f"set_state takes the dict that get_state gives, which has {_SEED!r} and {_FORKS!r}")
        for name, x in state.items():
            if name not in (_SEED, _FORKS) and not str(name).startswith(_STREAM):
                raise ValueError(f"{name!r} is not part of a generator's state")
            shape = () if name == _FORKS else (2,)
            if not isinstance(x, Tensor) or (x.shape, x.dtype) != (shape, kp.u32):
                raise ValueError(f"{name!r} of a generator's state must be a tensor of u32 with shape {shape}")
        starts = {name.removeprefix(_STREAM): x.numpy() for name, x in state.items() if name.startswith(_STREAM)}
        self._restart(state[_SEED].numpy(), starts, state[_FORKS].item())
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.get_state(),)

    def _restart(self, key: Key, starts: dict[str, Key], forks: int = 0) -> None:
        self._follow_fork()
        self._key = key
        self._starts = starts  # of the streams that devices have, by name
        self._forks_before = _Forks.count - forks
        for device in self._loaded:  # now, since a graph from `kp.capture` runs no Python before it draws
            self._load(device, starts.get(device.name, key))

    def _follow_fork(self) -> None:
        if self._lineage is not _Forks.lineage:
            forks = (count - self._forks_before for count in _Forks.lineage[len(self._lineage) :])
            self._lineage, self._loaded = _Forks.lineage, {}
            self._restart(_hashed(*self._key, 0, *forks), {})

    def _state_on(self, device: kp.Device) -> Tensor:
        if (recording := modes.recording) is not None:
            recording.preparations[self, device] = partial(self._prepare, device)
        self._prepare(device)
        return self._states[device]

    def _prepare(self, device: kp.Device) -> None:
        """Gives the device a stream, unless it has one."""
        self._follow_fork()
        if device.name in self._starts and self._loaded.get(device) is self._starts[device.name]:
            return
        with turns.lock:
            if device.name not in self._starts:
                self._starts[device.name] = _hashed(*self._key, len(self._starts)) if self._starts else self._key
            if self._loaded.get(device) is not (start := self._starts[device.name]):
                self._load(device, start)

    def _load(self, device: kp.Device, start: Key) -> None:
        if device in self._states:
            catch_up()
        with unrecorded():
            state = ops.asarray(start, device=device)
            if self._states.setdefault(device, state) is not state:
                self._states[device][...] = state
        self._loaded[device] = start


def _hashed(*numbers: int) -> Key:
    """So that neighbouring seeds start far apart."""
    return np.frombuffer(hashlib.sha256(b" ".join(b"%d" % operator.index(n) for n in numbers)).digest(), "<u4", 2)


def _restored(state: Mapping[str, Tensor]) -> Generator:
    return Generator(0).set_state(state)
