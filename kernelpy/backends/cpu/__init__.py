"""The CPU backend: each thread of a kernel is one lane of an LLVM vector.

`emitter` writes the function that walks the grid, `workgroups` splits a kernel at its barriers, and
`vectoriser` runs one vector of threads under a mask.
"""
