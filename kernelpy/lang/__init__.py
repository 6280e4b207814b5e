"""The front end: takes a Python function and the types of its arguments, and returns IR. It starts at `translate`.

`statements` and `expressions` walk the syntax tree, and inline every call. What is known at compile time stays a Python
object. A run-time number is a `Scalar`, whose operators emit instructions. Whatever is read from outside the kernel,
such as a global, is recorded as a guard, which each launch tests.
"""
