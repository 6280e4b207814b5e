"""Tells an autograd of the launches that write its arrays.

If a kernel writes a float argument whose type has the static method `__kernelpy_tape__(site, grid, *arguments)`, each
launch calls that once, with its structs taken apart. The call comes after the checks of the arguments. It comes before
the work if the kernel updates an array in place, and otherwise may come after it. Other launches pay nothing.

Such a type may also have the static method `__kernelpy_defer__()`. While that gives a function, the function takes
over each launch that has such an argument, before anything is unwrapped. It gets the kernel and the bound call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from kernelpy.backends.compiling import compiling
from kernelpy.ir.nodes import Buffer
from kernelpy.passes.vjp.in_place.arrays import updated_arrays
from kernelpy.runtime import grids
from kernelpy.runtime.parameters import Parameter
from kernelpy.runtime.specialisation import Specialisation


class LaunchSite:
    """What the launches of one specialisation have in common. It knows each argument by its position."""

    def __init__(self, kernel: Any, parameters: Sequence[Parameter], specialisation: Specialisation) -> None:
        self.kernel, self.specialisation = kernel, specialisation
        self.names = tuple(parameter.name for parameter in parameters)
        arrays = {at: array for at, array in enumerate(specialisation.declared) if isinstance(array, Buffer)}
        written = {at: array for at, array in arrays.items() if specialisation.written_parameters[at]}
        self.outputs = tuple(at for at, array in written.items() if array.dtype.is_float)
        self.changed = tuple(at for at, array in arrays.items() if array in written.values())  # under any name
        self.unchanged = tuple(at for at in arrays if at not in self.changed)
        in_place = () if kernel._is_raw else _updated_in_place(specialisation)
        self.updated = tuple(at for at, array in written.items() if array in in_place)

    def first_of(self, position: int) -> int:
        """The first position of an array, which may be passed several times."""
        declared = self.specialisation.declared  # `index` would compare it with the constants, by their own `==`
        return next(at for at, each in enumerate(declared) if each is declared[position])

    def fills(self, position: int, grid: Any, shape: tuple[int, ...]) -> bool:
        """Whether a launch is known to store every element of this argument, and to read none."""
        if self.specialisation.declared[position] not in self.specialisation.stored_by_position:
            return False
        return grids.fit(grid, self.specialisation.signature.workgroup)[0] == shape


_updated: WeakKeyDictionary[Specialisation, Sequence[Buffer]] = WeakKeyDictionary()


def _updated_in_place(specialisation: Specialisation) -> Sequence[Buffer]:
    if specialisation not in _updated:
        with compiling((program := specialisation.translation.unoptimised).name):
            _updated[specialisation] = updated_arrays(program)
    return _updated[specialisation]


def deferrer_of(argument: object) -> Callable[..., None] | None:
    method = getattr(type(argument), "__kernelpy_defer__", None)
    return method and method()


def tape_of(
    kernel: Any, parameters: Sequence[Parameter], specialisation: Specialisation, given: Sequence[Any]
) -> partial[None] | None:
    """The function to call with the grid and the arguments of this launch and of those like it, if there is one."""
    for value, declared, written in zip(given, specialisation.declared, specialisation.written_parameters, strict=True):
        if written and declared.dtype.is_float and (method := getattr(type(value), "__kernelpy_tape__", None)):
            return partial(method, LaunchSite(kernel, parameters, specialisation))
    return None
