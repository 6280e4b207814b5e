"""Writes expressions, conditions and stores from the terms that a piece has at hand."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from kernelpy.ir.types import DType, bool_, i8, i16, i32, i64, u8
from kernelpy.testing.programs.arrays.plan import Plan
from kernelpy.testing.programs.program import Fill
from kernelpy.testing.programs.reducible import lines, optional, suite

_NUMBERS = ("{} + {}", "{} - {}", "{} * {}", "min({}, {})", "max({}, {})", "abs({} - {})", "{} if {if} else {}")
_INTEGERS = (*_NUMBERS, "{} * 3 + {}", "{} >> 2", "{} // 3", "{} % 7", "{} ^ {}", "{} & {}", "({} + {} + 1) >> 1")
_FLOATS = (*_NUMBERS, "{} * {}", "0.5 * {} + {}", "{} / (1 + abs({}))", "kp.sqrt(abs({}))", "kp.where({if}, {}, {})")
_BOOLS = ("{} & {}", "{} | {}", "{} ^ {}")


class Term(NamedTuple):
    text: str
    dtype: DType | None  # None for a Python integer, which CPython may hold in another type

    def to(self, dtype: DType) -> str:
        return self.text if self.dtype is dtype else f"kp.{dtype}({self.text})"


@dataclass(frozen=True)
class Values:
    plan: Plan
    terms: tuple[Term, ...]

    def also(self, *terms: Term) -> Values:
        return Values(self.plan, self.terms + terms)

    def term(self) -> Term:
        return self.plan.pick(*self.terms)

    def dtype(self) -> DType:
        """Mostly that of a term."""
        return (self.plan.chance(0.7) and self.term().dtype) or self.plan.dtype()

    def value(self, dtype: DType, depth: int = 1) -> str:
        plan = self.plan
        if dtype is bool_ and (not depth or plan.chance(0.6)):
            text = self._comparison()
        elif not depth or plan.chance(0.3):
            text = self.term().to(dtype)
        else:
            form = plan.pick(*(_BOOLS if dtype is bool_ else _FLOATS if dtype.is_float else _INTEGERS))
            operands = [self.value(dtype, depth - 1) for _ in range(form.count("{}"))]
            if operands[1:] == operands[:1] and "*" not in form:  # `a - a` would hide what `a` is
                operands[1] = self._other(dtype)
            text = f"({form.replace('{if}', self.condition()).format(*operands)})"
        return optional(text, f"kp.{dtype}(x)")

    def condition(self) -> str:
        plan = self.plan
        text = self._comparison() if plan.chance(0.8) else edge_test(plan)
        if plan.chance(0.15):
            text = f"({text} {plan.pick('and', 'or')} {self._comparison()})"
        return optional(text, "(x >= 0)")

    def rare_condition(self) -> str:
        """One that lets a loop run for a while before it leaves."""
        term = self.term()
        text = f"kp.i32({term.text} * 8)" if term.dtype and term.dtype.is_float else term.to(i32)
        return f"{text} % {self.plan.pick(5, 13, 41)} == 3"

    def _other(self, dtype: DType) -> str:
        plan = self.plan
        return edge_test(plan) if dtype is bool_ else f"kp.{dtype}({plan.pick(plan.position(), '3', '100')})"

    def _comparison(self) -> str:
        plan, term = self.plan, self.term()
        if term.dtype is None:
            return f"({term.text} {plan.pick('% 2 == 0', '% 3 != 1', '< 5', '>= 32', '!= 1')})"
        if term.dtype is bool_:
            return term.text
        limits = ("0", "0.5", "-1.0") if term.dtype.is_float else ("2", "7", "100")
        other = plan.pick(*limits, *(each.to(term.dtype) for each in [self.term()] * 2 if each != term))
        return f"({term.text} {plan.pick('<', '<=', '>', '>', '>=')} {other})"

    def below(self, size: int) -> str:
        """An index that depends on the data. It may count from the end."""
        number, last = self.term().to(i32), size - 1
        forms = [f"{number} % {size}"] * 2 + [f"min(max({number}, 0), {last})", f"{number} % {2 * size} - {size}"]
        return optional(self.plan.pick(*forms, *[f"{number} & {last}"] * 2 * (size & last == 0)), "0")

    def lookup(self, index: str, dtype: DType) -> Term:
        """A gather through a loaded index of 8 bits, or through one below 16."""
        plan, size = self.plan, {u8: 256, i8: self.plan.pick(128, 200)}.get(dtype, 16)
        if size == 16 and plan.chance(0.5):
            index += " - 16" if plan.chance(0.3) else " - 7"
        found = self.dtype()
        return Term(f"{plan.array('lookup', found, (size,))}[{index}]", found)

    def store(self, target: str, dtype: DType, value: str | None = None) -> str:
        """Writes an element that the thread owns."""
        plan, value = self.plan, value or self.value(dtype, self.plan.pick(1, 1, 2))
        plain, way = f"{target} = {value}", plan.pick(*["plain"] * 5, "if", "else", "twice", "update", "in place")
        if way == "if":
            plain = suite(f"if {self.condition()}", plain)
        elif way == "else":
            plain = lines(suite(f"if {self.condition()}", plain), suite("else", f"{target} = {self.value(dtype)}"))
        elif way == "twice":
            again = f"{target} = {self.also(Term(target, dtype)).value(dtype)}"
            plain = lines(plain, optional(plan.pick(again, *[suite(f"if {self.condition()}", again)] * 2)))
        elif way == "update":
            plain = f"{target} {'^=' if dtype is bool_ else plan.pick('+=', '+=', '-=', '*=')} {value}"
        elif way == "in place":
            plain = f"{target} = {target} | {value}" if dtype is bool_ else f"{target} = max({target}, {value})"
        return optional(plain)


def index_type(plan: Plan) -> tuple[DType, Fill]:
    """For an array of the indices that `Values.lookup` takes."""
    dtype = plan.pick(u8, i8, i16, i32, i32, i64)
    return dtype, Fill.VARIED if dtype.bits == 8 else Fill.SMALL


def edge_test(plan: Plan) -> str:
    """A test of the thread's position."""
    longest = max(plan.axes, key=lambda axis: axis.size)
    (x, _, _), n, size = plan.pick(longest, plan.pick(*plan.axes))
    other = plan.position()
    tests = [f"0 < {x} < {n} - 1", f"{x} == 0 or {x} == {n} - 1", f"{x} >= 2 and {x} + 2 < {n}", f"{x} != {n} // 2"]
    tests += [f"{x} % 2 == 0", f"{x} > {size // 3}", f"2 * {x} + 1 < {n}", f"{n} - {x} <= 17", f"{x} == {n} - 1"]
    tests.append(" and ".join(f"0 < {axis.position.text} < {axis.length} - 1" for axis in plan.axes if axis.size > 2))
    if other != x:
        tests += [f"{x} < {other}", f"{x} > {other}", f"{x} == 0 or {other} == 0", f"{x} + {other} < {n}"]
    return f"({plan.pick(*filter(None, tests))})"
