"""Works around a bug in ptxas 13: a select between the f32 constants ±1.0 and -0.0 gives +0.0 in place of -0.0.

NVRTC folds arithmetic into a select of constants, so the source need not mention -0.0: `-(1.0 if c else 0.0)` has
the bug. A float that can only be one of several constants therefore passes through a fence, as an integer.

    y = select(c, 1.0, 0.0)   ->   y = bitcast(fence(select(c, 0x3F800000, 0)), f32)
"""

from __future__ import annotations

from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Const, If, Instr, Program, Value
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions, with_controls
from kernelpy.ir.types import PackType, bool_, f32


def keep_signed_zeros(program: Program) -> Program:
    return _FenceConstantSelects(program).run()


def _written_in_a_branch(body: Block) -> set[object]:
    """The cells with a write under a branch that is within their scope."""
    depths, found = {}, set[object]()
    for instr, controls in with_controls(body):
        if instr.op is ops.DECLARE:
            depths[instr.cell] = len(controls)
        elif instr.op is ops.WRITE and any(isinstance(control, If) for control in controls[depths[instr.cell] :]):
            found.add(instr.cell)
    return found


class _FenceConstantSelects(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        writes = (instr for instr in instructions(program.body) if instr.op in (ops.DECLARE, ops.WRITE))
        self.varying_cells = {write.target for write in writes if not isinstance(write.args[0], Const)}
        # Such a cell may still hold one of several constants after its first branch.
        self.chosen_cells = self.varying_cells & _written_in_a_branch(program.body)
        self.foldable: set[Value] = set()  # integers that are one of several constants

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if args and instr.target in self.chosen_cells and isinstance(args[0], Const) and args[0].dtype is f32:
            args = (self.b.instruction(ops.BITCAST, (self.hidden(self.bits_of(args[0])),), f32),)
        if not self.is_one_of_constants(instr):
            return super().instr(instr, args)
        if not instr.dtype.is_float or isinstance(instr.dtype, PackType):
            self.foldable.add(instr)
            return super().instr(instr, args)
        if instr.op is ops.SELECT:
            bits = self.b.emit(ops.SELECT, args[0], *map(self.bits_of, args[1:]))
        else:
            bits = self.bits_of(super().instr(instr, args))
        return self.b.instruction(ops.BITCAST, (self.b.emit(ops.FENCE, bits),), instr.dtype)

    def hidden(self, bits: Value) -> Value:
        """The builder would fold a fence of a constant."""
        return self.b.add(Instr(bits.dtype, ops.FENCE, (bits,)))

    def bits_of(self, value: Value) -> Value:
        return self.b.instruction(ops.BITCAST, (value,), value.dtype.unsigned)

    def is_one_of_constants(self, instr: Instr) -> bool:
        if instr.op is ops.READ:
            return instr.target not in self.varying_cells
        is_pure = instr.op.evaluate is not None and instr.op is not ops.FENCE
        return is_pure and all(isinstance(x, Const) or x.dtype is bool_ or x in self.foldable for x in instr.args)
