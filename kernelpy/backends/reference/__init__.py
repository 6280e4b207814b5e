"""The `reference` device: interprets the IR with NumPy, and so defines what a program means.

It runs the program as written, before optimisation, so it is the oracle for the passes and for the other backends.
`races` watches it for data races and uninitialised reads.
"""
