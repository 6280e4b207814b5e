"""Writes arithmetic on Python's integers, which passes 32 bits freely and stays within 64.

In CPython these are plain ints, so the oracle is Python itself. Each expression comes with a bound on its bits.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelpy.ir.types import i8, i16, i32, u8, u16, u32
from kernelpy.testing.programs.expressions import Expressions
from kernelpy.testing.programs.reducible import lines, optional, suite
from kernelpy.testing.programs.scopes import Plan, Scope

LONG_LENGTHS = (46_349, 100_003, 300_007)  # of the array `long`; each squared is past 32 bits
_MOST_BITS = 56  # a loop can add a few of these up
_POSITION_BITS = 19
_MODULI = (7, 1000, 65_521, 1_000_000_007, 2**32, 4_294_967_291, 2**40 + 15)
_LITERALS = (1, 2, 3, 255, 4096, 48_271, 65_537, 1_103_515_245, 2_654_435_761, 10**12)


class Int(NamedTuple):
    text: str
    bits: int  # its magnitude is at most 2**bits


@dataclass(frozen=True)
class _Ints:
    plan: Plan
    scope: Scope
    variables: tuple[Int, ...] = ()

    def value(self, depth: int = 2) -> Int:
        plan = self.plan
        if depth == 0 or plan.chance(0.1):
            return self._leaf()
        (a, m), (b, n) = self.value(depth - 1), self._literal() if plan.chance(0.25) else self.value(depth - 1)
        longer, modulus, count = max(m, n), plan.pick(*_MODULI), plan.pick(1, 5, 17, 31, 33)
        forms = [
            *[Int(f"{a} * {b}", m + n)] * 6,
            *(Int(f"{a} {sign} {b}", longer + 1) for sign in "++--&|^"),
            *(Int(form.format(a, b), longer) for form in ("min({}, {})", "max({}, {})")),
            *(Int(form.format(a), m + 1) for form in ("-{}", "~{}", "abs({})")),
            *[Int(f"{a} // ({b} | 1)", m)] * 2,
            Int(f"{a} % ({b} | 1)", n + 1),
            Int(f"{a} // {modulus}", m),
            Int(f"{a} % {modulus}", modulus.bit_length()),
            Int(f"{a} << {count}", m + count),
            Int(f"{a} >> {count}", m),
            Int(f"{a} << {b} % 24", m + 23),
            Int(f"{a} >> {b} % 40", m),
            Int(f"{a} ** {plan.pick(2, 3)}", 3 * m),
            Int(f"({a} % 19 - 9) ** ({b} % 14)", 42),
            Int(f"{a} if {a} < {b} else {b} - {count}", max(longer, 6) + 1),
        ]
        text, bits = plan.pick(*(form for form in forms if form.bits <= _MOST_BITS))
        return Int(optional(f"({text})", "int(n)"), max(bits, 6))

    def _literal(self) -> Int:
        number = self.plan.pick(*_LITERALS)
        return Int(f"({number * self.plan.pick(1, 1, -1)})", number.bit_length())

    def _leaf(self) -> Int:
        plan = self.plan
        if self.scope.tables and plan.chance(0.25):
            dtype = plan.pick(i8, u8, i16, u16, i32, u32)
            return Int(f"int({Expressions(plan, self.scope, 0).value(dtype)})", dtype.bits)
        position = f"int(kp.global_id({plan.random.randrange(len(plan.grid))}))"
        small = [Int(text, _POSITION_BITS) for text in (position, position, "int(me)", "int(len(long))")]
        return plan.pick(*small, Int("int(n)", 6), Int("int(large)", 31), Int("int(large)", 31), *self.variables * 4)


def python_ints(plan: Plan, scope: Scope) -> str:
    name, write = plan.name("exact"), _Ints(plan, scope)
    way = plan.pick(_plain, _plain, _accumulation, _recurrence, _guarded, _resampling)
    return lines(way(write, name), f"trace = trace * 31 + fold({name})")


def _plain(write: _Ints, name: str) -> str:
    return f"{name} = {write.value(3).text}"


def _counting(write: _Ints, name: str) -> tuple[str, _Ints]:
    """The head of a short loop that may start anywhere, and a writer for its body."""
    first, step, counter = write.value(1), write.plan.pick(1, 1, 3, -2, 70_000), f"{name}_counter"
    items = f"range({name}_first, {name}_first + ({write.value(1).text} % 5) * {step}, {step})"
    inner = replace(write, variables=(Int(f"int({counter})", min(max(first.bits, 19) + 1, _MOST_BITS)),))
    return lines(f"{name}_first = {first.text} // 2", f"for {counter} in {items}"), inner


def _accumulation(write: _Ints, name: str) -> str:
    head, inner = _counting(write, name)
    step = f"{name} {write.plan.pick('+=', '-=')} {inner.value().text}"
    if write.plan.chance(0.4):
        step = suite(f"if {inner.value(1).text} % 3", step)
    return lines(f"{name} = {write.plan.pick('0', write.value(1).text)}", suite(head, step))


def _recurrence(write: _Ints, name: str) -> str:
    head, inner = _counting(write, name)
    step = f"{name} = ({name} * {write.plan.pick(31, 48_271)} + {inner.value(1).text}) % {write.plan.pick(*_MODULI)}"
    return lines(f"{name} = 1", suite(head, step))


def _guarded(write: _Ints, name: str) -> str:
    """A product that fits only because of the test before it."""
    limit = write.plan.pick("int(n)", "int(len(long))", "70000")
    test = write.plan.pick(f"0 <= {name} < {limit}", f"not ({name} < -{limit} or {name} > {limit})")
    start = f"{name} = {write.value().text} % 400_000 - 100_000"
    return lines(start, suite(f"if {test}", f"{name} *= {write.plan.pick(limit, 'int(large)')}"))


def _resampling(write: _Ints, name: str) -> str:
    index = write.plan.pick(f"{write.value().text} % int(len(long))", "int(me) * int(len(long)) // (int(me) + int(n))")
    return f"{name} = int(long[{index}])"
