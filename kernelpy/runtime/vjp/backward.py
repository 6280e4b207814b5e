"""`kp.vjp`: the backward kernel of a kernel.

For each set of names in `grads=` it is an ordinary kernel, whose first parameters are the gradients. So it is
launched, cached and captured like any other.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from kernelpy.backends.compiling import compiler_lock
from kernelpy.backends.device import Device
from kernelpy.backends.hooks import export_target
from kernelpy.bounded import insert_bounded
from kernelpy.ir.types import DType, u32
from kernelpy.passes.vjp.request import NeedsClaims
from kernelpy.runtime import devices, dynamo
from kernelpy.runtime.arrays.array import Array, unwrapped, zeros
from kernelpy.runtime.arrays.complex_views import floats_of
from kernelpy.runtime.kernel import Kernel, Lengths
from kernelpy.runtime.signature import Signature
from kernelpy.runtime.specialisation import Specialisation
from kernelpy.runtime.structures import Structure
from kernelpy.runtime.tuning.autotune import TunedKernel
from kernelpy.runtime.vjp.calls import describe
from kernelpy.runtime.vjp.extended import ExtendedKernel
from kernelpy.runtime.vjp.forward import Forward, Saved
from kernelpy.runtime.vjp.partial_sums import add_partial_sums, gains_from_partial_sums, partial_sums_type, thread_count
from kernelpy.runtime.vjp.saving import Selection
from kernelpy.runtime.vjp.specialisation import BackwardSpecialisation, Extras, Names, NewLimits
from kernelpy.runtime.vjp.staged import StagedSpecialisation

_SHADERS = "wgsl", "spirv"  # the targets without an atomic addition of f64
_MAX_SELECTIONS = 256


def vjp(kernel: Kernel) -> Backward:
    """The backward kernel: `kp.vjp(k)[grid](*arguments, grads={"out": d_out, "x": d_x})`.

    It reads the gradients of the arrays that `k` writes, and adds into those of the arrays and floats that `k`
    reads. For an array that `k` updates in place, pass the old values: its gradient is replaced by theirs.
    It changes nothing else, and does not need `k` to have run. If `k` has tiles, it may have less to
    do after `saved = kp.vjp(k).forward[grid](*arguments)`, given `saved=saved`.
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
    """Launched like its forward kernel, with `grads=` as well, and perhaps `saved=`."""

    __iter__ = None  # or Python would iterate by subscripting, for ever

    def __init__(
        self, forward: Kernel, watched: Names = (), updated: Names | None = None, selection: Selection | None = None
    ) -> None:
        """With a `selection`, the saved arrays come before the arguments of each call."""
        self.__name__ = f"{forward.__name__}_vjp"
        self.forward = Forward(forward)
        self._forward, self._watched, self._updated, self._selection = forward, watched, updated, selection
        self._loaders: dict[Selection, Backward] = {}
        self._variants = {(watched, updated): self}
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
        if "saved" in keywords and (saved := self._take_saved(keywords)) and saved._selection:
            return self._loading(saved._selection).source(target, *saved.arrays, *args, grads=grads, **keywords)

        def compile(kernel: Kernel, extras: list[Any]) -> Any:
            return kernel.source(target, *extras, *args, **keywords)

        return compile(*self._plain(grads, compile, thread_count(keywords.get("grid")), target not in _SHADERS))

    def _variant(self, watched: Names, updated: Names) -> Backward:
        """One for a library of tensors.

        Its `_launch` returns the claims of the `watched` outputs, which are not 0 wherever the kernel stores. It
        treats the `updated` ones as updated in place, and raises `UpdatesInPlace` if any other is.
        """
        key = watched, updated
        return self._variants.get(key) or self._variants.setdefault(key, Backward(self._forward, *key))

    def _loading(self, selection: Selection) -> Backward:
        if (loader := self._loaders.get(selection)) is None:
            loader = Backward(self._forward, selection=selection)
            with compiler_lock:
                insert_bounded(self._loaders, selection, loader, _MAX_SELECTIONS)
        return loader

    def _take_saved(self, keywords: dict[str, Any]) -> Saved | None:
        """A kernel may have a parameter of that name."""
        saved = keywords["saved"]
        if type(saved) is not Saved and "saved" in self._forward._signature.parameters:
            return None
        if saved is not None and type(saved) is not Saved:
            raise TypeError(f"saved= is what kp.vjp(kernel).forward[grid](...) returns, not {type(saved).__name__}")
        del keywords["saved"]
        return saved

    @dynamo.untraced
    def _check_saved(self, saved: Saved, grid: Lengths, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        if saved._call != (call := describe(self._forward, grid, args, keywords)):
            raise ValueError(f"saved= of {self.__name__} is from a launch with {saved._call.difference(call)}")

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
        if "saved" in keywords and (saved := self._take_saved(keywords)):
            self._check_saved(saved, grid, args, keywords)
            if saved._selection:
                return self._loading(saved._selection)._launch(grid, *saved.arrays, *args, grads=grads, **keywords)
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
            saved = tuple(result.name for result in self._selection.saved) if self._selection else ()
            extras = Extras(names, self._watched, summed, saved)
            self._kernels[names, summed] = _BackwardKernel(self, extras, limits)
        return self._kernels[names, summed]

    def _learn(self, kernel: _BackwardKernel, request: NeedsClaims | NewLimits) -> None:
        names, claimed, summed, saved = kernel.extras
        if isinstance(request, NeedsClaims):
            extras = Extras(names, (*claimed, *request.names), summed, saved)
            self._kernels[names, summed] = _BackwardKernel(self, extras, kernel.most_threads)
        else:
            kernel.most_threads.update(request.most_threads)


class _BackwardKernel(ExtendedKernel):
    def __init__(self, backward: Backward, extras: Extras, most_threads: dict[str, float]) -> None:
        self.extras, self.most_threads = extras, most_threads
        forward, self.selection, self.updated = backward._forward, backward._selection, backward._updated
        groups = zip(("d", "claims", "sums", "saved"), extras, strict=True)
        stems = [f"{stem}_{of}" for stem, group in groups for of in group]
        super().__init__(forward, f"{forward.python_function.__name__}_vjp", stems)

    def temporaries(self, grads: Mapping[str, Any], threads: int, in_f64: bool) -> list[tuple[Any, DType]]:
        """The shape and the dtype of each array of zeros that follows the gradients."""
        claims = [(getattr(floats_of(grads[name]), "shape", ()), u32) for name in self.extras.claimed]
        return claims + [partial_sums_type(grads[name], threads, in_f64) for name in self.extras.summed]

    def launch_with_temporaries(
        self, grid: Lengths, threads: int, grads: Mapping[str, Any], args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> list[Array]:
        _, claimed, summed, _ = self.extras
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
        _, claimed, summed, _ = self.extras
        flat, leaves = self._flattened(self._bound((*grads.values(), *claimed, *summed, *args), keywords)[0])
        return flat._choose_device(None, leaves)

    def _flat_kernel(self, structure: Structure) -> Self:
        for name, branch in zip(self.extras.gradients, structure, strict=False):
            if branch:
                raise TypeError(f"grads[{name!r}] must be an array; name each field, as in grads={{'{name}.x': ...}}")
        return super()._flat_kernel(structure)

    def _compile(self, signature: Signature, integers: Mapping[int, int] | None) -> Specialisation:
        whole = BackwardSpecialisation(
            self, self.forward, self.extras, self.most_threads, self.selection, self.updated, signature, integers
        )
        return StagedSpecialisation(whole, whole.plan) if whole.plan else whole
