"""`sum`, `math.prod`, `min`, `max`, `any` and `all` of what is not unrolled. Each inlines a plain loop."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from kernelpy.ir import ops
from kernelpy.ir.nodes import const
from kernelpy.ir.types import PythonType, bool_
from kernelpy.lang.scalars import Scalar, as_number, is_number
from kernelpy.lang.streams import is_unrolled
from kernelpy.lang.structs import like
from kernelpy.lang.tracer import current, intrinsic
from kernelpy.lang.vectors import Compound
from kernelpy.lang.views.computed import computed
from kernelpy.lang.views.shapes import is_array

Call = Callable[[Any, list[Any], dict[str, Any]], Any]

_ABSENT = object()


def takes(function: Any, args: list[Any], keywords: dict[str, Any]) -> bool:
    """Whether this call is one of `FOLDS` that needs a loop, or has options that only those have."""
    is_extremum = function is min or function is max
    if is_extremum and keywords:
        return True
    return bool(args) and not ((is_extremum and len(args) > 1) or isinstance(args[0], range) or is_unrolled(args[0]))


def needs_every_item(function: Any) -> bool:
    return any(function is fold for fold in (sum, math.prod, min, max))


def samples(call: Call, items: Any) -> list[Any]:
    """An item of each type that there may be. They are not in scope."""
    collector = _Collector()
    with current().trial():
        call(for_each, [items, collector.add], {})
    return collector.items


class _Collector:
    def __init__(self) -> None:
        self.items: list[Any] = []

    @intrinsic
    def add(self, item: Any) -> None:
        self.items.append(item)


def filled(model: Any, number: Callable[[Any], Any]) -> Any:
    """What has the types of `model`, with `number(dtype)` in each place. One of Python's numbers becomes a literal."""
    if isinstance(model, tuple):
        return like(model, [filled(part, number) for part in model])
    model = as_number(model)
    if not isinstance(model, Scalar):
        return type(model)(number(None))
    is_open = model.provisional or isinstance(model.value.dtype, PythonType)
    if is_open:
        return (float if model.dtype.is_float else int)(number(None))
    return Scalar(const(model.dtype, number(model.dtype)))


def _accumulate(combine: Any, identity: float, items: Any, start: Any) -> Any:
    """The start first takes the items' type, as it would at the first of them, so that the loop does not widen it."""
    call = current().call
    for sample in samples(call, items):
        if is_array(sample) and all(map(current().is_in_scope, sample.lengths)):
            blank = filled(Scalar(const(sample.dtype, 0)), lambda dtype: identity)
            start = call(combine, [start, computed(sample.lengths, lambda at, blank=blank: blank, ())], {})  # type: ignore[misc]
        elif is_number(sample) or isinstance(sample, Compound):
            start = call(combine, [start, filled(sample, lambda dtype: identity)], {})
    return call(_add if combine is operator.add else _multiply, [items, start], {})


def _extremum(op: ops.Op, *args: Any, key: Any = None, default: Any = _ABSENT) -> Any:
    call, items, is_min = current().call, args[0] if len(args) == 1 else args, op is ops.MIN
    found = samples(call, items)
    if not found:
        return call(_or_default, [is_min, False, 0, default], {})
    first = found[0]
    is_typed = isinstance(first, Scalar) and not (first.provisional or isinstance(first.value.dtype, PythonType))
    if key is None and is_number(first) and (is_typed or isinstance(filled(first, lambda dtype: 0), float)):
        worst = filled(first, partial(furthest, is_min))
        return call(_extreme, [items, is_min, worst, default], {})
    with current().trial():
        first_key = first if key is None else call(key, [first], {})
    blanks = [filled(each, lambda dtype: 0) for each in (first, first_key)]
    return call(_first_extreme, [items, is_min, key, *blanks, default], {})


def furthest(is_min: bool, dtype: Any) -> Any:
    """Where the search for the least or the greatest starts."""
    if dtype is None or dtype.has_infinity:
        return math.inf if is_min else -math.inf
    return is_min if dtype is bool_ else dtype.max if is_min else dtype.min


FOLDS: dict[Any, Callable[..., Any]] = {
    sum: lambda items, start=0: _accumulate(operator.add, -0.0, items, start),
    math.prod: lambda items, start=1: _accumulate(operator.mul, 1, items, start),
    min: partial(_extremum, ops.MIN),
    max: partial(_extremum, ops.MAX),
    any: lambda items: current().call(has, [items, True], {}),
    all: lambda items: current().call(_lacks, [items, False], {}),
}


# The rest is in the kernel language.


def ignore(item: Any) -> None:
    pass


def for_each(items: Any, function: Any) -> None:
    for item in items:
        function(item)


def _add(items: Any, total: Any) -> Any:
    for item in items:
        total = total + item
    return total


def _multiply(items: Any, total: Any) -> Any:
    for item in items:
        total = total * item
    return total


def has(items: Any, truth: bool) -> Any:
    found = False
    for item in items:
        if item if truth else not item:
            found = True
            break
    return found


def _lacks(items: Any, truth: bool) -> Any:
    return not has(items, truth)


def _extreme(items: Any, is_min: bool, best: Any, default: Any) -> Any:
    found = False
    for item in items:
        best, found = min(best, item) if is_min else max(best, item), True
    return _or_default(is_min, found, best, default)


def _first_extreme(items: Any, is_min: bool, key: Any, best: Any, best_key: Any, default: Any) -> Any:
    found = False
    for item in items:
        item_key = item if key is None else key(item)
        if not found or (item_key < best_key if is_min else item_key > best_key):
            best, best_key = item, item_key
        found = True
    return _or_default(is_min, found, best, default)


def _or_default(is_min: bool, found: Any, best: Any, default: Any) -> Any:
    if default is not _ABSENT:
        return best if found else default
    if not found:
        raise ValueError(f"{'min' if is_min else 'max'}() iterable argument is empty")
    return best
