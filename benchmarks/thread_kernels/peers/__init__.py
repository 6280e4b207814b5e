"""The same work for Numba, in modules of the same names. Importing any of them needs Numba."""
