"""Checks that saving the results of loops changes neither the outputs of a launch nor its gradients."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from kernelpy.ir.numerics import Array
from kernelpy.runtime.vjp.backward import vjp
from kernelpy.runtime.vjp.saving import SavingKernel, Selection, select
from kernelpy.testing.f64_launch import F64Launch, F64Stages
from kernelpy.testing.findings import Finding, element, first
from kernelpy.testing.gradients import backward_case
from kernelpy.testing.launch_case import Launch, LaunchCase
from kernelpy.testing.stages import checked_in_turn, is_staged

_TOLERANCE = 1e-9  # of an array's largest element, since the two may sum in different orders


class Saving:
    """`launches` has the forward one that saves, and then each of the backward ones."""

    def __init__(self, plain: LaunchCase, grads: Mapping[str, Array], selection: Selection) -> None:
        self._plain, self._gradient_count = plain, len(grads)
        kernel, grid, workgroup, _ = plain.launch
        saving, own = SavingKernel(kernel, selection), plain.given.values
        saved = [np.zeros(shape, dtype.dtype) for shape, dtype in selection.layouts(plain.grid)]
        self._names = [parameter.name for parameter in saving._parameters.declared[: len(saved)]]
        self._forward = LaunchCase(Launch(saving, grid, workgroup, dict(zip(self._names, saved, strict=True)) | own))
        self._forward.run_checker(math.inf)
        given = *(self._forward.results[name] for name in self._names), *own.values()
        # Each use needs a new case, since checking its stages adds to its gradients.
        self._loading = partial(backward_case, vjp(kernel)._loading(selection), plain.launch, grads, given)
        self._recomputing = partial(backward_case, vjp(kernel), plain.launch, grads, [*own.values()])
        self.launches = [self._forward, *checked_in_turn(self._loading(), math.inf)]

    @staticmethod
    def of(plain: LaunchCase, grads: Mapping[str, Array]) -> Saving | None:
        integers = plain.read_arguments(plain.given)[1].integers()
        selection = select(plain.launch.kernel, plain.specialisation, integers, None)
        return Saving(plain, grads, selection) if selection else None

    def compare(self) -> None:
        """In f64, on the interpreter."""
        outputs = _in_f64(self._forward, {})
        _require_same(outputs, _in_f64(self._plain, {}), self._plain.outputs)
        found = _in_f64(self._loading(), {name: outputs[name] for name in self._names})
        _require_same(found, _in_f64(self._recomputing(), {}), list(found)[: self._gradient_count])


def _in_f64(case: LaunchCase, changes: Mapping[str, Array]) -> dict[str, Array]:
    launch = (F64Stages if is_staged(case) else F64Launch)(case, math.inf)
    results = launch.run({launch.slots[name]: value for name, value in changes.items()})
    return {name: results[slot] for name, slot in launch.slots.items()}


def _require_same(found: Mapping[str, Array], expected: Mapping[str, Array], names: list[str]) -> None:
    for name in names:
        new, old = found[name], expected[name]
        slack = _TOLERANCE * np.abs(old[np.isfinite(old)]).max(initial=1)
        if (wrong := ~np.isclose(new, old, 0, slack, equal_nan=True)).any():
            at = first(wrong)
            raise Finding(f"{element(name, at)} is {new[at]} with saved results, but {old[at]} without")
