"""Sums of products over chosen axes, as matrix products where there are matrices."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple

import kernelpy as kp
from tensor._core.dtypes import common_dtype, promote, working_dtype
from tensor._core.layouts import Layout
from tensor._core.oplog import logged_view
from tensor._core.tensor import Tensor, require_tensors
from tensor._ops.autocasting import autocast_low, autocast_widest
from tensor._ops.mapping import cast, conjugated
from tensor._ops.products import matmul
from tensor._ops.reductions import sum
from tensor._ops.shaping import moveaxis, permute_dims, reshape
from tensor._ops.views import restrided

Labels = tuple[Hashable, ...]  # letters; and the axes of an ellipsis, counted from its end

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    tensor: Tensor
    labels: Labels

    @property
    def lengths(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))

    def arranged(self, *groups: Sequence[Hashable]) -> Tensor:
        """With an axis for each group of labels. A label that it lacks has length 1."""
        order = tuple(self.labels.index(label) for group in groups for label in group if label in self.labels)
        x = self.tensor if order == tuple(range(len(order))) else permute_dims(self.tensor, order)
        lengths = self.lengths
        return reshape(x, [math.prod(lengths.get(label, 1) for label in group) for group in groups])


@autocast_low
def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along an axis of each, with `x1` conjugated. The other axes broadcast."""
    _dtype_of("vecdot", x1, x2)
    a, b = (x if axis == -1 and x.ndim else moveaxis(x, axis, -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot needs one length along axis {axis}, but the shapes are {x1.shape} and {x2.shape}")
    return _sum_of_products(conjugated(a), b)


def _sum_of_products(a: Tensor, b: Tensor) -> Tensor:
    working = working_dtype(dtype := promote(a.dtype, b.dtype))
    return cast(sum(cast(a, working) * cast(b, working), axis=-1, dtype=working), dtype)


@autocast_widest
def tensordot(x1: Tensor, x2: Tensor, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2) -> Tensor:
    """Sums over pairs of axes: these of `x1` and those of `x2`, or so many last ones and as many first."""
    _dtype_of("tensordot", x1, x2)
    if not isinstance(axes, Sequence):
        if not 0 <= (count := operator.index(axes)) <= min(x1.ndim, x2.ndim):
            raise ValueError(f"tensordot cannot sum over {count} axes of the shapes {x1.shape} and {x2.shape}")
        axes = range(-count, 0), range(count)
    left, right = (normalize_axis_tuple(each, x.ndim) for each, x in zip(axes, (x1, x2), strict=True))
    if [x1.shape[axis] for axis in left] != [x2.shape[axis] for axis in right]:
        raise ValueError(f"tensordot cannot pair the axes {left} of the shape {x1.shape} with {right} of {x2.shape}")
    a = _Term(x1, tuple(range(x1.ndim)))
    b = _Term(x2, tuple(left[right.index(axis)] if axis in right else ~axis for axis in range(x2.ndim)))
    return _contracted(a, b, {*a.labels} ^ {*b.labels}).tensor


@autocast_low
def einsum(subscripts: str, /, *operands: Tensor) -> Tensor:
    """A sum of products in NumPy's notation, such as "bij,bjk->bik". The pair with the smallest result goes first."""
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum takes its subscripts first, as a string, not {type(subscripts).__name__}")
    dtype = _dtype_of("einsum", *operands)
    inputs, output = _parsed(subscripts, tuple(x.ndim for x in operands))
    terms = [_diagonal(cast(x, dtype), labels) for x, labels in zip(operands, inputs, strict=True)]
    lengths = _lengths(terms)
    terms = [_without_broadcast_axes(term, lengths) for term in terms]

    def needed_beside(*places: int) -> set[Hashable]:
        return {*output}.union(*(term.labels for place, term in enumerate(terms) if place not in places))

    def size_of(pair: tuple[int, int]) -> int:
        held = {label for place in pair for label in terms[place].labels}
        return math.prod(lengths[label] for label in held & needed_beside(*pair))

    terms = [_summed(term, needed_beside(place)) for place, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = min(itertools.combinations(range(len(terms)), 2), key=size_of)
        terms[first] = _contracted(terms[first], terms[second], needed_beside(first, second))
        del terms[second]
    return terms[0].arranged(*([label] for label in output))


def _dtype_of(name: str, *operands: Tensor) -> kp.DType:
    require_tensors(name, *operands)
    if (dtype := common_dtype(x.dtype for x in operands)) is kp.bool:
        raise TypeError(f"{name} takes numbers, not bool; cast with astype")
    return dtype


@lru_cache(1024)
def _parsed(subscripts: str, ranks: tuple[int, ...]) -> tuple[list[Labels], Labels]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(ranks):
        raise ValueError(f"{subscripts!r} is for {len(texts)} operands, but einsum got {len(ranks)}")
    inputs = [_labels(text, rank) for text, rank in zip(texts, ranks, strict=True)]
    uses = Counter(itertools.chain(*inputs))
    unnamed = sorted(label for label in uses if isinstance(label, int))
    if not arrow:
        return inputs, (*unnamed, *sorted(label for label in uses if isinstance(label, str) and uses[label] == 1))
    output = _labels(right, len(right.replace("...", "")) + len(unnamed) * ("..." in right))
    if len({*output}) < len(output) or not uses.keys() >= {*output}:
        raise ValueError(f"each label of the output of {subscripts!r} must occur in an operand, and once in the output")
    return inputs, output


def _labels(text: str, rank: int) -> Labels:
    if (match := _TERM.fullmatch(text)) is None:
        raise ValueError(f"einsum's subscripts are letters and at most one ellipsis, unlike {text!r}")
    before, ellipsis, after = match.groups()
    unnamed = rank - len(before) - len(after)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise ValueError(f"the subscripts {text!r} do not fit a tensor with {rank} axes")
    return *before, *range(-unnamed, 0), *after


def _diagonal(x: Tensor, labels: Labels) -> _Term:
    """A view in which the axes that share a label are one."""
    distinct = tuple(dict.fromkeys(labels))
    if distinct == labels:
        return _Term(x, labels)
    lengths = dict(zip(labels, x.shape, strict=True))
    if tuple(lengths[label] for label in labels) != x.shape:
        raise ValueError(f"axes with one label must have one length, unlike those of a tensor of shape {x.shape}")
    return _Term(diagonal_view(x, tuple(map(distinct.index, labels)), tuple(lengths.values())), distinct)


@logged_view
def diagonal_view(x: Tensor, places: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
    """Each axis of `x` goes to its place among those of the result."""

    def move(layout: Layout) -> Layout:
        strides = [0] * len(shape)
        for place, stride in zip(places, layout.strides, strict=True):
            strides[place] += stride
        return Layout(shape, tuple(strides), layout.offset)

    return restrided(x, move)


def _lengths(terms: list[_Term]) -> dict[Hashable, int]:
    lengths: dict[Hashable, int] = {}
    for label, length in itertools.chain(*(term.lengths.items() for term in terms)):
        if lengths.get(label, 1) == 1:
            lengths[label] = length
        elif length not in (1, lengths[label]):
            name = label if isinstance(label, str) else "..."
            raise ValueError(f"einsum cannot broadcast the lengths {lengths[label]} and {length} of {name!r}")
    return lengths


def _without_broadcast_axes(term: _Term, lengths: dict[Hashable, int]) -> _Term:
    whole = {label: length for label, length in term.lengths.items() if length == lengths[label]}
    return _Term(reshape(term.tensor, tuple(whole.values())), tuple(whole))


def _summed(term: _Term, needed: set[Hashable]) -> _Term:
    if not (axes := tuple(axis for axis, label in enumerate(term.labels) if label not in needed)):
        return term
    kept = tuple(label for label in term.labels if label in needed)
    return _Term(sum(term.tensor, axis=axes, dtype=term.tensor.dtype), kept)


def _contracted(a: _Term, b: _Term, needed: set[Hashable]) -> _Term:
    """The product, summed over the shared labels that are not needed."""
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    summed = [label for label in a.labels if label in b.labels and label not in needed]
    labels, lengths, batches = (*batch, *rows, *columns), a.lengths | b.lengths, [[label] for label in batch]
    if not summed:
        out = operator.mul(*(term.arranged(*([label] for label in labels)) for term in (a, b)))
    elif rows or columns:
        out = matmul(a.arranged(*batches, rows, summed), b.arranged(*batches, summed, columns))
    else:
        out = _sum_of_products(a.arranged(*batches, summed), b.arranged(*batches, summed))
    return _Term(reshape(out, [lengths[label] for label in labels]), labels)
