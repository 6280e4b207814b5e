"""Programs with tiles, whose every value is a whole number, so that no order of addition changes a bit.

`generator` writes the statements, and `expressions` the tiles in them. `oracle` runs the same text in NumPy.
"""
