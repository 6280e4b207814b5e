"""Has a GPU's threads move *packs* of up to 16 bytes, without which they cannot saturate its memory.

A pack holds the elements of neighbouring threads (`coarsening`), of consecutive iterations of a loop (`unrolling`), or
of adjacent accesses in one block (`merging`). The first two find their accesses with `rows` and `plans`, and emit them
with `registers`. No thread's arithmetic is reordered, so results keep their bits.

`read_ahead` and `rejoining` keep more loads in flight.
"""
