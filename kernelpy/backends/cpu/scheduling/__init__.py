"""Chooses how the CPU runs a launch, and rewrites the kernel to suit. Every choice gives the same bits.

`choice.py` is the place to start: it calls the passes here in order, and ranks their results by `costs.py`.
A `Schedule` is what comes out, and what the emitter takes.
"""
