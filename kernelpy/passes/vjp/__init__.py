"""Reverse-mode differentiation: from a kernel's program to that of its backward kernel.

The backward kernel keeps no tape from the forward launch. Each thread computes again what it needs, from the same
arguments, and then runs the derivatives of its statements from last to first. The steps here emit far more than is
needed, such as checkpoints of every variable in every loop, and leave it to `remove_unused_work` to find what is.
"""
