"""The functions that kernels call as `kp.*` and `kp.tile.*`.

The front end calls an intrinsic with traced values, instead of inlining its text, and the intrinsic emits IR itself.
"""
