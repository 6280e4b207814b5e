"""Lets the scratch arrays of a CPU's tiles take turns at the same memory, which then stays in the cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from kernelpy.ir.nodes import Buffer, For, Instr, Loop, Program, Space, Statement, Value
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import with_controls


def share_scratch(program: Program) -> Program:
    """Arrays of one type and shape become one, if their lifetimes do not overlap."""
    busy_until: defaultdict[Hashable, dict[Buffer, int]] = defaultdict(dict)
    renamed = {}
    for array, (first, last) in sorted(_lifetimes(program).items(), key=lambda item: item[1]):
        alike = busy_until[array.dtype, array.shape]
        free = [other for other, end in alike.items() if end < first]
        renamed[array] = max(free, key=alike.__getitem__, default=array)
        alike[renamed[array]] = last
    return _Rename(program, renamed).run()


def _lifetimes(program: Program) -> dict[Buffer, tuple[int, int]]:
    """From the first access to the last, and through all of any loop that has only some of them."""
    extents: dict[Statement, tuple[int, int]] = {}
    accesses: defaultdict[Buffer, list[tuple[Statement, ...]]] = defaultdict(list)
    for time, (instr, controls) in enumerate(with_controls(program.body)):
        path = (*(control for control in controls if isinstance(control, For | Loop)), instr)
        for statement in path:
            extents[statement] = extents.get(statement, (time, time))[0], time
        if isinstance(instr.target, Buffer) and instr.target.space is Space.SHARED:
            accesses[instr.target].append(path)
    lifetimes = {}
    for array, paths in accesses.items():
        first, last = paths[0], paths[-1]
        start, end = next(((a, b) for a, b in zip(first, last, strict=False) if a is not b), (first[0], last[0]))
        lifetimes[array] = extents[start][0], extents[end][1]
    return lifetimes


class _Rename(Rewriter):
    def __init__(self, program: Program, renamed: dict[Buffer, Buffer]) -> None:
        super().__init__(program)
        self.renamed = renamed

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if isinstance(instr.target, Buffer) and instr.target in self.renamed:
            return self.b.instruction(instr.op, args, instr.dtype, self.renamed[instr.target])
        return super().instr(instr, args)
