"""Writes expressions of a given type and grade.

None is a compile-time constant, since a branch on a constant would take no part in a join.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from kernelpy.ir.types import DTYPES, DType, bool_, f32, i32
from kernelpy.testing.programs import grammar
from kernelpy.testing.programs.program import Grade, edge_case_numbers
from kernelpy.testing.programs.promotion import FLOATS, INTEGERS, pairs_promoting_to
from kernelpy.testing.programs.reducible import optional
from kernelpy.testing.programs.scopes import Plan, Scope, Table, Variable

_HOLE = re.compile(r"\{(\w+)\}")
_COMPARISONS = ("<", "<=", ">", ">=", "<", ">", "==", "!=")

# Programs call these to keep floats from sticking at NaN, and to hide the bits that devices may choose.
HELPERS = """\
def tame(x):
    return kp.where(abs(x) < 400, x, 1.5)

def squash(x):
    return x / (abs(x) + 1)

def not_nan(x):
    return kp.where(kp.isnan(x), 3, x)

def not_nan_or_zero(x):
    return kp.where(kp.isnan(x) | (x == 0), 3, x)

def fold(x):
    return kp.u32(x) + kp.u32(x >> 32) * 7

"""


def converts_exactly(source: DType, dtype: DType) -> bool:
    if source is dtype or not dtype.is_float:
        return True
    return source.bits < dtype.bits


@dataclass(frozen=True)
class Expressions:
    plan: Plan
    scope: Scope
    depth: int = 2

    def value(self, dtype: DType, grade: Grade | None = None) -> str:
        grade = grade if grade is not None and dtype.is_float else self.plan.deciding
        if self.depth <= 0 or self.plan.chance(0.15):
            text = self._leaf(dtype, grade)
        else:
            text = replace(self, depth=self.depth - 1)._compound(dtype, grade)
        return optional(text, f"kp.{dtype}({'n' if self.scope.is_uniform else 'me'})")

    def condition(self) -> str:
        """Something of which only the truth matters."""
        inner = replace(self, depth=self.depth - 1)
        if self.depth > 0 and self.plan.chance(0.3):
            text = inner._fill(self.plan.pick(*grammar.LOGIC), bool_, self.plan.deciding)
        else:
            text = inner._test()
        return optional(text, "(n > 0)")

    def below(self, limit: int | str) -> str:
        return f"{self._shallow().value(i32)} % {limit}"

    def small(self, dtype: DType) -> str:
        """A whole number so small that sums and products of two are exact in any type."""
        return f"kp.{dtype}({self.below(16)}{' - 4' * (dtype.kind != 'u')})"

    def indices(self, table: Table) -> str:
        return ", ".join([*table.fixed, *map(self._index, table.lengths)])

    def element(self, table: Table) -> str:
        indices = self.indices(table)
        if table.fixed and table.lengths and self.plan.chance(0.3):
            row = ", ".join(table.fixed)
            return f"{table.name}[{row}][{indices.removeprefix(row + ', ')}]"
        return f"{table.name}[{indices}]"

    def digest(self, text: str, dtype: DType) -> str:
        """A u32 that depends on the width of a value, and on all its bits."""
        if dtype is bool_:
            return f"kp.u32({text})"
        bits = f"kp.bitcast({self._settled(text) if dtype.is_float else text}, kp.{dtype.unsigned})"
        return f"fold({bits})" if dtype.bits == 64 else bits

    def operand_types(self, dtype: DType, grade: Grade) -> tuple[DType, DType]:
        """Two types that promote to `dtype`."""
        pairs = pairs_promoting_to(dtype)
        if grade is Grade.PORTABLE:
            pairs = tuple(pair for pair in pairs if all(converts_exactly(source, dtype) for source in pair))
        return self.plan.pick(*pairs)

    def literal(self, dtype: DType) -> str:
        if dtype is bool_:
            return self.plan.pick("True", "False")
        if self.plan.chance(0.15):
            text = re.sub("inf|nan", r"kp.\g<0>", repr(self.plan.pick(*edge_case_numbers(dtype))))
        elif dtype.is_float:
            text = self.plan.pick("1", "2", "3", "-1", "0.5", "0.1", "-0.75", "1.0", "3.7", "10.0")
        else:
            text = str(self.plan.pick(1, 2, 3, 4, 5, 7, 8, 16, 37, 100, *(-1, -3, -8) * (dtype.kind == "i")))
        return f"({text})" if text.startswith("-") else text

    def _shallow(self) -> Expressions:
        return replace(self, depth=min(self.depth - 1, 1))

    def _settled(self, text: str) -> str:
        """A float whose bits are the same on all the devices that must agree on the program."""
        return f"not_nan{'_or_zero' * (self.plan.deciding is Grade.PORTABLE)}({text})"

    def _leaf(self, dtype: DType, grade: Grade) -> str:
        scope, plan = self.scope, self.plan
        tables = (*scope.tables, *scope.owned)
        may_gather = self.depth >= 0 and plan.chance(0.15 if plan.is_elementwise else 0.7)
        in_sight: list[Variable | Table] = [*scope.variables, *(t for t in tables if may_gather or not t.lengths)]
        sources = [
            source
            for source in in_sight
            if source.is_uniform or not scope.is_uniform
            if source.grade <= (grade if dtype.is_float else plan.deciding)
        ]
        alike = [source for source in sources if source.dtype is dtype]
        kindred = [source for source in sources if source.dtype.is_float == dtype.is_float]
        source = plan.pick(*(alike if alike and plan.chance(0.7) else kindred or sources))
        if isinstance(source, Variable):
            text = source.name
        elif len(source.lengths) == 1 and not scope.is_uniform and plan.chance(0.25):
            text = self._guarded_load(source)
        else:
            text = self.element(source)
        return self._cast(text, source.dtype, dtype, grade)

    def _cast(self, text: str, source: DType, dtype: DType, grade: Grade) -> str:
        if source is dtype:
            return text
        if dtype is bool_:
            return f"({text} > 0.5)" if source.is_float else f"({text} & 2 == 0)"
        must_be_exact = grade is Grade.PORTABLE and not converts_exactly(source, dtype)
        if source.is_float and must_be_exact:
            return f"kp.{dtype}(kp.i8({text}))"
        if source.is_integer and dtype.is_float and (must_be_exact or self.plan.chance(0.7)):
            return f"(kp.{dtype}({text} % 61) * 0.25 - 5)"
        return f"kp.{dtype}({text})"

    def _compound(self, dtype: DType, grade: Grade) -> str:
        plan = self.plan
        if dtype is bool_ and plan.chance(0.6):
            return f"kp.bool(not {self.condition()})"
        if plan.chance(0.15):
            source = plan.pick(*DTYPES)
            return self._cast(self.value(source, grade), source, dtype, grade)
        choices = grammar.of(dtype, grade, plan.default_float)
        return self._fill(plan.pick(*plan.pick(*choices)), dtype, grade)

    def _fill(self, form: str, dtype: DType, grade: Grade) -> str:
        """Fills the holes that `grammar` describes."""
        plan = self.plan
        left, right = (dtype, dtype) if plan.chance(0.6) else self.operand_types(dtype, grade)
        has_literal = left is dtype and plan.chance(0.3)
        same_width = [other for other in DTYPES if other.bits == dtype.bits and other is not bool_]
        holes: dict[str, Callable[[], str]] = {
            "T": lambda: f"kp.{dtype}",
            "x": lambda: self.value(dtype, grade),
            "a": lambda: self._operand(left, dtype, grade),
            "b": lambda: self.literal(dtype) if has_literal else self._operand(right, dtype, grade),
            "literal": lambda: self.literal(dtype),
            "settled": lambda: self._settled(self.value(dtype)),
            "bits": lambda: self._bits(plan.pick(*same_width)),
            "small": lambda: self.small(dtype),
            "int": lambda: self.value(i32),
            "short": lambda: self.value(plan.pick(*(other for other in INTEGERS if other.bits < 32))),
            "float": lambda: self.value(plan.dtype(FLOATS)),
            "bool": lambda: self.value(bool_),
            "if": self.condition,
            "width": lambda: str(dtype.bits),
        }
        used: list[str] = []

        def fresh(hole: re.Match[str]) -> str:
            """Draws again if it drew a repeat, since `a - a` and `a < a` hide what `a` is."""
            text = holes[hole[1]]()
            used.append(holes[hole[1]]() if text in used else text)
            return used[-1]

        return f"({_HOLE.sub(fresh, form)})"

    def _operand(self, source: DType, dtype: DType, grade: Grade) -> str:
        text = self.value(source, grade)
        return f"({text} % 50)" if dtype.is_float and source.is_integer and self.plan.chance(0.8) else text

    def _bits(self, dtype: DType) -> str:
        return self._settled(self.value(dtype)) if dtype.is_float else self.value(dtype)

    def _test(self) -> str:
        plan = self.plan
        if not self.scope.is_uniform and plan.chance(0.25):
            other = plan.pick("n", "1", "4", "17", self._affine_index())
            return f"({self._affine_index()} {plan.pick(*_COMPARISONS)} {other})"
        dtype = plan.dtype() if plan.chance(0.6) else plan.pick(i32, f32)
        if plan.chance(0.4):
            tests = grammar.FLOAT_TESTS if dtype.is_float else grammar.INTEGER_TESTS if dtype.is_integer else ("{x}",)
            return self._fill(plan.pick(*tests), dtype, plan.deciding)
        operands = ("{x}", "{x}", "{x}") if plan.chance(0.1) else ("{a}", "{b}")
        chain = operands[0] + "".join(f" {plan.pick(*_COMPARISONS)} {operand}" for operand in operands[1:])
        return self._fill(chain, dtype, plan.deciding)

    def _affine_index(self) -> str:
        plan = self.plan
        positions = (*plan.position, *plan.position[-1:] * 2, "me", *["t"] * bool(plan.workgroup))
        text = plan.pick(*positions)
        for _ in range(plan.pick(0, 1, 1, 2, 3)):
            form = plan.pick(*grammar.AFFINE_INDICES)
            text = f"({form.format(i=text, j=plan.pick(*positions), c=plan.pick(1, 2, 3, 5, 16, 31))})"
        return text

    def _guarded_load(self, table: Table) -> str:
        """A load that is in range only because of the test before it."""
        index, (length,) = self._affine_index(), table.lengths
        element, otherwise = f"{table.name}[{', '.join([*table.fixed, index])}]", self._shallow().value(table.dtype)
        return self.plan.pick(
            f"({element} if {self.plan.pick('0', f'-{length}')} <= {index} < {length} else {otherwise})",
            f"({otherwise} if {index} < 0 or {index} >= {length} else {element})",
        )

    def _index(self, length: str) -> str:
        plan = self.plan
        is_gather = self.scope.is_uniform or plan.chance(0.4)
        start = self._shallow().value(i32) if is_gather else self._affine_index()
        return optional(plan.pick(*grammar.INDICES).format(i=start, length=length), "0")
