"""The CPU backend: takes an optimised program, writes LLVM IR, and runs it on a pool of system threads.

As in ISPC, each thread of a kernel is one lane of an LLVM vector. A *chunk* is the threads of one vector. `plan` picks
the vector width, and `vectoriser` emits a block for one chunk, under a mask. `rows`, `workgroups` and `lockstep` loop
over the chunks, each for one kind of kernel, and `emitter` wraps that in the functions that the pool calls.
"""
