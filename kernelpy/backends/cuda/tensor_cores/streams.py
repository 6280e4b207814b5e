"""Finds the loops that do nothing with tiles but add one product to a total, whose products can then overlap."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from kernelpy.analysis.effects import exited_regions
from kernelpy.backends.cuda.tensor_cores.rings import Ring
from kernelpy.ir import ops
from kernelpy.ir.nodes import Breakable, For, Instr, Value
from kernelpy.ir.traversal import instructions


class Stream(NamedTuple):
    read: Instr
    product: Instr
    write: Instr


def stream_in(loop: Breakable, rings: Mapping[Value, Ring]) -> Stream | None:
    instrs = list(instructions(loop.body))
    loads = [instr for instr in instrs if instr in rings and rings[instr].stages > 1]
    others = [instr for instr in instrs if instr.shape and instr not in loads]
    if not isinstance(loop, For) or [instr.op for instr in others] != [ops.READ, ops.TILE_DOT, ops.WRITE]:
        return None
    read, product, write = others
    is_chained = product.args[3:6] == (*loads, read) and write.args == (product,) and write.cell is read.cell
    can_leave = any(map(exited_regions, loop.body)) or any(instr.op is ops.CHECK for instr in instrs)
    is_flat = all(instr in loop.body for instr in (*loads, *others))
    return Stream(*others) if is_chained and is_flat and read.shape == product.shape and not can_leave else None
