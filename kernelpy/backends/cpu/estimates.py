"""Hardware approximations, for kernels that allow fast maths."""

from __future__ import annotations

from kernelpy.backends.cpu.assembly import Operand, Type
from kernelpy.backends.cpu.lanes import LaneArithmetic, Lanes
from kernelpy.backends.cpu.machine import Machine
from kernelpy.backends.cpu.spellings import constant, spell
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Value, const
from kernelpy.ir.types import f32

_NATIVE = Type("float", 16)


def radicand(instr: Instr, machine: Machine, width: int) -> Value | None:
    """`x`, if `instr` is `a / sqrt(x)` and `over_sqrt` may compute it."""
    if not (instr.op is ops.DIV and instr.fast and instr.dtype is f32):
        return None
    root = instr.args[1]
    has_estimate = machine.vector_bits == 512 and width >= _NATIVE.width
    return root.args[0] if has_estimate and isinstance(root, Instr) and root.op is ops.SQRT else None


def over_sqrt(lanes: LaneArithmetic, numerator: Operand, x: Lanes) -> Lanes:
    """An estimate and one Newton step. Its factor of -1/2 goes on the scalar numerator; LLVM's is on each vector."""
    f, vector = lanes.f, lanes.vector(x)
    parts = [f.shuffle(vector, range(start, start + _NATIVE.width)) for start in range(0, lanes.width, _NATIVE.width)]
    unmasked = Operand(_NATIVE, "zeroinitializer"), Type("i16").constant(-1)
    estimate = f.concatenate([f.call(_NATIVE, "llvm.x86.avx512.rsqrt14.ps.512", part, *unmasked) for part in parts])
    three = f.splat(constant(const(f32, -3)), lanes.width)
    correction = f.intrinsic("fma", f.binary("fmul", vector, estimate), estimate, three)
    scale = f.splat(f.binary("fmul", numerator, constant(const(f32, -0.5))), lanes.width)
    return Lanes(spell(f, ops.MUL, (f.binary("fmul", estimate, correction), scale), f32, f32, fast=True))
