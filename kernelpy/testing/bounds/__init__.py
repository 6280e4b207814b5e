"""Derives tolerances: takes a launch, and returns for each output element the interval of results that are right.

It interprets the kernel with interval arithmetic, widening each result by the error that a device may make there. So
`a + b` on WebGPU gets about an ULP of `|a| + |b|`, however much the terms cancel.
"""
