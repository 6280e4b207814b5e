"""The interpreter: the executable definition of the IR."""
