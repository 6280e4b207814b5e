"""Wraps a traced shortcut in a builtin function, which packs the argument block and runs the kernel."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_void_p, py_object
from functools import lru_cache
from typing import NamedTuple, NoReturn

from kernelpy.backends.cpu import jit
from kernelpy.backends.cpu.assembly import I1, I8, I32, I64, PTR, VOID, Function, Module, Operand
from kernelpy.backends.cpu.hot.objects import Objects, UntraceableError, Value
from kernelpy.backends.cpu.hot.tracing import Tracer
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.device import HotCall
from kernelpy.backends.lock import exclusively

_NAME = ctypes.create_string_buffer(b"launch")
_FASTCALL = 0x80
_INFINITY = "0x7FF0000000000000"
_SHARED_LIBRARIES = 256  # kernels with arguments of the same kinds have the same text

_new_builtin = ctypes.PYFUNCTYPE(py_object, c_char_p, py_object, c_void_p)(("PyCFunction_NewEx", ctypes.pythonapi))


class SmallLaunch(NamedTuple):
    """How to run a kernel in the caller's thread."""

    library: jit.Library
    most_threads: int
    fail: Callable[[int, int], NoReturn]  # given the block's address and the status


def compile_shortcut(call: HotCall, kernel: SmallLaunch, machine: Machine) -> Callable[..., bool] | None:
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return None
    try:
        module, constants = _emit(call, kernel)
    except UntraceableError:
        return None
    with exclusively():
        library = _load(str(module), tuple(name for name in module.definitions if name.startswith("Py")), machine)
    # A PyMethodDef. It is bytes because the garbage collector may clear a ctypes object while the function lives.
    definition = struct.pack("PPiP", ctypes.addressof(_NAME), library["launch"], _FASTCALL, 0)
    return _new_builtin(definition, (*constants, kernel, library, definition), None)  # type: ignore[no-any-return]


@lru_cache(_SHARED_LIBRARIES)
def _load(text: str, imports: tuple[str, ...], machine: Machine) -> jit.Library:
    return jit.load(text, machine, jit.of_cpython(imports), ("launch",))


def _emit(call: HotCall, kernel: SmallLaunch) -> tuple[Module, list[object]]:
    f = Function(Module())
    constants, given, count = f.parameter(PTR, "constants"), f.parameter(PTR, "given"), f.parameter(I64, "count")
    miss = f.label("miss")
    objects = Objects(f, constants, miss)
    objects.require(f.binary("icmp eq", count, len(call.arguments)))
    arguments = {
        name: Value(f.load(PTR, f.offset(given, PTR, I64.constant(position))), example)
        for position, (name, example) in enumerate(call.arguments.items())
    }
    tracer = Tracer(objects, arguments, {**call.namespace, "most_threads": kernel.most_threads})
    tracer.run(f"{call.steps}\nassert {call.threads} <= most_threads")
    _run(objects, kernel, _packed(tracer, objects, call))
    f.end(f"ret {f.call(PTR, 'PyBool_FromLong', I64.constant(1))}")
    f.start(miss)
    f.end(f"ret {f.call(PTR, 'PyBool_FromLong', I64.constant(0))}")
    f.define("ptr", "launch", "noinline optnone")
    return f.module, objects.constants


def _packed(tracer: Tracer, objects: Objects, call: HotCall) -> Operand:
    """The argument block, on the stack."""
    f, sizes = objects.f, [struct.calcsize(format) for format, _ in call.slots]
    block, offset = f.slot(f"[{sum(sizes)} x i8]", "block"), 0
    for (format, expression), size in zip(call.slots, sizes, strict=True):
        value, address = tracer.evaluate(expression), f.offset(block, I8, I64.constant(offset))
        if format.endswith("s"):
            length, is_volatile = I64.constant(len(value.example)), I1.constant("false")
            f.call(VOID, "llvm.memcpy.p0.p0.i64", address, objects.contents(value), length, is_volatile)
        else:
            f.store(_word(tracer, objects, format[0], value), address)
        offset += size
    return block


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


def _run(objects: Objects, kernel: SmallLaunch, block: Operand) -> None:
    f = objects.f
    run_all = f.convert("inttoptr", objects.number(objects.constant(kernel.library["run_all"])), "ptr")
    thread = f.call(PTR, "PyEval_SaveThread")
    status = f.emit(I32, f"call i32 {run_all.text}({block})")
    f.call(VOID, "PyEval_RestoreThread", thread)
    with f.unless(f.binary("icmp eq", status, 0)):
        f.module.definitions["PyObject_CallFunction"] = "declare ptr @PyObject_CallFunction(ptr, ptr, ...)"
        types = f.call(PTR, "PyBytes_AsString", objects.constant(b"Li").code)
        operands = objects.constant(kernel.fail).code, types, f.convert("ptrtoint", block, "i64"), status
        raised = f.emit(PTR, f"call ptr (ptr, ptr, ...) @PyObject_CallFunction({', '.join(map(str, operands))})")
        f.end(f"ret {raised}")
