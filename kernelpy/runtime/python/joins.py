"""Finds the types that variables have where control flow joins, by translating the kernel as the compiler does.

    total = 0
    for j in range(n): total += x[j]      # `total` is an f32 from the start, even if `n` is 0

A statement that the compiler refuses, such as `breakpoint()`, is skipped. A helper or an unrolled loop may be
translated several times with other types, so each *instance* of a statement is known by the variables at its start.
"""

from __future__ import annotations

import ast
import os
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, ClassVar

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Breakable, Const, Instr
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.frames import Frame, Unreadable
from kernelpy.lang.guards import constant_key
from kernelpy.lang.scalars import Scalar, is_number
from kernelpy.lang.source import assigned_names
from kernelpy.lang.translate import Call

_INSTALLED = tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib"))
_JOINING = (ast.If, ast.For, ast.While, ast.IfExp, ast.BoolOp, ast.Compare)

Variables = Mapping[str, Any]


@dataclass
class Instance:
    node: ast.AST
    start: dict[str, Hashable]
    tops: list[Variables] = field(default_factory=list)  # of a run-time loop, or of each unrolled iteration
    after: Variables = field(default_factory=dict)
    result: Any = None  # of an expression or a function


class Joins:
    def __init__(self, kernel: FunctionType) -> None:
        self._file = kernel.__code__.co_filename
        self.instances: list[Instance] = []
        self.inlined: set[CodeType] = set()
        self.counters: dict[ast.AST, bool] = {}  # whether each target of an assignment last got a run-time value
        self._by_node: defaultdict[ast.AST, list[Instance]] = defaultdict(list)

    def is_users(self, function: FunctionType) -> bool:
        """Whether it may hold code for debugging, which a function of an installed package does not."""
        file = function.__code__.co_filename
        is_installed = file.startswith((*_INSTALLED, "<frozen")) or str(function.__module__).startswith("kernelpy.")
        return file == self._file or not is_installed

    def translator(self) -> type[Call]:
        return type("Recorder", (_Recorder,), {"joins": self})

    def find(self, node: ast.AST, variables: Callable[[], Variables]) -> Instance | None:
        if not self._by_node:
            for instance in self.instances:
                self._by_node[instance.node].append(instance)
        if len(found := self._by_node.get(node, ())) < 2:
            return found[0] if found else None
        now = {name: _kind(value) for name, value in variables().items()}
        return min(
            reversed(found), key=lambda each: sum(now.get(name, kind) != kind for name, kind in each.start.items())
        )


def is_fold(node: ast.AST) -> bool:
    """Whether it is a call such as `sum(x[k] for k in range(n))`, whose loop has a join."""
    return isinstance(node, ast.Call) and any(isinstance(arg, ast.GeneratorExp | ast.ListComp) for arg in node.args)


def is_joined(model: Any) -> bool:
    """Whether it is a number that the compiler carries in a cell, or holds one."""
    if isinstance(model, tuple):
        return any(map(is_joined, model))
    return isinstance(model, Scalar) and isinstance(model.value, Instr) and model.value.op is ops.READ


def _kind(value: Any) -> Hashable:
    """All that is known of it at compile time."""
    if isinstance(value, tuple | list):
        return tuple(map(_kind, value))
    if isinstance(value, Scalar):
        return value.value if isinstance(value.value, Const) else (value.value.dtype, value.shape)
    if isinstance(value, ArrayView):
        return value.dtype, value.ndim
    return constant_key(value) if is_number(value) or not hasattr(value, "__dict__") or value.__hash__ else None


class _Recorder(Call):
    joins: ClassVar[Joins]

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self._loops: list[Instance] = []  # the statements that are open

    def _begin(self, node: ast.AST) -> Instance:
        variables: dict[str, Any] = {}
        frame: Frame | None = self.frame
        while frame is not None:
            variables, frame = frame.variables | variables, frame.enclosing
        start = {name: _kind(value) for name, value in variables.items() if not isinstance(value, Unreadable)}
        self.joins.instances.append(instance := Instance(node, start))
        return instance

    def function_body(self) -> Any:
        if self.frame.caller is None:  # translation may start again
            self.joins.instances.clear()
        instance = self._begin(self.frame.source.node)
        instance.result = super().function_body()
        self.joins.inlined.add(self.frame.function.__code__)
        return instance.result

    def visit(self, node: ast.expr | ast.stmt) -> Any:
        instance = self._begin(node) if isinstance(node, _JOINING) or is_fold(node) else Instance(node, {})
        depth, guessing, loops = self.b.budget.nesting, self.b.loops_guessing, self._loops
        self._loops = [*loops, instance] if isinstance(node, ast.For | ast.While) else loops
        try:
            instance.result = super().visit(node)
        except CompileError:
            if not (isinstance(node, ast.stmt) and self.joins.is_users(self.frame.function)):
                raise
            self.b.budget.nesting, self.b.loops_guessing = depth, guessing
            self.frame.variables |= dict.fromkeys(assigned_names(node), Unreadable("is not known", ""))
            return not isinstance(node, ast.Return)
        finally:
            self._loops = loops
        if isinstance(node, ast.If | ast.For | ast.While):
            instance.after = dict(self.frame.variables)
        return instance.result

    def assign(self, target: ast.expr, value: Any) -> None:
        self.joins.counters[target] = isinstance(value, Scalar)
        super().assign(target, value)

    def iteration(self, node: ast.For | ast.While) -> bool:
        if isinstance(node, ast.For):
            self._loops[-1].tops.append(dict(self.frame.variables))
        return super().iteration(node)

    def loop(
        self,
        keyword: str,
        names: Sequence[str],
        make: Callable[[], Breakable],
        iteration: Callable[..., bool],
        may_skip: bool,
    ) -> bool:
        instance, count = self._loops[-1], len(self.joins.instances)

        def reading(loop: Breakable) -> bool:
            del self.joins.instances[count:]  # only the last reading has the right types
            instance.tops = [dict(self.frame.variables)] if isinstance(instance.node, ast.While) else []
            return iteration(loop)

        return super().loop(keyword, names, make, reading, may_skip)
