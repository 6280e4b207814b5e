"""The WebGPU backend: WGSL, run through wgpu."""
