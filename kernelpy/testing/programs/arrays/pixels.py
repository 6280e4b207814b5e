"""Writes weighted sums of narrow integers, whose ranges end just inside or just outside 8 and 16 bits."""

from __future__ import annotations

from collections.abc import Sequence

from kernelpy.ir.types import DType, i8, i16, i32, i64, u8, u16, u32
from kernelpy.testing.programs.arrays.plan import Plan, Span
from kernelpy.testing.programs.arrays.values import Term
from kernelpy.testing.programs.reducible import optional

_TOPS = (127, 128, 255, 256, 32767, 32768, 65535, 65536)
_BOTTOMS = (0, -1, -128, -129, -32768, -32769)


def weights(plan: Plan, count: int, greatest: int = 255) -> list[int]:
    """Small ones, or ones that take a sum of numbers up to `greatest` close to a limit."""
    total = plan.pick(*_TOPS) // greatest + plan.pick(0, 0, 1)
    if total < count or plan.chance(0.35):
        return [plan.pick(1, 1, 1, 2, 4, -1, -1, -2) for _ in range(count)]
    cuts = [0, *sorted(plan.random.sample(range(1, total), count - 1)), total]
    return [(cuts[k + 1] - cuts[k]) * plan.pick(*[1] * 5, -1) for k in range(count)]


def weighted_sum(plan: Plan, pixels: Sequence[str], dtype: DType) -> Term:
    wide = plan.pick(None, None, i32, i32, i32, i32, i16, u16, u32, i64, dtype)
    low, high, cut = dtype.min, dtype.max, ""
    if plan.chance(0.25):
        count = dtype.bits - plan.pick(4, 6, 7)
        low, high, cut = plan.pick((low >> count, high >> count, f" >> {count}"), (0, 15, " & 15"))
    total = Span("", 0, 0)
    for pixel, weight in zip(pixels, weights(plan, len(pixels), high), strict=True):
        term = Term(f"({pixel}{cut})" if cut else pixel, dtype)
        text = term.to(wide) if wide else f"int({term.text})"
        weight = _fitting(abs(weight), wide) * (-1 if weight < 0 and total.text else 1)
        text = f"{abs(weight)} * {text}" if abs(weight) > 1 else text
        text = optional(f" {'-' if weight < 0 else '+'} {text}", "") if total.text else text
        least, greatest = sorted((weight * low, weight * high))
        total = Span(total.text + text, total.low + least, total.high + greatest)
    return scaled(plan, Term(f"({total.text}{_bias(plan, total, wide)})", wide))


def _fitting(number: int, dtype: DType | None) -> int:
    return int(min(max(number, dtype.min), dtype.max)) if dtype else number


def _bias(plan: Plan, total: Span, dtype: DType | None) -> str:
    """Moves one end of the range to a limit that is near it."""
    biases = sorted([*(top - total.high for top in _TOPS), *(bottom - total.low for bottom in _BOTTOMS)], key=abs)
    bias = plan.pick(0, 0, 8, *biases[:5])
    return f" {'-' if bias < 0 else '+'} {_fitting(abs(bias), dtype)}" if bias else ""


def scaled(plan: Plan, total: Term) -> Term:
    """What a filter does to an integer sum: operations that need its high bits to be right."""
    text, dtype = total
    for _ in range(plan.pick(1, 1, 2, 3)):
        low, high = (_fitting(end, dtype) for end in plan.pick((0, 255), (0, 255), (-128, 127), (-32768, 32767)))
        limit, cast = _fitting(plan.pick(*_TOPS, *_BOTTOMS), dtype), f"kp.{dtype}" if dtype else "int"
        forms = [f"{{}} >> {plan.pick(1, 2, 4, 7, 8, 8, 15)}"] * 3 + [f"{{}} // {plan.pick(2, 3, 9, 16, 25, 127)}"] * 2
        forms += [f"min(max({{}}, {low}), {high})", f"max(min({{}}, {high}), {low})", f"min(abs({{}}), {high})"]
        forms += ["abs({})", f"{plan.pick('min', 'max')}({{}}, {limit})", f"{{}} % {plan.pick(3, 10, 64)}"]
        forms += [f"{cast}(kp.{plan.pick(i8, u8, i16, u16)}({{}}))", f"{{}} << {plan.pick(1, 2)} >> 3"]
        forms.append(f"{cast}({{}} {plan.pick('<', '>', '>=', '==')} {plan.pick(limit, limit // 2)})")
        text = f"({plan.pick(*forms).format(text)})"
    return Term(text, dtype)
