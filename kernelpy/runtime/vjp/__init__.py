"""Backward kernels as users launch them. `passes/vjp` derives their programs."""
