"""Differentiates a kernel with tiles. The result is a `Plan`: one or more tile programs, and their temporary arrays.

It shares the replay, the checkpoints and the op table's derivatives with the kernels that have no tiles. `backward`
lists the steps.
"""
