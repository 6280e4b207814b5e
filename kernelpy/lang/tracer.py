"""The state of one translation, which the kernel's operators and intrinsics reach through `current()`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder, S
from kernelpy.ir.nodes import Const, Instr, Program, Subject, Value, constants
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType, f32, f64, is_python_int, python_float, python_int
from kernelpy.lang.budget import Budget
from kernelpy.lang.guards import Guards

F = TypeVar("F", bound=Callable[..., Any])

_current: ContextVar[Tracer | None] = ContextVar("tracer", default=None)
_intrinsics: set[Callable[..., Any]] = set()


class Tracer(Builder):
    call: Callable[[Any, list[Any], dict[str, Any]], Any]  # inlines a function where the last intrinsic was called

    def __init__(self, program: Program, default_int: DType, default_float: DType) -> None:
        super().__init__()
        self.program = program
        self.block = program.body
        self.fast = program.fast_math
        self.default_int = default_int
        self.default_float = default_float
        self.guards = Guards()
        self.loops_guessing = 0  # how many of the open loops are being read for the first time
        self.guesses_overruled = 0  # how often a provisional scalar has taken another type
        self.budget = Budget()

    def add(self, statement: S) -> S:
        self.budget.spend(1)
        return super().add(statement)

    def instruction(self, op: Op, args: tuple[Value, ...], dtype: DType, target: Subject | None = None) -> Value:
        if is_python_int(dtype) and _may_wrap(op, args):  # folding would hide that
            return self.add(Instr(dtype, op, args, target))
        return super().instruction(op, args, dtype, target)

    def python_type(self, usual: DType) -> DType:
        """The type of a Python number that is usually held as `usual`. The maths library picks its own widths."""
        if not self.program.grid or usual is f64:
            return usual
        return python_float if usual is f32 else python_int(usual)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def _may_wrap(op: Op, args: tuple[Value, ...]) -> bool:
    """Whether these are constants, of which the result may not fit 64 bits."""
    if not (args and all(isinstance(arg, Const) for arg in args)):
        return False
    first, last = (abs(int(number)).bit_length() for number in constants((args[0], args[-1])))
    count = min(2**last, 64)
    return {ops.MUL: first + last, ops.SHL: first + count, ops.POW: first * count}.get(op, max(first, last) + 1) > 63


def is_tracing() -> bool:
    return _current.get() is not None


def current() -> Tracer:
    tracer = _current.get()
    if tracer is None:
        raise RuntimeError("this function works only inside a kernel; launch one with kernel[grid](arguments)")
    return tracer


def intrinsic(function: F) -> F:
    """Marks a function that translation calls on traced values, where it would inline any other."""
    _intrinsics.add(function)
    return function


def is_intrinsic(function: Callable[..., Any]) -> bool:
    return function in _intrinsics
