"""Lowers tiles for the tensor cores of sm_80 and later.

A workgroup splits in two. The *producer* follows the kernel's control flow, which never depends on a
tile, and only copies factors of products into shared memory. The *consumers* do the rest. Each load
has a `Ring` of boxes, so the producer runs ahead: into later trips of a loop, and into the next thread
of the grid, since a workgroup stays to run many. `tiles.cuh` has the instructions for each architecture.
"""
