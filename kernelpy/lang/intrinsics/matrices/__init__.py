"""Decompositions of small matrices, for one thread.

They work on lists of numbers, which are traced in a kernel and NumPy's scalars outside. They use only IEEE operations,
and choose by selects, so threads stay in step and devices agree to the bit. What fails gives NaN throughout.
"""
