"""The CUDA backend: takes an optimised program, prints CUDA C, compiles it with NVRTC and launches it through CuPy.

`emitter` prints statements, `instruction_set` has the text of each op, and the `.cuh` files have the helpers they call.
"""
