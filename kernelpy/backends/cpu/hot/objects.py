"""Emits reads of live Python objects, by the C interfaces of CPython and NumPy.

Each read first tests what makes it safe, and leaves the function if that fails. The caller holds the
GIL and the arguments, and nothing read is kept, so no references are counted.
"""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

from kernelpy.backends.cpu.assembly import I1, I8, I32, I64, PTR, VOID, Function, Operand, Type

DOUBLE = Type("double")
NULL = Operand(PTR, "null")

_HEADER = object.__basicsize__
_TYPE, _LENGTH, _ITEMS = _HEADER - 8, _HEADER, tuple.__basicsize__
_NDIM, _SHAPE, _STRIDES, _DTYPE, _FLAGS = (_HEADER + offset for offset in (8, 16, 24, 40, 48))
_FLAG_BITS = {"c_contiguous": 0x001, "aligned": 0x100, "behaved": 0x500, "carray": 0x501}
_FLAGS_TYPE = type(np.empty(0).flags)
_NUMBERS = {bool, int, float, np.float32, np.float64, *(np.dtype(code).type for code in np.typecodes["AllInteger"])}


class UntraceableError(Exception):
    """The shortcut does something that only Python can."""


class Value(NamedTuple):
    """What the machine code has, which is an object, a number or a tuple of values; and what the traced call had."""

    code: Any
    example: Any

    @property
    def is_object(self) -> bool:
        return isinstance(self.code, Operand) and self.code.type == PTR


def whole(number: int) -> Value:
    if not -(2**63) <= number < 2**63:
        raise UntraceableError
    return Value(I64.constant(number), number)


