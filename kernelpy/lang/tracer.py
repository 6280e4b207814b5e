"""The state of one translation, which the kernel's operators and intrinsics reach through `current()`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder, S
from kernelpy.ir.nodes import Block, Buffer, Const, Instr, Param, Position, Program, Subject, Value, constants
from kernelpy.ir.ops import Effect, Op
from kernelpy.ir.types import DType, f32, f64, is_python_int, python_float, python_int
from kernelpy.lang.budget import Budget
from kernelpy.lang.guards import Guards
from kernelpy.lang.history import History
from kernelpy.lang.virtual import VirtualBuffer

F = TypeVar("F", bound=Callable[..., Any])

_current: ContextVar[Tracer | None] = ContextVar("tracer", default=None)
_intrinsics: set[Callable[..., Any]] = set()


class Tracer(Builder):
    call: Callable[[Any, list[Any], dict[str, Any]], Any]  # inlines a function where the last intrinsic was called
    range_of: Callable[[Param, int], tuple[int, int] | None]  # in the launches that the code is for

    def __init__(self, program: Program, default_int: DType, default_float: DType, history: History) -> None:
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
        self.history = history
        self.between: dict[Value, tuple[Value | None, Value]] = {}  # bounds of counters and lengths; None is 0
        self.tables: dict[int, Any] = {}  # by the identity of each captured array
        self.iterators: dict[int, Any] = {}  # likewise
        self.repeating = 0  # how many bodies of loops and comprehensions are open, unrolled or not
        self._open_blocks = [self.block]

    def add(self, statement: S) -> S:
        self.budget.spend(1)
        return super().add(statement)

    def instruction(self, op: Op, args: tuple[Value, ...], dtype: DType, target: Subject | None = None) -> Value:
        if isinstance(target, VirtualBuffer):
            return target.emit(op, args, dtype)
        if op.effect in (Effect.STORE, Effect.ATOMIC) or op is ops.BARRIER:
            self.history.note_write(target if isinstance(target, Buffer) else None)
        if is_python_int(dtype) and _may_wrap(op, args):  # folding would hide that
            return self.add(Instr(dtype, op, args, target))
        return super().instruction(op, args, dtype, target)

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        self._open_blocks.append(block)
        try:
            yield
        finally:
            self.block = outer
            self._open_blocks.pop()

    @contextmanager
    def trial(self) -> Iterator[None]:
        """What is translated here is thrown away. It may fail half way."""
        budget, guessing = self.budget.saved(), self.loops_guessing
        try:
            with self.inside([]):
                yield
        finally:
            self.loops_guessing = guessing
            self.budget.restore(budget)

    @contextmanager
    def repeated(self) -> Iterator[None]:
        self.repeating += 1
        try:
            yield
        finally:
            self.repeating -= 1

    def is_in_scope(self, number: object) -> bool:
        if not isinstance(number, Value) or isinstance(number, Const | Param | Position):
            return True
        return any(number in block for block in self._open_blocks)

    def python_type(self, usual: DType) -> DType:
        """The type of a Python number that is usually held as `usual`. The maths library picks its own widths."""
        if not self.program.grid or usual is f64 or is_python_int(usual):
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
