"""Functions that take a function or a kernel, and return one on tensors.

`grad` differentiates, `custom_op` makes a kernel an op, `jit` captures a step's launches in order to replay them, and
`export` writes them out for a browser. `reach.py`, `guards.py` and `surroundings.py` find a step's captured state.
"""
