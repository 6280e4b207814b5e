"""Lowers tiles: takes a program whose values may be small matrices, and returns one that has only scalars.

Each thread of the launch becomes a whole workgroup, which shares out the elements of its tiles. `rules` first refuses
what cannot be lowered, and `fusion` folds additions into matrix products. For a GPU, `registers` then keeps each tile
in the workgroup's registers, and `products` multiplies through shared memory. For the CPU, `panels` keeps it in a
scratch buffer. Both load and store through `window`, which masks the elements that lie outside an array.
"""
