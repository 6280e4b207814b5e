"""Lets an array library skip its own Python when it calls a function again on arrays of the same layouts.

A call such as `lib.matmul(a, b)` spends most of its time deciding what to launch. Its *trace* is a generated function
that only allocates, makes views and launches. That of `lib.map(operator.add, a0, a1, dtype=f32)` for two matrices is:

    a0, a1 = operands
    s0 = allocate(96)
    t0 = Array(flat, s0, s0.address)
    t1 = Array(flat, a0._storage, a0._address)
    t2 = Array(flat, a1._storage, a1._address)
    launch((24,), t0, t1, t2, device, None)
    return Array(matrix, s0, s0.address)

Each launch still passes its kernel's guards, so operands may overlap in any way that a plain launch allows.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from kernelpy.backends import hooks
from kernelpy.backends.arena import Part
from kernelpy.backends.compiling import compiler_lock
from kernelpy.backends.device import Device, Step, Storage, Zeroing
from kernelpy.runtime.arrays.array import Array, unwrapped
from kernelpy.runtime.arrays.descriptors import ArrayDescriptor as Descriptor
from kernelpy.runtime.arrays.descriptors import contiguous
from kernelpy.runtime.bounded import insert_bounded
from kernelpy.runtime.launch.dispatch import NO_LAUNCHER, Dispatcher

__all__ = ["Descriptor", "Traced", "call_traced", "contiguous"]

_MAX_TRACES = 4096

Operands = list[Any]  # `kp.Array`s and NumPy scalars


class Traced:
    """`run(operands)` is `function(*operands)`, for operands whose descriptors and types never change.

    The function may depend on nothing else, and may only pass its scalars on to launches. It returns arrays or None, in
    tuples. It is traced at its second call, since many layouts are seen only once. A trace empties the list, so that
    each array is freed after its last use.
    """

    __slots__ = ("_function", "run")

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.run: Callable[[Operands], Any] = self._run_first

    def _run_first(self, operands: Operands) -> Any:
        self.run = self._trace
        return self._function(*operands)

    def _run_plainly(self, operands: Operands) -> Any:
        return self._function(*operands)

    def _trace(self, operands: Operands) -> Any:
        if hooks.current_hook():
            return self._function(*operands)
        tracer = _Tracer(operands)
        result = hooks.call_with_hook(tracer, self._function, *tracer.stand_ins)
        self.run = tracer.compiled(result, self._function) if tracer.is_complete else self._run_plainly
        return tracer.original(result)


_traced: dict[Hashable, Traced] = {}


def call_traced(function: Callable[..., Any], constant: Hashable, operands: Operands) -> Any:
    """`function(constant, *operands)`, by the trace for this constant and these layouts."""
    key = function, constant, *[x._descriptor if type(x) is Array else type(x) for x in operands]
    if (traced := _traced.get(key)) is None:
        with compiler_lock:
            insert_bounded(_traced, key, traced := Traced(partial(function, constant)), _MAX_TRACES)
    return traced.run(operands)


class _Tracer(hooks.LaunchHook):
    """Watches a call as it runs. The function gets stand-ins, by which each view shows which operand it is of."""

    def __init__(self, operands: Operands) -> None:
        # NumPy has only one of each bool, so no stand-in could tell two apart.
        self.is_complete = not any(isinstance(x, np.bool_) for x in operands)
        self.stand_ins = list(map(_stand_in, operands))
        self._operands = {id(x): f"a{number}" for number, x in enumerate(self.stand_ins)}
        self._inputs = {x._storage: x for x in self.stand_ins if isinstance(x, Array)}
        self._allocations = weakref.WeakKeyDictionary[Storage, str]()
        self._numbers = itertools.count()
        self._constants: list[Any] = []
        self._launchers: list[str] = []
        self._lines: list[str] = []
        self._last_uses = dict.fromkeys(self._operands.values(), -1)  # the line, for each variable

    def allocate(self, device: Device, nbytes: int) -> Storage:
        storage, name = device._allocate(nbytes), f"s{next(self._numbers)}"
        self._allocations[storage] = name
        self._lines.append(f"{self._used(name)} = {self._constant(device._allocate)}({nbytes})")
        return storage

    def take(self, device: Device, step: Step) -> None:
        device._perform(step)
        if isinstance(step, Zeroing):
            self._lines.append(f"{self._constant(device._zero)}({self._used(self._allocations[step.storage])})")

    def launched(self, dispatcher: Dispatcher, call: tuple[Any, ...]) -> None:
        arguments, launcher = ", ".join(map(self._expression, call)), f"l{len(self._launchers)}"
        self._launchers.append(launcher)
        self._lines.append(
            f"if not ({launcher}.native or {launcher}.attempt)({arguments}): "
            f"{launcher} = {self._constant(dispatcher.find)}({arguments})"
        )

    def met_host_work(self, what: str, way_out: str) -> None:
        self.is_complete = False

    def _expression(self, x: Any) -> str:
        if isinstance(x, tuple) and any(isinstance(item, Array | tuple) or id(item) in self._operands for item in x):
            items = f"({''.join(f'{self._expression(item)}, ' for item in x)})"
            return items if type(x) is tuple else f"{self._constant(tuple.__new__)}({self._constant(type(x))}, {items})"
        if id(x := unwrapped(x)) in self._operands:
            return self._used(self._operands[id(x)])
        if not isinstance(x, Array):
            return self._constant(x)
        if x._storage in self._allocations:
            storage = self._used(self._allocations[x._storage])
            start, offset = f"{storage}.address", x.offset
        elif (operand := self._inputs.get(x._storage)) is not None:
            name = self._used(self._operands[id(operand)])
            storage, start, offset = f"{name}._storage", f"{name}._address", x._address - operand._address
        else:
            return self._constant(x)  # from a cache
        return f"Array({self._constant(x._descriptor)}, {storage}, {start}{f' + {offset}' if offset else ''})"

    def _constant(self, value: object) -> str:
        self._constants.append(value)
        return f"k{len(self._constants) - 1}"

    def _used(self, variable: str) -> str:
        self._last_uses[variable] = len(self._lines)
        return variable

    def compiled(self, result: Any, function: Callable[..., Any]) -> Callable[[Operands], Any]:
        self._lines.append(f"return {self._expression(result)}")
        body = "\n        ".join(self._body())
        names = ", ".join(["function", *self._launchers, *(f"k{number}" for number in range(len(self._constants)))])
        make = _factory(f"def make({names}):\n    def trace(operands):\n        {body}\n    return trace")
        return make(function, *[NO_LAUNCHER] * len(self._launchers), *self._constants)  # type: ignore[no-any-return]

    def _body(self) -> Iterator[str]:
        yield from (f"nonlocal {launcher}" for launcher in self._launchers)
        yield "if active and current_hook(): return function(*operands)"
        yield f"[{', '.join(self._operands.values())}] = operands"
        dying: dict[int, list[str]] = {}
        if len(self._launchers) > 1:
            yield "operands.clear()"
            for variable, line in self._last_uses.items():
                dying.setdefault(line + 1, []).append(variable)
        for number, line in enumerate(self._lines):
            yield from (f"del {variable}" for variable in dying.get(number, ()))
            yield line

    def original(self, result: Any) -> Any:
        """With no stand-in left in it."""
        if isinstance(result, tuple):
            return tuple(map(self.original, result))
        if isinstance(result, Array) and result._storage in self._inputs:
            assert isinstance(result._storage, Part)
            return Array(result._descriptor, result._storage.block, result._address)
        return result


def _stand_in(operand: Any) -> Any:
    if isinstance(operand, Array):
        return Array(operand._descriptor, Part(operand._storage, operand._storage.nbytes), operand._address)
    return np.asarray(operand)[()]


@lru_cache(1024)
def _factory(source: str) -> Any:
    scope: dict[str, Any] = {"Array": Array, "active": hooks.active, "current_hook": hooks.current_hook}
    exec(compile(source, "<kernelpy trace>", "exec"), scope)
    return scope["make"]
