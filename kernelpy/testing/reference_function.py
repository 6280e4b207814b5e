"""Compares what the interpreter computed with what the user's NumPy function says."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from kernelpy import reflection
from kernelpy.backends.reference.interpreter import Interpreter
from kernelpy.ir.numerics import Array, cast, is_float
from kernelpy.ir.types import DType, f64
from kernelpy.runtime.parameters import Const, Parameter
from kernelpy.testing.bounds.accuracy import REAL, precision
from kernelpy.testing.bounds.intervals import Interval, contains, exactly, is_inexact
from kernelpy.testing.bounds.overflow import FunctionOverflowMasker, SumOverflowMasker
from kernelpy.testing.copies import Copies
from kernelpy.testing.coverage import LABEL, Coverage
from kernelpy.testing.device_comparison import allowed_distance
from kernelpy.testing.findings import Finding, describe, first
from kernelpy.testing.launch_case import LaunchCase

Reference = Callable[..., Any]

_ERROR_OF_HUGE_TERMS = 2.0 ** (1024 - 32 - 53)  # the rounding of a term that is so large that 2^32 of them overflow


class ReferenceFunction:
    """The function is given its floats as f64, so that its own errors are small.

    A function that needs the real dtypes, or overflows as the kernel does, gets a second call with them.
    """

    def __init__(self, case: LaunchCase, function: Reference) -> None:
        self.case = case
        self.function = function
        self.inputs, self.by_name = _inputs(case, function)
        self._calls: dict[bool, dict[str, Array]] = {}
        self._overflows: list[object] = []  # that NumPy reported in those calls

    def expected(self, *, widen: bool) -> dict[str, Array]:
        if widen not in self._calls:
            values = Copies(self.case.given.values).values
            whole = self.case.launch.kernel._parameters.assembled(
                [_widened(x) if widen else x for x in values.values()]
            )
            arguments = {name: whole[name] for name in self.inputs}
            noting = np.errstate(all="ignore", over="call", call=lambda *report: self._overflows.append(report))
            with noting, warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)
                returned = self.function(**arguments) if self.by_name else self.function(*arguments.values())
            self._calls[widen] = self.by_output(returned)
        return self._calls[widen]

    def by_output(self, returned: Any) -> dict[str, Array]:
        names = self.case.outputs
        if not isinstance(returned, Mapping):
            is_several = isinstance(returned, tuple) or (isinstance(returned, list) and len(names) > 1)
            items = [] if returned is None else returned if is_several else [returned]
            if len(items) != len(names):
                raise TypeError(
                    f"reference= returned {len(items)} values, but the outputs are: {', '.join(names)}. "
                    "Return one for each, or a dict of some of them."
                )
            returned = dict(zip(names, items, strict=True))
        if unknown := returned.keys() - names:
            raise TypeError(f"reference= returned {min(unknown)}, but the outputs are: {', '.join(names)}")
        return {name: self.shaped(name, np.asarray(value)) for name, value in returned.items()}

    def shaped(self, name: str, expected: Array) -> Array:
        shape = self.case.given.values[name].shape
        if expected.ndim and [n for n in expected.shape if n != 1] != [n for n in shape if n != 1]:
            raise Finding(
                f"reference= gives {name} the shape {expected.shape}, but it has the shape {shape}",
                needs_reference=True,
            )
        expected = expected.reshape(shape) if expected.ndim else np.broadcast_to(expected, shape)
        if self.case.arrays[name].is_complex:
            return np.stack([expected.real, expected.imag], axis=-1)
        if expected.dtype.kind == "c":
            raise Finding(f"reference= gives {name} complex numbers, but it holds real ones", needs_reference=True)
        return expected

    @cached_property
    def preferred(self) -> dict[str, Array]:
        with suppress(Exception):
            return self.expected(widen=True)
        return self.expected(widen=False)

    def is_defined(self) -> bool:
        """The maximum of no elements, for one, is not."""
        try:
            return self.preferred is not None
        except (ValueError, IndexError, ZeroDivisionError):
            return False

    def compare(self, coverage: Coverage) -> None:
        coverage.expect(LABEL)
        for name, expected in self.preferred.items():
            self.compare_output(name, expected, coverage)

    def compare_output(self, name: str, expected: Array, coverage: Coverage) -> None:
        actual, dtype = self.case.results[name], self.case.arrays[name].dtype
        candidates, close = [expected], _is_close(actual, expected, dtype)
        if not close.all():
            with suppress(Exception):
                candidates.append(self.expected(widen=False)[name])
            close = close | _is_close(actual, candidates[-1], dtype)
        coverage.add_equal(LABEL, name, close)
        if not close.all():
            bounds = _with_slack(self.case.bounds(name, REAL), dtype)
            is_within = [is_inexact(bounds) & contains(bounds, exactly(candidate)[0]) for candidate in candidates]
            differs = ~close & ~self.may_have_overflowed(expected, actual, bounds) if dtype is f64 else ~close
            wrong = differs & ~np.any(is_within, axis=0).reshape(actual.shape)
            if wrong.any():
                self.fail(name, wrong, expected, allowed_distance(bounds, actual, expected, wrong))
            coverage.add_bounded(LABEL, name, differs, (actual, expected), bounds, dtype)
        if dtype.is_float and (overflowed := ~np.isfinite(actual) & np.isfinite(cast(expected, dtype.dtype))).any():
            # Where the function overflows in the same way, only a maths function is to blame.
            wrong = overflowed & ~close & ~self.is_finite(name, SumOverflowMasker, if_lost=True)
            wrong |= overflowed & close & self.is_finite(name, FunctionOverflowMasker, if_lost=False)
            if wrong.any():
                self.fail(name, wrong, expected, 0, "The true result is finite: some step overflows, or is undefined.")

    def may_have_overflowed(self, expected: Array, actual: Array, bounds: Interval) -> Array:
        """Where the function, which has no wider type than f64, may have summed huge terms in a worse order."""
        has_huge_terms = (bounds[-1] - bounds[0] > _ERROR_OF_HUGE_TERMS).reshape(actual.shape)
        met_an_infinite_term = np.isinf(actual) & np.isnan(expected) & bool(self._overflows)
        return np.asarray(has_huge_terms & np.isfinite(actual) & ~np.isfinite(expected) | met_an_infinite_term)

    def is_finite(self, name: str, interpreter: type[Interpreter], *, if_lost: bool) -> Array:
        try:
            return np.asarray(np.isfinite(self.case.interpret(interpreter)[1][name]))
        except Finding:  # replacing the overflow has made the kernel fail
            return np.asarray(if_lost)

    def fail(self, name: str, wrong: Array, expected: Array, bound: float, *notes: str) -> None:
        values = {"the kernel": self.case.results[name], LABEL: expected}
        lines = [describe(self.case.label(name), wrong, values, bound), *notes, self.case.origin(name, first(wrong))]
        raise Finding("\n".join(lines), needs_reference=True)


def _inputs(case: LaunchCase, function: Reference) -> tuple[Sequence[str], bool]:
    """The parameters that the function takes, and whether it names them. If not, they are the first list that fits."""
    whole = case.launch.kernel._parameters.assembled(case.launch.parameters, lambda kind, parts: parts)
    # A struct has a `Parameter` for each of its fields, and none of its own.
    parameters = [p if type(p) is Parameter else Parameter(name, None) for name, p in whole.items()]
    parameters = [p for p in parameters if p.name not in case.declared]
    choices = [
        [p.name for p in parameters if p.name not in left_out and (with_constants or p.annotation is not Const)]
        for left_out in (set(case.outputs) - case.read, set(case.outputs), ())
        for with_constants in (True, False)
    ]
    if isinstance(function, np.ufunc):
        return next((choice for choice in choices if len(choice) == function.nin), choices[0]), False
    try:
        signature = reflection.signature(function)
    except ValueError:
        return choices[0], False
    required = [name for name, p in signature.parameters.items() if p.default is p.empty]
    named = [p.name for p in parameters if p.name in signature.parameters]
    with suppress(TypeError):
        signature.bind(**dict.fromkeys(named))
        if named:
            return named, True
    for choice in sorted(choices, key=lambda choice: len(choice) != len(required)):
        with suppress(TypeError):
            signature.bind(*choice)
            return choice, False
    raise TypeError(f"reference= takes {signature}, but the inputs are: {', '.join(choices[0])}")


def _widened(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic) or not (is_float(value.dtype) or value.dtype.kind == "c"):
        return value
    return value.astype(np.complex128 if value.dtype.kind == "c" else np.float64)


def _is_close(actual: Array, expected: Array, dtype: DType) -> Array:
    """Whether they are equal but for rounding the expected value. Integers wrap, as in a store."""
    if not dtype.is_float:
        return np.asarray(actual == (expected if is_float(expected.dtype) else expected.astype(dtype.dtype)))
    bounds = _with_slack(exactly(actual), dtype)
    is_near = contains(bounds, exactly(expected)[0]).reshape(actual.shape)
    return np.asarray(is_near | (actual == cast(expected, dtype.dtype)))


def _with_slack(bounds: Interval, dtype: DType) -> Interval:
    """The function rounds too: about as much as the kernel, if it has no wider type to work in."""
    if not dtype.is_float:
        return bounds
    epsilon, least, _, _ = precision(dtype)
    width = np.nan_to_num(bounds[-1] - bounds[0], posinf=0) * (dtype.bits == 64)
    low, high = (
        np.nan_to_num((1 if dtype.is_narrow_float else 2) * epsilon * abs(end), posinf=0) for end in bounds[[0, -1]]
    )
    return np.array([bounds[0] - width - low - least, bounds[-1] + width + high + least])
