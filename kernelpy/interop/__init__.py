"""Makes a kernel a differentiable op of PyTorch or JAX. Neither is imported until its op is asked for.

In come a kernel, and functions that give its outputs' shapes and its grid. Out comes a function from that library's
arrays to new ones. `op.py` has all that does not depend on the library, and `T.custom_op` uses it too.
`launches.py` and `traces/` serve a tensor library that is built on kernels.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["jax_op", "torch_op"]

if TYPE_CHECKING:
    from kernelpy.interop.jax_ops import jax_op
    from kernelpy.interop.torch_ops import torch_op


def __getattr__(name: str) -> Any:
    if name not in ("jax_op", "torch_op"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    library = name.removesuffix("_op")
    try:
        importlib.import_module(library)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{name} needs {library}: pip install {library}", name=error.name) from error
    return getattr(importlib.import_module(f"{__name__}.{name}s"), name)
