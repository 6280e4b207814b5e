"""How a call reaches an operator of `torch.library`.

A kernel takes its types from each call, but an operator has one schema. So its inputs travel as a list for each
kind, with a token for each in `kinds`, by which they are put back in order.

The dispatcher costs several times what the launches do. So where it would only pass a call on, the call skips it.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Hashable, Sequence
from operator import or_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from kernelpy.interop.flat import flattened
from kernelpy.lang.components import frozen
from kernelpy.lang.guards import constant_key
from kernelpy.lang.vectors import Compound

INPUTS = "Tensor[] tensors, SymInt[] ints, float[] floats, str kinds"
_PLAIN = "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView", "BackendSelect"
_PLAIN_KEYS = functools.reduce(
    or_, (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr() for key in _PLAIN)
)
_tokens: dict[Hashable, str] = {}
_constants: dict[str, Any] = {}


def can_skip_dispatcher(tensors: list[Tensor]) -> bool:
    """Not if anything traces, profiles or transforms the call, or if a tensor is more than a view of memory."""
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(tensors):
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for x in tensors:
        keys |= torch._C._dispatch_keys(x).raw_repr()
    return not (keys & ~_PLAIN_KEYS or torch.autograd._profiler_enabled())


def pack(inputs: Sequence[Any]) -> tuple[list[Tensor], list[int], list[float], str]:
    """Dynamo traces this."""
    ints: list[Any] = []
    floats: list[Any] = []
    tensors, kinds = [], []
    for value in flattened(inputs):
        if isinstance(value, Tensor):
            tensors.append(value)
            kinds.append("tensor")
        elif isinstance(value, np.ndarray):
            raise TypeError("a torch_op takes tensors, not NumPy arrays; make one with torch.from_numpy")
        elif isinstance(value, complex | np.complex64):
            floats += [float(value.real), float(value.imag)]
            kinds.append(value.dtype.name if isinstance(value, np.generic) else "complex")
        elif isinstance(value, np.number):
            (ints if isinstance(value, np.integer) else floats).append(value.item())
            kinds.append(value.dtype.name)
        elif isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
            ints.append(value)
            kinds.append("int")
        elif isinstance(value, float | torch.SymFloat):
            floats.append(value)
            kinds.append("float")
        elif isinstance(value, Compound):
            kinds.append(_token_for_vector(value))
        else:
            kinds.append(_token_for(value))
    return tensors, ints, floats, " ".join(kinds)


def unpack(tensors: list[Tensor], ints: list[int], floats: list[float], kinds: str) -> list[Any]:
    lists: dict[str, Any] = {"tensor": iter(tensors), "int": iter(ints), "float": iter(floats)}

    def value(kind: str) -> Any:
        if kind in _constants:
            return _constants[kind]
        if kind in lists:
            return next(lists[kind])
        if kind.startswith("complex"):
            number = complex(next(lists["float"]), next(lists["float"]))
            return number if kind == "complex" else np.dtype(kind).type(number)
        return np.dtype(kind).type(next(lists["int" if "int" in kind else "float"]))

    return [value(kind) for kind in kinds.split()]


def _token_for_vector(value: Compound) -> Any:
    """Dynamo guards what is read here, and so notices a change to the vector."""
    rows = [value[at] for at in range(value.shape[0])] if value.ndim == 2 else [value]
    numbers = [row[at] for row in rows for at in range(value.shape[-1])]
    if isinstance(numbers[0], int | float):  # Dynamo turns NumPy's scalars into tensors, which are no constants
        return _token_for_numbers(type(value), *[guard_scalar(number) for number in numbers])
    return _token_for(value, *[guard_scalar(part._version) for part in (value, *rows)])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _token_for_numbers(kind: type[Compound], *numbers: Any) -> Any:
    return _token_for(kind(*numbers))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _token_for(constant: Any, *versions: int) -> str:
    """It shows the value, since compiled graphs are cached on disk by their text."""
    key = constant_key(constant)
    if key not in _tokens:
        constant = frozen(constant)
        stem = re.sub(r"\W+", "_", repr(constant))
        candidates = (f"{stem}.{count}" for count in itertools.count())
        _tokens[key] = next(token for token in candidates if _constants.setdefault(token, constant) is constant)
    return _tokens[key]
