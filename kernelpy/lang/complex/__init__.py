"""Complex arithmetic and functions, written on the real and imaginary parts.

Each definition is traced as Python runs it, so it has no `if` on a run-time value. Importing them registers them.
"""

from kernelpy.lang.complex import arithmetic, exponential, inverse, power

__all__ = ["arithmetic", "exponential", "inverse", "power"]
