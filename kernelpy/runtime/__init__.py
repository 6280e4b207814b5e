"""Kernels, arrays and devices as users see them, and the way from a call to a launch."""
