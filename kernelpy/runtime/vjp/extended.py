"""A kernel that is made from another, and takes more arrays before that one's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import Self

from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.parameters import Gradient, added_parameters
from kernelpy.runtime.structures import Structure


class ExtendedKernel(Kernel):
    def __init__(self, forward: Kernel, name: str, stems: Sequence[str]) -> None:
        self.forward, self._added = forward, len(stems)
        function, own = forward.python_function, forward._signature.parameters
        added = added_parameters(stems, own)
        copy = FunctionType(function.__code__, function.__globals__, None, None, function.__closure__)
        copy.__name__ = name
        copy.__dict__["__signature__"] = forward._signature.replace(parameters=[*added, *own.values()])
        super().__init__(copy, workgroup=forward._workgroup, **forward._options)
        # Those of a kernel that takes the leaves of structs have names and annotations that no signature holds.
        self._parameters.declared = *(Gradient(each.name, None) for each in added), *forward._parameters.declared
        self._parameters.rest = forward._parameters.rest

    def _flat_kernel(self, structure: Structure) -> Self:
        flat = super()._flat_kernel(structure)
        flat.forward = self.forward._flat_kernel(structure[self._added :])
        return flat
