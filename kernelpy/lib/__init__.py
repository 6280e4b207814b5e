"""Ready-made kernels, written in the public language."""
