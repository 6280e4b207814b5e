"""Assignments, reductions and NumPy's other functions of whole rows and slices, as loops over the elements."""
