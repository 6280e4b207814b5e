"""Kernels, arrays and devices as users see them, and the way from a call to a launch.

In come a Python function and the arguments of a call. `kernel` reduces the arguments to a `signature`, `specialisation`
runs the compiler for it, and out goes an argument block for a backend's executable. `launch/` makes a repeat cheap.
"""
