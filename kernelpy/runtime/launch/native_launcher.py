"""Compiles a plan to a builtin function, which does what its Python launcher does, and reads arrays in place.

Its integers have 64 bits. It declines a call for which that is too few, and the Python launcher then takes the call.
"""

from __future__ import annotations

import ctypes
import operator
import struct
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from kernelpy.backends.cpu.assembly import I1, I8, I32, I64, PTR, VOID, Operand, Type
from kernelpy.backends.device import NativeCall
from kernelpy.ir.types import i64
from kernelpy.runtime.launch import plan
from kernelpy.runtime.launch.cpython import NULL, Builtin, first_argument_binder
from kernelpy.runtime.launch.layouts import Layouts

_DOUBLE = Type("double")
_PREDICATES = {"is": "eq", "is not": "ne", "==": "eq", "!=": "ne", "<=": "sle"}
_LOOKUPS = {operator.getitem: "PyObject_GetItem", getattr: "PyObject_GetAttr"}


def native_binding(
    counts: range, preferred: list[Callable[..., bool]], search: Callable[..., None], bind: Callable[..., None]
) -> Callable[[Any], Callable[..., None]]:
    """A function from a grid to its launch, which does without Python where a call has only positional arguments.

    If their number, with the grid, is among `counts`, it adds None for each option, and tries `preferred[0]` and then
    `search`. Any other call goes to `bind` as it came.
    """
    f = Builtin(takes_keywords=True)
    in_python = f.label("in_python")
    f.leave_unless(f.binary("icmp eq", f.keywords, NULL), in_python)
    f.leave_unless(f.binary("icmp ult", f.binary("sub", f.count, f.word(counts.start)), f.word(len(counts))), in_python)
    # `torch.compile` replaces the frame evaluator, and would trace whatever Python a launcher calls.
    evaluator = f.call(PTR, "_PyInterpreterState_GetEvalFrameFunc", f.call(PTR, "PyInterpreterState_Get"))
    usual = ctypes.cast(ctypes.pythonapi._PyEval_EvalFrameDefault, ctypes.c_void_p).value or 0
    f.leave_unless(f.binary("icmp eq", evaluator, f.word(usual, PTR)), in_python)

    count = f.binary("add", f.count, 2)
    call = f.emit(PTR, f"alloca ptr, {count}")
    f.copy(call, f.arguments, f.binary("mul", f.count, 8))
    for back in (1, 2):
        f.store(f.known(None), f.offset(call, PTR, f.binary("sub", count, back)))
    launcher = f.owned(f.call(PTR, "PySequence_GetItem", f.known(preferred), I64.constant(0)))
    has_launched = f.owned(f.call(PTR, "PyObject_Vectorcall", launcher, call, count, NULL))
    with f.when(f.binary("icmp eq", has_launched, f.known(True))):
        f.leave_with(None)
    f.leave(f.call(PTR, "PyObject_Vectorcall", f.known(search), call, count, NULL))
    f.start(in_python)
    f.leave(f.call(PTR, "PyObject_Vectorcall", f.known(bind), f.arguments, f.count, f.keywords))
    return first_argument_binder(f.finish())


