"""The `vulkan` devices."""

from __future__ import annotations

from kernelpy.backends.vulkan import emitter
from kernelpy.backends.webgpu.capabilities import F16, FEATURES
from kernelpy.backends.webgpu.device import WebGpuDevice
from kernelpy.backends.webgpu.shader.shader_ir import Module, Shader


class VulkanDevice(WebGpuDevice):
    _kind = "vulkan"
    _api = "Vulkan"
    _wanted_features = FEATURES - {F16}  # our SPIR-V has no type of 16 bits

    @staticmethod
    def _emit(shader: Shader) -> Module:
        return emitter.emit(shader) if emitter.suits_wgpu(shader) else WebGpuDevice._emit(shader)


open_device, roster = VulkanDevice._open, VulkanDevice._roster
