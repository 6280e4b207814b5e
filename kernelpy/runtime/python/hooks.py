"""What rewritten code calls. Each hook first takes the number of its node."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from kernelpy.errors import CompileError
from kernelpy.ir.types import bool_
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.intrinsics.maths import to_bool
from kernelpy.lang.intrinsics.threads import shared
from kernelpy.lang.known_functions import implementation
from kernelpy.lang.scalars import Scalar
from kernelpy.lang.source import Source, source_of
from kernelpy.lang.streams import Nested
from kernelpy.lang.tracer import is_intrinsic
from kernelpy.lang.translate import Call
from kernelpy.lang.vectors import Compound, Matrix
from kernelpy.runtime.python import operations, values
from kernelpy.runtime.python.executing import memories, memory_of, real_buffer
from kernelpy.runtime.python.joining import JoinHooks
from kernelpy.runtime.python.operations import Operation, operand
from kernelpy.runtime.python.rewriting import rewritten
from kernelpy.runtime.python.values import is_foreign, plain, this_thread

_INSPECTING = (isinstance, type, str, getattr, hasattr)  # which the compiler takes only on constants
_UNKNOWN = object()
_rewritten: WeakKeyDictionary[FunctionType, tuple[CodeType, CodeType]] = WeakKeyDictionary()


def with_hooks(function: FunctionType) -> FunctionType:
    old, code = _rewritten.get(function, (None, None))
    if code is None or old is not function.__code__:
        hooks = Hooks(source_of(function), function)
        code = rewritten(hooks.source, function.__code__, hooks, hooks.nodes)
        _rewritten[function] = function.__code__, code
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    new = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def in_python(function: Any) -> Any:
    """The form of a helper that CPython runs. None for anything else, which is the front end's or plain Python's."""
    if not isinstance(function, FunctionType) or is_intrinsic(function):
        return None
    if operations.is_defined_in_a_kernel(function):
        return function
    joins = this_thread().launch.joins
    try:
        return with_hooks(function) if joins.is_users(function) or function.__code__ in joins.inlined else None
    except CompileError:  # it has no source
        return None


class Hooks(JoinHooks):
    def __init__(self, source: Source, function: FunctionType) -> None:
        # A copy, since the function must not be kept alive by its own entry among those that are rewritten.
        self.function = FunctionType(function.__code__, function.__globals__, None, None, function.__closure__)
        self.source, self.nodes = source, list[Any]()

    def _operation(self, number: int) -> Operation:
        return Operation(self.source, self.function, self.nodes[number], in_python)

    # Operations

    def evaluate(self, number: int, *operands: Any) -> Any:
        node, operation = self.nodes[number], self._operation(number)
        if isinstance(node, ast.Attribute) and isinstance(operands[0], ModuleType | list):
            return getattr(operands[0], node.attr)
        if isinstance(node, ast.Subscript) and isinstance(operands[0], list) and is_foreign(tuple(operands[0])):
            return operations.in_plain_python(node, *operands)
        try:
            result = operation.run(lambda front: front.visit(operation.on(node, *map(operand, operands))))
        except CompileError:
            if not is_foreign(operands):
                raise
            return operations.in_plain_python(node, *operands)
        if isinstance(node, ast.Subscript) and isinstance(operands[0], Matrix) and isinstance(operands[1], Scalar):
            return operands[0][plain(operands[1])]  # the row itself, which `m[r][c] = x` changes
        return result

    def compare(self, number: int, left: Any, right: Any) -> Any:
        result = self.evaluate(number, left, right)
        this_thread().compared = right
        return result

    def compared(self, number: int) -> Any:
        """The right operand of the comparison that was just made."""
        return this_thread().compared

    def holds(self, number: int, value: Any) -> bool:
        known = (
            value if is_foreign(value) or type(value) is bool else self._operation(number).run(lambda _: to_bool(value))
        )
        this_thread().tested = value
        return bool(known)

    def held(self, number: int) -> Any:
        """What was just tested."""
        return this_thread().tested

    def negated(self, number: int, holds: bool) -> Any:
        return values.variable(bool_, np.asarray(not holds))

    def is_unchecked(self, number: int) -> bool:
        return not this_thread().program.checked

    def items(self, number: int, iterable: Any) -> Iterator[Any]:
        operation = self._operation(number)
        return map(operation.unpacked, operation.items(iterable))

    def unrolled(self, number: int, iterable: Any) -> Iterator[Any]:
        is_run_time = this_thread().launch.joins.counters.get(self.nodes[number], False)
        operation = self._operation(number)
        return map(operation.unpacked, operation.items(iterable, isinstance(iterable, range) and not is_run_time))

    def unpacked(self, number: int, value: Any) -> Any:
        return self._operation(number).unpacked(value)

    # Assignments

    def target(self, number: int, owner: Any) -> Any:
        return _Target(partial(self._assign, number, owner))

    def _assign(self, number: int, owner: Any, index: Any, value: Any) -> None:
        operation = self._operation(number)
        is_attribute = isinstance(node := operation.node, ast.Attribute)
        if isinstance(owner, Compound):
            index = owner._named(index) if is_attribute else plain(index)
            operation.run(lambda _: values.assign_components(owner, index, operand(value)))
        elif is_foreign(owner):
            (setattr if is_attribute else operator.setitem)(owner, plain(index), plain(value))
        else:
            operation.run(lambda front: front.assign(operation.on(node, owner, index), operand(value)))

    def place(self, number: int, *parts: Any) -> tuple[Any, ...]:
        """As in Python, the target of an augmented assignment is read before its right side is evaluated."""
        thread = this_thread()
        return number, parts, self.evaluate(number, *parts), thread.stores, thread.workgroup.switches

    def update(self, number: int, place: tuple[Any, ...], value: Any) -> None:
        (target, parts, old, stores, switches), operation, thread = place, self._operation(number), this_thread()
        node, (owner, *index) = operation.node, parts
        if isinstance(owner, Compound) or is_foreign(owner):
            new = self._combined(operation, old, value)
            return self._assign(target, owner, index[0] if index else node.target.attr, new)
        # An update is atomic, so it is read again. Only what this thread has written to it since is lost.
        if isinstance(old, Scalar) and thread.stores != stores and thread.workgroup.switches == switches:
            self._assign(target, owner, index[0] if index else None, old)
        new = ast.AugAssign(operation.on(node.target, *parts), node.op, operation.given(operand(value)))
        operation.run(lambda front: front.visit(ast.copy_location(new, node)))
        return None

    def augmented(self, number: int, old: Any, value: Any) -> Any:
        operation = self._operation(number)
        if isinstance(old, ArrayView):
            node = ast.copy_location(
                ast.AugAssign(operation.node.target, operation.node.op, operation.given(value)), operation.node
            )

            def translate(front: Call) -> Any:
                front.frame.variables[operation.node.target.id] = old
                front.visit(node)
                return front.frame.variables[operation.node.target.id]

            return operation.run(translate)
        new = self._combined(operation, old, value)
        if not (isinstance(old, Compound) and old._is_ndarray):
            return new
        operation.run(lambda _: values.assign_components(old, slice(None), new))
        return old

    def _combined(self, operation: Operation, old: Any, value: Any) -> Any:
        if is_foreign(old):
            return operations.in_plain_python(operation.node, old, value)
        return operation.run(lambda front: front.operate(operation.node.op, old, operand(value), in_place=True))

    # Calls

    def defining(self, number: int) -> Callable[[FunctionType], FunctionType]:
        return partial(operations.define, source=replace(self.source, node=self.nodes[number]))

    def callee(self, number: int, function: Any) -> Any:
        """It is called from the kernel's own frame, which is where `breakpoint` stops, and what a traceback shows."""
        node, (inner, args, keywords) = self.nodes[number], operations.unbound(function)
        if helper := in_python(inner):
            return partial(helper, *args, **keywords)
        return (
            partial(self._call, number, function) if node.args or node.keywords or _is_known(function, []) else function
        )

    def _call(self, number: int, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if (function is all or function is any) and args and type(args[0]) is GeneratorType:
            return values.variable(bool_, np.asarray(function(self.holds(number, item) for item in args[0])))
        given = [tuple(arg) if type(arg) is GeneratorType else arg for arg in args]

        if (function is min or function is max) and len(given) == 1 and type(given[0]) in (tuple, list):
            given[0] = _as_sequence(given[0])

        def translate(front: Call) -> Any:
            if not _is_known(function, operands := [*map(operand, given)]):
                return _UNKNOWN
            return front.call(function, operands, {name: operand(value) for name, value in keywords.items()})

        try:
            if (result := self._operation(number).run(translate)) is _UNKNOWN:
                return _call_plainly(function, *given, **keywords)
        except CompileError:
            is_ours = str(getattr(function, "__module__", "")).startswith("kernelpy")
            if is_ours or not (function in _INSPECTING or is_foreign(tuple(given))):
                raise
            return _call_plainly(function, *given, **keywords)
        if function is shared:  # every thread comes to each call the same number of times
            thread = this_thread()
            thread.allocations[self, number] += 1
            key = self, number, thread.allocations[self, number]
            memories[real_buffer(result.buffer)] = thread.workgroup.shared.setdefault(key, memory_of(result.buffer))
        return result


class _Target:
    """Stands for the owner of an item or an attribute that is assigned."""

    def __init__(self, assign: Callable[[Any, Any], None]) -> None:
        vars(self)["assign"] = assign

    def __setitem__(self, index: Any, value: Any) -> None:
        vars(self)["assign"](index, value)

    __setattr__ = __setitem__


def _as_sequence(items: Any) -> Any:
    """The front end takes the extreme of nothing, or of tuples, only in a sequence that it goes through at run time."""
    return items if items and not isinstance(items[0], tuple) else Nested(tuple(items), lambda item: (item,))


def _is_known(function: Any, args: list[Any]) -> bool:
    """Whether the front end has a meaning for it. Python's own `print` shows more than a kernel's can."""
    inner = operations.unbound(function)[0]
    if isinstance(inner, FunctionType) and is_intrinsic(inner):
        return True
    return function is not print and any(implementation(each, args, {}) for each in (function, inner))


def _call_plainly(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    return function(*map(plain, args), **{name: plain(value) for name, value in keywords.items()})
