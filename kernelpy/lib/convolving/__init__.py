"""Convolutions and their gradients, on images whose channels come last in memory.

`functions.py` checks a call, and `phases.py` turns a transposed convolution into ordinary ones. Each is then a matrix
product whose tiles are gathered from the image (`products.py`, `patches.py`), or else a stencil (`stencils.py`).
"""
