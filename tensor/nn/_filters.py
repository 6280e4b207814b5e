"""Which inputs, with which weights, make each output when an axis is resized. It is worked out on the host."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

_Array = np.ndarray[Any, Any]


class Resizing(NamedTuple):
    """Of one axis."""

    filter: str  # "nearest", "nearest-exact", "linear", "cubic" or "area"
    inputs: int
    outputs: int
    step: float  # between outputs, measured in inputs
    align_corners: bool
    antialias: bool


class Taps(NamedTuple):
    """The entries of a sparse matrix. Those of one row, or of one column, are adjacent."""

    outputs: _Array
    inputs: _Array
    weights: _Array

    def transposed(self) -> Taps:
        return Taps(self.inputs, self.outputs, self.weights)

    def windows(self, length: int) -> tuple[_Array, _Array, _Array]:
        """For each output: its first input, how many it has, and a column of their weights."""
        firsts, stops = np.full(length, self.inputs.max()), np.zeros(length, int)
        np.minimum.at(firsts, self.outputs, self.inputs)
        np.maximum.at(stops, self.outputs, self.inputs + 1)
        counts = np.maximum(stops - firsts, 0)
        weights = np.zeros((counts.max(), length))
        np.add.at(weights, (self.inputs - firsts[self.outputs], self.outputs), self.weights)
        return firsts, counts, weights


def taps_of(axis: Resizing) -> Taps:
    outputs = np.arange(axis.outputs)[:, None]
    inputs, weights = {"area": _area, "linear": _smooth, "cubic": _smooth}.get(axis.filter, _nearest)(axis, outputs)
    is_used = weights != 0
    outputs, inputs = (np.broadcast_to(each, weights.shape)[is_used] for each in (outputs, inputs))
    return Taps(outputs, inputs.clip(0, axis.inputs - 1), weights[is_used])


def _nearest(axis: Resizing, outputs: _Array) -> tuple[_Array, _Array]:
    """In f32, as in PyTorch, since the rounding decides which input is taken."""
    centres = outputs + (0.5 if axis.filter == "nearest-exact" else 0)
    return (centres.astype(np.float32) * np.float32(axis.step)).astype(int), np.ones(outputs.shape)


def _area(axis: Resizing, outputs: _Array) -> tuple[_Array, _Array]:
    starts, stops = outputs * axis.inputs // axis.outputs, -(-(outputs + 1) * axis.inputs // axis.outputs)
    inputs = starts + np.arange((stops - starts).max())
    return inputs, (inputs < stops) / (stops - starts)


def _smooth(axis: Resizing, outputs: _Array) -> tuple[_Array, _Array]:
    """Taps beyond the edge take the edge's value. With antialiasing they are left out, as in Pillow."""
    stretch = max(axis.step, 1) if axis.antialias else 1
    reach = int(np.ceil((1 if axis.filter == "linear" else 2) * stretch))
    is_aligned = axis.align_corners and not axis.antialias  # which in PyTorch changes only the step
    centres = outputs * axis.step if is_aligned else (outputs + 0.5) * axis.step - 0.5
    inputs = np.floor(centres).astype(int) + np.arange(1 - reach, 1 + reach)
    distances = np.abs(inputs - centres) / stretch
    if axis.filter == "linear":
        weights = np.maximum(1 - distances, 0)
    else:
        weights = _cubic(distances, -0.5 if axis.antialias else -0.75)
    if not axis.antialias:
        return inputs, weights
    weights *= (inputs >= 0) & (inputs < axis.inputs)
    totals = weights.sum(axis=1, keepdims=True)
    return inputs, weights / np.where(totals == 0, 1, totals)


def _cubic(x: _Array, slope: float) -> _Array:
    """Keys's kernel, which has this slope at a distance of 1."""
    near, far = ((slope + 2) * x - (slope + 3)) * x * x + 1, slope * (x - 1) * (x - 2) ** 2
    return np.asarray(np.select([x < 1, x < 2], [near, far]))
