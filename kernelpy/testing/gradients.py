"""Checks the backward kernel of a launch against finite differences of the forward kernel, both in f64.

All the inputs move at once, along a random direction. Outputs that do not change smoothly along it get a gradient of
0, and the others a random one. The weighted sum of their changes must then be what the inputs' gradients predict.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelpy.ir.numerics import Array
from kernelpy.ir.types import f32
from kernelpy.passes.vjp.in_place.arrays import updated_arrays
from kernelpy.runtime.arrays.complex_views import view_as_complex
from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.vjp.backward import Backward, vjp
from kernelpy.testing.coverage import Coverage
from kernelpy.testing.f64_launch import F64Launch, F64Stages
from kernelpy.testing.findings import EndlessLoop, Finding, element, first
from kernelpy.testing.launch_case import FAULTS, Launch, LaunchCase
from kernelpy.testing.stages import is_staged

LABEL = "finite differences"
_STEP = 1e-5  # relative to an input, or to `_SMALL` if that is more
_SMALL, _LARGE = 1e-2, 1e4  # beside larger inputs, a step in a small one could be rounded away
_TOLERANCE, _ROUNDING = 1e-6, 1e-14

Direction = Mapping[int, Array]  # by slot


def backward_case(backward: Backward, forward: Launch, grads: Mapping[str, Array], given: Sequence[Any]) -> LaunchCase:
    _, grid, workgroup, _ = forward

    def compile(plain: Kernel, extras: list[Array]) -> None:
        plain._specialise(plain._read_arguments(grid, workgroup, (*extras, *given), in_host_memory=True)[1])

    plain, extras = backward._plain(grads, compile)
    names = [parameter.name for parameter in plain._parameters.taking(len(extras) + len(given))]
    return LaunchCase(Launch(plain, grid, workgroup, dict(zip(names, (*extras, *given), strict=True))))


class Gradients:
    """`backward` is the launch of the backward kernel, with a gradient for every float."""

    def __init__(self, forward: LaunchCase, max_iterations: float) -> None:
        self._forward, self._random = F64Launch(forward, max_iterations), np.random.default_rng(0)
        slots, dtypes = self._forward.slots, self._forward.dtypes
        floats = [name for name in slots if dtypes[name].is_float]
        written = dict(zip(forward.given.values, forward.specialisation.written_parameters, strict=True))
        self._outputs = {slots[name]: name for name in floats if written[name]}
        updated = {array.slot for array in updated_arrays(forward.specialisation.translation.unoptimised)}
        only_written = self._outputs.keys() - updated
        self._inputs = {slots[name]: name for name in reversed(floats) if slots[name] not in only_written}
        if not (self._outputs and self._inputs):
            raise ValueError(f"kernel {forward.program.name} has no gradient to check: it must read and write floats")
        complex_names = [name for name in (self._inputs | self._outputs).values() if name in self._forward.complex]
        by_slot = {
            slot: self._weights(slot).astype(f32.dtype if dtypes[name].is_narrow_float else dtypes[name].dtype)
            for slot, name in (self._inputs | self._outputs).items()
        }
        by_slot |= {slots[name]: view_as_complex(by_slot[slots[name]]) for name in complex_names}
        self.grads = {name: by_slot[slots[name]] for name in floats if written[name] or slots[name] in self._inputs}
        # The other names of an array that is updated in place have gradients of their own, which add to its.
        others = [name for name in self.grads if slots[name] in updated and not written[name]]
        self.grads |= {name: np.zeros_like(self.grads[name]) for name in others}
        given = tuple(forward.given.values.values())
        self.backward = backward_case(vjp(forward.launch.kernel), forward.launch, self.grads, given)
        self._backward = (F64Stages if is_staged(self.backward) else F64Launch)(self.backward, max_iterations)
        names = dict(zip(self.grads, self.backward.launch.arguments, strict=False))
        self._gradient_slots = {slots[of]: self._backward.slots[name] for of, name in names.items() if of not in others}
        self._other_slots = [(slots[of], self._backward.slots[names[of]]) for of in others]

    def _weights(self, slot: int) -> Array:
        shape = self._forward.values[slot].shape
        return np.asarray(self._random.uniform(0.5, 1.5, shape) * self._random.choice([-1, 1], shape))

    def compare(self, coverage: Coverage) -> None:
        coverage.expect(LABEL)
        direction = {}
        for slot, name in self._inputs.items():
            x = self._forward.values[slot]
            x = np.where(np.abs(x) > _LARGE, np.sign(x) * np.log(np.abs(x)), x)
            self._forward.values[slot] = self._backward.values[self._backward.slots[name]] = x
            direction[slot] = np.where(np.isfinite(x), _STEP * np.maximum(np.abs(x), _SMALL) * self._weights(slot), 0)
        try:
            self._centre = self._forward.run({})
            shorter = {slot: v / 7 for slot, v in direction.items()}  # kinks may cancel for one length of step
            if self._mismatch(direction, coverage) and self._mismatch(shorter):
                raise self._blame(direction)
        except (*FAULTS, EndlessLoop):  # the inputs have moved out of the kernel's domain
            return

    def _mismatch(self, direction: Direction, coverage: Coverage | None = None) -> tuple[float, float] | None:
        """The change that the backward kernel predicts, and the one that is found, if they differ."""
        start = self._forward.values
        moved = [self._forward.run({s: start[s] + steps * v for s, v in direction.items()}) for steps in (-2, -1, 1, 2)]
        seeds = {self._gradient_slots[slot]: np.zeros(start[slot].shape) for slot in self._inputs}
        found = slack = 0.0
        for slot, name in self._outputs.items():
            centre = self._centre[slot]
            far_left, left, right, far_right = (values[slot] - centre for values in moved)
            near, far = (right - left) / 2, (far_right - far_left) / 4
            change = (4 * near - far) / 3
            # The second term shows a kink at the centre, where the central differences agree.
            error = np.abs(near - far) + np.abs(far_right + far_left - 4 * (right + left))
            scale = np.abs(change) + _STEP * np.where(change == 0, np.maximum(np.abs(centre), 1), np.abs(centre))
            is_smooth = (
                (error <= _TOLERANCE * np.abs(change) + _ROUNDING * np.abs(centre)) & (scale > 1e-100) & (scale < 1e100)
            )
            seed = seeds[self._gradient_slots[slot]] = np.where(is_smooth, self._weights(slot) / scale, 0)
            found += np.sum(seed * change, where=is_smooth)
            slack += np.sum(np.abs(seed) * (4 * error + _TOLERANCE * scale), where=is_smooth)
            if coverage:
                coverage.add_equal(LABEL, name, is_smooth & (change != 0))
        gradients = self._backward.run(seeds)
        pairs = [*((slot, self._gradient_slots[slot]) for slot in direction), *self._other_slots]
        terms = [np.where(direction[slot] == 0, 0, gradients[at] * direction[slot]) for slot, at in pairs]
        predicted = float(sum(term.sum() for term in terms))
        slack += _TOLERANCE * sum(np.abs(term).sum() for term in terms)
        return None if abs(predicted - found) <= slack < np.inf else (predicted, float(found))

    def _blame(self, direction: Direction) -> Finding:
        """Halves the elements that move, for as long as the mismatch stays."""
        moving = [(slot, at) for slot, v in direction.items() for at in np.flatnonzero(v)]

        def along(elements: list[tuple[int, np.intp]]) -> Direction:
            part = {slot: np.zeros(v.shape) for slot, v in direction.items()}
            for slot, at in elements:
                part[slot].flat[at] = direction[slot].flat[at]
            return part

        mismatch = self._mismatch(direction) or (np.nan, np.nan)
        while len(moving) > 1:
            halves = moving[: len(moving) // 2], moving[len(moving) // 2 :]
            failing = next(((half, found) for half in halves if (found := self._mismatch(along(half)))), None)
            if failing is None:
                break
            moving, mismatch = failing
        slot, v = next((slot, v) for slot, v in along(moving).items() if v.any())
        place = element(self._inputs[slot], first(v != 0)) + f" and {len(moving) - 1} more" * (len(moving) > 1)
        return Finding(
            f"the gradient of {place} is not what {LABEL} give. For a step there, a random sum of the outputs changes"
            f"\n  by kp.vjp              {mismatch[0]:.7g}\n  by {LABEL}  {mismatch[1]:.7g}"
        )
