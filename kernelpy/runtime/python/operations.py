"""Has the front end translate one operation on values that are at hand, and runs the result."""

from __future__ import annotations

import ast
import copy
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, GeneratorType, MethodType
from typing import Any

import numpy as np

from kernelpy import reflection
from kernelpy.errors import CompileError
from kernelpy.ir.nodes import const
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.data_classes import class_of
from kernelpy.lang.frames import Closure, Frame
from kernelpy.lang.history import CopyNeeded
from kernelpy.lang.iterables import as_runtime_range, items_of
from kernelpy.lang.records import Records
from kernelpy.lang.source import Source
from kernelpy.lang.streams import Nested
from kernelpy.lang.tables import captured
from kernelpy.lang.translate import Call
from kernelpy.runtime.python.values import changeable, evaluated, plain, this_thread, variable

_SOURCE = "__kernelpy_source__"  # an attribute of each function that a kernel defines


class Given(ast.expr):
    """An operand that CPython has evaluated."""

    _fields = ()
    held: Any


class _Raised(BaseException):
    """Carries an error of the user's code past the front end, which would take it for a `CompileError`."""


@dataclass
class Operation:
    """One node of a function, which is being evaluated."""

    source: Source
    function: FunctionType
    node: Any
    in_python: Callable[[Any], Any]  # the rewritten form of a function, or None

    def given(self, value: Any) -> Given:
        node = Given()
        node.held = value
        return ast.copy_location(node, self.node)

    def on(self, node: Any, *operands: Any) -> Any:
        """A copy of `node`, with these in place of its operands."""
        new, (first, *others) = copy.copy(node), map(self.given, operands)
        if isinstance(node, ast.BinOp):
            new.left, new.right = first, *others
        elif isinstance(node, ast.Compare):
            new.left, new.comparators = first, others
        elif isinstance(node, ast.UnaryOp):
            new.operand = first
        elif isinstance(node, ast.Subscript):
            new.value, new.slice = first, *others
        else:
            new.value = first
        return new

    def run(self, translate: Callable[[Call], Any], copied: Mapping[Hashable, str] = {}) -> Any:
        thread = this_thread()
        thread.catch_up()  # with anything that was typed into a debugger
        translator = _Translator(Frame(self.source, self.function, {}))
        thread.in_python, where = self.in_python, self.source.locate(self.node)
        try:
            with thread.translating(where, translator.call, copied):
                result = evaluated(translate(translator))
        except CopyNeeded as need:
            return self.run(translate, {**copied, **need.reasons})
        except CompileError as error:
            error.where = error.where or where
            raise
        except _Raised as raised:
            raise raised.args[0] from None
        thread.catch_up()
        return changeable(result)

    def items(self, iterable: Any, are_constants: bool = False) -> Iterator[Any]:
        """What a loop gets. A range gives run-time numbers, unless the compiler would unroll it."""
        if isinstance(iterable, Nested):
            for item in self.items(iterable.outer):
                yield from self.items(self.run(functools.partial(lambda item, _: iterable.inner(item), item)))
        elif isinstance(iterable, np.ndarray) and not iterable.flags.writeable:
            yield from self.items(self.run(lambda _: operand(iterable)), are_constants)
        elif (counted := as_runtime_range(iterable)) is None:
            yield from iterable
        elif are_constants:
            yield from self.run(lambda _: items_of(iterable))
        else:
            bounds = self.run(lambda _: counted.bounds())
            for index in range(*(int(this_thread().array(bound)) for bound in bounds)):
                counter = variable(bounds[0].dtype, np.asarray(index, object))
                if index >= 0:  # so that it can be the length of a local array
                    this_thread().between[counter.value] = None, const(bounds[0].dtype, index)
                yield self.run(functools.partial(lambda counter, _: counted.item(counter), counter))

    def unpacked(self, value: Any, target: Any = None) -> Any:
        """With the items of each array that a tuple of targets takes apart."""
        if not isinstance(target := target or self.node, ast.Tuple | ast.List):
            return value
        items = self.run(lambda _: items_of(operand(value))) if isinstance(value, ArrayView | Records) else value
        if isinstance(items, tuple) and len(items) == len(target.elts):
            return tuple(map(self.unpacked, items, target.elts))
        return items


