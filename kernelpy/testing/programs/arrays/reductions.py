"""Writes the variables that a loop carries: sums, extrema, counts and the like."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kernelpy.ir.types import DType, bool_, f32, f64, i32, i64, u32
from kernelpy.testing.programs.arrays.fields import output
from kernelpy.testing.programs.arrays.values import Term, Values
from kernelpy.testing.programs.reducible import lines, optional, suite


class Reduction(NamedTuple):
    start: str  # before the loop
    step: str
    results: tuple[Term, ...]


def reduction(values: Values, counter: str) -> Reduction:
    plan, name, dtype = values.plan, values.plan.name("acc"), values.dtype()
    way = plan.pick(_sum, _sum, _sum, _sum, _count, _extremum, _bitwise, _argmin, _last, _recurrence)
    start, step, results = way(values, name, i32 if dtype is bool_ and way is not _bitwise else dtype, counter)
    return Reduction(start, optional(step), results)


def stored(values: Values, results: Sequence[Term]) -> str:
    """Stores each result in an array of its own."""
    statements = []
    for result in results:
        dtype = result.dtype or i32
        after = Values(values.plan, (result, Term(values.plan.position(), None)))
        statements.append(after.store(output(values.plan, dtype).at(), dtype, result.to(dtype)))
    return lines(*statements)


def _sometimes(values: Values, step: str) -> str:
    return suite(f"if {values.condition()}", step) if values.plan.chance(0.25) else step


def _sum(values: Values, name: str, dtype: DType, counter: str) -> Reduction:
    plan, term = values.plan, values.term()
    if term.dtype and term.dtype.is_integer and term.dtype.bits < 32 and plan.chance(0.5):
        return Reduction(f"{name}: kp.i32 = 0", _sometimes(values, f"{name} += {term.text}"), (Term(name, None),))
    if plan.chance(0.4):
        dtype = plan.pick(f32, f32, f64) if dtype.is_float else plan.pick(i32, i32, u32, i64, f32)
    start = f"{name} = kp.{dtype}({plan.pick('0', '0', '1', plan.position(), *['-0.0'] * dtype.is_float)})"
    if dtype in (f32, f64) and plan.chance(0.4):
        start = f"{name}: kp.{dtype} = 0.0"
    forms = [*["{0} += {1}"] * 4, "{0} -= {1}", "{0} = {1} + {0}", "{0} = {0} + {1} - {2}", "{0} += {1} * {2}"]
    steps = [
        _sometimes(values, plan.pick(*forms).format(name, values.value(dtype), values.value(dtype, 0)))
        for _ in range(plan.pick(1, 1, 1, 2))
    ]
    return Reduction(start, lines(*steps), (Term(name, dtype),))


def _count(values: Values, name: str, dtype: DType, counter: str) -> Reduction:
    step = suite(f"if {values.condition()}", f"{name} += 1")
    run = lines(step, suite("else", f"{name} = 0"))
    step = values.plan.pick(step, step, run, f"{name} += {values.value(bool_, 0)}")
    return Reduction(f"{name}: kp.i32 = 0", step, (Term(name, None),))


def _far(dtype: DType, is_least: bool) -> str:
    """Where a search for the least or the greatest starts."""
    end = f"{'-' * (not is_least)}kp.inf" if dtype.has_infinity else dtype.max if is_least else dtype.min
    return f"kp.{dtype}({end})"


def _extremum(values: Values, name: str, dtype: DType, counter: str) -> Reduction:
    function, value = values.plan.pick("min", "max"), values.value(dtype)
    step = _sometimes(values, f"{name} = {function}({name}, {value})")
    if values.plan.chance(0.3):
        step = suite(f"if {value} {'<' if function == 'min' else '>'} {name}", f"{name} = {value}")
    return Reduction(f"{name} = {_far(dtype, function == 'min')}", step, (Term(name, dtype),))


def _bitwise(values: Values, name: str, dtype: DType, counter: str) -> Reduction:
    operator, dtype = values.plan.pick("&", "|", "^", "^"), bool_ if dtype.is_float else dtype
    start = f"{name} = {'~' * (operator == '&')}kp.{dtype}(0)"
    if dtype is bool_:
        start = f"{name} = {operator == '&'}"
    return Reduction(start, _sometimes(values, f"{name} {operator}= {values.value(dtype)}"), (Term(name, dtype),))


def _argmin(values: Values, name: str, dtype: DType, counter: str) -> Reduction:
    plan, test = values.plan, values.plan.pick("<", "<", "<=", ">", ">=")
    where, value = plan.name("where"), plan.name("value")
    start = lines(f"{name} = {_far(dtype, '<' in test)}", f"{where} = -1")
    better = suite(f"if {value} {test} {name}", f"{name} = {value}", f"{where} = {counter}")
    return Reduction(start, lines(f"{value} = {values.value(dtype)}", better), (Term(where, None), Term(name, dtype)))


def _last(values: Values, name: str, dtype: DType, counter: str) -> Reduction:
    step = f"{name} = {values.value(dtype)}"
    step = values.plan.pick(step, suite(f"if {values.condition()}", step))
    return Reduction(f"{name} = kp.{dtype}(5)", step, (Term(name, dtype),))


def _recurrence(values: Values, name: str, dtype: DType, counter: str) -> Reduction:
    """It looks like a sum, but its terms cannot change places."""
    forms = [f"{name} * {0.5 if dtype.is_float else 31} + {{}}", f"{{}} - {name}", f"max({name} + {{}}, 0)"]
    step = f"{name} = {values.plan.pick(*forms).format(values.value(dtype))}"
    return Reduction(f"{name} = kp.{dtype}(1)", step, (Term(name, dtype),))
