"""Passes: each takes a program and returns a new one that computes the same.

`pipeline` lists them in order. `optimise` runs those that serve every device. `lower` runs those that leave only what
one backend, described by a `Target`, can print. Apart from these, `vjp` derives the program of a backward kernel.
"""
