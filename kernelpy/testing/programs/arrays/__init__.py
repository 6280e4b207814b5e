"""Array programs: kernels without workgroups, written as users of Numba write them.

They aim at what a compiler does to loop nests: unrolling, choosing an axis for the lanes, splitting an interior from
its edges, wide accesses, narrow lanes and private copies. `generator` joins a few pieces, each of which is from
`stencils`, `rows`, `local_arrays` or `histograms`. A piece writes only arrays of its own. `strided`
uses the same parts for programs that are written for a GPU.
"""
