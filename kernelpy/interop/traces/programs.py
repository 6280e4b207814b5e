"""The trace of a whole step, which keeps its temporaries and replays most of its launches as graphs.

A graph has fixed addresses and numbers. So a program watches its operands: a launch that uses one that has ever
changed, or that writes a new result, is made afresh at each run. The launches between those are linked as graphs.
"""

from __future__ import annotations

import itertools
import operator
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from kernelpy.backends import hooks
from kernelpy.backends.device import Device, Storage
from kernelpy.interop.traces.placement import Lifetime, ProgramMemory, Recycled
from kernelpy.interop.traces.tracer import Line, Operands, Tracer, compiled
from kernelpy.runtime.arrays.array import Array
from kernelpy.runtime.capture import capture

_MIN_LINKED = 2  # launches
_MIN_LINKED_WITHOUT_POINTERS = 16  # there each graph is a submission of its own


class Program:
    """`run(operands)` gives the arrays that `function(*operands)` does, for operands of these layouts.

    The function is called once, on stand-ins, and nothing is launched. It returns its arrays, and those among them that
    the caller tends to drop before the next run. It is a `CaptureError` if it does anything but allocate and launch.
    """

    def __init__(self, function: Callable[..., Any], operands: Operands, memory: ProgramMemory) -> None:
        tracer = Tracer(operands, runs=False)
        results, dropped = hooks.call_with_hook(tracer, function, *tracer.stand_ins)
        tracer.finish(tuple(results))
        if not tracer.is_complete:
            raise hooks.CaptureError("a trace cannot hold all that this function does")
        self._lines, self._constants, self._count = tracer.lines, tracer.constants, len(operands)
        recyclable = set(map(tracer.storage_name, dropped))
        del tracer, results, dropped
        self._recycled = dict(self._recycle(recyclable, memory))
        self._memory = memory
        self._temporaries: dict[str, Storage] = {}
        self._steady: dict[int, Any] | None = None  # by position, the operands that have never changed
        self._is_steady: list[bool] = []
        self._linked: Operands = []  # the steady ones as they were, which are usually passed again as the same objects
        self._is_linked = False
        self._run: Callable[[Operands], Any] | None = None

    def _recycle(self, names: set[str | None], memory: ProgramMemory) -> Iterator[tuple[str, Recycled]]:
        counts = Counter[Hashable]()
        for _, (name,), device, nbytes in (line for line in self._lines if line.allocates is not None):
            if name in names and device and nbytes is not None:
                counts[device, nbytes] += 1
                yield name, memory.recycled(device, nbytes, counts[device, nbytes])

    def _place_temporaries(self) -> dict[str, Storage]:
        *work, result = self._lines
        uses: dict[str, list[int]] = defaultdict(list)
        for number, line in enumerate(work):
            for name in line.variables:
                uses[name].append(number)
        lifetimes: dict[Device, dict[str, Lifetime]] = defaultdict(dict)
        for _, (name,), device, nbytes in (line for line in work if line.allocates is not None):
            if device and nbytes is not None and name not in result.variables:
                launches = uses[name][1:] or uses[name]
                lifetimes[device][name] = Lifetime(nbytes, launches[0], launches[-1])
        return {
            name: storage
            for device, named in lifetimes.items()
            for name, storage in zip(named, self._memory.place(device, list(named.values()), self), strict=True)
        }

    def let_go(self) -> None:
        """Drops its temporaries. The next run places them again."""
        self._is_linked, self._steady, self._run, self._temporaries = False, None, None, {}

    def run(self, operands: Operands) -> Sequence[Array]:
        if self._run is None:
            self._temporaries = self._place_temporaries()
            self._run = self._compile(None)
        storages = [recycled.take() for recycled in self._recycled.values()]
        if None in storages:
            self._recycled = {name: x for (name, x), free in zip(self._recycled.items(), storages, strict=True) if free}
            storages, self._is_linked, self._run = list(filter(None, storages)), False, self._compile(None)
        if not (
            self._is_linked and all(map(operator.is_, itertools.compress(operands, self._is_steady), self._linked))
        ):
            self._watch(operands)
        return self._run(operands + storages)  # type: ignore[no-any-return]

    def _watch(self, operands: Operands) -> None:
        """Links the launches anew at the second run, and whenever another operand changes."""
        if self._steady is None:
            self._steady = {at: _remembered(operand) for at, operand in enumerate(operands)}
        elif (changed := _changed(self._steady, operands)) or not self._is_linked:
            steady = {at: before for at, before in self._steady.items() if at not in changed}
            run = self._compile([*operands, *(recycled.block for recycled in self._recycled.values())], steady)
            is_steady, linked = [at in steady for at in range(len(operands))], [operands[at] for at in steady]
            self._run, self._steady, self._is_steady, self._linked, self._is_linked = (
                run,
                steady,
                is_steady,
                linked,
                True,
            )

    def _compile(self, example: Operands | None, steady: Any = ()) -> Callable[[Operands], Any]:
        """Without an example of the operands, nothing is linked."""
        unpack = f"[{', '.join([*(f'a{at}' for at in range(self._count)), *self._recycled])}] = operands"
        constants, kept = self._constants | self._temporaries, {*self._temporaries, *self._recycled}
        fixed = kept | {f"a{at}" for at in steady}
        *work, result = [line for line in self._lines if line.allocates is None or not line.variables <= kept]
        statements = [unpack, *(line.text for line in work if line.allocates is not None)]

        def linked_on(line: Line) -> Device | None:
            return line.device if example is not None and line.variables <= fixed else None

        for device, group in itertools.groupby((line for line in work if line.allocates is None), linked_on):
            texts = [line.text for line in group]
            if device and example is not None and len(texts) >= _fewest_linked(device):
                with capture(device) as graph:
                    _compiled([unpack, *texts], constants)(example)
                name = f"graph{len(statements)}"
                constants[name], texts = graph.replay, [f"{name}()"]
            statements += texts
        return _compiled([*statements, result.text], constants)


def _compiled(statements: list[str], constants: dict[str, Any]) -> Callable[[Operands], Any]:
    words = dict.fromkeys(re.findall(r"\w+", " ".join(statements)))
    return compiled(statements, {word: constants[word] for word in words if word in constants})


def _fewest_linked(device: Device) -> int:
    return _MIN_LINKED if device._has_pointers else _MIN_LINKED_WITHOUT_POINTERS


def _remembered(operand: Any) -> Any:
    return (weakref.ref(operand._storage), operand._address) if type(operand) is Array else operand


def _changed(steady: dict[int, Any], operands: Operands) -> set[int]:
    changed = set()
    for at, before in steady.items():
        now = operands[at]
        if type(now) is Array:
            if now._storage is not before[0]() or now._address != before[1]:
                changed.add(at)
        elif now is not before and (now != before or (_has_zero(now) and repr(now) != repr(before))):
            changed.add(at)
    return changed


def _has_zero(number: Any) -> bool:
    """Then it may equal another number, since 0.0 equals -0.0."""
    return not (number.real and number.imag) if isinstance(number, complex | np.complexfloating) else not number
