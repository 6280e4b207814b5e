"""What expressions and statements share: the place of an error, and branches that are taken at run time."""

from __future__ import annotations

import ast
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from kernelpy.errors import CompileError
from kernelpy.ir.nodes import If, Value
from kernelpy.lang import joins
from kernelpy.lang.frames import UNASSIGNED, Frame, readable
from kernelpy.lang.scalars import truth
from kernelpy.lang.source import assigned_names
from kernelpy.lang.tracer import current

RESULT = "result "  # the variable that holds a conditional's value or a call's; no Python name has a space
Path = Callable[[], bool]  # translates one side of a branch, and says whether threads reach its end

# What Python raises when a compile-time operation is the user's mistake.
_USER_ERRORS = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


def unsupported(what: str, hint: str = "") -> CompileError:
    return CompileError(f"{what} is not supported in a kernel", hint or "Do this outside the kernel.")


class Visitor(ABC):
    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.b = current()

    @abstractmethod
    def call(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any: ...

    def visit(self, node: ast.expr | ast.stmt) -> Any:
        """Translates `node`, and pins any error in it to its place in the source."""
        outer = self.b.where
        self.b.where = where = self.frame.locate(node)
        try:
            self.b.budget.enter(is_statement=isinstance(node, ast.stmt))
            return getattr(self, f"visit_{type(node).__name__}", self.refuse)(node)
        except CompileError as error:
            error.where = error.where or where
            raise
        except _USER_ERRORS as error:
            raise CompileError(f"{type(error).__name__}: {error}", where=where) from error
        finally:
            self.b.where = outer
            self.b.budget.leave()

    def refuse(self, node: ast.AST) -> Any:
        names = {"Dict": "a dict", "DictComp": "a dict", "Set": "a set", "SetComp": "a set", "Starred": "this `*`"}
        keywords = {"ClassDef": "class", "AsyncFunctionDef": "async def", "TryStar": "try", "TypeAlias": "type"}
        kind = type(node).__name__
        if kind in names:
            raise unsupported(names[kind], "Use a tuple, or kp.local(shape, dtype) for an array.")
        raise unsupported(f"`{keywords.get(kind, kind.lower().removesuffix('from'))}`")

    def branch(self, condition: Value, names: Sequence[str], then: Path, otherwise: Path) -> bool:
        """Translates both sides of a run-time branch and joins `names`. Says whether threads get past it."""
        variables, before = self.frame.variables, self.frame.snapshot(names)
        statement = If(condition)
        edges = []
        for path, block in ((then, statement.then), (otherwise, statement.otherwise)):
            variables.update(before)
            with self.b.inside(block):
                if path():
                    edges.append(joins.Edge(block, self.frame.snapshot(names)))
        if len(edges) == 2:
            plans = joins.open_join(edges, before)
            self.b.add(statement)
            variables.update({name: joins.read(plan) for name, plan in plans.items()})
            return True
        self.b.add(statement)
        for edge in edges:  # the other side always leaves, so this one can follow the branch, with no join
            self.b.block.extend(edge.block)
            edge.block.clear()
            variables.update(edge.variables)
        return bool(edges)

    def choose(self, node: ast.expr, test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """`then() if test else otherwise()`, evaluating only the side that each thread takes."""
        condition = truth(test)
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        variables = self.frame.variables

        def path(side: Callable[[], Any]) -> Path:
            return lambda: operator.setitem(variables, RESULT, side()) is None

        variables[RESULT] = UNASSIGNED
        self.branch(condition, (*assigned_names(node), RESULT), path(then), path(otherwise))
        return readable(variables.pop(RESULT), "this value")
