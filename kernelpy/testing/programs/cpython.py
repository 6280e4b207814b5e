"""The second oracle: CPython runs a program's source, with each thread as a generator.

CPython's types are dynamic, so where control flow joins it cannot know a variable's promoted type. A program
states that type in an annotation, which the compiler ignores and which is a cast here.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Generator, Sequence
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np

from kernelpy.ir.types import as_dtype, bool_, f32, f64, i32
from kernelpy.testing.programs.kernel_functions import BUILTINS, FUNCTIONS, Cast, zeros
from kernelpy.testing.programs.program import Program
from kernelpy.testing.programs.scalars import Array, Scalar, default_float

_COLLECTIVES = ("barrier", "group_sum", "group_scan", "group_min", "group_max")

Thread = Generator[tuple[Any, ...], Any, None]  # yields the name and the operand of each collective


def run_in_cpython(program: Program, arguments: Sequence[Any]) -> None:
    is_double = any(getattr(argument, "dtype", None) == np.float64 for argument in arguments)
    default_float.set(f64 if is_double else f32)
    sizes = program.workgroup or (1,) * len(program.grid)
    counts = tuple(-(-length // size) for length, size in zip(program.grid, sizes, strict=True))
    launch = _Launch(sizes, counts)
    names = {**BUILTINS, "kp": launch, "math": launch}
    exec(compile(_as_generators(program.source), "<generated>", "exec"), names)
    typed = [_typed(argument) for argument in arguments]
    with np.errstate(all="ignore"):
        for group in np.ndindex(counts):
            launch.run_group(group, {local: names["generated"](*typed) for local in np.ndindex(sizes)})


def _typed(argument: Any) -> Any:
    if isinstance(argument, np.ndarray):
        return Array(argument)
    if isinstance(argument, np.generic):
        return Scalar(as_dtype(argument.dtype), argument.item())
    return Scalar(default_float.get() if isinstance(argument, float) else i32, argument)


class _Launch(SimpleNamespace):
    """Stands in for `kp`, and answers for the thread that is running."""

    def __init__(self, sizes: tuple[int, ...], counts: tuple[int, ...]) -> None:
        super().__init__(**FUNCTIONS)
        self._sizes, self._counts = sizes, counts

    def run_group(self, group: tuple[int, ...], threads: dict[tuple[int, ...], Thread]) -> None:
        self._group = group
        self._shared: dict[int, Array] = {}
        self._allocations = {local: itertools.count() for local in threads}
        answers: Sequence[Any] = [None] * len(threads)
        while True:
            requests = [self._resume(*thread, answer) for thread, answer in zip(threads.items(), answers, strict=True)]
            (collective,) = {request[0] for request in requests}
            if collective is None:
                return
            answers = _answers(collective, [request[-1] for request in requests])

    def _resume(self, local: tuple[int, ...], thread: Thread, answer: Any) -> tuple[Any, ...]:
        self._local = local
        try:
            return thread.send(answer)
        except StopIteration:
            return (None,)

    def shared(self, shape: Any, cast: Cast) -> Array:
        return self._shared.setdefault(next(self._allocations[self._local]), zeros(shape, cast))

    def global_id(self, axis: int = 0) -> Scalar:
        return Scalar(i32, self._group[axis] * self._sizes[axis] + self._local[axis])

    def local_id(self, axis: int = 0) -> Scalar:
        return Scalar(i32, self._local[axis])

    def group_id(self, axis: int = 0) -> Scalar:
        return Scalar(i32, self._group[axis])

    def group_size(self, axis: int = 0) -> Scalar:
        return Scalar(i32, self._sizes[axis])

    def num_groups(self, axis: int = 0) -> Scalar:
        return Scalar(i32, self._counts[axis])

    def grid_size(self, axis: int = 0) -> Scalar:
        return Scalar(i32, self._counts[axis] * self._sizes[axis])


def _answers(collective: str, operands: list[Any]) -> list[Any]:
    if collective == "barrier":
        return [None] * len(operands)
    if collective in ("group_min", "group_max"):
        return [reduce(BUILTINS[collective.removeprefix("group_")], operands)] * len(operands)
    dtype = i32 if operands[0].dtype is bool_ else operands[0].dtype
    sums = [Scalar(dtype, total) for total in itertools.accumulate(operand.number for operand in operands)]
    return sums if collective == "group_scan" else sums[-1:] * len(operands)


def _as_generators(source: str) -> ast.Module:
    tree = ast.parse(source)
    functions = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}

    class Rewrite(ast.NodeTransformer):
        def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
            node.body += ast.parse("yield from ()").body
            return self.generic_visit(node)

        def visit_Call(self, node: ast.Call) -> ast.AST:
            self.generic_visit(node)
            if isinstance(node.func, ast.Attribute) and node.func.attr in _COLLECTIVES:
                return ast.Yield(ast.Tuple([ast.Constant(node.func.attr), *node.args], ast.Load()))
            return ast.YieldFrom(node) if getattr(node.func, "id", None) in functions else node

        def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.AST]:
            """An update is atomic, so other threads must not run between its load and its store."""
            self.generic_visit(node)
            if not any(isinstance(inner, ast.Yield) for inner in ast.walk(node.value)):
                return node
            operand = ast.Assign([ast.Name("_operand", ast.Store())], node.value)
            return [operand, ast.AugAssign(node.target, node.op, ast.Name("_operand", ast.Load()))]

        def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
            assert node.value is not None
            return ast.Assign([node.target], ast.Call(node.annotation, [self.visit(node.value)], []))

    rewritten: ast.Module = Rewrite().visit(tree)
    return ast.fix_missing_locations(rewritten)
