"""A shader as the driver has compiled it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import wgpu

from kernelpy.backends.webgpu import probing
from kernelpy.backends.webgpu.shader.shader_ir import FIRST_ARRAY_BINDING
from kernelpy.backends.webgpu.windows import Window


class Pipeline:
    def __init__(
        self,
        device: Any,
        code: str | bytes,
        entry: str,
        are_writable: Sequence[bool],
        arguments: Window,
        log: Window | None,
        *,
        has_probe: bool,
    ) -> None:
        self._device = device
        self._fixed = {0: arguments} | ({1: log} if log else {})
        buffers: dict[int, dict[str, Any]] = {0: {"type": "uniform", "has_dynamic_offset": True}}
        if log:
            buffers[1] = {"type": "storage"}
        for number, is_writable in enumerate(are_writable, FIRST_ARRAY_BINDING):
            buffers[number] = {"type": "storage" if is_writable else "read-only-storage"}
        self._probe_binding = FIRST_ARRAY_BINDING + len(are_writable)
        if has_probe:
            code = probing.with_probe(str(code), entry, self._probe_binding)
            buffers[self._probe_binding] = {"type": "storage"}
            self._fixed[self._probe_binding] = probing.flag(device, 0)
        entries = [
            {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": b} for number, b in buffers.items()
        ]
        self._layout = device.create_bind_group_layout(entries=entries)
        if isinstance(code, str) and device.adapter.info["backend_type"] == "OpenGL":
            code = _with_explicit_padding(code)
        stage = {"module": device.create_shader_module(code=code), "entry_point": entry}
        layout = device.create_pipeline_layout(bind_group_layouts=[self._layout])
        self.compiled = device.create_compute_pipeline(layout=layout, compute=stage)

    def bind(self, windows: Iterable[Window]) -> Any:
        """A bind group, from a window for each of the source's bindings."""
        return self._bind_group(self._fixed | dict(enumerate(windows, FIRST_ARRAY_BINDING)))

    def is_dispatched(self) -> bool:
        """Whether the driver runs a pipeline that has a probe, or skips it."""
        flags = {n: probing.flag(self._device, 1) for n in range(FIRST_ARRAY_BINDING, self._probe_binding + 1)}
        bind_group = self._bind_group(self._fixed | flags)  # the arrays are never reached, so any buffer will do
        return probing.is_answered(self._device, self.compiled, bind_group, flags[self._probe_binding])

    def _bind_group(self, resources: Mapping[int, Window]) -> Any:
        entries = [{"binding": number, "resource": window._asdict()} for number, window in resources.items()]
        return self._device.create_bind_group(layout=self._layout, entries=entries)


def _with_explicit_padding(wgsl: str) -> str:
    """wgpu drops `@size` on its way to GLSL, which would move the arguments. OpenGL has only 32-bit ones."""

    def padded(field: re.Match[str]) -> str:
        return field[2] + "".join(f" kp_pad{field.start()}_{word}: u32," for word in range(int(field[1]) // 4 - 1))

    def struct(match: re.Match[str]) -> str:
        return re.sub(r"@size\((\d+)\) (\w+: \w+,)", padded, match[0])

    return re.sub(r"struct kp_Arguments \{[^}]*\}", struct, wgsl)
