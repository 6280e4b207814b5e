"""The functions that kernels call by the names `kp.*` and `kp.tile.*`."""
