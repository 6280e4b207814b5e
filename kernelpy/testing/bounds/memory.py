"""An interval for each element of an array, kept up to date under stores and atomics."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from kernelpy.ir import ops
from kernelpy.ir.numerics import Array
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType, bool_
from kernelpy.ir.updates import AtomicUpdate
from kernelpy.testing.bounds.accuracy import Accuracy, precision
from kernelpy.testing.bounds.intervals import ANYTHING, Interval, between, exactly, is_anything, is_inexact, magnitude

_COMBINE = {ops.ADD: np.add, ops.MIN: np.minimum, ops.MAX: np.maximum}
# Updates of one kind give one result in any order, but for rounding.
_KINDS = [ops.ADD, ops.MUL, ops.MIN, ops.MAX, ops.AND, ops.OR, ops.XOR, ops.SHL, ops.SHR, ops.FLOORDIV, None]


def summation_error(terms: Array, mass: Array, dtype: DType, accuracy: Accuracy) -> Array:
    """The most that a sum can be off in any order, given the sum of its magnitudes; infinite if it can overflow."""
    epsilon, _, tiny, huge = precision(dtype)
    each = (epsilon / 2 + np.finfo(np.float64).eps) * mass + tiny * accuracy.is_relaxed
    error: Array = np.where(mass <= huge, terms * each, np.inf)
    return error


class BoundedMemory:
    """Elements are counted in C order. A *speculative* access is one that a device may or may not make."""

    def __init__(self, values: Array, dtype: DType) -> None:
        self.values = values  # the interpreter's own
        self.dtype = dtype
        self.intervals: Interval = np.repeat(exactly(values), 2, axis=0)

    @cached_property
    def _atomic_history(self) -> Array:
        """For each element, the number of atomics since its last store, their mass, and the last one's kind.

        The mass of a sum is the sum of its terms' magnitudes. That of a product is the same for their logarithms.
        """
        return np.zeros((3, self.values.size))

    def store(self, elements: Array, stored: Interval, is_speculative: Array) -> None:
        certain, uncertain = elements[~is_speculative], elements[is_speculative]
        self.intervals[:, certain] = stored[:, ~is_speculative]
        if "_atomic_history" in vars(self):
            self._atomic_history[:, certain] = 0
        if len(uncertain):
            np.minimum.at(self.intervals[0], uncertain, stored[0, is_speculative])
            np.maximum.at(self.intervals[1], uncertain, stored[-1, is_speculative])
            low, high = self.intervals[:, uncertain]
            self.intervals[:, uncertain] = between(low, high, self.dtype)

    def forget(self, owners: Array) -> None:
        """Gives up on every element that belongs to these owners."""
        self.intervals.reshape(2, len(self.values), -1)[:, owners] = ANYTHING[..., np.newaxis]

    def atomic(self, op: Op, elements: Array, operand: Interval, is_speculative: Array, accuracy: Accuracy) -> None:
        """Call it once the interpreter has applied the atomic to `values`."""
        touched, slots = np.unique(elements, return_inverse=True)
        before, (count, mass, last_kind) = self.intervals[:, touched], self._atomic_history[:, touched]
        new_count, kind = count + np.bincount(slots), _kind(op, operand, self.dtype)
        if op.combine is ops.SUB:
            operand = -operand[::-1]

        def in_any(flags: Array) -> Array:
            return np.bincount(slots, flags) > 0

        is_exact = ~is_inexact(before) & ~in_any(is_inexact(operand) | is_speculative)
        # Order matters between two kinds of atomic, and between any two exchanges.
        is_lost = (new_count > 1) if kind is None else (count > 0) & (last_kind != _KINDS.index(kind))
        is_lost |= is_anything(before)
        low, high = before.copy()
        if kind in _COMBINE and self.dtype is not bool_:
            nothing = 0 if kind is ops.ADD else np.inf if kind is ops.MIN else -np.inf
            _COMBINE[kind].at(low, slots, np.where(is_speculative, np.minimum(operand[0], nothing), operand[0]))
            _COMBINE[kind].at(high, slots, np.where(is_speculative, np.maximum(operand[-1], nothing), operand[-1]))
            is_lost |= in_any(is_anything(operand))
        elif kind is ops.MUL and self.dtype.is_float:
            factors = 1 / operand[::-1] if op.combine is ops.DIV else operand
            factors = np.where(is_speculative, [np.minimum(factors[0], 1), np.maximum(factors[-1], 1)], factors)
            mass = np.where(count > 0, mass, _orders(before)) + np.bincount(slots, _orders(factors))
            low, high = _product(before, factors, slots, self.dtype, accuracy)
            is_lost |= ~(mass < _safe_orders(self.dtype))
            is_exact[:] = False
        else:
            is_lost |= ~is_exact | (isinstance(op, AtomicUpdate) and any(step.dtype.is_float for step in op.steps))
        if kind is ops.ADD and self.dtype.is_float:
            roundings = 2 if isinstance(op, AtomicUpdate) else 1  # one in the operand's type, and one in the array's
            new_mass = np.where(count > 0, mass, magnitude(before)) + np.bincount(slots, magnitude(operand))
            growth = summation_error(new_count, new_mass, self.dtype, accuracy)
            growth = roundings * (growth - summation_error(count, mass, self.dtype, accuracy))
            low, high, mass = low - growth, high + growth, new_mass
            is_exact[:] = False

        exact = exactly(self.values[np.unravel_index(touched, self.values.shape)])
        after = np.where(is_exact, exact, between(low, high, self.dtype))
        self.intervals[:, touched] = np.where(is_lost, ANYTHING, after)
        self._atomic_history[:, touched] = new_count, mass, np.full(len(touched), _KINDS.index(kind))


def _kind(op: Op, operand: Interval, dtype: DType) -> Op | None:
    """None for an atomic whose result may depend on the order."""
    combine = op.combine
    if not isinstance(op, AtomicUpdate) or combine is None:
        return combine
    if dtype.is_float:
        return {ops.ADD: ops.ADD, ops.SUB: ops.ADD, ops.MUL: ops.MUL, ops.DIV: ops.MUL}.get(combine)
    if op.inputs[-1].dtype.is_float or (combine is ops.XOR and op.inputs[-1].dtype is not bool_):
        return None
    is_in_order = combine in (ops.ADD, ops.FLOORDIV) and (operand < 0).any()
    return combine if combine in _KINDS and not is_in_order else None


def _orders(factors: Interval) -> Array:
    """By how many powers of two each can scale a product, up or down; not finite if it can be 0."""
    orders: Array = np.abs(np.log2(np.abs(factors))).max(axis=0)
    return np.where(np.sign(factors[0]) == np.sign(factors[-1]), orders, np.inf)


def _safe_orders(dtype: DType) -> float:
    """A product that stays within so many powers of two of 1, in any order, neither overflows nor is subnormal."""
    epsilon, least, *_ = precision(dtype)
    return -math.log2(least / epsilon) - 1


def _product(before: Interval, factors: Interval, slots: Array, dtype: DType, accuracy: Accuracy) -> Interval:
    """Each factor adds a few ULP of relative error, whatever the order."""
    error = (3 if accuracy.is_relaxed else 1) * precision(dtype).epsilon + 2 * np.finfo(np.float64).eps
    (least, most), sizes = np.sort(np.abs(before), axis=0), np.sort(np.abs(factors), axis=0)
    signs = np.sign(before[0])
    for total, each in ((least, sizes[0] * (1 - error)), (most, sizes[-1] * (1 + error)), (signs, np.sign(factors[0]))):
        np.multiply.at(total, slots, each)
    return np.sort([signs * least, signs * most], axis=0)


def collective(op: Op, rows: Interval, dtype: DType, accuracy: Accuracy) -> Interval:
    """The interval of a group operation, given those of its operands with a row for each group."""
    assert op.combine is not None
    low, high = (_COMBINE[op.combine].accumulate(end, axis=1) for end in (rows[0], rows[-1]))
    if op.combine is ops.ADD and dtype.is_float:
        error = summation_error(np.arange(rows.shape[2]), magnitude(rows).cumsum(axis=1), dtype, accuracy)
        low, high = low - error, high + error
    low = np.where(np.logical_or.accumulate(is_anything(rows), axis=1), np.nan, low)
    if op not in ops.SCANS:
        low, high = (np.repeat(end[:, -1], rows.shape[2]) for end in (low, high))
    return between(low.ravel(), high.ravel(), dtype).reshape(rows.shape)
