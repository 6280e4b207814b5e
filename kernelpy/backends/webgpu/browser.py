"""What a capture for export compiles for: any browser, with WebGPU's default limits and no features."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

from kernelpy.analysis.effects import buffers, written_arrays
from kernelpy.backends.device import SLOT_BYTES, Device, Executable, Translation
from kernelpy.backends.webgpu.requirements import require_fit
from kernelpy.backends.webgpu.shader.lowering import to_shader, windowed
from kernelpy.backends.webgpu.shader.shader_ir import HEADER, Dialect, Shader
from kernelpy.errors import DeviceError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Instr, Param, Program, Space, Value
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.types import as_dtype, i32

WIDEST_DISPATCH = 65535
_DIALECT = Dialect()
LIMITS = {
    "workgroup_threads": 256,
    "workgroups": WIDEST_DISPATCH**2,
    "shared_bytes": _DIALECT.shared_bytes,
    "local_bytes": 8 << 10,
    "buffer_bytes": 256 << 20,
    "binding_bytes": 128 << 20,
    "arrays": 7,  # the log takes the eighth
    "argument_bytes": 64 << 10,
    "nesting": 60,  # of WGSL's 127 levels, a branch or a loop takes two
}


class Browser(Device):
    _has_pointers = False

    def __init__(self) -> None:
        super().__init__("browser", "WebGPU with its default limits", "any", LIMITS, is_software=False)

    def supports(self, dtype: object) -> bool:
        return super().supports(dtype) and as_dtype(dtype).real.bits < 64

    def _compile(self, translation: Translation) -> Executable:
        self._require_room(translation.unoptimised)
        shader = to_shader(translation, _DIALECT)
        require_fit(self, shader, HEADER.size + SLOT_BYTES * shader.program.slots, has_wide_atomics=False)
        return Portable(shader, translation.optimised)

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise DeviceError("a browser holds no arrays here; keep them on the device of the capture")

    _allocate = _write = _read = _zero = synchronize = _refuse


BROWSER = Browser()


class Portable:
    """Stands where a device would have compiled code."""

    def __init__(self, shader: Shader, program: Program) -> None:
        """`program` is the same kernel before lowering, where arrays still have their shapes."""
        self.shader, self.program = shader, program
        self.read = buffers(program.body, Space.GLOBAL, Effect.LOAD, Effect.ATOMIC)
        self.only_written = [array for array in written_arrays(program.body) if array not in self.read]

    def __call__(self, *launch: object) -> NoReturn:
        raise DeviceError(f"kernel {self.shader.program.name} was compiled for export, so only a browser can run it")

    def bound(self, hosts: Mapping[Buffer, Buffer], windows: Mapping[Buffer, int]) -> Shader:
        """The shader for arrays with so many windows each, which reaches some through the binding of their host.

        The slot of such a guest holds its distance from its host, in elements.
        """
        shader = replace(self.shader, program=_ShareBindings(self.shader.program, hosts).run())
        shader = windowed(shader, _DIALECT, windows, LIMITS["binding_bytes"])
        if len(shader.bindings) + shader.has_log > LIMITS["arrays"] + 1:
            BROWSER._require(f"the number of arrays in {shader.program.name}", len(shader.bindings), "arrays")
        return shader


class _ShareBindings(Rewriter):
    """A browser refuses bindings that overlap, if any of them is writable."""

    def __init__(self, program: Program, hosts: Mapping[Buffer, Buffer]) -> None:
        super().__init__(program)
        self.hosts = hosts
        self.distances: dict[Buffer, Param] = {}

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        guest = instr.target
        if not isinstance(guest, Buffer) or guest not in self.hosts:
            return super().instr(instr, args)
        distance = self.distances.setdefault(guest, Param(i32, guest.slot, name=f"{guest.name}_distance"))
        offset = self.b.emit(ops.ADD, self.b.cast(distance, args[0].dtype), args[0])
        return self.b.instruction(instr.op, (offset, *args[1:]), instr.dtype, self.hosts[guest])
