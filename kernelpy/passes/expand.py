"""Legalises ops: inlines the maths library's definition of each op that the backend cannot emit.

exp(x)              ->  the range reduction and polynomial of `mathlib/exponential.py`
add(a, b) in f16    ->  f16(add(f32(a), f32(b)))
"""

from __future__ import annotations

from functools import cache

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder, fold
from kernelpy.ir.nodes import Const, Instr, Param, Program, Value
from kernelpy.ir.ops import Effect, Op, Rule
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tables import Lookup
from kernelpy.ir.traversal import walk
from kernelpy.ir.types import DType, f32
from kernelpy.passes.dead_code import remove_dead_code
from kernelpy.passes.if_conversion import if_convert
from kernelpy.passes.jumps import remove_scopes
from kernelpy.passes.simplify import simplify
from kernelpy.passes.target import Library, Target

_MOVE_BITS = (ops.SELECT, ops.BITCAST, ops.UNPACK, ops.ASM)  # every backend has these, for every type


def expand(program: Program, target: Target, library: Library) -> Program:
    return _Expand(program, target, library).run()


class _Expand(Rewriter):
    def __init__(self, program: Program, target: Target, library: Library) -> None:
        super().__init__(program)
        self.target = target
        self.library = library

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op.effect is not Effect.NONE or instr.op in _MOVE_BITS or isinstance(instr.op, Lookup):
            return super().instr(instr, args)
        return self.emit(instr.op, args, instr.dtype)

    def emit(self, op: Op, args: tuple[Value, ...], dtype: DType) -> Value:
        folded, operand_type = fold(op, args, dtype), args[0].dtype
        if folded is not None:
            return folded
        if operand_type.is_narrow_float and op is ops.FMA:
            return self.inline(op, args, dtype)
        if operand_type.is_narrow_float and op is not ops.CAST:
            # f32 has over twice the precision, so rounding its result again gives the right narrow float.
            widened = tuple(self.emit(ops.CAST, (arg,), f32) for arg in args)
            if op.rule is not Rule.SAME:
                return self.emit(op, widened, dtype)
            return self.emit(ops.CAST, (self.emit(op, widened, f32),), dtype)
        # A shader compiler would evaluate an approximation of constants itself, and reject an overflow.
        may_approximate = self.b.fast and not all(isinstance(arg, Const) for arg in args)
        if self.target.is_legal(op, operand_type, dtype, may_approximate):
            return self.b.instruction(op, args, dtype)
        return self.inline(op, args, dtype)

    def inline(self, op: Op, args: tuple[Value, ...], dtype: DType) -> Value:
        fast = self.b.fast
        inliner = _Inline(_routine(self.target, self.library, op, args[0].dtype, dtype), self.b, args)
        inliner.block(inliner.program.body)
        self.b.fast = fast
        return inliner.result


@cache
def _routine(target: Target, library: Library, op: Op, operand_type: DType, result_type: DType) -> Program:
    routine = simplify(if_convert(remove_scopes(library(op, operand_type, result_type))))
    routine = remove_dead_code(expand(remove_dead_code(routine), target, library))
    for statement in walk(routine.body):
        statement.where = None  # so that each copy takes the position of the op that it replaces
    return routine


class _Inline(Rewriter):
    result: Value

    def __init__(self, routine: Program, builder: Builder, args: tuple[Value, ...]) -> None:
        super().__init__(routine, builder)
        self.args = args

    def value(self, old: Value) -> Value:
        return self.args[old.slot] if isinstance(old, Param) else super().value(old)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.op is not ops.RESULT:
            return super().instr(instr, args)
        self.result = args[0]
        return self.result
