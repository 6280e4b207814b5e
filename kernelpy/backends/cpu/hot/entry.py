"""The way from `kernel[grid](arguments)` to a compiled shortcut, with no Python on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kernelpy.backends.cpu.assembly import I64, PTR, VOID, Function, Module, Operand
from kernelpy.backends.cpu.hot.functions import Convention, binder, compiled
from kernelpy.backends.cpu.hot.objects import NULL, Objects
from kernelpy.backends.cpu.machine import Machine


def entry(
    attempt: Callable[..., bool], count: int, otherwise: Callable[..., None], machine: Machine
) -> Callable[[Any], Callable[..., None]]:
    """A function from a grid to its launch.

    `attempt` takes `count` arguments, the grid among them, and then the two options. It is tried for a call that
    gives them all by position. Any other call, and any that it turns down, goes to `otherwise` as it came.
    """
    f = Function(Module())
    constants, given = f.parameter(PTR, "constants"), f.parameter(PTR, "given")
    given_count, keywords = f.parameter(I64, "count"), f.parameter(PTR, "keywords")
    miss = f.label("miss")
    objects = Objects(f, constants, miss)
    first, second, none, true = (objects.constant(thing).code for thing in (attempt, otherwise, None, True))
    objects.require(f.binary("and", f.binary("icmp eq", given_count, count), f.binary("icmp eq", keywords, NULL)))

    def at(array: Operand, position: int) -> Operand:
        return f.offset(array, PTR, I64.constant(position))

    call = f.slot(f"[{count + 2} x ptr]", "call")
    for position in range(count + 2):
        f.store(f.load(PTR, at(given, position)) if position < count else none, at(call, position))
    has_launched = f.call(PTR, "PyObject_Vectorcall", first, call, I64.constant(count + 2), NULL)
    objects.raise_if_null(has_launched)
    f.call(VOID, "Py_DecRef", has_launched)
    objects.require(f.binary("icmp eq", has_launched, true))
    f.call(VOID, "Py_IncRef", none)
    f.end(f"ret {none}")
    f.start(miss)
    f.end(f"ret {f.call(PTR, 'PyObject_Vectorcall', second, given, given_count, keywords)}")
    f.define("ptr", "launch", "noinline optnone")
    return binder(compiled(f.module, Convention.ARRAY_AND_KEYWORDS, objects.constants, machine))
