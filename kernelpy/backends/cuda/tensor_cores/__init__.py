"""Compiles a kernel with tiles for NVIDIA's tensor cores. `lowering` runs these passes over the tile program:

reshaping     transposes the program, and joins neighbouring threads of the grid, where that pays
selection     picks a row of `instructions` for each product
accumulating  leaves additions to an array to memory
deepening     joins two iterations of a shallow product
loads         shares a tile between products, and reads a row only where it is used
layouts       puts the factors in shared memory, by `async_copy` or `convert_layout`, and makes each product an `mma`
clusters      finds the copies that two workgroups can share
warps         splits the program into a producer, which copies, and consumers, which do the rest
allocation    gives each shared tile a ring of stages
lookahead     starts a loop's first product an iteration early
pipelining    releases each stage after its last use, and leaves running the products that `overlaps` finds

Then `consumer` and `producer` spread each side over its threads, and leave only scalars and inline PTX. `schedules`
puts each side in a loop over the workgroup's share of the grid.
"""
