"""Functions that take a function or a kernel, and return one on tensors.

`grad` differentiates, `custom_op` makes a kernel an op, `jit` replays the launches of a step, and `export` writes them
out for a browser.
"""
