"""Walks over the statements of a program, and over graphs that are built from them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from kernelpy.ir.nodes import Block, Break, For, If, Instr, Loop, Statement, Value

T = TypeVar("T")


def blocks(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, (Instr, Break)):
        return ()
    return (statement.then, statement.otherwise) if isinstance(statement, If) else (statement.body,)


def operands(statement: Statement) -> tuple[Value, ...]:
    if isinstance(statement, Instr):
        return statement.args
    if isinstance(statement, If):
        return (statement.condition,)
    return (statement.start, statement.stop, statement.step) if isinstance(statement, For) else ()


def walk(block: Block) -> Iterator[Statement]:
    """Every statement in `block`, at any depth, in program order."""
    pending = block[::-1]
    while pending:
        statement = pending.pop()
        yield statement
        if type(statement) is not Instr:
            for inner in reversed(blocks(statement)):
                pending.extend(reversed(inner))


def all_blocks(body: Block) -> list[Block]:
    return [body, *(inner for statement in walk(body) if type(statement) is not Instr for inner in blocks(statement))]


def instructions(block: Block) -> Iterator[Instr]:
    pending = block[::-1]
    while pending:  # as `walk`, which would double the time of many an analysis
        statement = pending.pop()
        if type(statement) is Instr:
            yield statement
        else:
            for inner in reversed(blocks(statement)):
                pending += inner[::-1]


def with_controls(block: Block, around: tuple[Statement, ...] = ()) -> Iterator[tuple[Instr, tuple[Statement, ...]]]:
    """Each instruction, with the branches and loops around it, outermost first."""
    for statement in block:
        if isinstance(statement, Instr):
            yield statement, around
        for inner in blocks(statement):
            yield from with_controls(inner, (*around, statement))


def loops(block: Block) -> list[For | Loop]:
    return [statement for statement in walk(block) if isinstance(statement, For | Loop)]


def repeated_instructions(block: Block) -> set[Instr]:
    """Those in loops."""
    return {instr for loop in loops(block) for instr in instructions(loop.body)}


def reachable(starts: Iterable[T], edges: Mapping[T, Iterable[T]]) -> set[T]:
    pending = list(starts)
    reached = set(pending)
    while pending:
        for node in edges.get(pending.pop(), ()):
            if node not in reached:
                reached.add(node)
                pending.append(node)
    return reached


def always_breaks(block: Block) -> bool:
    """Whether no thread reaches the end of `block`."""
    last = block[-1] if block else None
    return isinstance(last, Break) or (isinstance(last, If) and all(map(always_breaks, blocks(last))))


def computed_from(values: Iterable[Value], block: Block) -> set[Value]:
    """These values, their operands in `block`, and so on."""
    sources: dict[Value, tuple[Value, ...]] = {instr: instr.args for instr in instructions(block)}
    return reachable(values, sources)
