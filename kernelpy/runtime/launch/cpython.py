"""Builds a builtin function of CPython from LLVM IR."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_void_p, py_object
from functools import lru_cache
from typing import Any

from kernelpy.backends.cpu import jit
from kernelpy.backends.cpu.assembly import I1, I8, I64, PTR, VOID, Function, Module, Operand, Type
from kernelpy.backends.cpu.machine import host

NULL = Operand(PTR, "null")

_METH_O, _METH_FASTCALL, _METH_KEYWORDS = 0x08, 0x80, 0x02
_NAME = ctypes.create_string_buffer(b"launch")

_new_builtin = ctypes.PYFUNCTYPE(py_object, c_char_p, py_object, c_void_p)(("PyCFunction_NewEx", ctypes.pythonapi))


class Builtin(Function):
    """A function that CPython calls with an array of arguments, holding the GIL.

    Its text has no addresses, so that kernels whose arguments are alike share it, and the disk cache can keep it. It
    finds them in a table, which belongs to the function object.
    """

    def __init__(self, *, takes_keywords: bool = False) -> None:
        super().__init__(Module())
        own = self.parameter(PTR, "self")
        self.arguments, self.count = self.parameter(PTR, "arguments"), self.parameter(I64, "count")
        self.keywords = self.parameter(PTR, "keywords") if takes_keywords else NULL
        self._convention = _METH_FASTCALL | _METH_KEYWORDS * takes_keywords
        self._table = self.call(PTR, "PyBytes_AsString", self.call(PTR, "PyTuple_GetItem", own, I64.constant(0)))
        self._words: list[int] = []
        self._kept: list[object] = []
        self._references: list[Operand] = []  # the stack slots of those that it releases as it returns
        self._result, self._exit = self.slot(PTR, "result"), self.label("exit")

    def field(self, address: Operand, offset: int, type: Type = PTR) -> Operand:
        return self.load(type, self.offset(address, I8, I64.constant(offset)))

    def word(self, number: int, type: Type = I64) -> Operand:
        self._words.append(number)
        return self.field(self._table, 8 * (len(self._words) - 1), type)

    def known(self, thing: object) -> Operand:
        self._kept.append(thing)
        return self.word(id(thing), PTR)

    def checked(self, result: Operand) -> Operand:
        """What a function of CPython returned. If that is null, its exception is passed on."""
        with self.unless(self.binary("icmp ne", result, NULL)):
            self.leave(NULL)
        return result

    def owned(self, result: Operand) -> Operand:
        """As `checked`, for a new reference, which lives until the function returns."""
        slot = self.slot(PTR, "reference")
        self.entry[f"clear {slot.text}"] = f"  store ptr null, {slot}"
        self._references.append(slot)
        self.store(result, slot)
        return self.checked(result)

    def vectorcall(self, function: object, arguments: Sequence[Operand]) -> Operand:
        """A new reference, or null. A string names a method of the first argument."""
        array = self.slot(f"[{len(arguments)} x ptr]", "array")
        for position, argument in enumerate(arguments):
            self.store(argument, self.offset(array, PTR, I64.constant(position)))
        name = "PyObject_Vectorcall"
        if isinstance(function, str):
            name, function = "PyObject_VectorcallMethod", sys.intern(function)
        return self.call(PTR, name, self.known(function), array, I64.constant(len(arguments)), NULL)

    def call_with(self, function: object, types: str, *operands: Operand) -> Operand:
        """Calls a Python function on numbers or objects, whose `types` are as `Py_BuildValue` takes them."""
        name = "PyObject_CallFunction"
        self.module.definitions[name] = f"declare ptr @{name}(ptr, ptr, ...)"
        text = self.slot(f"[{len(types) + 1} x i8]", "types")
        self.do(f'store [{len(types) + 1} x i8] c"{types}\\00", {text}')
        arguments = ", ".join(map(str, (self.known(function), text, *operands)))
        result = self.emit(PTR, f"call ptr (ptr, ptr, ...) @{name}({arguments})")
        return self.call(VOID, "Py_DecRef", self.checked(result))

    def copy(self, target: Operand, source: Operand, size: Operand) -> None:
        self.call(VOID, "llvm.memcpy.p0.p0.i64", target, source, size, I1.constant("false"))

    def leave(self, result: Operand) -> None:
        """Returns a new reference, or null."""
        self.store(result, self._result)
        self.jump(self._exit)

    def leave_with(self, thing: object) -> None:
        self.call(VOID, "Py_IncRef", result := self.known(thing))
        self.leave(result)

    def finish(self) -> Callable[..., Any]:
        self.start(self._exit)
        for slot in self._references:
            with self.when(self.binary("icmp ne", reference := self.load(PTR, slot), NULL)):
                self.call(VOID, "Py_DecRef", reference)
        self.end(f"ret {self.load(PTR, self._result)}")
        self.define("ptr", "launch", "noinline optnone")  # it is nearly a straight line, so there is little to gain
        library = _load(str(self.module), tuple(name for name in self.module.definitions if "Py" in name))
        definition = _definition(library["launch"], self._convention)
        table = struct.pack(f"{len(self._words)}Q", *self._words)
        return _new_builtin(definition, (table, library, definition, *self._kept), None)  # type: ignore[no-any-return]


def first_argument_binder(function: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    """`lambda first: functools.partial(function, first)`, in a third of the time."""
    return _new_builtin(_NEW_METHOD, function, None)  # type: ignore[no-any-return]


def _definition(address: int, convention: int) -> bytes:
    """A PyMethodDef. It is bytes because the garbage collector may clear a ctypes object while the function lives."""
    return struct.pack("PPiP", ctypes.addressof(_NAME), address, convention, 0)


@lru_cache(256)
def _load(text: str, imports: tuple[str, ...]) -> jit.Library:
    return jit.load(text, host(), jit.of_cpython(imports), ("launch",))


_NEW_METHOD = _definition(jit.of_cpython(["PyMethod_New"])["PyMethod_New"], _METH_O)
