"""Counts how many elements a check has really compared, so that it cannot pass vacuously."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict

import numpy as np

from kernelpy.ir.numerics import Array
from kernelpy.ir.types import DType
from kernelpy.testing.bounds.accuracy import precision
from kernelpy.testing.bounds.intervals import Interval, exactly, is_anything
from kernelpy.testing.findings import NothingCompared

LABEL = "reference="
_WHY = (
    "A bound is lost after heavy cancellation, in a loop whose exit depends on rounding, where the order of atomics "
    "matters, and on WebGPU near overflow."
)


class Coverage:
    def __init__(self) -> None:
        self._counts: defaultdict[str, defaultdict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))

    def expect(self, target: str) -> None:
        self._counts.setdefault(target, defaultdict(Counter))

    def add_equal(self, target: str, output: str, equal: Array) -> None:
        self._counts[target][output]["held"] += int(np.count_nonzero(equal))

    def add_bounded(
        self, target: str, output: str, which: Array, values: tuple[Array, Array], bounds: Interval, dtype: DType
    ) -> None:
        """These elements differ, but within their bounds."""
        which, ((a,), (b,)) = which.ravel(), map(exactly, values)
        share = precision(dtype).epsilon ** 0.5 if dtype.is_float else 0
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        is_unbounded = is_anything(bounds) & ~(np.abs(a - b) <= share * np.abs(b))
        is_far = np.isfinite(a - b) & (np.abs(a - b) > share * scale)
        counts = self._counts[target][output]
        for kind, flags in (("held", ~is_unbounded), ("unbounded", is_unbounded), ("far", is_far)):
            counts[kind] += int(np.count_nonzero(which & flags))
        counts["far and unbounded"] += int(np.count_nonzero(which & is_far & is_unbounded))

    def totals(self, kernel: str) -> dict[str, int]:
        """How many elements were held for each target. Raises or warns if that proves little."""
        __tracebackhide__ = True
        if not self._counts:
            raise NothingCompared(
                f"kernel {kernel}: nothing was compared; name a device besides reference, or give {LABEL}"
            )
        totals = {
            target: sum(counts["held"] for counts in outputs.values()) for target, outputs in self._counts.items()
        }
        for target, outputs in self._counts.items():
            if not totals[target]:
                raise NothingCompared(
                    f"kernel {kernel}: nothing was compared with {target}. The kernel wrote no element, or only ones "
                    f"that may rightly have any value. {_WHY}"
                )
            for output, counts in outputs.items():
                most = (counts["held"] + counts["unbounded"]) / 2
                finding = f"kernel {kernel}: most of {output} is far from what {target} gives, but rounding or order"
                if target == LABEL and counts["far and unbounded"] > most:
                    raise NothingCompared(f"{finding} could give it any value, so it was not compared. {_WHY}")
                if counts["far"] > most:
                    warnings.warn(f"{finding} could explain that. {_WHY}", stacklevel=3)
        return totals
