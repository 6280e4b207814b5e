"""Turns a program with tiles into one without, in which a workgroup stands for each of its threads.

`rules` refuses what no lowering could do, and `fusion` prepares the rest. Then a GPU holds each tile in
the `registers` of a workgroup, which does its `products` through shared memory, small ones in `slices`,
and a CPU in `panels` of memory. Both reach arrays through a `window`.
"""
