"""The derivative of each instruction of a kernel with tiles, and of the loops that only add up.

Each gradient of an input is added atomically, and unrounded. `additions` then makes it plain where it can.
"""

from __future__ import annotations

from collections.abc import Mapping

from kernelpy.analysis.effects import written_arrays
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Breakable, Buffer, Cell, Instr, Param, Shape, Value, broadcast
from kernelpy.ir.ops import Effect
from kernelpy.ir.tiles import Access, Dot, Fill, Gather, Reduction, Transpose, operands_of
from kernelpy.ir.traversal import instructions, repeated_instructions
from kernelpy.passes.vjp.activity import Node
from kernelpy.passes.vjp.checkpoints import ReverseLoop
from kernelpy.passes.vjp.exits import LoopExit
from kernelpy.passes.vjp.fan_in import Iterations
from kernelpy.passes.vjp.replay import Replay, State
from kernelpy.passes.vjp.reverse import Reverse
from kernelpy.passes.vjp.terms import gradient_type, pull_back
from kernelpy.passes.vjp.tiles import gathers
from kernelpy.passes.vjp.tiles.accesses import Elements, written_value
from kernelpy.passes.vjp.tiles.claims import Outputs
from kernelpy.passes.vjp.tiles.products import pull_back_factor
from kernelpy.passes.vjp.tiles.shapes import reduced, spread, transpose_of, transposed, zeros


