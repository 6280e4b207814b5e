"""A second compiler for the WebGPU runtime, which writes its shaders as SPIR-V."""
