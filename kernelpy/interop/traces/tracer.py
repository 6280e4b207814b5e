"""Writes down the allocations and launches of a call, as lines of Python.

For `lib.map(operator.add, a0, a1, dtype=f32)` on two matrices, they come to:

    s0 = allocate(96)
    launch((24,), Array(flat, s0, s0.address), Array(flat, a0._storage, a0._address), Array(flat, a1._storage, ...))
    return Array(matrix, s0, s0.address)

Each launch still passes its kernel's guards, so operands may overlap in any way that a plain launch allows.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kernelpy.backends import hooks
from kernelpy.backends.arena import Part, aligned
from kernelpy.backends.device import Device, Step, Storage, Zeroing
from kernelpy.runtime.arrays.array import Array, unwrapped
from kernelpy.runtime.launch.dispatch import NO_LAUNCHER, Dispatcher

Operands = list[Any]  # `kp.Array`s and numbers


class Line(NamedTuple):
    text: str
    variables: frozenset[str]  # the operands, `a0` and so on, and the storages, `s0` and so on
    device: Device | None = None
    allocates: int | None = None  # so many bytes, for its one variable


class Tracer(hooks.LaunchHook):
    """The function gets stand-ins for its operands, by which each view shows which one it is of."""

    def __init__(self, operands: Operands, *, runs: bool) -> None:
        self._runs = runs
        self._unused_address = 1 << 62  # for arrays that need no memory, since nothing is launched
        # NumPy has only one of each bool, so no stand-in could tell two apart.
        self.is_complete = not any(isinstance(x, np.bool_) for x in operands)
        self.stand_ins = list(map(_stand_in, operands))
        self.lines: list[Line] = []
        self.constants: dict[str, Any] = {}
        self._operands = {id(x): f"a{number}" for number, x in enumerate(self.stand_ins)}
        self._inputs = {x._storage: x for x in self.stand_ins if isinstance(x, Array)}
        # A `WeakKeyDictionary` would run Python as each key died, and Ctrl-C is swallowed there.
        self._allocations: dict[weakref.ref[Storage], str] = {}
        self._variables: set[str] = set()  # of the line that is being written
        self._launched_on: list[Device] = []

    def allocate(self, device: Device, nbytes: int) -> Storage:
        if self._runs:
            storage = device._allocate(nbytes)
        else:
            storage = Storage(None, self._unused_address, nbytes)
            self._unused_address += aligned(nbytes + 1)
        self._allocations[weakref.ref(storage)] = name = f"s{len(self.lines)}"
        self.lines.append(
            Line(f"{name} = {self.constant(device._allocate)}({nbytes})", frozenset([name]), device, nbytes)
        )
        return storage

    def take(self, device: Device, step: Step) -> None:
        if self._runs:
            device._perform(step)
        if isinstance(step, Zeroing):
            name = self._allocations[weakref.ref(step.storage)]
            self.lines.append(Line(f"zero({self.constant(device)}, {name})", frozenset([name]), device))
        else:
            self._launched_on.append(device)

    def launched(self, dispatcher: Dispatcher, call: tuple[Any, ...]) -> None:
        if self._launched_on:  # unless its grid was empty
            arguments, launcher = ", ".join(map(self._expression, call)), self.constant(NO_LAUNCHER, "l")
            self._add(
                f"if not ({launcher}.native or {launcher}.attempt)({arguments}): "
                f"{launcher} = {self.constant(dispatcher.find)}({arguments})",
                self._launched_on.pop(),
            )

    def met_host_work(self, what: str, way_out: str) -> None:
        self.is_complete = False
        if not self._runs:
            raise hooks.CaptureError(f"a trace cannot hold {what}; {way_out}")

    def finish(self, result: Any) -> None:
        self._add(f"return {self._expression(result)}", None)
        self.is_complete &= not self._launched_on  # as after the replay of a graph

    def original(self, result: Any) -> Any:
        """With no stand-in left in it."""
        if isinstance(result, tuple):
            return tuple(map(self.original, result))
        if isinstance(result, Array) and result._storage in self._inputs:
            assert isinstance(result._storage, Part)
            return Array(result._descriptor, result._storage.block, result._address)
        return result

    def storage_name(self, array: Array) -> str | None:
        return self._allocations.get(weakref.ref(array._storage))

    def constant(self, value: object, prefix: str = "k") -> str:
        self.constants[name := f"{prefix}{len(self.constants)}"] = value
        return name

    def _add(self, text: str, device: Device | None) -> None:
        self.lines.append(Line(text, frozenset(self._variables), device))
        self._variables = set()

    def _expression(self, x: Any) -> str:
        if isinstance(x, tuple):
            items = list(map(self._expression, x))
            if all(item in self.constants for item in items):
                return self.constant(x)
            plain = f"({''.join(f'{item}, ' for item in items)})"
            return plain if type(x) is tuple else f"tuple.__new__({self.constant(type(x))}, {plain})"
        if (name := self._operands.get(id(x := unwrapped(x)))) is not None:
            self._variables.add(name)
            return name
        if not isinstance(x, Array):
            return self.constant(x)
        if (name := self.storage_name(x)) is not None:
            storage, start, offset = name, f"{name}.address", x.offset
        elif (operand := self._inputs.get(x._storage)) is not None:
            name = self._operands[id(operand)]
            storage, start, offset = f"{name}._storage", f"{name}._address", x._address - operand._address
        else:
            return self.constant(x)  # from a cache
        self._variables.add(name)
        return f"Array({self.constant(x._descriptor)}, {storage}, {start}{f' + {offset}' if offset else ''})"


class _Int(int):
    """Unlike a small int, it has an identity of its own."""


def _stand_in(operand: Any) -> Any:
    if isinstance(operand, Array):
        return Array(operand._descriptor, Part(operand._storage, operand._storage.nbytes), operand._address)
    if isinstance(operand, np.generic):
        return np.asarray(operand)[()]
    if isinstance(operand, complex):
        return complex(operand.real, operand.imag)
    return _Int(operand) if isinstance(operand, int) else float.fromhex(operand.hex())


def compiled(statements: Iterable[str], constants: Mapping[str, Any]) -> Callable[[Operands], Any]:
    """A function of `operands`. Traces that differ only in their constants share their code."""
    launchers = [f"nonlocal {name}" for name in constants if name.startswith("l")]
    body = "\n        ".join([*launchers, *statements])
    make = _factory(f"def make({', '.join(constants)}):\n    def trace(operands):\n        {body}\n    return trace")
    return make(*constants.values())  # type: ignore[no-any-return]


@lru_cache(512)
def _factory(source: str) -> Any:
    scope: dict[str, Any] = {"Array": Array, "zero": _zero, "active": hooks.active, "hook": hooks.current_hook}
    exec(compile(source, "<kernelpy trace>", "exec"), scope)
    return scope["make"]


def _zero(device: Device, storage: Storage) -> None:
    if hook := hooks.current_hook():
        hook.take(device, Zeroing(storage))
    else:
        device._zero(storage)
