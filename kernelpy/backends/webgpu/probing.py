"""Finds out whether the driver will run a large workgroup.

Metal limits each pipeline's workgroup by the registers that it needs. wgpu does not ask for that limit, and a dispatch
past it is skipped without an error. So such a shader gets a *probe*: if a flag is set, it changes the flag and returns.
"""

from __future__ import annotations

import re
import struct
from typing import Any

import wgpu

from kernelpy.backends.webgpu.raw import without_comments
from kernelpy.backends.webgpu.windows import ALIGNMENT, Window

_ANSWER = 2


def with_probe(wgsl: str, entry: str, binding: int) -> str:
    """Every line keeps its number, for the driver's messages."""
    probe = f" if (kp_probe != 0u) {{ kp_probe = {_ANSWER}u; return; }}"
    probed = re.sub(rf"\bfn\s+{re.escape(entry)}\s*\([^{{]*\{{", lambda head: head[0] + probe, without_comments(wgsl))
    return f"{probed}\n@group(0) @binding({binding}) var<storage, read_write> kp_probe: u32;\n"


def flag(device: Any, value: int) -> Window:
    data = struct.pack("<I", value).ljust(ALIGNMENT, b"\0")
    usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC
    return Window(device.create_buffer_with_data(data=data, usage=usage), 0, len(data))


def is_answered(device: Any, pipeline: Any, bind_group: Any, set_flag: Window) -> bool:
    encoder = device.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(0, bind_group, [0])
    compute.dispatch_workgroups(1)
    compute.end()
    device.queue.submit([encoder.finish()])
    return bool(device.queue.read_buffer(set_flag.buffer).cast("I")[0] == _ANSWER)
