"""The hooks that give variables the types that `joins` found, as a thread passes each join."""

from __future__ import annotations

import ast
import sys
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from kernelpy.runtime.python.joins import Instance, is_joined
from kernelpy.runtime.python.values import joined, this_thread


@dataclass
class _Entered:
    """A function, a branch or a loop whose join the thread has still to pass."""

    node: ast.AST
    instance: Instance | None
    iterations: int = 0


class JoinHooks:
    nodes: list[Any]

    def start(self, number: int) -> None:
        this_thread().entered[id(sys._getframe(1))] = [_Entered(node := self.nodes[number], _instance(node))]

    def enter(self, number: int) -> None:
        _stack().append(_Entered(node := self.nodes[number], _instance(node)))

    def jump(self, number: int) -> None:
        """A `break` or a `continue` goes past the joins of the branches that it is in."""
        stack = _stack()
        while isinstance(stack[-1].node, ast.If):
            stack.pop()

    def top(self, number: int) -> None:
        loop = self._reach(_stack(), number)
        if tops := loop.instance and loop.instance.tops:
            this_thread().joins.append(tops[min(loop.iterations, len(tops) - 1)])
        loop.iterations += 1

    def after(self, number: int) -> None:
        self._reach(stack := _stack(), number)
        if instance := stack.pop().instance:
            this_thread().joins.append(instance.after)

    def _reach(self, stack: list[_Entered], number: int) -> _Entered:
        """The joins of any statements that ended this one's block come first."""
        joins = this_thread().joins = []
        while stack[-1].node is not self.nodes[number]:
            if instance := stack.pop().instance:
                joins.append(instance.after)
        return stack[-1]

    def joins(self, number: int, name: str) -> bool:
        thread = this_thread()
        thread.models = [model for variables in thread.joins if is_joined(model := variables.get(name))]
        return bool(thread.models) and name in sys._getframe(1).f_locals

    def joined(self, number: int, value: Any) -> Any:
        return reduce(joined, this_thread().models, value)

    def joined_in_place(self, number: int, value: Any) -> None:
        """For a vector whose components are assigned, and which may have other names."""
        reduce(partial(joined, in_place=True), this_thread().models, value)

    def result(self, number: int, value: Any) -> Any:
        instance = _stack()[0].instance
        return joined(value, instance and instance.result)

    def chosen(self, number: int, value: Any) -> Any:
        instance = _instance(self.nodes[number])
        return joined(value, instance and instance.result)


# These are for the frame that has called the hook.


def _stack() -> list[_Entered]:
    return this_thread().entered[id(sys._getframe(2))]


def _instance(node: ast.AST) -> Instance | None:
    frame = sys._getframe(2)
    return this_thread().launch.joins.find(node, lambda: frame.f_locals)