class Objects:
    def __init__(self, f: Function, constants: Operand, miss: str) -> None:
        """`constants` is to be a tuple of `self.constants`, which keeps their addresses out of the cached code."""
        self.f, self._table, self._miss = f, constants, miss
        self.constants: list[object] = []
        # The code is a straight line, so whatever has been read or tested is in scope, and LLVM need not optimise it.
        self._constants: dict[int, Value] = {}
        self._fixed: set[tuple[Operand, int]] = set()
        self._field, self._unboxed = cache(self._load_field), cache(self._unbox)

    def constant(self, thing: object) -> Value:
        if id(thing) not in self._constants:
            self._constants[id(thing)] = Value(self._field(self._table, _ITEMS + 8 * len(self.constants), PTR), thing)
            self.constants.append(thing)
        return self._constants[id(thing)]

    def word(self, number: int) -> Operand:
        """One that differs between kernels or processes, such as an address."""
        return self.number(self.constant(number))

    def require(self, condition: Operand) -> None:
        self.f.leave_unless(condition, self._miss)

    def raise_if_null(self, result: Operand) -> None:
        with self.f.unless(self.f.binary("icmp ne", result, NULL)):
            self.f.end(f"ret {NULL}")

    def call(self, function: Value, types: str, *operands: Operand) -> Operand:
        """Drops the result, and passes on an error. `types` is as `Py_BuildValue` takes it."""
        f, name = self.f, "PyObject_CallFunction"
        f.module.definitions[name] = f"declare ptr @{name}(ptr, ptr, ...)"
        text = f.slot(f"[{len(types) + 1} x i8]", "types")
        f.do(f'store [{len(types) + 1} x i8] c"{types}\\00", {text}')
        result = f.emit(
            PTR, f"call ptr (ptr, ptr, ...) @{name}({', '.join(map(str, (function.code, text, *operands)))})"
        )
        self.raise_if_null(result)
        return f.call(VOID, "Py_DecRef", result)

    def increment(self, owner: object, name: str) -> None:
        f, (at, key, one) = self.f, (self.constant(thing).code for thing in (owner, sys.intern(name), 1))
        self.raise_if_null(old := f.call(PTR, "PyObject_GetAttr", at, key))
        new = f.call(PTR, "PyNumber_Add", old, one)
        f.call(VOID, "Py_DecRef", old)
        self.raise_if_null(new)
        f.call(I32, "PyObject_SetAttr", at, key, new)
        f.call(VOID, "Py_DecRef", new)

    def checked(self, operation: str, a: Operand, b: Operand) -> Operand:
        """Python's integers do not wrap."""
        pair = self.f.call(Type("{i64, i1}"), f"llvm.s{operation}.with.overflow.i64", a, b)
        self.require(self.f.invert(self.f.emit(I1, f"extractvalue {pair}, 1")))
        return self.f.emit(I64, f"extractvalue {pair}, 0")

    def type_of(self, value: Value) -> Value:
        if not value.is_object:
            return self.constant(type(value.example))
        return Value(self._field(value.code, _TYPE, PTR), type(value.example))

    def fix_type(self, value: Value) -> None:
        self._fix(self.type_of(value))

    def number(self, value: Value) -> Operand:
        """As an i64 or a double."""
        if type(value.example) not in _NUMBERS:
            raise UntraceableError
        code: Operand = value.code
        if not value.is_object:
            return self.f.convert("zext", code, "i64") if code.type == I1 else code
        self.fix_type(value)
        return self._unboxed(code, isinstance(value.example, float | np.floating))

    def truth(self, value: Value) -> Operand:
        if not value.is_object:
            if not isinstance(value.example, int):
                raise UntraceableError
            return self.f.binary("icmp ne", value.code, 0)
        if type(value.example) not in (bool, np.bool_, list):  # the test of any other might raise
            raise UntraceableError
        self.fix_type(value)
        return self.f.binary("icmp ne", self.f.call(I32, "PyObject_IsTrue", value.code), 0)

    def items(self, value: Value) -> tuple[Value, ...]:
        if not isinstance(value.example, tuple):
            raise UntraceableError
        if not value.is_object:
            return tuple(value.code)
        self._fix_length(value)
        return tuple(Value(self._field(value.code, _ITEMS + 8 * n, PTR), x) for n, x in enumerate(value.example))

    def contents(self, value: Value) -> Operand:
        """The address of the bytes of a `bytes` that is as long as the example."""
        self._fix_length(value)
        return self.f.call(PTR, "PyBytes_AsString", value.code)

    def element(self, owner: Value, index: Value) -> Value:
        example = owner.example
        if isinstance(example, tuple):
            self.require(self.f.binary("icmp eq", self.number(index), index.example))
            return self.items(owner)[index.example]  # type: ignore[no-any-return]
        if isinstance(example, memoryview) and example.format == "Q":
            self._fix(owner)
            start = self.f.emit(PTR, f"inttoptr i64 {ctypes.addressof(ctypes.c_char.from_buffer(example))} to ptr")
            return Value(self.f.load(I64, self.f.offset(start, I64, self.number(index))), example[index.example])
        return self._looked_up("PyObject_GetItem", owner, index, example[index.example])

    def attribute(self, owner: Value, name: str) -> Value:
        kind, example = type(owner.example), getattr(owner.example, name)
        if kind is np.ndarray and (code := self._of_array(owner, name)) is not None:
            return Value(code, example)
        if kind is _FLAGS_TYPE and not owner.is_object:
            bits = _FLAG_BITS[name]
            return Value(self.f.binary("icmp eq", self.f.binary("and", owner.code, bits), bits), example)
        if offset := _slot_offset(owner.example, name):
            self.fix_type(owner)
            held = self._field(owner.code, offset, PTR)
            self.require(self.f.binary("icmp ne", held, NULL))
            return Value(held, example)
        return self._looked_up("PyObject_GetAttr", owner, self.constant(sys.intern(name)), example)

    def holds(self, container: Value, key: Value) -> Value:
        """`key in container`, for the keys of a namespace."""
        if type(container.example) is not dict or type(key.example) is not str:
            raise UntraceableError
        self.fix_type(container)
        self.fix_type(key)
        found = self.f.call(I32, "PyDict_Contains", container.code, key.code)
        return self.constant_answer(self.f.binary("icmp ne", found, 0), key.example in container.example)

    def constant_answer(self, condition: Operand, answer: bool) -> Value:
        self.require(condition if answer else self.f.invert(condition))
        return self.constant(answer)

    def _of_array(self, array: Value, name: str) -> Any:
        f, example = self.f, array.example
        self.fix_type(array)
        if name in ("dtype", "flags"):
            return self._field(array.code, _DTYPE, PTR) if name == "dtype" else self._field(array.code, _FLAGS, I32)
        if name == "ndim":
            return f.convert("sext", self._field(array.code, _NDIM, I32), "i64")
        if name in ("shape", "strides"):
            self.require(f.binary("icmp eq", self._field(array.code, _NDIM, I32), example.ndim))
            row = self._field(array.code, _SHAPE if name == "shape" else _STRIDES, PTR)
            return tuple(Value(self._field(row, 8 * n, I64), x) for n, x in enumerate(getattr(example, name)))
        if name in ("size", "nbytes"):
            self._fix(self.attribute(array, "dtype"))
            product = I64.constant(1 if name == "size" else example.itemsize)
            for length in self._of_array(array, "shape"):
                product = self.checked("mul", product, length.code)
            return product
        return None

    def _looked_up(self, function: str, owner: Value, key: Value, example: object) -> Value:
        """Has CPython look into a constant, and find the very object that the traced call found."""
        f = self.f
        if id(owner.example) not in self._constants or not key.is_object:  # nothing of an argument may be kept alive
            raise UntraceableError
        found = f.call(PTR, function, owner.code, key.code)
        with f.unless(f.binary("icmp ne", found, NULL)):
            f.call(VOID, "PyErr_Clear")  # Python will meet the error again
            f.jump(self._miss)
        f.call(VOID, "Py_DecRef", found)
        return self._fix(Value(found, example))

    def _fix(self, value: Value) -> Value:
        expected = self.constant(value.example)
        if (value.code, id(value.example)) not in self._fixed:
            self._fixed.add((value.code, id(value.example)))
            self.require(self.f.binary("icmp eq", value.code, expected.code))
        return expected

    def _fix_length(self, value: Value) -> None:
        self.fix_type(value)
        self.require(self.f.binary("icmp eq", self._field(value.code, _LENGTH, I64), len(value.example)))

    def _unbox(self, number: Operand, is_float: bool) -> Operand:
        if is_float:
            return self.f.call(DOUBLE, "PyFloat_AsDouble", number)
        overflow = self.f.slot(I32, "overflow")
        result = self.f.call(I64, "PyLong_AsLongLongAndOverflow", number, overflow)
        self.require(self.f.binary("icmp eq", self.f.load(I32, overflow), 0))
        return result

    def _load_field(self, address: Operand, offset: int, type: Type) -> Operand:
        return self.f.load(type, self.f.offset(address, I8, I64.constant(offset)))


def _slot_offset(owner: object, name: str) -> int | None:
    """Where an instance keeps this one of its class's `__slots__`."""
    kind = type(owner)
    descriptor = vars(kind).get(name) if name in vars(kind).get("__slots__", ()) else None
    if not isinstance(descriptor, MemberDescriptorType) or "__getattribute__" in vars(kind):
        return None
    definition = _word(id(descriptor) + MemberDescriptorType.__basicsize__ - 8)  # a PyMemberDef
    offset = _word(definition + 16)
    return offset if offset < kind.__basicsize__ and _word(id(owner) + offset) == id(getattr(owner, name)) else None


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value
