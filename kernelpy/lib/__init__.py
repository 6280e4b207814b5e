"""Ready-made kernels, written in the public language."""

from kernelpy.lib.flash import attention
from kernelpy.lib.products import matmul

__all__ = ["attention", "matmul"]
