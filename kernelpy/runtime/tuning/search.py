"""The autotune search: finds the fastest correct candidate for one call, or reads it from the disk cache."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelpy.backends.cache import cached
from kernelpy.backends.device import Device
from kernelpy.backends.hooks import refuse_in_capture, using_hook
from kernelpy.errors import CompileError, DeviceError, RaceError
from kernelpy.ir.types import ArrayType
from kernelpy.runtime import grids
from kernelpy.runtime.arguments import Arguments
from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.specialisation import Specialisation
from kernelpy.runtime.tuning.scratch import Results, ScratchArguments
from kernelpy.runtime.tuning.timing import benchmark, duration
from kernelpy.version import __version__

_SECONDS_PER_CANDIDATE = 0.05


class _WrongResultError(ValueError):
    pass


_FAILURES = (CompileError, DeviceError, MemoryError, IndexError, AssertionError, RaceError, _WrongResultError)


class Candidate(NamedTuple):
    """One way to make the call."""

    label: str
    grid: Any
    given: tuple[Any, ...]  # every argument
    workgroup: Any


class _Traced(NamedTuple):
    arguments: Arguments
    specialisation: Specialisation

    def names(self, chosen: Sequence[bool]) -> list[str]:
        return [array.name for array in itertools.compress(self.arguments.arrays, chosen)]


def size_class(shape: Sequence[int]) -> tuple[int, ...]:
    """Each length, rounded up to a power of two."""
    return tuple([length and 1 << (length - 1).bit_length() for length in shape])


@dataclass
class Search:
    kernel: Kernel
    device: Device
    candidates: Sequence[Candidate]
    untuned: Sequence[int]  # the positions of the arguments that all candidates share
    expected: Callable[..., object] | None
    tolerance: float | None

    def best(self) -> tuple[int, Specialisation]:
        """The best candidate's position, and its specialisation."""
        traces = [self._trace(candidate) for candidate in self.candidates]
        if not any(isinstance(trace, _Traced) for trace in traces):
            raise next(trace for trace in traces if isinstance(trace, CompileError))
        toolchain = f"autotune {__version__} {self.device.info}"
        position = int(cached(toolchain, self._identity(traces), lambda: b"%d" % self._measure(traces)))
        trace = traces[position]
        assert isinstance(trace, _Traced)
        return position, trace.specialisation

    def _trace(self, candidate: Candidate) -> _Traced | CompileError:
        workgroup = self.kernel._workgroup if candidate.workgroup is None else candidate.workgroup
        _, arguments = self.kernel._read_arguments(
            candidate.grid, workgroup, candidate.given, self.device._in_host_memory
        )
        try:
            return _Traced(arguments, self.kernel._specialise(arguments))
        except CompileError as error:
            return error

    def _identity(self, traces: Sequence[_Traced | CompileError]) -> str:
        """The IR covers the kernel's helpers, globals and constants as well as its text."""
        grid = size_class(grids.as_lengths(self.candidates[0].grid, "grid", 0))
        parts: list[object] = [self.kernel._options, self.tolerance, "expected" if self.expected else "unanimous", grid]
        for candidate, trace in zip(self.candidates, traces, strict=True):
            parts.append(candidate.label)
            if isinstance(trace, _Traced):
                parts += [type for type in trace.arguments.signature.arguments if isinstance(type, ArrayType)]
                parts += [size_class(array.view.shape) for array in trace.arguments.arrays]
                parts.append(trace.specialisation.identity())
        return "\n".join(map(str, parts))

    def _measure(self, traces: Sequence[_Traced | CompileError]) -> int:
        name = self.kernel.__name__
        refuse_in_capture(f"the tuning of {name}", "call it once before the capture, on arrays of these sizes")
        self.device.synchronize()  # an earlier launch's error is not a candidate's
        _say(f"kernelpy: tuning {name} on {self.device}")
        times: dict[int, float] = {}
        failures: list[Exception] = []
        with using_hook(None):
            scratch = self._scratch(traces)
            reference = self.expected and scratch.results_of(self.expected, self.untuned)
            for position, candidate in enumerate(self.candidates):
                try:
                    first = self.candidates[min(times)] if times and not self.expected else None
                    times[position], reference = self._try(candidate, scratch, reference, first)
                    outcome = duration(times[position])
                except _FAILURES as error:
                    failures.append(error)
                    outcome = "passed over: " + str(error).partition("\n")[0]
                _say(f"  [{position + 1}/{len(self.candidates)}] {candidate.label}: {outcome}")
        if not times:
            failures[0].add_note(f"No candidate of {name} works on {self.device}. This is the error of the first.")
            raise failures[0]
        best = min(times, key=times.__getitem__)
        _say(f"  chose {self.candidates[best].label}")
        return best

    def _scratch(self, traces: Sequence[_Traced | CompileError]) -> ScratchArguments:
        traced = [trace for trace in traces if isinstance(trace, _Traced)]
        read = {name for trace in traced for name in trace.names(trace.specialisation.read)}
        written = {name for trace in traced for name in trace.names(trace.specialisation.written)}
        return ScratchArguments(self.device, traced[0].arguments, self.candidates[0].given, read, written)

    def _try(
        self, candidate: Candidate, scratch: ScratchArguments, reference: Results | None, first: Candidate | None
    ) -> tuple[float, Results]:
        """Its time, and the reference results: its own, if there are none yet. `first` is whose they are."""
        given = list(candidate.given)
        for position in self.untuned:
            given[position] = scratch.given[position]

        def launch() -> None:
            self.kernel._dispatcher.launch(candidate.grid, *given, self.device, candidate.workgroup)

        scratch.restore()
        launch()
        self.device.synchronize()
        if reference is None:
            reference = scratch.results()
        elif difference := scratch.difference(scratch.results(), reference, self.tolerance):
            if first:
                raise ValueError(
                    f"the candidates of {self.kernel.__name__} disagree on {self.device}: with ({candidate.label}), "
                    f"{difference} as with ({first.label}). Correct the one that is wrong, or give kp.autotune the "
                    "right results with expected=. If that is only rounding, raise its tolerance=."
                )
            raise _WrongResultError(f"its result is wrong: {difference}")
        setup = scratch.restore if scratch.is_in_place else None  # or each run would start from the last one's end
        return benchmark(launch, self.device, seconds=_SECONDS_PER_CANDIDATE, setup=setup).median, reference


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