class Emitter:
    def __init__(self, layouts: Layouts) -> None:
        self._f, self._layouts = Builtin(), layouts
        self._decline = self._f.label("decline")
        self._computed: dict[tuple[plan.Value, Type], Operand] = {}  # by this point

    def compile(self, launch: plan.LaunchPlan) -> Callable[..., bool]:
        f = self._f
        self._require(f.binary("icmp eq", f.count, launch.inputs))
        for guard in launch.guards:
            self._guard(guard)
        self._launch(launch)
        if not launch.is_delegated:
            f.known(launch.device)  # which owns the counter
            counter = f.word(ctypes.addressof(launch.device._launches), PTR)
            f.store(f.binary("add", f.load(I64, counter), 1), counter)
        f.leave_with(True)
        f.start(self._decline)
        f.leave_with(False)
        return f.finish()

    def _require(self, condition: Operand) -> None:
        self._f.leave_unless(condition, self._decline)

    # Guards

    def _guard(self, guard: plan.Guard) -> None:
        f = self._f
        match guard:
            case plan.Compare():
                self._require(self._compare(guard))
            case plan.AnyOf(alternatives):
                passed, certain = f.label("passed"), None
                for alternative in alternatives:
                    f.leave_unless(f.invert(self._compare(alternative)), passed)
                    certain = self._computed.copy() if certain is None else certain
                f.jump(self._decline)
                f.start(passed)
                self._computed = certain or {}
            case plan.FloatInRange(value, above, at_most):
                size = f.intrinsic("fabs", self._as(_DOUBLE, value))
                is_zero, is_large, is_small = (
                    f.binary(f"fcmp {predicate}", size, _DOUBLE.constant(f"{bound:.17e}"))
                    for predicate, bound in (("oeq", 0), ("ogt", above), ("ole", at_most))
                )
                self._require(f.binary("or", is_zero, f.binary("and", is_large, is_small)))
            case plan.Unchanged(observed):
                with f.unless(self._is_same_object(observed.read, observed.args, observed.expected)):
                    holds = f.checked(f.vectorcall(observed.holds, []))
                    f.call(VOID, "Py_DecRef", holds)
                    self._require(f.binary("icmp eq", holds, f.known(True)))

    def _compare(self, guard: plan.Compare) -> Operand:
        type = PTR if guard.op.startswith("is") else I64
        return self._f.binary(f"icmp {_PREDICATES[guard.op]}", self._as(type, guard.left), self._as(type, guard.right))

    def _is_same_object(self, read: Callable[..., Any], args: Sequence[Any], expected: object) -> Operand:
        """A quick test that the guard holds, for the commonest reads."""
        if read not in (operator.contains, *_LOOKUPS):
            return I1.constant("false")
        f, name = self._f, _LOOKUPS.get(read) if len(args) == 2 else None
        operands = [f.known(sys.intern(arg) if type(arg) is str else arg) for arg in args]
        found = f.call(PTR, name, *operands) if name else f.vectorcall(read, operands)
        with f.unless(f.binary("icmp ne", found, NULL)):
            f.call(VOID, "PyErr_Clear")  # the general path will meet the error again
        f.call(VOID, "Py_DecRef", found)
        return f.binary("icmp eq", found, f.known(expected))

    # Values

    def _as(self, type: Type, value: plan.Value) -> Operand:
        """The value as an object, an i64 or a double."""
        if (value, type) not in self._computed:
            self._computed[value, type] = self._compute(value) if _type_of(value) == type else self._unbox(value, type)
        return self._computed[value, type]

    def _unbox(self, value: plan.Value, type: Type) -> Operand:
        f, boxed = self._f, self._as(PTR, value)
        if type == _DOUBLE:
            return f.call(_DOUBLE, "PyFloat_AsDouble", boxed)
        overflow = f.slot(I32, "overflow")
        number = f.call(I64, "PyLong_AsLongLongAndOverflow", boxed, overflow)
        self._require(f.binary("icmp eq", f.load(I32, overflow), 0))
        return number

    def _compute(self, value: plan.Value) -> Operand:
        f, numpy = self._f, self._layouts.numpy
        match value:
            case int():
                return I64.constant(value) if i64.min <= value <= i64.max else self._give_up()
            case plan.Input(position):
                return f.field(f.arguments, 8 * position)
            case plan.Known():
                return f.known(value.value)
            case plan.Field(owner, name):
                held = f.field(self._as(PTR, owner), self._layouts.slots[name])
                self._require(f.binary("icmp ne", held, NULL))
                return held
            case plan.NumPyField(array, "ndim" | "flags" as name):
                return f.convert("zext", f.field(self._as(PTR, array), numpy[name], I32), "i64")
            case plan.NumPyField(array, name):
                return f.field(self._as(PTR, array), numpy[name], _type_of(value))
            case plan.Item(plan.NumPyField() as row, position):
                return f.field(self._compute(row), 8 * position, I64)
            case plan.Item(of, position):
                return f.checked(f.call(PTR, "PyTuple_GetItem", self._as(PTR, of), I64.constant(position)))
            case plan.Call(function, (argument,)) if function is type:
                return f.field(self._as(PTR, argument), self._layouts.type)
            case plan.Call(function, (argument,)) if function is len:
                return f.call(I64, "PyObject_Size", self._as(PTR, argument))
            case plan.Call(function, arguments):
                return f.owned(f.vectorcall(function, [self._as(PTR, argument) for argument in arguments]))
        return self._arithmetic(value.op, self._as(I64, value.left), self._as(I64, value.right))

    def _arithmetic(self, op: str, a: Operand, b: Operand) -> Operand:
        f = self._f
        match op:
            case "+" | "*":
                pair = f.call(Type("{i64, i1}"), f"llvm.s{'add' if op == '+' else 'mul'}.with.overflow.i64", a, b)
                self._require(f.invert(f.emit(I1, f"extractvalue {pair}, 1")))
                return f.emit(I64, f"extractvalue {pair}, 0")
            case "&":
                return f.binary("and", a, b)
            case "min" | "max":
                return f.intrinsic(f"s{op}", a, b)
            case "//":
                self._require(f.binary("icmp sgt", b, 0))
                return f.binary("add", f.binary("sdiv", a, b), f.binary("ashr", f.binary("srem", a, b), 63))
            case "**" if a.text == "2":
                self._require(f.binary("icmp ult", b, 63))
                return f.binary("shl", I64.constant(1), b)
        return self._give_up()

    def _give_up(self) -> Operand:
        self._require(I1.constant("false"))
        return I64.constant(0)

    # The launch

    def _launch(self, launch: plan.LaunchPlan) -> None:
        f, native = self._f, launch.device._native_calls.get(launch.run)
        block, size = self._pack(launch.slots)
        grid = [self._as(I64, length) for length in launch.grid]
        storages = [self._as(PTR, storage) for storage in launch.storages]
        for notification in launch.notifications:  # after these, the call cannot be declined
            self._as(PTR, notification)

        in_python, done = f.label("in_python"), f.label("done")
        if native:
            threads = reduce(partial(f.binary, "mul"), grid[:-1], self._divide_up(grid[-1], native.coarsening))
            groups = self._divide_up(threads, native.group_threads)
            if native.resident_groups:
                groups = f.intrinsic("smin", groups, f.word(native.resident_groups))
            f.leave_unless(f.binary("icmp sle", groups, f.word(native.most_groups)), in_python)
            self._call_natively(native, groups, block, size, in_python)
            f.jump(done)
        f.start(in_python)
        packed = f.call(PTR, "PyBytes_FromStringAndSize", block, size)
        f.call_with(launch.run, f"N({'L' * len(grid)})({'O' * len(storages)})", packed, *grid, *storages)
        f.start(done)

    def _pack(self, slots: Sequence[plan.Slot]) -> tuple[Operand, Operand]:
        """The argument block, on the stack, and its size."""
        f, sizes = self._f, [struct.calcsize(slot.format) for slot in slots]
        block, offset = f.slot(f"[{sum(sizes)} x i8]", "block"), 0
        for (format, value), size in zip(slots, sizes, strict=True):
            address = f.offset(block, I8, I64.constant(offset))
            if format.endswith("s"):
                f.copy(address, f.checked(f.call(PTR, "PyBytes_AsString", self._as(PTR, value))), I64.constant(size))
            elif format == "f4x":
                single = f.convert("fptrunc", self._as(_DOUBLE, value), "float")
                f.store(f.convert("zext", f.convert("bitcast", single, "i32"), "i64"), address)
            else:
                f.store(self._as(_DOUBLE if format == "d" else I64, value), address)
            offset += size
        return block, I64.constant(offset)

    def _divide_up(self, number: Operand, divisor: int) -> Operand:
        f = self._f
        return number if divisor == 1 else f.binary("udiv", f.binary("add", number, divisor - 1), divisor)

    def _call_natively(self, native: NativeCall, groups: Operand, block: Operand, size: Operand, other: str) -> None:
        """It jumps to the label `other` if the driver declines."""
        f, driver = self._f, native.driver
        named = {"groups": groups, "block": f.convert("ptrtoint", block, "i64")}
        if driver:
            stream = f.owned(f.vectorcall(driver.begin, []))
            f.leave_unless(f.binary("icmp ne", stream, f.known(None)), other)
            named["stream"] = f.call(I64, "PyLong_AsUnsignedLongLongMask", stream)
            f.copy(f.word(driver.block_address, PTR), block, size)
        words = [named[argument] if isinstance(argument, str) else f.word(argument) for argument in native.arguments]
        function, thread = f.word(native.function, PTR), f.call(PTR, "PyEval_SaveThread")
        status = f.emit(I32, f"call i32 {function.text}({', '.join(map(str, words))})")
        f.call(VOID, "PyEval_RestoreThread", thread)
        if driver:
            f.owned(f.vectorcall(driver.end, []))
        with f.unless(f.binary("icmp eq", status, 0)):
            f.call_with(native.fail, "Li", named["block"], status)


def _type_of(value: plan.Value) -> Type:
    """Whether machine code finds the value as an i64, or as an object."""
    match value:
        case plan.Item(plan.NumPyField(), _) | plan.NumPyField(_, "ndim" | "flags" | "data"):
            return I64
        case plan.Call(function, _):
            return I64 if function is len else PTR
    return I64 if isinstance(value, int | plan.Arithmetic) else PTR
