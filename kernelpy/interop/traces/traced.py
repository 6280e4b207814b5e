"""A function that runs as its trace."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from kernelpy.backends import hooks
from kernelpy.backends.compiling import compiler_lock
from kernelpy.bounded import insert_bounded
from kernelpy.interop.traces.tracer import Operands, Tracer, compiled
from kernelpy.runtime.arrays.array import Array

_MAX_TRACES = 4096


class Traced:
    """`run(operands)` is `function(*operands)`, for operands whose descriptors and types never change.

    The function may depend on nothing else, and may only pass its numbers on to launches. It returns arrays or None, in
    tuples. It is traced at its second call, since many layouts are seen only once.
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
        tracer = Tracer(operands, runs=True)
        tracer.finish(result := hooks.call_with_hook(tracer, self._function, *tracer.stand_ins))
        if tracer.is_complete:
            self.run = compiled(_statements(tracer), {"function": self._function, **tracer.constants})
        else:
            self.run = self._run_plainly
        return tracer.original(result)


def _statements(tracer: Tracer) -> Iterator[str]:
    yield "if active and hook(): return function(*operands)"
    yield f"[{', '.join(f'a{number}' for number in range(len(tracer.stand_ins)))}] = operands"
    last_uses = {name: number for number, line in enumerate(tracer.lines) for name in line.variables}
    for number, line in enumerate(tracer.lines):
        yield line.text
        if any(later.allocates for later in tracer.lines[number + 1 :]):  # which can then have the same memory
            yield from (f"del {name}" for name in sorted(line.variables) if last_uses[name] == number)


_traced: dict[Any, Traced] = {}


def call_traced(function: Callable[..., Any], constant: Hashable, operands: Operands) -> Any:
    """`function(constant, *operands)`, by the trace for this constant and these layouts."""
    key: Any = function, constant, *[x._descriptor if type(x) is Array else type(x) for x in operands]
    if (traced := _traced.get(key)) is None:
        with compiler_lock:
            insert_bounded(_traced, key, traced := Traced(partial(function, constant)), _MAX_TRACES)
    return traced.run(operands)
