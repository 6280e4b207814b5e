"""Runs a program on devices, and compares each with the interpreter, and the interpreter with CPython."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernelpy as kp
from kernelpy.testing import NothingCompared, check_parity
from kernelpy.testing.coverage import Coverage
from kernelpy.testing.device_comparison import compare_devices
from kernelpy.testing.findings import Finding
from kernelpy.testing.gradients import Gradients
from kernelpy.testing.launch_case import LaunchCase
from kernelpy.testing.parity import bind
from kernelpy.testing.programs.complex_numbers import run_in_python
from kernelpy.testing.programs.cpython import run_in_cpython
from kernelpy.testing.programs.program import Grade, Program
from kernelpy.testing.programs.schedules import by_every_schedule, on_a_tiny_gpu
from kernelpy.testing.programs.tiles.oracle import run_in_numpy
from kernelpy.testing.programs.vectors import is_refused_sharing, run_on_vectors
from kernelpy.testing.programs.whole_rows import run_rows_in_numpy
from kernelpy.testing.saving import Saving
from kernelpy.testing.stages import checked_in_turn

Blocks = Mapping[str, NDArray[Any]]

# The worst grade at which each kind of device has the interpreter's bits.
_EXACT_UP_TO = {"reference": Grade.LIBRARY, "cpu": Grade.IEEE, "cuda": Grade.IEEE}


class Mismatch(AssertionError):
    """Two ways to run a program gave different bits where they must not."""


class Comparison:
    """One program, and what it has given so far."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._with_library_bits: dict[str, Blocks] = {}

    def check(self, device: str | kp.Device) -> bool:
        """Raises what it finds, and returns whether any result could be compared.

        "reference" is compared with CPython, or for a gradient with finite differences, and any other device with
        "reference". With tiles, complex numbers, rows or vectors, each is compared with NumPy: all lower them alike.
        """
        with on_a_tiny_gpu() if self.program.fills_gpu else nullcontext():
            return self._check(kp.device(device))

    def _check(self, device: kp.Device) -> bool:
        if self.program.is_smooth:
            return self._check_gradients(device)
        if self.program.has_tiles or self.program.is_complex or self.program.has_rows or self.program.has_vectors:
            for results in by_every_schedule(partial(results_on, device, self.program)):
                self._compare(device.name, results, "NumPy", self._in_numpy, Grade.PORTABLE)
            return True
        exact = _EXACT_UP_TO.get(device.name.partition(":")[0], Grade.PORTABLE)
        grades = {data.grade for data in self.program.arrays.values() if data.grade is not None}
        if device == "reference":
            self._compare("reference", self._interpreted, "CPython", self._in_cpython(), exact)
            return any(grade <= exact for grade in grades)
        results, *rescheduled = by_every_schedule(partial(results_on, device, self.program))
        self._compare(device.name, results, "reference", self._interpreted, exact)
        for number, theirs in enumerate(rescheduled, 1):
            self._compare(f"{device} by schedule {number}", theirs, device.name, results, Grade.LIBRARY)
        if exact is Grade.IEEE:
            for other, theirs in self._with_library_bits.items():
                self._compare(device.name, results, other, theirs, Grade.LIBRARY)
            self._with_library_bits[device.name] = results
        is_bounded = any(grade > exact for grade in grades) and self._check_bounds(device)
        return is_bounded or any(grade <= exact for grade in grades)

    @cached_property
    def _interpreted(self) -> Blocks:
        return results_on("reference", self.program)

    @cached_property
    def _forward(self) -> LaunchCase:
        program = self.program
        return LaunchCase(bind(program.kernel, program.grid, program.bound_to(program.blocks()), None))

    @cached_property
    def _gradients(self) -> Gradients:
        return Gradients(self._forward, math.inf)

    @cached_property
    def _saving(self) -> Saving | None:
        return Saving.of(self._forward, self._gradients.grads)

    @cached_property
    def _backward_launches(self) -> list[LaunchCase]:
        return list(checked_in_turn(self._gradients.backward, math.inf))

    def _check_gradients(self, device: kp.Device) -> bool:
        coverage = Coverage()
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                launches = self._backward_launches + (self._saving.launches if self._saving else [])
                if device == "reference":
                    self._gradients.compare(coverage)
                    if self._saving:
                        self._saving.compare()
                for launch in launches if device != "reference" else ():
                    list(by_every_schedule(partial(compare_devices, launch, [device], coverage)))
                coverage.totals("generated")
        except Finding as finding:
            raise Mismatch(str(finding)) from None
        except NothingCompared:
            return False
        return True

    @cached_property
    def _in_numpy(self) -> Blocks:
        blocks = self.program.blocks()
        run = run_in_python if self.program.is_complex else run_rows_in_numpy if self.program.has_rows else run_in_numpy
        run = run_on_vectors if self.program.has_vectors else run
        run(self.program, self.program.bound_to(blocks))
        return blocks

    def _in_cpython(self) -> Blocks:
        blocks = self.program.blocks()
        run_in_cpython(self.program, self.program.bound_to(blocks))
        return blocks

    def _check_bounds(self, device: kp.Device) -> bool:
        program = self.program
        try:
            check_parity(program.kernel, program.grid, program.bound_to(program.blocks()), devices=[device])
        except NothingCompared:
            return False
        return True

    def _compare(self, name: str, results: Blocks, other: str, expected: Blocks, exact: Grade) -> None:
        for array, data in self.program.arrays.items():
            if data.grade is not None and data.grade > exact:
                continue
            differs = _differences(results[array], expected[array], signed_zeros=exact > Grade.PORTABLE)
            if wrong := np.argwhere(data.view(differs)).tolist():
                index = tuple(wrong[0])
                got, wanted = (data.view(blocks[array])[index] for blocks in (results, expected))
                raise Mismatch(
                    f"{array}{wrong[0]} is {got} on {name}, but {wanted} on {other} ({len(wrong)} elements differ)"
                )
            if differs.any():
                raise Mismatch(f"{name} and {other} differ in the memory between the elements of {array}")


def check(program: Program, *devices: str | kp.Device) -> None:
    """Raises `Mismatch` or `ParityError` if a device gets `program` wrong."""
    comparison = Comparison(program)
    for device in devices:
        comparison.check(device)


def results_on(device: str | kp.Device, program: Program) -> Blocks:
    """Device arrays keep their strides, where a NumPy array would be packed on its way to a GPU."""
    blocks = {name: kp.asarray(block, device=device) for name, block in program.blocks().items()}
    program.kernel[program.grid](*program.bound_to(blocks), device=device)
    return {name: block.numpy() for name, block in blocks.items()}


def is_refusal(error: Exception) -> bool:
    """Whether `error` only says that a device lacks a 64-bit type, or atomics on one; or that a vector is shared."""
    return (isinstance(error, kp.DeviceError) and " lacks" in str(error)) or is_refused_sharing(error)


def _differences(a: NDArray[Any], b: NDArray[Any], signed_zeros: bool) -> NDArray[np.bool_]:
    with np.errstate(invalid="ignore"):
        bits = f"u{a.itemsize}"
        differs = a.view(bits) != b.view(bits) if signed_zeros else a != b
        return np.asarray(differs & ~((a != a) & (b != b)))
