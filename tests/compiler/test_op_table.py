"""Every backend can do every op on every type, directly or through the library."""

import pytest

from kernelpy.backends.cpu import emitter as cpu
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cuda import emitter as cuda
from kernelpy.backends.webgpu.shader import lowering as webgpu
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Param, Program
from kernelpy.ir.ops import Effect, Rule
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import DTYPES
from kernelpy.ir.verifier import verify
from kernelpy.mathlib.library import definition
from kernelpy.passes.expand import expand

TARGETS = {"cpu": cpu.target(Machine("x86_64-unknown-linux-gnu", "x86-64")), "cuda": cuda.TARGET, "wgsl": webgpu.TARGET}
ARITHMETIC = [op for op in ops.TABLE.values() if op.effect is Effect.NONE and op.rule in (Rule.SAME, Rule.TEST)]


def assert_expands(target, op, operand, result=None):
    b = Builder()
    b.emit(ops.RESULT, b.emit(op, *(Param(operand, slot) for slot in range(op.arity)), dtype=result))
    program = expand(Program(op.name, b.block), target, definition)
    verify(program)
    for instr in instructions(program.body):
        if instr.op.effect is Effect.NONE and instr.op not in (ops.SELECT, ops.BITCAST):
            assert target.is_legal(instr.op, instr.args[0].dtype, instr.dtype, False), (op, operand, instr.op)
        else:
            assert instr.op is not ops.CHECK, (op, operand)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("op", ARITHMETIC, ids=str)
def test_arithmetic_ends_in_ops_that_are_legal(target, op):
    for dtype in DTYPES:
        if dtype.kind in op.kinds:
            assert_expands(TARGETS[target], op, dtype)


@pytest.mark.parametrize("target", TARGETS)
def test_casts_end_in_ops_that_are_legal(target):
    for source in DTYPES:
        for dtype in set(DTYPES) - {source}:
            assert_expands(TARGETS[target], ops.CAST, source, dtype)
