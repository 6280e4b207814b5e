"""Writes pieces in which threads update tables together, with a result that their order cannot change."""

from __future__ import annotations

from kernelpy.ir.types import DType, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
from kernelpy.testing.programs.arrays.fields import source
from kernelpy.testing.programs.arrays.plan import PIXELS, Plan
from kernelpy.testing.programs.arrays.rows import row_length
from kernelpy.testing.programs.arrays.values import Term, Values
from kernelpy.testing.programs.program import Fill
from kernelpy.testing.programs.reducible import lines, optional, suite

_SUMS = ("+=", "+=", "+=", "-=", "add", "add")
_SHAPES = ((1,), (2,), (7,), (16,), (256,), (256,), (1000,), (5000,), (4, 3), (16, 2), (3, 256), (16, 16), (70, 90))


def histogram(plan: Plan) -> str:
    t, trailing = plan.name("t"), plan.pick((), (), (3,), (row_length(plan, plan.steps // 3),))
    fields = [source(plan, plan.pick(plan.pick(*PIXELS), plan.dtype()), trailing) for _ in range(2)]
    terms = [Term(field.at(*[t] * len(trailing)), field.dtype) for field in fields]
    values = Values(plan, (*terms * 3, Term(plan.position(), None), *[Term(t, None)] * len(trailing)))
    body = [update for _ in range(plan.pick(1, 1, 2)) for update in table_updates(values)]
    return suite(f"for {t} in range({fields[0].trailing_length(plan)})", *body) if trailing else lines(*body)


def table_updates(values: Values) -> list[str]:
    plan = values.plan
    dtype, shape = plan.pick(i32, i32, i32, u32, i64, u64, f32, f32, f64, u8, i16, u16), plan.pick(*_SHAPES)
    table = plan.array("table", dtype, shape, Fill.SMALL if dtype.is_float else plan.pick(Fill.SMALL, Fill.VARIED))
    operators = (*_SUMS, "min", "max", *("or", "|=", "and", "xor") * dtype.is_integer)
    first, second = plan.pick(*operators), plan.pick(*operators)
    indices = [[_index(values, size) for size in shape] for _ in range(2)]
    if plan.chance(0.55):
        return [_update(values, table, indices[0], dtype, first)]
    if first != second and not (first in _SUMS and second in _SUMS):
        if shape[-1] == 1:
            second = first
        else:  # they do not commute, so each has its own elements
            for parity, index in enumerate(indices):
                index[-1] = (
                    f"{values.term().to(i32)} % {shape[-1] // 2} * 2 + {parity}" if shape[-1] > 3 else f"{parity}"
                )
    return [_update(values, table, index, dtype, each) for index, each in zip(indices, (first, second), strict=True)]


def _index(values: Values, size: int) -> str:
    plan, term = values.plan, values.term()
    if term.dtype in (u8, i8) and size >= 256 and plan.chance(0.8):
        return term.text
    return plan.pick(*[values.below(size)] * 5, f"{plan.position()} % {size}", str(plan.random.randrange(size)))


def _update(values: Values, table: str, indices: list[str], dtype: DType, operator: str) -> str:
    plan, index, value = values.plan, ", ".join(indices), values.value(dtype)
    if operator in _SUMS:
        exact = f"kp.{dtype}({values.term().to(i32)} % 64 - 20) * 0.25" if dtype.is_float else value
        value = plan.pick("1", exact, exact)
    elif operator in ("or", "|=", "and"):  # one bit at a time, or the element would soon be all ones or all zeros
        value = f"{'~' * (operator == 'and')}(kp.{dtype}(1) << kp.{dtype}({values.term().to(i32)} % {dtype.bits}))"
    text = f"{table}[{index}] {operator} {value}"
    if operator.isalpha():
        text = f"kp.atomic_{operator}({table}, {f'({index})' if len(indices) > 1 else index}, {value})"
    return optional(suite(f"if {values.condition()}", text) if plan.chance(0.3) else text)
