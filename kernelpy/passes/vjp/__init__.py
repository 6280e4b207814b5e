"""Reverse-mode differentiation: takes a kernel's program and a `Request` for gradients, and returns a backward kernel.

    out[i] = x[i] * x[i]   ->   g = d_out[i]; d_x[i] += g * x[i] + g * x[i]

The backward kernel keeps no tape from the forward launch. Each thread computes again what it needs, from the same
arguments, and then runs the derivatives of its statements from last to first. `backward` lists the steps. They emit
far more than is needed, such as checkpoints of every variable in every loop, and `remove_unused_work` drops the rest.
"""
