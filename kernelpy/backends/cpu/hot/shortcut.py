"""Wraps a traced shortcut in a builtin function, which packs the argument block and runs the kernel."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn

from kernelpy.backends.cpu import jit
from kernelpy.backends.cpu.assembly import I1, I8, I32, I64, PTR, VOID, Function, Module, Operand
from kernelpy.backends.cpu.hot.entry import entry
from kernelpy.backends.cpu.hot.functions import Convention, compiled
from kernelpy.backends.cpu.hot.objects import Objects, UntraceableError, Value
from kernelpy.backends.cpu.hot.tracing import Tracer
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.device import DriverLaunch, HotCall, HotShortcut

_INFINITY = "0x7FF0000000000000"
_OPTIONS = 2  # the last arguments of a shortcut


class SmallLaunch(NamedTuple):
    """How to run a CPU's kernel in the caller's thread."""

    library: jit.Library
    most_threads: int
    fail: Callable[[int, int], NoReturn]  # given the block's address and the status


Direct = SmallLaunch | DriverLaunch | None  # a way round the executable, which is Python


def compile_shortcut(call: HotCall, direct: Direct, machine: Machine) -> HotShortcut | None:
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return None
    try:
        module, constants = _emit(call, direct)
    except UntraceableError:
        return None
    attempt = compiled(module, Convention.ARRAY, [*constants, direct], machine)
    return HotShortcut(attempt, partial(entry, attempt, len(call.arguments) - _OPTIONS, machine=machine))


def _emit(call: HotCall, direct: Direct) -> tuple[Module, list[object]]:
    f = Function(Module())
    constants, given, count = f.parameter(PTR, "constants"), f.parameter(PTR, "given"), f.parameter(I64, "count")
    miss = f.label("miss")
    objects = Objects(f, constants, miss)
    objects.require(f.binary("icmp eq", count, len(call.arguments)))
    arguments = {
        name: Value(f.load(PTR, f.offset(given, PTR, I64.constant(position))), example)
        for position, (name, example) in enumerate(call.arguments.items())
    }
    tracer = Tracer(objects, arguments, call.namespace)
    tracer.run(call.steps)
    _launch(tracer, objects, call, direct)
    objects.increment(call.device, "launches")
    f.end(f"ret {f.call(PTR, 'PyBool_FromLong', I64.constant(1))}")
    f.start(miss)
    f.end(f"ret {f.call(PTR, 'PyBool_FromLong', I64.constant(0))}")
    f.define("ptr", "launch", "noinline optnone")
    return f.module, objects.constants


def _launch(tracer: Tracer, objects: Objects, call: HotCall, direct: Direct) -> None:
    f, (block, size) = objects.f, _packed(tracer, objects, call)
    lengths = [tracer.integer(tracer.evaluate(length)) for length in call.lengths]
    storages = [tracer.evaluate(storage).code for storage in call.storages]
    run, types = objects.constant(call.run), f"N({'L' * len(lengths)})({'O' * len(storages)})"

    def through_python() -> Operand:
        packed = f.call(PTR, "PyBytes_FromStringAndSize", block, I64.constant(size))
        return objects.call(run, types, packed, *lengths, *storages)

    match direct:
        case None:
            through_python()
        case SmallLaunch():
            threads = tracer.integer(tracer.evaluate(" * ".join(call.lengths)))
            is_small = f.binary("icmp sle", threads, objects.word(direct.most_threads))
            f.either(is_small, _runner(objects, direct, block), through_python)
        case DriverLaunch():
            groups = tracer.integer(tracer.evaluate(direct.group_count(call.lengths)))
            _through_driver(objects, direct, groups, block, size, through_python)


def _packed(tracer: Tracer, objects: Objects, call: HotCall) -> tuple[Operand, int]:
    """The argument block, on the stack, and its size."""
    f, sizes = objects.f, [struct.calcsize(format) for format, _ in call.slots]
    block, offset = f.slot(f"[{sum(sizes)} x i8]", "block"), 0
    for (format, expression), size in zip(call.slots, sizes, strict=True):
        value, address = tracer.evaluate(expression), f.offset(block, I8, I64.constant(offset))
        if format.endswith("s"):
            _copy(f, address, objects.contents(value), len(value.example))
        else:
            f.store(_word(tracer, objects, format[0], value), address)
        offset += size
    return block, offset


def _word(tracer: Tracer, objects: Objects, code: str, value: Value) -> Operand:
    """What `struct` would pack. A value that it might refuse is left to it."""
    f = objects.f
    if code == "?":
        return f.convert("zext", objects.truth(value), "i64")
    if code == "d":
        return tracer.real(value)
    if code == "f":
        single = f.convert("fptrunc", tracer.real(value), "float")
        objects.require(f.binary("fcmp one", f.intrinsic("fabs", single), single.type.constant(_INFINITY)))
        return f.convert("zext", f.convert("bitcast", single, "i32"), "i64")
    number = tracer.integer(value)
    if code == "Q":
        objects.require(f.binary("icmp sge", number, 0))
    return number


def _runner(objects: Objects, small: SmallLaunch, block: Operand) -> Callable[[], Operand]:
    f, fail, run_all = objects.f, objects.constant(small.fail), objects.word(small.library["run_all"])

    def run() -> Operand:
        status = _without_the_gil(f, run_all, block)
        with f.unless(f.binary("icmp eq", status, 0)):
            objects.call(fail, "Li", f.convert("ptrtoint", block, "i64"), status)
        return Operand(VOID, "")

    return run


def _through_driver(
    objects: Objects, driver: DriverLaunch, groups: Operand, block: Operand, size: int, otherwise: Callable[[], Operand]
) -> None:
    f = objects.f
    objects.require(f.binary("icmp sle", groups, objects.word(driver.most_groups)))
    # All that can fail or leave comes before `begin`.
    words: dict[int | str, Operand] = {n: objects.word(n) for n in driver.arguments if isinstance(n, int)}
    function, staging = objects.word(driver.function), f.convert("inttoptr", objects.word(driver.block_address), "ptr")
    begin, end, fail, none = map(objects.constant, (driver.begin, driver.end, driver.fail, None))
    objects.raise_if_null(stream := f.call(PTR, "PyObject_CallNoArgs", begin.code))

    def launch() -> Operand:
        known = words | {"groups": groups, "stream": f.call(I64, "PyLong_AsUnsignedLongLongMask", stream)}
        f.call(VOID, "Py_DecRef", stream)
        _copy(f, staging, block, size)
        status = _without_the_gil(f, function, *(known[argument] for argument in driver.arguments))
        objects.call(end, "")
        with f.unless(f.binary("icmp eq", status, 0)):
            objects.call(fail, "i", status)
        return Operand(VOID, "")

    def decline() -> Operand:
        f.call(VOID, "Py_DecRef", stream)
        return otherwise()

    f.either(f.binary("icmp ne", stream, none.code), launch, decline)


def _without_the_gil(f: Function, address: Operand, *arguments: Operand) -> Operand:
    """The status that a C function returns."""
    function, thread = f.convert("inttoptr", address, "ptr"), f.call(PTR, "PyEval_SaveThread")
    status = f.emit(I32, f"call i32 {function.text}({', '.join(map(str, arguments))})")
    f.call(VOID, "PyEval_RestoreThread", thread)
    return status


def _copy(f: Function, target: Operand, source: Operand, size: int) -> None:
    f.call(VOID, "llvm.memcpy.p0.p0.i64", target, source, I64.constant(size), I1.constant("false"))
