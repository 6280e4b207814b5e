"""Takes apart a backward launch that is made of several, so that each can be checked like any other."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kernelpy.runtime.arrays.complex_views import floats_of
from kernelpy.runtime.vjp.staged import StagedSpecialisation
from kernelpy.testing.launch_case import Launch, LaunchCase


def is_staged(case: LaunchCase) -> bool:
    return isinstance(case.specialisation, StagedSpecialisation)


def has_counted_lengths(case: LaunchCase) -> bool:
    return isinstance(case.specialisation, StagedSpecialisation) and bool(case.specialisation._plan.counted)


def stages_of(case: LaunchCase) -> Iterator[tuple[Launch, list[int]]]:
    """Each with the slots that its arguments have in the whole. They share their arrays."""
    assert isinstance(case.specialisation, StagedSpecialisation)
    arguments = case.read_arguments(case.given)[1]
    for kernel, grid, given in case.specialisation.stage_launches(arguments, lambda n, dtype: np.zeros(n, dtype.dtype)):
        launch = Launch(kernel, grid, kernel._workgroup, dict(zip(kernel._signature.parameters, given, strict=True)))
        yield launch, [each.slot for each in kernel.inputs]


def checked_in_turn(case: LaunchCase, max_iterations: float) -> Iterator[LaunchCase]:
    """The launch, or each of its stages from what the interpreter left in the one before."""
    if not is_staged(case):
        case.run_checker(max_iterations)
        yield case
        return
    for launch, _ in stages_of(case):
        stage = LaunchCase(launch)
        stage.run_checker(max_iterations)
        yield stage
        for name in stage.outputs:
            np.copyto(floats_of(launch.arguments[name]), stage.results[name])
