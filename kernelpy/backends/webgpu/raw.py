"""Completes hand-written WGSL with its workgroup size, constants and bindings."""

from __future__ import annotations

import math
import re
import struct
from typing import Any

from kernelpy.backends.device import SLOT_BYTES
from kernelpy.backends.raw import Constant, RawParameter, RawSource
from kernelpy.backends.webgpu.shader.shader_ir import FIRST_ARRAY_BINDING
from kernelpy.backends.webgpu.windows import ALIGNMENT, Window
from kernelpy.errors import CompileError
from kernelpy.ir.types import DType, u32

_COMMENTS = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


def source(raw: RawSource) -> str:
    """The declarations come last, as WGSL allows, so that the driver counts the lines as their author does."""
    code = without_comments(raw.text)
    if "@workgroup_size" in code:
        raise CompileError(f"the WGSL of {raw.name} has a @workgroup_size", "Leave it out: workgroup= sets it.")
    lines = [raw.text.replace("@compute", f"@compute @workgroup_size{raw.workgroup}")]
    lines += [_definition(name, value) for name, value in raw.constants.items()]
    if scalars := [parameter for parameter in raw.parameters if parameter.ndim is None]:
        # Each field is padded up to the next, so that it lies on its slot.
        ends = [*(scalar.slot for scalar in scalars[1:]), scalars[-1].slot + 1]
        lines += ["struct kp_Arguments {", f"    @size({SLOT_BYTES * scalars[0].slot}) kp_grid: u32,"]
        for scalar, end in zip(scalars, ends, strict=True):
            lines.append(f"    @size({SLOT_BYTES * (end - scalar.slot)}) {scalar.name}: {_held_as(scalar.dtype)},")
        lines += ["}", "@group(0) @binding(0) var<uniform> args: kp_Arguments;"]
    for number, array in enumerate(arrays(raw), FIRST_ARRAY_BINDING):
        element = _held_as(array.dtype).name
        if re.search(rf"\batomic\w+\s*\(\s*&\s*{array.name}\b", code):
            element = f"atomic<{element}>"
        access = "read_write" if is_writable(raw, array) else "read"
        lines.append(f"@group(0) @binding({number}) var<storage, {access}> {array.name}: array<{element}>;")
    return "\n".join(lines)


def without_comments(wgsl: str) -> str:
    """Every line keeps its number."""
    return _COMMENTS.sub(lambda comment: " " + "\n" * comment[0].count("\n"), wgsl)


def arrays(raw: RawSource) -> list[RawParameter]:
    return [parameter for parameter in raw.parameters if parameter.ndim is not None]


def is_writable(raw: RawSource, array: RawParameter) -> bool:
    """wgpu refuses one buffer that is bound both for reading only and for writing."""
    return array.is_written or array.storage in raw.shared_storages


def window(raw: RawSource, array: RawParameter, buffer: Any, block: bytes) -> Window:
    """Just the array's own words, so that `arrayLength` is right. A binding cannot be empty."""
    address, *shape = struct.unpack_from(f"<{1 + (array.ndim or 0)}q", block, SLOT_BYTES * array.slot)
    nbytes = math.prod(shape) * array.dtype.itemsize
    if not nbytes:
        return Window(buffer, 0, _held_as(array.dtype).itemsize)
    if address % ALIGNMENT:
        raise ValueError(
            f"argument {array.name} of kernel {raw.name} starts {address} bytes into its allocation, "
            f"but WebGPU binds only at multiples of {ALIGNMENT}; pass a copy"
        )
    return Window(buffer, address, nbytes + -nbytes % 4)


def _held_as(dtype: DType) -> DType:
    return dtype if dtype.bits >= 32 else u32


def _definition(name: str, value: Constant) -> str:
    if isinstance(value, DType):
        return f"alias {name} = {_held_as(value)};"
    return f"const {name} = {repr(value).lower()};"
