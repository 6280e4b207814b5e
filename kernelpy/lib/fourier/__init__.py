"""Fast Fourier transforms.

`calls.py` checks a call, and `plans.py` turns it into *passes* over memory, which `passes.py` defines. In each, a
workgroup takes short transforms through all their *stages* in shared memory. `any_length.py` has the kernel that does
so for every length, and `one_length.py` those that a GPU compiles for the length of a large array.
"""
