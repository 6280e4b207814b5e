"""Chooses how a stage adds to each gradient: plainly, atomically, or to its partial sums."""

from __future__ import annotations

import math

from kernelpy.analysis.effects import accesses_by_buffer
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Program, Value, const
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.passes.vjp.memory import too_narrow
from kernelpy.passes.vjp.request import Request
from kernelpy.passes.vjp.tiles.accesses import Elements, written_value
from kernelpy.passes.vjp.tiles.footprints import Footprints


class Additions(Rewriter):
    def __init__(self, program: Program, request: Request, footprints: Footprints) -> None:
        super().__init__(program)
        self.sums = request.partial_sums
        atomics = accesses_by_buffer(program.body, Effect.ATOMIC)
        self.additions = {array: adds for array, adds in atomics.items() if array in request.inputs.values()}
        self.once = {array for array, adds in self.additions.items() if footprints.are_accessed_once(adds)}
        self.private = self.once | {array for array, adds in self.additions.items() if footprints.are_private(adds)}
        self.most_threads = {
            array: math.inf if array in self.once else footprints.most_threads(adds)
            for array, adds in self.additions.items()
        }

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.target not in self.additions:
            return super().instr(instr, args)
        b, elements, amount = self.b, Elements.of(self.b, instr, args), self.value(written_value(instr))
        array = self.sums.get(instr.buffer, instr.buffer)
        if len(array.shape) > len(instr.buffer.shape):  # the form of partial sums that has words and columns
            zero, term = const(self.program.grid[0].dtype, 0), b.emit(ops.SELECT, elements.exist(), amount, 0)
            b.emit(ops.ATOMIC_ADD_PARTIAL, *elements.each_index(), zero, zero, term, target=array)
        elif instr.buffer in self.private and (elements.tile or not elements.shape):  # indices may repeat in a tile
            wide = max(array.dtype, amount.dtype, key=lambda dtype: dtype.bits)
            total = b.emit(ops.ADD, b.cast(elements.load(array), wide), b.cast(amount, wide))
            elements.store(array, b.cast(total, array.dtype))
        else:
            elements.add(array, b.cast(amount, array.dtype))
        return instr


def refuse_narrow_sums(request: Request, stages: list[Additions]) -> None:
    for source, gradient in request.inputs.items():
        adding = [stage for stage in stages if gradient in stage.additions]
        if gradient.dtype.is_narrow_float and adding and (len(adding) > 1 or gradient not in adding[0].once):
            raise too_narrow(source.name, gradient, adding[0].additions[gradient][0])
