"""Functions of functions: gradients, recorded steps, and kernels as ops."""
