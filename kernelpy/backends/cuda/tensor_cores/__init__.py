"""Lowers tiles for the tensor cores of sm_80 and later: takes a program with tiles, and returns one with CUDA text.

The workgroup is warp-specialised. The *producer* follows the kernel's control flow, which never depends on a tile, and
only copies the operands of matrix products into shared memory. The *consumers* do the rest. Each load has a `Ring` of
pipeline stages, so the producer runs ahead: into later iterations of a loop, and, since workgroups are persistent, into
the next thread of the grid. `tiles.cuh` has the instructions for each architecture.
"""
