"""Comprehensions and generator expressions: unrolled into a tuple, or left as a stream for a loop to go through."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from kernelpy import limits
from kernelpy.errors import CompileError
from kernelpy.ir.traversal import instructions
from kernelpy.lang import iterators
from kernelpy.lang.assignments import Assignments
from kernelpy.lang.folds import for_each, ignore
from kernelpy.lang.iterables import as_runtime_range, items_of
from kernelpy.lang.operators import is_traced
from kernelpy.lang.scalars import truth
from kernelpy.lang.streams import MAX_UNROLLED, Guarded, Nested, known_length

Comprehension = ast.ListComp | ast.GeneratorExp

_MOST_AT_COMPILE_TIME = limits.OPERATIONS.most // 4  # items, beyond which unrolling would pass that limit


class _NeedsLoop(Exception):
    def __init__(self, is_only_long: bool) -> None:
        self.is_only_long = is_only_long


class Generators(Assignments):
    def condition(self, node: ast.expr) -> Any:
        raise NotImplementedError

    def visit_ListComp(self, node: Comprehension) -> tuple[Any, ...]:
        with self._own_variables():
            items = tuple(self.visit(node.elt) for _ in self._iterations(node.generators))
        self.b.budget.spend_on_contents(items)
        return items

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        start = len(self.b.block)
        return iterators.note(self.visit_ListComp(node), self.frame, node, self.b.block[start:])

    def all_or_any(self, function: Callable[..., bool], node: ast.GeneratorExp) -> Any:
        """Unrolled. It evaluates no item after the one that decides."""
        result: Any = function is all
        sides = (lambda: self.condition(node.elt), lambda: result)
        with self._own_variables():
            for _ in self._iterations(node.generators):
                result = self.choose(node.elt, result, *(sides if function is all else sides[::-1]))
        return result

    def stream(self, node: Comprehension, evaluate: str = "visit") -> Nested | None:
        """None if it is to be unrolled: it is short, or is computed at compile time, or needs constant counters."""
        try:
            with self.b.inside([]), self._own_variables():
                for _ in self._iterations(node.generators, is_trial=True):
                    pass
            return None
        except _NeedsLoop as need:
            if need.is_only_long and not self._can_loop(node, evaluate):
                return None
        return self._with_own_variables()._nested(node, 0, evaluate)

    def _can_loop(self, node: Comprehension, evaluate: str) -> bool:
        """Whether an item is computed at run time, and costs about as much there with a counter that is no constant."""
        with self.b.trial(), self._own_variables():
            try:
                first = next(getattr(self, evaluate)(node.elt) for _ in self._iterations(node.generators, True, True))
            except (_NeedsLoop, StopIteration):
                return True
            with_constant = sum(1 for _ in instructions(self.b.block))
            try:
                self.call(for_each, [self._with_own_variables()._nested(node, 0, evaluate), ignore], {})
            except CompileError:
                return False
            with_counter = sum(1 for _ in instructions(self.b.block)) - with_constant
            is_too_long = (known_length(self.visit(node.generators[0].iter)) or 0) > _MOST_AT_COMPILE_TIME
            return is_too_long or (is_traced(first) and with_counter < 2 * with_constant + MAX_UNROLLED)

    def _nested(self, node: Comprehension, depth: int, evaluate: str, unrolls: bool = False) -> Nested:
        clause = node.generators[depth]

        def passing(tests: Sequence[ast.expr]) -> Any:
            if not tests:
                is_last = depth + 1 == len(node.generators)
                return (
                    (getattr(self, evaluate)(node.elt),)
                    if is_last
                    else self._nested(node, depth + 1, evaluate, unrolls)
                )
            holds = truth(self.condition(tests[0]))
            if isinstance(holds, bool):
                return passing(tests[1:]) if holds else ()
            return Guarded(holds, lambda: passing(tests[1:]))

        def inner(item: Any) -> Any:
            self.assign(clause.target, item)
            with self.b.repeated():
                return passing(clause.ifs)

        outer = self._iterable(clause.iter)
        return Nested(items_of(outer) if unrolls else outer, inner)

    def iterable(self, node: ast.expr) -> Any:
        """What a `for` statement goes through. A generator computes each item after the body has run for the last."""
        if not isinstance(node, ast.GeneratorExp):
            return self.visit(node)
        return self.stream(node) or self._with_own_variables()._nested(node, 0, "visit", unrolls=True)

    def _iterable(self, node: ast.expr) -> Any:
        return (isinstance(node, ast.GeneratorExp) and self.stream(node)) or self.visit(node)

    def _with_own_variables(self) -> Self:
        return type(self)(replace(self.frame, variables={}, enclosing=self.frame))

    @contextmanager
    def _own_variables(self) -> Iterator[None]:
        outer = self.frame
        self.frame = replace(outer, variables={}, enclosing=outer)
        try:
            yield
        finally:
            self.frame = outer

    def _iterations(
        self, clauses: list[ast.comprehension], is_trial: bool = False, only_first: bool = False
    ) -> Iterator[None]:
        """Assigns the variables of a comprehension for each of its items in turn."""
        if not clauses:
            yield
            return
        limits.NESTING.check(self.b.budget.nesting + len(clauses))
        iterable = self._iterable(clauses[0].iter) if is_trial else self.visit(clauses[0].iter)
        if is_trial and ((length := known_length(iterable)) is None or length > MAX_UNROLLED):
            if length is None or not only_first:
                raise _NeedsLoop(length is not None)
            iterable = _first_of(iterable)
        for item in items_of(iterable):
            self.b.budget.spend(1)
            self.assign(clauses[0].target, item)
            with self.b.repeated():
                if all(self._holds(test, is_trial) for test in clauses[0].ifs):
                    yield from self._iterations(clauses[1:], is_trial, only_first)

    def _holds(self, test: ast.expr, is_trial: bool) -> bool:
        holds = self.condition(test)
        if is_trial and not isinstance(truth(holds), bool):
            raise _NeedsLoop(False)
        return bool(holds)


def _first_of(iterable: Any) -> tuple[Any]:
    counted: Any = as_runtime_range(iterable)
    return (counted.item(counted.start),)