def define(function: FunctionType, source: Source) -> FunctionType:
    setattr(function, _SOURCE, source)
    return function


def is_defined_in_a_kernel(function: object) -> bool:
    return isinstance(function, FunctionType) and hasattr(function, _SOURCE)


def operand(value: Any) -> Any:
    """To the front end, lists and generators are tuples, and a read-only array is a table."""
    if type(value) is np.ndarray and not value.flags.writeable:
        return captured(value, "this table")
    if type(value) in (list, GeneratorType):
        return tuple(map(operand, value))
    if type(value) is tuple and any(type(item) in (list, tuple) for item in value):
        return tuple(map(operand, value))
    return value


class _Translator(Call):
    def visit_Given(self, node: Given) -> Any:
        return node.held

    def call(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        """The user's function runs in CPython, unless the call is inside a loop or a branch that is being emitted."""
        thread = this_thread()
        is_users = isinstance(function, FunctionType) and thread.launch.joins.is_users(function)
        if is_users and thread.block is thread.pending and (native := thread.in_python(function)):
            return self._in_python(native, args, keywords)
        return super().call(_closure(function) if is_defined_in_a_kernel(function) else function, args, keywords)

    def _in_python(self, function: Callable[..., Any], args: list[Any], keywords: dict[str, Any]) -> Any:
        thread = this_thread()
        thread.is_translating = False
        try:
            thread.catch_up()
            return function(*args, **keywords)
        except Exception as error:
            raise _Raised(error) from None
        finally:
            thread.is_translating = True


def _closure(function: FunctionType) -> Closure:
    source, cells = (
        getattr(function, _SOURCE),
        zip(function.__code__.co_freevars, function.__closure__ or (), strict=True),
    )
    variables = {name: operand(cell.cell_contents) for name, cell in cells}
    return Closure(source, reflection.signature(function, follow_wrapped=False), Frame(source, function, variables))


def in_plain_python(node: Any, *operands: Any) -> Any:
    """The same operation, on something that a kernel has no use for."""
    first, *others = plain(operands)
    if isinstance(node, ast.Attribute):
        return getattr(operands[0], node.attr)
    if isinstance(node, ast.Subscript):
        return operator.getitem(operands[0] if isinstance(operands[0], list | tuple) else first, *others)
    kind = type(node.ops[0] if isinstance(node, ast.Compare) else node.op)
    return _OPERATORS[kind](first, *others)


def _operator(kind: type[Any]) -> Callable[..., Any]:
    a, b = ast.Name("a", ast.Load()), ast.Name("b", ast.Load())
    tree: Any = ast.parse("lambda a, b=None: 0", mode="eval")
    if issubclass(kind, ast.cmpop):
        tree.body.body = ast.Compare(a, [kind()], [b])
    else:
        tree.body.body = ast.BinOp(a, kind(), b) if issubclass(kind, ast.operator) else ast.UnaryOp(kind(), a)
    return eval(compile(ast.fix_missing_locations(tree), __file__, "eval"))  # type: ignore[no-any-return]


_OPERATORS = {
    kind: _operator(kind) for base in (ast.operator, ast.cmpop, ast.unaryop) for kind in base.__subclasses__()
}


def unbound(function: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function behind a method, a partial, a kernel or a callable object, and the arguments that those add."""
    if isinstance(function, MethodType):
        inner, args, keywords = unbound(function.__func__)
        return inner, (*args, function.__self__), keywords
    if isinstance(function, functools.partial):
        inner, args, keywords = unbound(function.func)
        return inner, (*args, *function.args), keywords | function.keywords
    if isinstance(getattr(function, "python_function", None), FunctionType) and not function._is_raw:
        return function.python_function, (), {}
    if not isinstance(function, type) and isinstance(class_of(function).__call__, FunctionType):
        return class_of(function).__call__, (function,), {}
    return function, (), {}
