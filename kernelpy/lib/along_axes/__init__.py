"""Reductions, scans, sorts and norms.

`rows.py` views any array as rows along the chosen axes, and `../schedules.py` divides those among threads. The kernels
see only that view, and their result gets the caller's axes back.
"""
