"""Attention and its options.

`functions.py` has the public functions, and `call.py` checks their arguments. A call with no option but `causal` goes
to `products/flash.py`. Any other, and decoding, goes to the kernel in `general.py`, which `launches.py` schedules.
"""
