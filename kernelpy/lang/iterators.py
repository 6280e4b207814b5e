"""Refuses the uses of a generator, a `zip` or the like that tell it from the tuple or the range that stands for it.

Python goes through one only once, and computes a generator's items only when they are asked for.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from kernelpy.errors import CompileError, Location
from kernelpy.ir.nodes import Block, Buffer
from kernelpy.ir.traversal import instructions
from kernelpy.lang.frames import Frame
from kernelpy.lang.tracer import current

_HINT = "Write it where it is used, or keep its items, as tuple(...) does."


@dataclass
class _Iterator:
    items: Any  # which keeps its identity from being reused
    depth: int
    time: int
    buffers: set[Buffer]
    variables: list[tuple[Frame, str, Any]]
    uses: dict[Hashable, Location | None] = field(default_factory=dict)


def note(items: Any, frame: Frame, node: ast.GeneratorExp | None = None, emitted: Block | None = None) -> Any:
    """A generator has the `node` that it is, and what was `emitted` for it."""
    b = current()
    if not (frame.is_library or (isinstance(items, tuple) and not items)):
        lazy = set(ast.walk(node)) - set(ast.walk(node.generators[0].iter)) if node else ()
        names = {each.id for each in lazy if isinstance(each, ast.Name)}
        names -= {each.id for each in lazy if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        variables = [(frame, name, frame.variables[name]) for name in sorted(names & frame.variables.keys())]
        buffers = {instr.target for instr in instructions(emitted or []) if isinstance(instr.target, Buffer)}
        b.iterators[id(items)] = _Iterator(items, b.repeating, b.history.now(), buffers, variables)
    return items


def check_use(value: Any, frame: Frame, name: str) -> None:
    b = current()
    if (found := b.iterators.get(id(value))) is None or frame.is_library:
        return
    if found.uses.setdefault((frame.source.node, name), b.where) != b.where or b.repeating > found.depth:
        raise CompileError(f"{name} is an iterator, which Python would have used up if it is used again", _HINT)
    changed = [key for owner, key, old in found.variables if owner.variables.get(key) is not old]
    if written := b.history.written_since(found.time, found.buffers):
        changed.append(written.name)
    if changed:
        raise CompileError(f"{name} is a generator that reads {changed[0]}, which has changed since", _HINT)
