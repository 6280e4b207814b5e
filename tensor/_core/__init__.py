"""What every op is built on. It knows no op, and calls only `kp.lib`.

An op hands `fusion.py` a function of elements, and gets a pending `Value`. When that is needed, `expressions.py` joins
the pending functions into one, `partition.py` keeps it within a kernel's limits, and `kernels.py` launches it.
A `Tensor` holds a value, and an edge of the autograd graph (`graph.py`) that `tape.py` records.
"""
