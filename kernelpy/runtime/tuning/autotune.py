"""`@kp.autotune`: a kernel that chooses some of its own constants, and its workgroup."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np

from kernelpy.backends.compiling import compiler_lock
from kernelpy.bounded import insert_bounded
from kernelpy.lang.guards import constant_key
from kernelpy.runtime import dynamo, grids
from kernelpy.runtime.arrays.array import Array, unwrapped
from kernelpy.runtime.kernel import Kernel, Lengths
from kernelpy.runtime.launch.binding import binder
from kernelpy.runtime.parameters import Const
from kernelpy.runtime.pickling import Parts, Picklable
from kernelpy.runtime.specialisation import Specialisation
from kernelpy.runtime.tuning.search import Candidate, Search, size_class

Grid = Lengths | Callable[[Any], Lengths]  # the function is given a candidate, whose settings are its attributes

_MAX_CHOICES = 512


class TunedKernel(Picklable):
    """Launched like its kernel, without the tuned arguments. `choice` has the settings of the latest launch."""

    __name__: str
    __iter__ = None  # or Python would iterate by subscripting, for ever

    def __init__(
        self,
        kernel: Kernel,
        settings: Sequence[Mapping[str, Any]],
        expected: Callable[..., object] | None,
        tolerance: float | None,
    ) -> None:
        functools.update_wrapper(self, kernel, updated=())
        self.kernel = kernel
        self.choice: Mapping[str, Any] | None = None
        self._settings, self._expected, self._tolerance = settings, expected, tolerance
        self._labels = [", ".join(f"{name}={_shown(value)}" for name, value in each.items()) for each in settings]
        self._tunes_workgroup = "workgroup" in settings[0]
        tuned = settings[0].keys() - {"workgroup"}
        named = [p for p in kernel._parameters.declared if p is not kernel._parameters.rest]
        if unknown := tuned - {p.name for p in named if p.annotation is Const}:
            raise TypeError(f"{min(unknown)} cannot be tuned: it is not a kp.Const parameter of {self.__name__}")
        self._tuned = tuned
        parameters = kernel._signature.parameters.values()
        signature = kernel._signature.replace(parameters=[p for p in parameters if p.name not in tuned])
        self._bind = binder(self.__name__, signature, self._launch)
        self._choices: dict[Hashable, tuple[int, Specialisation]] = {}

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return functools.partial(self._bind, grid)

    def __call__(self, *args: Any, grid: Grid | None = None, **keywords: Any) -> None:
        if grid is None:
            raise TypeError(f"kernel {self.__name__} needs a grid: launch it as {self.__name__}[n](...)")
        self._bind(grid, *args, **keywords)

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}, tuned over {len(self._settings)} candidates>"

    def _parts(self) -> Parts:
        return self.kernel, self._settings, self._expected, self._tolerance

    def _assemble(self, parts: Parts) -> None:
        TunedKernel.__init__(self, *parts)

    @dynamo.untraced
    def _launch(self, grid: Grid, *call: Any) -> None:
        *untuned, device, workgroup = call
        if workgroup is not None and self._tunes_workgroup:
            raise TypeError(f"the workgroup of {self.__name__} is tuned; to set it, launch {self.__name__}.kernel")

        def candidate(number: int) -> tuple[Kernel, Candidate]:
            whole = self._candidate(grid, untuned, workgroup, number)
            flat, leaves = self.kernel._flattened(whole.given)
            return flat, Candidate(whole.label, whole.grid, tuple(map(unwrapped, leaves)), whole.workgroup)

        flat, first = candidate(0)
        where = flat._choose_device(device, first.given)
        key = flat, where, self._kind(flat, first)
        position, specialisation = self._choices.get(key, (0, None))
        if specialisation is None or not specialisation.is_current():
            candidates = [candidate(number)[1] for number in range(len(self._settings))]
            parameters = flat._parameters.taking(len(first.given))
            shared = [position for position, p in enumerate(parameters) if p.name not in self._tuned]
            search = Search(flat, where, candidates, shared, self._expected_of(flat), self._tolerance)
            position, _ = best = search.best()
            with compiler_lock:
                insert_bounded(self._choices, key, best, _MAX_CHOICES)
        self.choice, chosen = self._settings[position], self._candidate(grid, untuned, workgroup, position)
        self.kernel._dispatcher.launch(chosen.grid, *chosen.given, device, chosen.workgroup)

    def _candidate(self, grid: Grid, untuned: Sequence[Any], workgroup: Any, number: int) -> Candidate:
        settings, others = self._settings[number], iter(untuned)
        parameters = self.kernel._parameters.taking(len(untuned) + len(self._tuned))
        given = [settings[name] if name in self._tuned else next(others) for name, _ in parameters]
        lengths = grid(SimpleNamespace(**settings)) if callable(grid) else grid
        return Candidate(self._labels[number], lengths, tuple(given), settings.get("workgroup", workgroup))

    def _expected_of(self, flat: Kernel) -> Callable[..., object] | None:
        """`expected`, as a function of the untuned arguments of `flat`."""
        if (expected := self._expected) is None or flat is self.kernel:
            return expected

        def of_leaves(*untuned: Any) -> object:
            others = iter(untuned)
            leaves = [... if name in self._tuned else next(others) for name, _ in flat._parameters.declared]
            return expected(*(value for value in flat._parameters.assembled(leaves).values() if value is not ...))

        return of_leaves

    def _kind(self, flat: Kernel, call: Candidate) -> Hashable:
        """Equal for calls that share a choice."""
        kind: list[object] = [size_class(grids.as_lengths(call.grid, "grid", 0))]
        kind.append(None if call.workgroup is None else grids.as_lengths(call.workgroup, "workgroup", 1))
        seen: dict[int, int] = {}  # an array that is passed twice makes another kernel
        for parameter, value in zip(flat._parameters.taking(len(call.given)), call.given, strict=True):
            if isinstance(value, Array | np.ndarray):
                layout = (
                    value._descriptor.dispatch_key
                    if isinstance(value, Array)
                    else (value.dtype, value.flags.c_contiguous)
                )
                kind.append((layout, size_class(value.shape), seen.setdefault(id(value), len(seen))))
            else:
                kind.append(constant_key(value) if parameter.annotation is Const else type(value))
        return tuple(kind)


def _shown(value: object) -> str:
    """The same in every process, which the `repr` of a function is not."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_shown, value))})"
    return str(getattr(value, "__name__", value))


