"""Compiles a launcher's shortcut, once it is hot, into a builtin function that reads the arguments in place."""

from kernelpy.backends.cpu.hot.shortcut import SmallLaunch, compile_shortcut

__all__ = ["SmallLaunch", "compile_shortcut"]
