"""Maps and copies, in which each element of the result needs one element of each operand.

Operands of any strides come in. `broadcasting.py` merges their axes into a grid, and one launch writes the result.
"""
