"""`kp.vjp`: the backward kernel of a kernel.

For each set of names in `grads=` it is an ordinary kernel, whose first parameters are the gradients. So it is
launched, cached and captured like any other.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any, Self

import numpy as np

from kernelpy.backends.device import Device
from kernelpy.backends.hooks import export_target
from kernelpy.ir.types import DType, u32
from kernelpy.passes.vjp.request import NeedsClaims
from kernelpy.runtime import devices
from kernelpy.runtime.arrays.array import Array, unwrapped, zeros
from kernelpy.runtime.kernel import Kernel, Lengths
from kernelpy.runtime.parameters import Gradient, added_parameters
from kernelpy.runtime.signature import Signature
from kernelpy.runtime.specialisation import Specialisation
from kernelpy.runtime.structures import Structure
from kernelpy.runtime.tuning.autotune import TunedKernel
from kernelpy.runtime.vjp.partial_sums import add_partial_sums, gains_from_partial_sums, partial_sums_type, thread_count
from kernelpy.runtime.vjp.specialisation import BackwardSpecialisation, Extras, Names, NewLimits
from kernelpy.runtime.vjp.staged import StagedSpecialisation

_SHADERS = "wgsl", "spirv"  # the targets without an atomic addition of f64


def vjp(kernel: Kernel) -> Backward:
    """The backward kernel: `kp.vjp(k)[grid](*arguments, grads={"out": d_out, "x": d_x})`.

    It reads the gradients of the arrays that `k` writes, and adds into those of the arrays and floats that `k`
    reads. It changes nothing else, and does not need `k` to have run.
    """
    if isinstance(kernel, TunedKernel):
        raise TypeError(f"{kernel.__name__} is tuned; differentiate {kernel.__name__}.kernel, and pass its settings")
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kp.vjp takes a @kernel, not {kernel!r}")
    if kernel._is_raw:
        raise TypeError(f"{kernel.__name__} is a raw kernel, which has no Python to differentiate")
    backward: Backward = kernel.__dict__.get("_backward") or kernel.__dict__.setdefault("_backward", Backward(kernel))
    return backward


class Backward:
    """Launched like its forward kernel, with `grads=` as well."""

    __iter__ = None  # or Python would iterate by subscripting, for ever

    def __init__(self, forward: Kernel, watched: Names = ()) -> None:
        self.__name__ = f"{forward.__name__}_vjp"
        self._forward, self._watched = forward, watched
        self._variants = {watched: self}
        self._kernels: dict[tuple[Names, Names], _BackwardKernel] = {}  # by `gradients` and `summed`
        self._most_threads: dict[Names, dict[str, float]] = {}  # beyond which each gradient needs partial sums

    def __getitem__(self, grid: Lengths) -> Callable[..., Any]:
        return functools.partial(self._launch, grid)

    def __call__(self, /, *args: Any, grid: Lengths | None = None, **keywords: Any) -> None:
        if grid is None:
            raise TypeError(f"kernel {self.__name__} needs a grid: launch it as kp.vjp(kernel)[n](...)")
        self._launch(grid, *args, **keywords)

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return vjp, (self._forward,)

    def source(self, target: str, /, *args: Any, grads: Any = None, **keywords: Any) -> Any:
        """As `Kernel.source`."""

        def compile(kernel: Kernel, extras: list[Any]) -> Any:
            return kernel.source(target, *extras, *args, **keywords)

        return compile(*self._plain(grads, compile, thread_count(keywords.get("grid")), target not in _SHADERS))

    def _watching(self, outputs: Names) -> Backward:
        """One whose `_launch` returns the claims of these outputs, which are not 0 wherever the kernel stores."""
        return self._variants.get(outputs) or self._variants.setdefault(outputs, Backward(self._forward, outputs))

    def _plain(
        self, grads: Any, compile: Callable[[Any, list[Any]], object], threads: int = 0, in_f64: bool = True
    ) -> tuple[Kernel, list[Any]]:
        """The ordinary kernel that serves a call, and its first arguments, with any temporaries in host memory."""
        kernel = self._kernel_for(grads, threads)
        temporaries = kernel.temporaries(grads, threads, in_f64)
        extras = [*grads.values(), *(np.zeros(shape, dtype.dtype) for shape, dtype in temporaries)]
        try:
            compile(kernel, extras)
        except (NeedsClaims, NewLimits) as request:
            self._learn(kernel, request)
            return self._plain(grads, compile, threads, in_f64)
        return kernel, extras

    def _launch(self, grid: Lengths, /, *args: Any, grads: Any = None, **keywords: Any) -> list[Array] | None:
        threads = grid if type(grid) is int else thread_count(grid)
        kernel = self._kernels.get((tuple(grads), ())) if type(grads) is dict else None
        if kernel is None or (kernel.most_threads and threads > min(kernel.most_threads.values())):
            kernel = self._kernel_for(grads, threads)
        try:
            if kernel.extras.claimed or kernel.extras.summed:
                temporaries = kernel.launch_with_temporaries(grid, threads, grads, args, keywords)
                return temporaries[: len(self._watched)] or None
            kernel._dispatcher.bind(grid, *grads.values(), *args, **keywords)
            return None
        except (NeedsClaims, NewLimits) as request:
            self._learn(kernel, request)
        return self._launch(grid, *args, grads=grads, **keywords)

    def _kernel_for(self, grads: object, threads: int) -> _BackwardKernel:
        if not isinstance(grads, Mapping) or not all(isinstance(name, str) for name in grads):
            raise TypeError(f'{self.__name__} needs gradients by name, as in grads={{"out": d_out, "x": d_x}}')
        names = tuple(grads)
        limits = self._most_threads.setdefault(names, {})
        summed = tuple(n for n in names if threads > limits.get(n, math.inf) and gains_from_partial_sums(grads[n]))
        if (names, summed) not in self._kernels:
            self._kernels[names, summed] = _BackwardKernel(self._forward, Extras(names, self._watched, summed), limits)
        return self._kernels[names, summed]

    def _learn(self, kernel: _BackwardKernel, request: NeedsClaims | NewLimits) -> None:
        names, claimed, summed = kernel.extras
        if isinstance(request, NeedsClaims):
            extras = Extras(names, (*claimed, *request.names), summed)
            self._kernels[names, summed] = _BackwardKernel(self._forward, extras, kernel.most_threads)
        else:
            kernel.most_threads.update(request.most_threads)


class _BackwardKernel(Kernel):
    def __init__(self, forward: Kernel, extras: Extras, most_threads: dict[str, float]) -> None:
        self.forward, self.extras, self.most_threads = forward, extras, most_threads
        function, own = forward.python_function, forward._signature.parameters
        groups = zip(("d", "claims", "sums"), extras, strict=True)
        added = added_parameters((f"{stem}_{of}" for stem, group in groups for of in group), own)
        copy = FunctionType(function.__code__, function.__globals__, None, None, function.__closure__)
        copy.__name__ = f"{function.__name__}_vjp"
        copy.__dict__["__signature__"] = forward._signature.replace(parameters=[*added, *own.values()])
        super().__init__(copy, workgroup=forward._workgroup, **forward._options)
        # Those of a kernel that takes the leaves of structs have names and annotations that no signature holds.
        self._parameters.declared = *(Gradient(each.name, None) for each in added), *forward._parameters.declared
        self._parameters.rest = forward._parameters.rest

    def temporaries(self, grads: Mapping[str, Any], threads: int, in_f64: bool) -> list[tuple[Any, DType]]:
        """The shape and the dtype of each array of zeros that follows the gradients."""
        claims = [(getattr(unwrapped(grads[name]), "shape", ()), u32) for name in self.extras.claimed]
        return claims + [partial_sums_type(grads[name], threads, in_f64) for name in self.extras.summed]

    def launch_with_temporaries(
        self, grid: Lengths, threads: int, grads: Mapping[str, Any], args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> list[Array]:
        _, claimed, summed = self.extras
        where = self._device_of(grads, args, keywords)
        in_f64 = (export_target() or where).capabilities.adds_doubles
        temporaries = [zeros(shape, dtype, where) for shape, dtype in self.temporaries(grads, threads, in_f64)]
        self._dispatcher.bind(grid, *grads.values(), *temporaries, *args, **keywords)
        for name, sums in zip(summed, temporaries[len(claimed) :], strict=True):
            add_partial_sums(sums, grads[name])
        return temporaries

    def _device_of(self, grads: Mapping[str, Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Device:
        if (option := keywords.get("device")) is not None:
            return devices.device(option)
        given = *grads.values(), *args, *keywords.values()
        if resident := next((value.device for value in given if type(value) is Array), None):
            return resident  # the launch refuses any array that is elsewhere
        with suppress(BufferError):  # the launch says which argument is wrong
            if type(first := unwrapped(given[0])) is Array:
                return first.device
        _, claimed, summed = self.extras
        flat, leaves = self._flattened((*grads.values(), *claimed, *summed, *self.forward._bound(args, keywords)[0]))
        return flat._choose_device(None, leaves)

    def _flat_kernel(self, structure: Structure) -> Self:
        for name, branch in zip(self.extras.gradients, structure, strict=False):
            if branch:
                raise TypeError(f"grads[{name!r}] must be an array; name each field, as in grads={{'{name}.x': ...}}")
        flat = super()._flat_kernel(structure)
        flat.forward = self.forward._flat_kernel(structure[sum(map(len, self.extras)) :])
        return flat

    def _compile(self, signature: Signature, integers: Mapping[int, int] | None) -> Specialisation:
        whole = BackwardSpecialisation(self, self.forward, self.extras, self.most_threads, signature, integers)
        return StagedSpecialisation(whole, whole.plan) if whole.plan else whole
