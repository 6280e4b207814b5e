"""Reductions, scans, sorts and norms, which see an array as lines along some of its axes."""
