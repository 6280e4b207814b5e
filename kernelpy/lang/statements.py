"""Translates the statements of one inlined call. Each visitor says whether threads reach the next statement."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Break, Breakable, Const, For, Loop, Message, Scope, Value
from kernelpy.ir.traversal import instructions
from kernelpy.lang import aliases, joins, messages
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.expressions import Expressions
from kernelpy.lang.frames import ORIGINS, UNASSIGNED, Frame, Stale, Unreadable, readable
from kernelpy.lang.iterables import RuntimeRange, as_runtime_range, items_of
from kernelpy.lang.mutation import Components, changed_since, contents
from kernelpy.lang.records import Records
from kernelpy.lang.rows import assignment, creation
from kernelpy.lang.rows.assignment import Masked
from kernelpy.lang.scalars import Scalar, describe, negate, truth, typed, updating
from kernelpy.lang.source import assigned_names, indexed_names
from kernelpy.lang.streams import Guarded, Nested, Stream
from kernelpy.lang.vectors import Compound, each
from kernelpy.lang.views import slots
from kernelpy.lang.virtual import VirtualBuffer
from kernelpy.lang.visitor import RESULT, Path, unsupported

_END = "end"  # leaves one loop, where `break` must also skip an `else`, or leave the others of a nest
_RAISED = (ValueError, OverflowError, ZeroDivisionError, IndexError, AssertionError, np.linalg.LinAlgError)


@dataclass
class _Exit:
    """Somewhere to jump to: the end of a region, with the variables that are joined there."""

    region: Breakable
    names: Sequence[str]
    edges: list[joins.Edge] = field(default_factory=list)


class Statements(Expressions):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.exits: dict[str, list[_Exit]] = {key: [] for key in ("return", "break", "continue", "elif", _END)}

    def function_body(self) -> Any:
        """Translates the whole function and returns its value."""
        self.frame.declare_locals()
        body = self.frame.source.node.body
        if isinstance(body, ast.expr):
            return self.visit(body)

        def run() -> bool:
            if self.block(body):
                self.frame.variables[RESULT] = None
                return True
            return False

        if not self.scope("return", (RESULT,), run) and self.frame.caller is not None:
            raise CompileError(f"{self.frame.source.name}() never returns", "Give its loop a way out.")
        return readable(self.frame.variables.get(RESULT), f"the result of {self.frame.source.name}()")

    def block(self, body: Sequence[ast.stmt]) -> bool:
        return all(map(self.visit, body))

    def _names_set_by(self, node: ast.stmt) -> Sequence[str]:
        """A variable is also set by a change to a vector in it."""
        changed = (name for name in indexed_names(node) if aliases.origins(self.frame.variables.get(name)))
        return tuple(dict.fromkeys((*assigned_names(node), *changed)))

    # Jumps

    @contextmanager
    def exit(self, keyword: str, region: Breakable, names: Sequence[str]) -> Iterator[_Exit]:
        self.exits[keyword].append(_Exit(region, names))
        yield self.exits[keyword][-1]
        self.exits[keyword].pop()

    def jump(self, keyword: str) -> bool:
        target = self.exits[keyword][-1]
        edge = joins.Edge(self.b.block, self.frame.snapshot(target.names), Break(target.region, self.b.where))
        target.edges.append(edge)
        return False

    def scope(self, keyword: str, names: Sequence[str], body: Path) -> bool:
        """Translates `body`, within which `keyword` jumps to its end."""
        region, before = Scope(), self.frame.snapshot(names)
        with self.exit(keyword, region, names) as end, self.b.inside(region.body):
            if body():
                self.jump(keyword)
        edges = end.edges
        if not edges or (len(edges) == 1 and edges[0].block is region.body):
            self._splice(region)
            self.frame.variables.update(edges[0].variables if edges else {})
            return bool(edges)
        plans = joins.open_join(edges, before)
        joins.close(edges)
        self.b.add(region)
        self.frame.variables.update({name: joins.read(plan) for name, plan in plans.items()})
        return True

    def _splice(self, region: Scope) -> None:
        """Appends the body of a scope that nothing breaks from, and moves any edge that waits at its end."""
        self.b.block.extend(region.body)
        for target in self._open_exits():
            if target.edges and target.edges[-1].block is region.body:
                target.edges[-1].block = self.b.block

    def _open_exits(self) -> list[_Exit]:
        return [target for stack in self.exits.values() for target in stack]

    def visit_Return(self, node: ast.Return) -> bool:
        value = node.value and self.visit(node.value)
        if value is not None and self.frame.caller is None and self.b.program.grid:
            raise CompileError("a kernel cannot return a value", "Store it in an array argument.")
        self.frame.variables[RESULT] = value
        return self.jump("return")

    def visit_Break(self, node: ast.Break) -> bool:
        return self.jump("break")

    def visit_Continue(self, node: ast.Continue) -> bool:
        return self.jump("continue")

    # Branches and loops

    def visit_If(self, node: ast.If) -> bool:
        if _elif_of(node) is None:
            return self.conditional(node, partial(self.block, node.body), partial(self.block, node.orelse))

        # The branches of a chain follow one another and jump to one join, so that a long chain does not nest.
        def taken(link: ast.If) -> bool:
            return self.block(link.body) and self.jump("elif")

        def chain() -> bool:
            link = node
            while self.conditional(link, partial(taken, link), lambda: True):
                following = _elif_of(link)
                if following is None:
                    return self.block(link.orelse)
                link = following
                self.b.where = self.frame.locate(link)
            return False

        return self.scope("elif", self._names_set_by(node), chain)

    def conditional(self, node: ast.If, then: Path, otherwise: Path) -> bool:
        condition = truth(self.condition(node.test))
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        return self.branch(condition, self._names_set_by(node), then, otherwise)

    def visit_While(self, node: ast.While) -> bool:
        keyword, names = _END if node.orelse else "break", self._names_set_by(node)

        def iteration(loop: Breakable) -> bool:
            stop = truth(negate(self.condition(node.test)))
            if stop is True:
                return self.jump(keyword)
            if stop is not False:
                with self.b.when(stop):
                    self.jump(keyword)
            return self.iteration(node)

        run = partial(self.loop, keyword, names, Loop, iteration, may_skip=False)
        return self._then_else(node, run) if node.orelse else run()

    def visit_For(self, node: ast.For) -> bool:
        iterable, names = self.iterable(node.iter), self._names_set_by(node)

        def body(item: Any) -> bool:
            self.assign(node.target, item)
            return self.iteration(node)

        name = getattr(node.target, "id", "index")
        counted = as_runtime_range(iterable)
        if counted is None and not isinstance(iterable, Stream):
            return self.unrolled(node, items_of(iterable))
        if counted is not None and not node.orelse:
            return self.counted("break", names, name, counted, body)
        return self._then_else(node, partial(self.each, names, name, iterable, body))

    def _then_else(self, node: ast.For | ast.While, loops: Path) -> bool:
        def run() -> bool:
            if not loops():
                return False
            own = self.exits["break"].pop()  # a `break` in the `else` leaves the loop around
            self.exits[_END].append(own)
            reaches_end = self.block(node.orelse)
            self.exits["break"].append(self.exits[_END].pop())
            return reaches_end

        return self.scope("break", self._names_set_by(node), run)

    def each(self, names: Sequence[str], name: str, iterable: Any, body: Callable[[Any], bool]) -> bool:
        """Goes through a stream, by as many loops and branches as it takes."""
        through = partial(self.each, names, name)
        if isinstance(iterable, Nested):
            return through(iterable.outer, lambda item: through(iterable.inner(item), body))
        if isinstance(iterable, Guarded):
            return self.branch(iterable.condition, names, lambda: through(iterable.inner(), body), lambda: True)
        if (counted := as_runtime_range(iterable)) is not None:
            return self.counted(_END, names, name, counted, body)
        return all(map(body, items_of(iterable)))

    def counted(
        self, keyword: str, names: Sequence[str], name: str, counted: RuntimeRange, body: Callable[[Any], bool]
    ) -> bool:
        start, stop, step = counted.bounds()
        known = [bound.value for bound in (start, stop, step) if isinstance(bound, Const)]
        always_runs = len(known) == 3 and known[2] != 0 and bool(range(*known))

        def iteration(loop: Breakable) -> bool:
            assert isinstance(loop, For)
            if isinstance(step, Const):
                self.b.between[loop.index] = (start, stop) if step.value > 0 else (stop, start)
            return body(counted.item(Scalar(loop.index)))

        def make() -> For:
            return For(Value(start.dtype, name=name), start, stop, step)

        return self.loop(keyword, names, make, iteration, not always_runs)

    def unrolled(self, node: ast.For, items: Sequence[Any]) -> bool:
        names = (part.id for part in ast.walk(node.iter) if isinstance(part, ast.Name))
        read, count = aliases.origins(*map(self.frame.variables.get, names)), len(self.frame.changes)

        def iterations() -> bool:
            for position, item in enumerate(items):
                if read & changed_since(self.frame, count):
                    self._refuse_changed_item(node, position, item)
                self.assign(node.target, item)
                if not self.iteration(node):
                    return False
            return True

        return self._then_else(node, iterations)

    def _refuse_changed_item(self, node: ast.For, position: int, item: Any) -> None:
        """Python would take each item only when its turn comes."""
        with self.b.inside([]):
            now = items_of(self.visit(node.iter))[position : position + 1]
        if contents(now) != contents((item,)):
            raise CompileError(
                "this loop changes an item before it reaches it", "Loop over a .copy(), or over indices."
            )

    def iteration(self, node: ast.For | ast.While) -> bool:
        with self.b.repeated():
            return self.scope("continue", self._names_set_by(node), lambda: self.block(node.body))

    def loop(
        self,
        keyword: str,
        names: Sequence[str],
        make: Callable[[], Breakable],
        iteration: Callable[..., bool],
        may_skip: bool,
    ) -> bool:
        """Translates a run-time loop, again and again until the types of the variables that it carries settle."""
        variables, before = self.frame.variables, self.frame.snapshot(names)
        plans = {name: joins.plan_loop_entry(name, value) for name, value in before.items()}
        outer_edges = [(target.edges, len(target.edges)) for target in self._open_exits()]
        is_first_reading, start = True, next(ORIGINS)
        self.b.budget.open_loop()
        while True:
            region, overruled, sharing = make(), self.b.guesses_overruled, self._sharing(plans, start)
            self.b.loops_guessing += is_first_reading
            with self.exit(keyword, region, names) as end, self.b.inside(region.body), self.b.history.loop() as time:
                at_top = {name: joins.read(plan) for name, plan in plans.items()}
                variables.update(at_top)
                repeats = [joins.Edge(region.body, self.frame.snapshot(names))] if iteration(region) else []
            edges = repeats + end.edges
            widened = {
                name: joins.replan(name, plan, [before[name], *(edge.variables[name] for edge in edges)], time)
                for name, plan in plans.items()
            }
            slots.share_selectors(widened, [before, *(edge.variables for edge in edges)])
            shared = slots.protect_shared(widened, [edge.variables for edge in edges], time)
            self.b.loops_guessing -= is_first_reading
            is_stable = all(joins.layout(widened[name]) == joins.layout(plans[name]) for name in names)
            is_stable &= self._sharing(widened, start) == sharing
            if is_stable and not (is_first_reading and self.b.guesses_overruled != overruled):
                break
            plans, is_first_reading = widened, False
            for pending, count in outer_edges:
                del pending[count:]
            self.b.budget.read_loop_again()
        self.b.budget.close_loop()

        may_return = any(len(pending) > count for pending, count in outer_edges)
        if isinstance(region, Loop) and not (end.edges or may_return or _asserts(region.body)):
            raise CompileError("this loop never ends", "Give it a condition that can change, or a `break`.")
        leaving = edges if isinstance(region, For) else end.edges
        self._carry(plans, widened, before, at_top, edges)
        self.b.history.read_only |= dict.fromkeys(shared, "a loop has carried a copy of it under another name")
        if may_skip:
            leaving = [*leaving, joins.Edge(self.b.block, before)]
        if leaving:  # a variable that the loop does not carry may still have a value on every way out
            plans |= joins.open_join(leaving, {n: before[n] for n in names if isinstance(plans[n], Unreadable)})
        joins.close(edges)
        self.b.add(region)
        variables.update({name: joins.read(plan) for name, plan in plans.items()})
        return bool(leaving)

    def _sharing(self, plans: Mapping[str, Any], start: int) -> object:
        """Which vectors a loop may carry under several names, and which other variables its changes have spoiled."""
        stale = {name for name, value in self.frame.variables.items() if isinstance(value, Stale)}
        return aliases.pattern(tuple(plans.values()), start), stale - plans.keys()

    def _carry(
        self,
        plans: Mapping[str, Any],
        settled: Mapping[str, Any],
        before: Mapping[str, Any],
        at_top: Mapping[str, Any],
        edges: Sequence[joins.Edge],
    ) -> None:
        for name, plan in plans.items():
            joins.settle(plan, settled[name])
            joins.declare(plan, before[name])
            for edge in edges:
                if edge.variables[name] is not at_top[name] or slots.has_copies(plan):
                    with self.b.inside(edge.block):
                        joins.write(plan, edge.variables[name])

    # Simple statements

    def visit_Assign(self, node: ast.Assign) -> bool:
        self.assign_each(node.targets, [self.visit(node.value)] * len(node.targets))
        return True

    def visit_AnnAssign(self, node: ast.AnnAssign) -> bool:
        if node.value is not None:
            self.assign(node.target, self.visit(node.value))
        return True

    def visit_AugAssign(self, node: ast.AugAssign) -> bool:
        if isinstance(node.target, ast.Name):
            old = self.visit(node.target)
            if isinstance(old, ArrayView):
                return self._update(node, old)
            new = self.operate(node.op, old, self.visit(node.value), in_place=True)
            if isinstance(old, Compound) and old._is_ndarray:
                Components(node.target, old, (slice(None),)).assign(self.frame, new)
            else:
                self.assign(node.target, new)
        elif isinstance(place := self.place(node.target, is_update=True), Components):
            old = place.read(self._item)
            place.assign(self.frame, self.operate(node.op, old, self.visit(node.value)))
        else:
            self._update(node, place)
        return True

    def _update(self, node: ast.AugAssign, place: ArrayView | Masked | Records) -> bool:
        if isinstance(place, Masked):
            assignment.assign(place, self.visit(node.value), partial(self.operate, node.op))
            return True
        if isinstance(place, Records):
            raise CompileError(f"{describe(place)} has no arithmetic", place._HINT)
        is_virtual, time = isinstance(place.buffer, VirtualBuffer), self.b.history.now()
        # As in NumPy, a row is a view, and is read only once the other operand is known.
        old = place if is_virtual else place[()]
        operand, operator = self.visit(node.value), partial(self.operate, node.op)
        if is_virtual and not place.ndim:
            assignment.require_unwritten(place, time)
        if isinstance(node.op, ast.MatMult):  # each component needs all the others
            self.store(node.target, place, operator(old, operand))
        elif is_virtual or (place.ndim and not (isinstance(operand, Compound) and operand.ndim >= place.ndim)):
            assignment.assign(place, creation.array(operand) if isinstance(operand, tuple) else operand, operator)
        else:
            operand = each(partial(updating, place.dtype), operand)
            start = len(self.b.block)
            new = operator(old, operand)
            self.store(node.target, place, new, [old.value] if isinstance(old, Scalar) else self.b.block[start:])
        return True

    def visit_Assert(self, node: ast.Assert) -> bool:
        holds = self.condition(node.test)
        if holds is True or not self.b.program.checked:
            return True

        def check(condition: Any) -> bool:
            text = messages.text_of(self.visit(node.msg) if node.msg else f"assert {ast.unparse(node.test)}")
            self.b.emit(ops.CHECK, typed(condition), *text.values, target=Message(text.template, AssertionError, True))
            return True

        if holds is False or node.msg is None or isinstance(node.msg, ast.Constant):
            return check(holds)
        # Only a thread that fails may evaluate the message.
        return self.branch(holds.value, self._names_set_by(node), lambda: True, lambda: check(False))

    def visit_Expr(self, node: ast.Expr) -> bool:
        self.visit(node.value)
        return True

    def visit_Pass(self, node: ast.Pass) -> bool:
        return True

    def visit_Delete(self, node: ast.Delete) -> bool:
        for target in node.targets:
            if not isinstance(target, ast.Name):
                raise unsupported("`del` of anything but a name")
            self.frame.variables[target.id] = UNASSIGNED
        return True

    def visit_FunctionDef(self, node: ast.FunctionDef) -> bool:
        if node.decorator_list:
            raise unsupported("a decorator", "Define the function outside the kernel.")
        self.frame.variables[node.name] = self.closure(node)
        return True

    def visit_Raise(self, node: ast.Raise) -> bool:
        """A `raise` is a check that fails. As after `assert False`, the next statement counts as reachable."""
        match node:
            case ast.Raise(exc=ast.Call(func=kind, args=[message], keywords=[]), cause=None):
                if (error := self.visit(kind)) in _RAISED:
                    text = messages.text_of(self.visit(message))
                    self.b.emit(ops.CHECK, typed(False), *text.values, target=Message(text.template, error, True))
                    return True
        names = ", ".join(error.__name__ for error in _RAISED)
        raise unsupported("this form of `raise`", f"Write `raise ValueError(message)`, with one of {names}.")

    def visit_Nonlocal(self, node: ast.Nonlocal | ast.Global) -> bool:
        raise unsupported(f"`{type(node).__name__.lower()}`", "Return the value, or store it in an array.")

    visit_Global = visit_Nonlocal


def _asserts(block: Block) -> bool:
    return any(instr.op is ops.CHECK and instr.message.is_explicit for instr in instructions(block))


def _elif_of(node: ast.If) -> ast.If | None:
    return node.orelse[0] if len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If) else None
