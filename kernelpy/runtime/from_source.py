"""`kp.kernel_from_source`: a kernel from text that is in no file."""

from __future__ import annotations

import ast
import math
import sys
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelpy import limits
from kernelpy.errors import CompileError, Location
from kernelpy.lang import source
from kernelpy.runtime.kernel import Kernel, kernel


def kernel_from_source(text: str, namespace: Mapping[str, Any] | None = None, **options: Any) -> Kernel:
    """The last kernel that `text` defines; or, if it has no `@kernel`, its last function with these options.

    The text runs as Python, as a module would, with `kp`, `kernel`, `np`, `math` and `namespace` in scope.
    """
    text, file = textwrap.dedent(text), "<kernel source>"
    try:
        code = compile(text, file, "exec", dont_inherit=True)
    except SyntaxError as error:
        column = (error.offset or 1) - 1
        where = Location(file, "<module>", error.lineno or 1, column, column + 1, (error.text or "").rstrip())
        raise CompileError(f"this is not valid Python: {error.msg}", where=where) from None
    except (RecursionError, MemoryError):
        raise CompileError("the text nests too deeply for Python to parse", limits.NESTING.way_out) from None
    scope = {"kp": sys.modules["kernelpy"], "kernel": kernel, "np": np, "math": math, **(namespace or {})}
    scope |= {"__name__": "kernel_source", source.TEXT_KEY: text}
    exec(code, scope)
    defined = [scope.get(node.name) for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    kernels = [function for function in defined if isinstance(function, Kernel)]
    if not defined:
        raise ValueError("the text defines no function")
    if kernels and options:
        raise TypeError("the text has its own @kernel; give the options there")
    return kernels[-1] if kernels else Kernel(defined[-1], **options)  # type: ignore[arg-type]
