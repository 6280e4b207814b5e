"""Backward kernels as users launch them.

In come a kernel and the names in `grads=`. Out comes an ordinary kernel that takes the gradients as its first
arguments, and whose program `passes/vjp` derives. `partial_sums` allocates and sums the temporaries that it may need.
For a kernel with tiles, that kernel may be `staged`, and in turn launch several `stages`. It may also load what a
`forward` launch has saved, with the kernel that `saving` makes.
"""
