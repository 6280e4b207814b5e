"""Chooses how a stage adds to each gradient: plainly, atomically, or to its partial sums."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping

from kernelpy.analysis.effects import accesses_by_buffer
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Param, Program, Value, const
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.passes.vjp.activity import Node
from kernelpy.passes.vjp.memory import too_narrow
from kernelpy.passes.vjp.request import Request
from kernelpy.passes.vjp.tiles.accesses import Elements, written_value
from kernelpy.passes.vjp.tiles.footprints import ONCE, Footprints, Sharing
from kernelpy.passes.vjp.tiles.products import flipped


class Additions:
    """Of one stage, by gradient."""

    def __init__(
        self, program: Program, request: Request, footprints: Footprints, read_once: Container[Buffer]
    ) -> None:
        """`read_once` has the gradients of the arrays whose elements the forward kernel reads only once."""
        atomics = accesses_by_buffer(program.body, Effect.ATOMIC)
        self.additions = {array: adds for array, adds in atomics.items() if array in request.inputs.values()}
        self.sharing = {x: ONCE if x in read_once else footprints.sharing(adds) for x, adds in self.additions.items()}


def lower_additions(program: Program, request: Request, sharing: Mapping[Buffer, Sharing]) -> Program:
    return _Lower(program, request, sharing).run()


class _Lower(Rewriter):
    def __init__(self, program: Program, request: Request, sharing: Mapping[Buffer, Sharing]) -> None:
        super().__init__(program)
        self.sums, self.sharing = request.partial_sums, sharing

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.target not in self.sharing:
            return super().instr(instr, args)
        b, elements, amount = self.b, Elements.of(self.b, instr, args), self.value(written_value(instr))
        if isinstance(amount, Instr) and amount.op is ops.TILE_DOT and elements.tile and elements.tile.is_transposed:
            elements, amount = elements.transposed(), flipped(b, amount)  # so that its rows are the array's
        array = self.sums.get(instr.buffer, instr.buffer)
        may_repeat = elements.shape and not elements.tile  # the indices in a tile
        if len(array.shape) > len(instr.buffer.shape):  # the form of partial sums that has words and columns
            zero, term = const(self.program.grid[0].dtype, 0), b.emit(ops.SELECT, elements.exist(), amount, 0)
            b.emit(ops.ATOMIC_ADD_PARTIAL, *elements.each_index(), zero, zero, term, target=array)
        elif self.sharing[instr.buffer].is_private and not may_repeat:
            wide = max(array.dtype, amount.dtype, key=lambda dtype: dtype.bits)
            terms = b.cast(elements.load(array), wide), b.cast(amount, wide)
            with b.fast_math(True):  # so that a device may round it as an atomic addition
                total = b.emit(ops.ADD, *terms)
            elements.store(array, b.cast(total, array.dtype))
        else:
            elements.add(array, b.cast(amount, array.dtype))
        return instr


def find_read_once(primal: Program, request: Request, active: Container[Node], footprints: Footprints) -> set[Buffer]:
    """That is easier to prove of the loads than of additions in a loop that runs backwards."""
    loads: defaultdict[Buffer, list[Instr]] = defaultdict(list)  # by gradient, which two inputs may share
    for array, reads in accesses_by_buffer(primal.body, Effect.LOAD).items():
        if array in request.inputs:
            loads[request.inputs[array]] += [read for read in reads if read in active]
    of_scalars = [gradient for source, gradient in request.inputs.items() if isinstance(source, Param)]
    return {x for x, reads in loads.items() if x not in of_scalars and footprints.sharing(reads).is_once}


def refuse_narrow_sums(request: Request, stages: list[Additions], read_once: Container[Buffer]) -> None:
    for source, gradient in request.inputs.items():
        adding = [stage for stage in stages if gradient in stage.additions]
        may_repeat = adding and gradient not in read_once
        if (
            gradient.dtype.is_narrow_float
            and may_repeat
            and (len(adding) > 1 or not adding[0].sharing[gradient].is_once)
        ):
            raise too_narrow(source.name, gradient, adding[0].additions[gradient][0])
