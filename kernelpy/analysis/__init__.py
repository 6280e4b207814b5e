"""Analyses: each takes a program and answers questions about it, without changing it.

- `effects` lists what code reads and writes, and `uniformity` finds what may differ between threads.
- `ranges` and `alignment` know integers by constants, which hold at any launch. `simplify` drops checks with them.
- `integer_bounds` knows them by expressions in the launch's arguments, from which `widths` picks 32 or 64 bits.
- `dependences` proves that threads touch different elements, and `lost_updates` finds an example in which they do not.
"""
