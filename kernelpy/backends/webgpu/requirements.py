"""Refuses a shader that needs more than a device has, whether that is an adapter or a browser."""

from __future__ import annotations

from kernelpy.analysis.effects import nesting_depth
from kernelpy.backends.device import Device
from kernelpy.backends.webgpu.shader.shader_ir import Shader
from kernelpy.errors import DeviceError
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import f64, i64, u64

_WITHOUT_ATOMICS = (
    "\nUse an array of 32 bits. If no two threads update one element, write x[i] = x[i] + v, which is never atomic."
)


def require_fit(device: Device, shader: Shader, argument_bytes: int, *, has_wide_atomics: bool) -> None:
    program, name = shader.program, shader.program.name
    for instr in instructions([] if shader.has_split_int64 else program.body):
        for dtype in (value.dtype for value in (instr, *instr.args) if value.dtype in (i64, u64, f64)):
            is_atomic = instr.op.effect is Effect.ATOMIC and dtype is instr.dtype
            if not device.supports(dtype) or (is_atomic and not has_wide_atomics):
                where = f"\n{instr.where.quote()}" if instr.where else ""
                hint = _WITHOUT_ATOMICS if device.supports(dtype) else ""
                raise DeviceError(
                    f"kernel {name} needs {dtype}{' atomics' * is_atomic}, which {device!r} lacks{where}{hint}"
                )
    device._require(f"the depth of branches and loops in {name}", nesting_depth(program.body), "nesting")
    device._require(f"the shared memory of {name} in bytes", shader.shared_bytes, "shared_bytes")
    device._require(f"the size in bytes of the arguments of {name}", argument_bytes, "argument_bytes")