class TileReverse(Reverse):
    def __init__(
        self,
        replay: Replay,
        outputs: Outputs,
        active: set[Node],
        records: Mapping[Breakable, LoopExit],
        iterations: Iterations,
    ) -> None:
        super().__init__(replay, outputs.request, active, records, iterations)
        self.outputs, self.repeated = outputs, repeated_instructions(self.program.body)

    def zero(self, node: Node) -> Value:
        return zeros(self.b, gradient_type(node.dtype), _shape(node))

    def add(self, node: Node, amount: Value, *, may_compensate: bool = True) -> None:
        """`amount` has the shape to which the value was broadcast. A product adds itself, on the tensor cores."""
        if node in self.active:
            amount = reduced(self.b, ops.TILE_SUM, amount, _shape(node))
            is_product = isinstance(made := transpose_of(amount) or amount, Instr) and made.op is ops.TILE_DOT
            super().add(node, amount, may_compensate=may_compensate and not is_product)

    def add_to_argument(self, scalar: Param, amount: Value) -> None:
        self.b.emit(ops.ATOMIC_ADD, *self.request.index_of(scalar), amount, target=self.request.inputs[scalar])

    def loop(self, loop: ReverseLoop, before: State) -> None:
        """A sum's gradient is the same in every iteration. So a loop of sums runs forwards, with no checkpoints."""
        b, old = self.b, loop.loop
        written = {instr.target for instr in instructions(old.body) if instr.op is ops.WRITE}
        carried = [cell for cell in before.cells if cell in written and cell in self.active]
        in_any_order = set(written_arrays(old.body)).isdisjoint(self.outputs.overwritten)
        if not (in_any_order and all(_is_sum(old.body, cell, self.active) for cell in carried)):
            return super().loop(loop, before)
        outer: dict[Node, Cell] = {cell: self.cells[cell] for cell in carried}
        gradients = {cell: b.read(gradient) for cell, gradient in outer.items()}

        def reverse(body: Block) -> None:
            self.cells |= {cell: b.declare(outer[cell].name, value, value.shape) for cell, value in gradients.items()}
            self.block(body)

        loop.run_forwards(before, reverse)
        self.cells |= outer

    def instr(self, instr: Instr, args: list[Value]) -> None:
        b, op, target = self.b, instr.op, instr.target
        if isinstance(target, Cell) and op is not ops.READ:
            self.add(instr.args[0], b.read(cell := self.cells[target]))
            b.write(cell, zeros(b, cell.dtype, cell.shape))
        elif isinstance(target, Buffer) and op.effect is not Effect.LOAD:
            amount = self.outputs.take(instr, Elements.of(b, instr, args))
            self.add(written_value(instr), spread(b, amount, instr.shape))
        elif (gradient := self.gradient(instr)) is None:
            return
        elif isinstance(target, Buffer):
            self.load(instr, Elements.of(b, instr, args), gradient)
        elif isinstance(target, Cell):
            self.add(target, gradient)
        elif op.rule is ops.Rule.TILE:
            self.tile_op(instr, args, gradient)
        else:
            for arg, share in zip(instr.args, pull_back(b, op, gradient, self.replay.value(instr), args), strict=True):
                if share is not None:  # a helper that declares its derivative may reduce its argument
                    self.add(arg, spread(b, share, broadcast(share.shape, arg.shape)))

    def load(self, load: Instr, elements: Elements, gradient: Value) -> None:
        b = self.b
        if elements.tile and (fill := Access.of(load.args).value) in self.active:
            self.add(fill, b.emit(ops.SELECT, elements.exist(), 0, gradient))
        if load.buffer not in self.request.inputs:
            return
        if (tile := elements.tile) and elements.is_masked:
            elements, gradient = elements.unmasked(), b.emit(ops.SELECT, tile.mask, gradient, 0)
        if elements.tile and (as_stored := transpose_of(gradient)):
            elements, gradient = elements.transposed(), as_stored
        elements.add(self.request.inputs[load.buffer], gradient)

    def tile_op(self, instr: Instr, args: list[Value], gradient: Value) -> None:
        b = self.b
        match operands_of(instr):
            case Fill(value=value):
                self.add(value, gradient)
            case Transpose(tile=tile):
                self.add(tile, transposed(b, gradient))
            case Reduction(tile=tile) if instr.op is ops.TILE_SUM:
                self.add(tile, spread(b, gradient, tile.shape))
            case Reduction(tile=tile):
                self.add(tile, self.among_ties(Reduction.of(args).tile, self.replay.value(instr), gradient))
            case Dot() as dot:
                for factor, other, is_left in ((dot.a, dot.b, True), (dot.b, dot.a, False)):
                    is_invariant = instr in self.repeated and other not in self.repeated
                    options = {
                        "is_left": is_left,
                        "is_other_invariant": is_invariant,
                        "fast_math": self.program.fast_math,
                    }
                    self.add(factor, pull_back_factor(b, Dot.of(args), gradient, **options))
            case Gather() as gather:
                self.add(gather.tile, gathers.scatter(b, Gather.of(args), gradient))
                self.add(gather.fill, b.emit(ops.SELECT, gathers.is_inside(b, Gather.of(args)), 0, gradient))

    def among_ties(self, tile: Value, extreme: Value, gradient: Value) -> Value:
        b = self.b
        is_chosen = b.emit(ops.OR, b.emit(ops.EQ, tile, extreme), b.emit(ops.ISNAN, tile))
        ties = reduced(b, ops.TILE_SUM, b.cast(is_chosen, gradient.dtype), extreme.shape)
        return b.emit(ops.SELECT, is_chosen, b.emit(ops.DIV, gradient, ties), 0)


def _shape(node: Node) -> Shape:
    assert not isinstance(node, Buffer)
    return node.shape


def _is_sum(body: Block, cell: Cell, active: set[Node]) -> bool:
    """Whether the loop only adds to the cell, and no other gradient passes through what it holds."""
    totals: set[Value] = set()
    for instr in instructions(body):
        takes = [arg in totals for arg in instr.args]
        adds = (instr.op is ops.ADD and sum(takes) == 1) or (instr.op is ops.SUB and takes == [True, False])
        keeps = (instr.op is ops.CAST and takes[0]) or (instr.op is ops.SELECT and takes[1] and takes[2])
        if instr.target is cell and instr.op is ops.WRITE:
            if not takes[0]:
                return False
        elif instr.target is cell or ((adds or keeps) and instr.dtype.is_float):
            totals.add(instr)
        elif any(takes) and (instr in active or instr.target in active):
            return False
    return True
