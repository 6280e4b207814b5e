"""Gives a loop its own copy of each counter, so that the counter is uniform while the loop runs.

    while k > 0 and a[k - 1] > v: k -= 1   ->   j = k
    a[k] = v                                    while j > 0 and a[j - 1] > v: j -= 1; k = j
                                                a[k] = v

Threads leave with different values of `k`, but those that are still in the loop agree on `j`. So `a[j - 1]` is no
gather.
"""

from __future__ import annotations

from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Breakable, Buffer, Cell, Instr, Program, Value
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import computed_from, instructions


def copy_counters(program: Program) -> Program:
    return _CopyCounters(program).run()


def _counters(body: Block) -> list[Cell]:
    """The cells from which indices are computed, and which every iteration sets, and sets nowhere else."""
    instrs = list(instructions(body))
    indices = [index for instr in instrs if isinstance(instr.target, Buffer) for index in instr.indices]
    used = computed_from(indices, body)
    cells = dict.fromkeys(instr.cell for instr in instrs if instr.op is ops.READ and instr in used)
    own = {instr.cell for instr in instrs if instr.op is ops.DECLARE}
    direct = set(body)
    writes = {cell: [i in direct for i in instrs if i.op is ops.WRITE and i.cell is cell] for cell in cells}
    return [cell for cell in cells if cell not in own and writes[cell] and all(writes[cell])]


class _CopyCounters(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.originals: dict[Cell, Cell] = {}

    def region(self, old: Breakable) -> None:
        counters = _counters(old.body)
        for cell in counters:
            self.originals[cell] = self.cells[cell]
            self.cells[cell] = self.b.declare(cell.name, self.b.read(self.cells[cell]))
        super().region(old)
        for cell in counters:
            self.cells[cell] = self.originals.pop(cell)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is ops.WRITE and instr.cell in self.originals:
            self.b.write(self.originals[instr.cell], args[0])
        return super().instr(instr, args)