def autotune(
    candidates: Iterable[Mapping[str, Any]] = ({},),
    /,
    *,
    expected: Callable[..., object] | None = None,
    tolerance: float | None = None,
    **values: Iterable[Any],
) -> Callable[[Kernel], TunedKernel]:
    """Tries each of `candidates` with every combination of `values`, for kp.Const parameters and `workgroup`.

    A candidate must agree with `expected`, a function that does the kernel's work on NumPy copies of its
    arguments. Without it, candidates that disagree are a `ValueError`. `tolerance` is relative, and applies to floats.
    """
    if callable(candidates):
        raise TypeError("say what to tune, as in @kp.autotune(workgroup=[64, 256])")
    if expected is not None and not callable(expected):
        raise TypeError("expected must be a function, which writes the right results into its arguments")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise ValueError(f"tolerance must be a finite number that is not negative, but is {tolerance!r}")
    for name, options in values.items():
        if isinstance(options, str) or not isinstance(options, Iterable):
            raise TypeError(f"{name} takes a list of the values to try, not {options!r}")
    settings = [
        {**candidate, **dict(zip(values, combination, strict=True))}
        for candidate, *combination in itertools.product(candidates, *values.values())
    ]
    if not settings or not settings[0]:
        raise ValueError("there are no candidates to tune over")
    if any(each.keys() != settings[0].keys() for each in settings):
        raise ValueError("every candidate must set the same names")

    def decorate(kernel: Kernel) -> TunedKernel:
        if not isinstance(kernel, Kernel):
            raise TypeError(f"@kp.autotune goes above @kp.kernel, but it was given {kernel!r}")
        return TunedKernel(kernel, settings, expected, tolerance)

    return decorate
