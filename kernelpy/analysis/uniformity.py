"""Finds the values and the control flow that may differ between threads that run together.

The caller names the values that differ to begin with, which decides whether "together" means a
workgroup or the lanes of a vector. A uniform value is the same in all the threads that compute it.
Needs a program without scopes.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Break, Cell, For, Id, If, Instr, Loop, Position, Program, Scope, Space, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import blocks, operands

Control = If | For | Loop | Scope
Node = Value | Cell | Control


class Divergence:
    """`node in divergence` holds for a value or cell that varies, and for a branch or loop that splits threads."""

    def __init__(
        self,
        program: Program,
        is_source: Callable[[Value], bool],
        known_uniform: Container[object] = (),
        unmasked: Container[Instr] = (),
    ) -> None:
        """All threads go the same way at the branches and loops in `known_uniform`.

        The writes in `unmasked` may also reach the threads that skip them.
        """
        self._dependants: defaultdict[Node, list[Node]] = defaultdict(list)
        self._depth_of: dict[Cell | Control, int] = {}
        self.collectives: list[tuple[Instr, tuple[Control, ...]]] = []  # each with the control flow around it
        self._unmasked = unmasked
        self._connect(program.body, ())

        sources = [node for node in self._dependants if isinstance(node, Value) and is_source(node)]
        self._cause: dict[Node, Node | None] = dict.fromkeys(sources)
        pending: deque[Node] = deque(sources)
        while pending:
            node = pending.popleft()
            for dependant in self._dependants[node]:
                if dependant not in self._cause and dependant not in known_uniform:
                    self._cause[dependant] = node
                    pending.append(dependant)

    def __contains__(self, node: object) -> bool:
        return node in self._cause

    def causes(self, node: Node) -> Iterator[Node]:
        """`node`, what made it diverge, and so on back to a source."""
        current: Node | None = node
        while current is not None:
            yield current
            current = self._cause[current]

    def _connect(self, block: Block, around: tuple[Control, ...]) -> None:
        for statement in block:
            if isinstance(statement, Instr):
                self._connect_instr(statement, around)
            elif isinstance(statement, Break):
                self._depend(statement.target, around[self._depth_of[statement.target] + 1 :])
            else:
                self._depth_of[statement] = len(around)
                self._depend(statement, operands(statement))
                if isinstance(statement, For):
                    self._depend(statement.index, (statement.start, statement.step))
                for inner in blocks(statement):
                    self._connect(inner, (*around, statement))

    def _connect_instr(self, instr: Instr, around: tuple[Control, ...]) -> None:
        self._dependants[instr] = []
        if instr.op is ops.DECLARE:
            self._depth_of[instr.cell] = len(around)
        if instr.op is ops.READ:
            self._depend(instr, (instr.cell,))
        elif instr.op.effect is Effect.CELL:
            controls = () if instr in self._unmasked else around[self._depth_of[instr.cell] :]
            self._depend(instr.cell, instr.args + controls)
        elif instr.op.effect is Effect.COLLECTIVE:
            self.collectives.append((instr, around))
        else:
            self._depend(instr, instr.args)

    def _depend(self, node: Node, causes: tuple[Node, ...]) -> None:
        for cause in causes:
            self._dependants[cause].append(node)


def is_private(value: Value) -> bool:
    """Whether each thread may get its own result from this instruction, even from the same operands."""
    if not isinstance(value, Instr):
        return False
    if value.op is ops.LOAD:
        return value.buffer.space is Space.LOCAL
    return value.op.effect is Effect.ATOMIC or value.op is ops.GROUP_SCAN or value.op in ops.IN_SUBGROUP


def within_workgroup(
    program: Program, also: Callable[[Value], bool] = lambda value: False, known_uniform: Container[object] = ()
) -> Divergence:
    def is_source(value: Value) -> bool:
        if isinstance(value, Position):
            return value.id is not Id.GROUP and (program.workgroup is None or program.workgroup[value.axis] > 1)
        return is_private(value) or also(value)

    return Divergence(program, is_source, known_uniform)


def check_collectives(program: Program) -> None:
    """Refuses a barrier or group operation that only some threads of a workgroup may reach."""
    divergence = within_workgroup(program)
    for instr, around in divergence.collectives:
        for control in around:
            if control in divergence:
                raise CompileError(
                    f"some threads of a workgroup may skip this kp.{instr.op}()",
                    _explain(list(divergence.causes(control)))
                    + "\nEvery thread must reach it: move it out, and put only the work under the condition.",
                    instr.where,
                )


def _explain(causes: list[Node]) -> str:
    # The last branch in the chain is the user's. Any before it were made from a `return` or `continue`.
    split = [node for node in causes if isinstance(node, If | For)][-1]
    source = causes[-1]
    if isinstance(source, Position):
        origin = f"kp.{source.id.value}()"
    else:
        assert isinstance(source, Instr)
        origin = "a local array" if source.op is ops.LOAD else f"kp.{source.op}()"
    assert split.where is not None
    return f"Threads part ways at line {split.where.line}, which depends on {origin}:\n    {split.where.text.strip()}"
