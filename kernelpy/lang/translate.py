"""Turns a Python function into a program, inlining all that it calls."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping
from types import FunctionType, MethodType
from typing import Any

from kernelpy import limits, reflection
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.complex import ComplexParam
from kernelpy.ir.nodes import Buffer, Param, Program, Value
from kernelpy.ir.types import DType
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.data_classes import class_of
from kernelpy.lang.frames import Closure, Frame
from kernelpy.lang.guards import Guard
from kernelpy.lang.history import CopyNeeded, History
from kernelpy.lang.intrinsics.derivatives import declared_derivative, with_derivative
from kernelpy.lang.known_functions import implementation
from kernelpy.lang.missing_functions import cannot_call, check_arguments, inlining
from kernelpy.lang.scalars import Scalar, as_python, pair, typed
from kernelpy.lang.source import source_of
from kernelpy.lang.statements import Statements
from kernelpy.lang.structs import like
from kernelpy.lang.tables import captured
from kernelpy.lang.tracer import Tracer, is_intrinsic

_OPERATIONS_PER_CALL = 8  # binding the arguments takes as long as that many


def translate(
    function: FunctionType,
    arguments: Mapping[str, Any],
    program: Program,
    default_int: DType,
    default_float: DType,
    range_of: Callable[[Param, int], tuple[int, int] | None] = lambda param, limit: None,
    translator: type[Call] | None = None,
) -> tuple[Guard, ...]:
    """Fills the body of `program`, and returns the conditions under which that body stays right.

    An argument is a `Value`, a `Buffer`, a compile-time constant or a tuple of these. A program without
    a grid is a library routine, and ends with its result. `range_of` bounds an integer of the launch.
    """
    copied: dict[Hashable, str] = {}
    spent, refusal, reached = 0, None, 0
    while True:
        tracer = Tracer(program, default_int, default_float, History(copied, uses_vectors=refusal is None))
        tracer.range_of, tracer.budget.reread_operations = range_of, spent
        try:
            _read(function, arguments, tracer, translator or Call)
            return tracer.guards.recorded()
        except CopyNeeded as need:
            assert not need.reasons.keys() <= copied.keys()
            copied |= need.reasons
        except CompileError as error:
            # A vector cannot do all that `np.zeros(3)` can, such as be filled by a helper. A local array can.
            if refusal is not None or not tracer.history.has_made_vectors:
                raise refusal if refusal and tracer.budget.statements <= reached else error from error.__cause__
            refusal, reached = error, tracer.budget.statements
        program.body.clear()
        spent = tracer.budget.reread_operations + tracer.budget.operations
        limits.REREAD_OPERATIONS.check(spent)


def _read(function: FunctionType, arguments: Mapping[str, Any], tracer: Tracer, translator: type[Call]) -> None:
    frame = Frame(source_of(function), function, {})
    tracer.where = frame.locate(frame.source.node)
    with tracer.active():
        frame.variables = {name: traced(value) for name, value in arguments.items()}
        result = translator(frame).function_body()
        if not tracer.program.grid:
            tracer.emit(ops.RESULT, typed(result))


def traced(argument: Any) -> Any:
    if isinstance(argument, Buffer):
        return ArrayView(argument)
    if isinstance(argument, tuple):
        items = list(map(traced, argument))
        return argument if all(map(operator.is_, items, argument)) else like(argument, items)
    if isinstance(argument, ComplexParam):
        return pair(*map(traced, argument.parts))
    if isinstance(argument, Param) and argument.is_python:
        return as_python(argument)
    return Scalar(argument) if isinstance(argument, Value) else argument


class Call(Statements):
    def call(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        known = implementation(function, args, keywords)
        if known is not None:
            return self._known(function, known, args, keywords)
        if isinstance(function, Closure):
            frame = Frame(function.source, function.enclosing.function, {}, function.enclosing)
            return self._inline(frame, function.signature, args, keywords)
        if str(getattr(function, "__module__", "")).partition(".")[0] == "numpy":
            raise cannot_call(function)
        if isinstance(function, FunctionType):
            with inlining(function):
                return (self._with_budget if is_intrinsic(function) else self._helper)(function, args, keywords)
        if isinstance(function, MethodType):
            return self.call(function.__func__, [function.__self__, *args], keywords)
        if isinstance(function, functools.partial):
            return self.call(function.func, [*function.args, *args], self.keywords(function.keywords) | keywords)
        if isinstance(getattr(function, "python_function", None), FunctionType):  # another kernel, as a helper
            if getattr(function, "_is_raw", False):
                raise CompileError(f"{function.__name__} is a raw kernel, which has no Python to inline", "Launch it.")
            return self.call(function.python_function, args, keywords)
        kind = class_of(function)
        if isinstance(kind.__call__, FunctionType) and not isinstance(function, type):
            return self.call(self.frame.observe(getattr, kind, "__call__"), [function, *args], keywords)
        raise cannot_call(function)

    def _known(self, function: Any, known: Callable[..., Any], args: list[Any], keywords: dict[str, Any]) -> Any:
        try:
            return self._with_budget(known, args, keywords)
        except TypeError:
            check_arguments(function, known, args, keywords)
            raise

    def _with_budget(self, function: Callable[..., Any], args: list[Any], keywords: dict[str, Any]) -> Any:
        self.b.budget.spend_on_contents(*args, *keywords.values())
        self.b.call = self.call
        result = function(*args, **keywords)
        self.b.budget.spend_on_contents(result)
        return result

    def _helper(self, function: FunctionType, args: list[Any], keywords: dict[str, Any]) -> Any:
        frame = Frame(source_of(function), function, {})
        frame.observe(getattr, function, "__code__")  # notebooks reload a module by replacing these
        if function.__defaults__:
            frame.observe(getattr, function, "__defaults__")
        if function.__kwdefaults__:
            self.keywords(frame.observe(getattr, function, "__kwdefaults__"))
        signature = reflection.signature(function, follow_wrapped=False)
        inline = functools.partial(self._inline, frame, signature)
        if self.b.program.marks_derivatives and (slopes := frame.observe(declared_derivative, function)):
            return with_derivative(function, inline, functools.partial(self.call, slopes), args, keywords)
        return inline(args, keywords)

    def _inline(self, frame: Frame, signature: inspect.Signature, args: list[Any], keywords: dict[str, Any]) -> Any:
        name = frame.source.name
        caller: Frame | None = self.frame
        while caller is not None:
            if caller.identity() == frame.identity():
                raise CompileError(f"{name}() calls itself, and a kernel cannot recurse", "Write it as a loop.")
            caller = caller.caller
        try:
            bound = signature.bind(*args, **keywords)
        except TypeError as error:
            raise CompileError(f"{name}(): {error}", f"It is defined as {name}{signature}.") from None
        bound.apply_defaults()
        for parameter in signature.parameters.values():
            if parameter.kind is parameter.VAR_POSITIONAL:
                self.b.budget.spend_on_contents(bound.arguments[parameter.name])
        frame.variables = {key: captured(value, key) for key, value in bound.arguments.items()}
        frame.caller, frame.call_site = self.frame, self.b.where
        self.b.budget.spend(_OPERATIONS_PER_CALL)
        return type(self)(frame).function_body()
