"""The `vulkan` device: takes the shader that `webgpu.shader` makes, and writes it as SPIR-V instead of WGSL.

Everything else, from buffers to launches, is the WebGPU device's.
"""
