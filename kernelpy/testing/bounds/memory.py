"""An interval for each element of an array, kept up to date under stores and atomics."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from kernelpy.ir import ops
from kernelpy.ir.numerics import Array
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType
from kernelpy.testing.bounds.accuracy import Accuracy, precision
from kernelpy.testing.bounds.intervals import ANYTHING, Interval, between, exactly, is_anything, is_loose, magnitude

_COMBINE = {ops.ADD: np.add, ops.MIN: np.minimum, ops.MAX: np.maximum}
_ATOMICS = [op for op in ops.TABLE.values() if op.effect is ops.Effect.ATOMIC]


def summation_error(terms: Array, mass: Array, dtype: DType, accuracy: Accuracy) -> Array:
    """The most that a sum can be off in any order, given the sum of its magnitudes; infinite if it can overflow."""
    epsilon, _, tiny, huge = precision(dtype)
    each = (epsilon / 2 + np.finfo(np.float64).eps) * mass + tiny * accuracy.is_lax
    return np.where(mass <= huge, terms * each, np.inf)


class BoundedMemory:
    """Elements are counted in C order. An access *in doubt* is one that a device may or may not make."""

    def __init__(self, values: Array, dtype: DType) -> None:
        self.values = values  # the interpreter's own
        self.dtype = dtype
        self.intervals: Interval = np.repeat(exactly(values), 2, axis=0)

    @cached_property
    def _tally(self) -> Array:
        """Of the atomics since each element's last store: their number, the sum of magnitudes, and the last op."""
        return np.zeros((3, self.values.size))

    def store(self, elements: Array, stored: Interval, in_doubt: Array) -> None:
        certain, doubtful = elements[~in_doubt], elements[in_doubt]
        self.intervals[:, certain] = stored[:, ~in_doubt]
        if "_tally" in vars(self):
            self._tally[:, certain] = 0
        if len(doubtful):
            np.minimum.at(self.intervals[0], doubtful, stored[0, in_doubt])
            np.maximum.at(self.intervals[1], doubtful, stored[-1, in_doubt])
            low, high = self.intervals[:, doubtful]
            self.intervals[:, doubtful] = between(low, high, self.dtype)

    def forget(self, owners: Array) -> None:
        """Gives up on every element that belongs to these owners."""
        self.intervals.reshape(2, len(self.values), -1)[:, owners] = ANYTHING[..., np.newaxis]

    def atomic(self, op: Op, elements: Array, operand: Interval, in_doubt: Array, accuracy: Accuracy) -> None:
        """Call it once the interpreter has applied the atomic to `values`."""
        touched, slots = np.unique(elements, return_inverse=True)
        before, (count, mass, last_op) = self.intervals[:, touched], self._tally[:, touched]
        new_count = count + np.bincount(slots)

        def in_any(flags: Array) -> Array:
            return np.bincount(slots, flags) > 0

        is_exact = ~is_loose(before) & ~in_any(is_loose(operand) | in_doubt)
        # Order matters between two kinds of atomic, and between any two exchanges.
        is_lost = (new_count > 1) if op.combine is None else (count > 0) & (last_op != _ATOMICS.index(op))
        low, high = before.copy()
        if op.combine in _COMBINE:
            nothing = 0 if op is ops.ATOMIC_ADD else np.inf if op is ops.ATOMIC_MIN else -np.inf
            _COMBINE[op.combine].at(low, slots, np.where(in_doubt, np.minimum(operand[0], nothing), operand[0]))
            _COMBINE[op.combine].at(high, slots, np.where(in_doubt, np.maximum(operand[-1], nothing), operand[-1]))
            is_lost |= is_anything(before) | in_any(is_anything(operand))
        else:
            is_lost |= ~is_exact
        if op is ops.ATOMIC_ADD and self.dtype.is_float:
            new_mass = np.where(count > 0, mass, magnitude(before)) + np.bincount(slots, magnitude(operand))
            growth = summation_error(new_count, new_mass, self.dtype, accuracy)
            growth -= summation_error(count, mass, self.dtype, accuracy)
            low, high, mass = low - growth, high + growth, new_mass
            is_exact[:] = False

        exact = exactly(self.values[np.unravel_index(touched, self.values.shape)])
        after = np.where(is_exact, exact, between(low, high, self.dtype))
        self.intervals[:, touched] = np.where(is_lost, ANYTHING, after)
        self._tally[:, touched] = new_count, mass, np.full(len(touched), _ATOMICS.index(op))


def collective(op: Op, rows: Interval, dtype: DType, accuracy: Accuracy) -> Interval:
    """The interval of a group operation, given those of its operands with a row for each team."""
    assert op.combine is not None
    low, high = (_COMBINE[op.combine].accumulate(end, axis=1) for end in (rows[0], rows[-1]))
    if op.combine is ops.ADD and dtype.is_float:
        error = summation_error(np.arange(rows.shape[2]), magnitude(rows).cumsum(axis=1), dtype, accuracy)
        low, high = low - error, high + error
    low = np.where(np.logical_or.accumulate(is_anything(rows), axis=1), np.nan, low)
    if op not in ops.SCANS:
        low, high = (np.repeat(end[:, -1], rows.shape[2]) for end in (low, high))
    return between(low.ravel(), high.ravel(), dtype).reshape(rows.shape)
