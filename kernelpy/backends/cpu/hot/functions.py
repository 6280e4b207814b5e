"""Makes builtin functions of machine code."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from ctypes import c_char_p, c_void_p, py_object
from enum import IntEnum
from functools import lru_cache
from typing import Any

from kernelpy.backends.cpu import jit
from kernelpy.backends.cpu.assembly import Module
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.lock import exclusively

_NAME = ctypes.create_string_buffer(b"launch")
_SHARED_LIBRARIES = 256  # kernels with arguments of the same kinds have the same text

_new_builtin = ctypes.PYFUNCTYPE(py_object, c_char_p, py_object, c_void_p)(("PyCFunction_NewEx", ctypes.pythonapi))


class Convention(IntEnum):
    """How CPython passes the arguments, after the function's own object."""

    ONE = 0x08
    ARRAY = 0x80
    ARRAY_AND_KEYWORDS = 0x82


def compiled(module: Module, convention: Convention, constants: list[object], machine: Machine) -> Callable[..., Any]:
    """The module's `launch`, whose own object is a tuple that starts with `constants`."""
    with exclusively():
        library = _load(str(module), tuple(name for name in module.definitions if name.startswith("Py")), machine)
    definition = _definition(library["launch"], convention)
    return _new_builtin(definition, (*constants, library, definition), None)  # type: ignore[no-any-return]


def binder(function: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    """Binds the first argument, in a third of the time that `functools.partial` takes."""
    return _new_builtin(_NEW_METHOD, function, None)  # type: ignore[no-any-return]


def _definition(address: int, convention: Convention) -> bytes:
    """A PyMethodDef. It is bytes because the garbage collector may clear a ctypes object while the function lives."""
    return struct.pack("PPiP", ctypes.addressof(_NAME), address, convention, 0)


@lru_cache(_SHARED_LIBRARIES)
def _load(text: str, imports: tuple[str, ...], machine: Machine) -> jit.Library:
    return jit.load(text, machine, jit.of_cpython(imports), ("launch",))


_NEW_METHOD = _definition(jit.of_cpython(["PyMethod_New"])["PyMethod_New"], Convention.ONE)
