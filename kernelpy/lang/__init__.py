"""The front end: Python source to IR.

Control flow is read from the syntax tree; expressions are traced. What is known at compile time
stays a Python object, and a run-time number is a `Scalar`, whose operators emit instructions.
"""
