"""Writes captured kernels, and the arrays that they use, as a folder that a browser runs."""
