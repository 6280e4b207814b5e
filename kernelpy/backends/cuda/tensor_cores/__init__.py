"""Compiles a kernel with tiles for NVIDIA's tensor cores. `lowering` runs these passes over the tile program:

selection     picks a row of `instructions` for each product
deepening     joins two iterations of a shallow product of fp8
layouts       puts the factors in shared memory, by `async_copy` or `convert_layout`, and makes each product an `mma`
warps         splits the program into a producer, which copies, and consumers, which do the rest
allocation    gives each shared tile a ring of stages
pipelining    releases each stage after its last use, and leaves running the products that `overlaps` finds

Then `consumer` and `producer` spread each side over its threads, and leave only scalars and inline PTX. `persistence`
puts each side in a loop over the workgroup's share of the grid.
"""
