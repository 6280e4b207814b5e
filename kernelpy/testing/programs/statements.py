"""Writes the statements that do not nest: assignments, stores, joins and jumps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kernelpy.ir.types import DType, bool_
from kernelpy.testing.programs.expressions import Expressions, converts_exactly
from kernelpy.testing.programs.program import Fill, Grade
from kernelpy.testing.programs.promotion import INTEGERS, joined_with_integer_literal
from kernelpy.testing.programs.reducible import lines, optional, suite
from kernelpy.testing.programs.scopes import Plan, Scope, Table, Variable

Writer = Callable[[Plan, Scope], str]


def traced(plan: Plan, scope: Scope, text: str, dtype: DType) -> str:
    return f"trace = trace * 31 + {Expressions(plan, scope).digest(text, dtype)}"


def observation(plan: Plan, scope: Scope) -> str:
    dtype = plan.dtype()
    return traced(plan, scope, Expressions(plan, scope, 3).value(dtype), dtype)


def assignment(plan: Plan, scope: Scope) -> str:
    variable = plan.pick(*(v for v in scope.assignable if scope.is_converged or not v.is_uniform))
    value = Expressions(plan, replace(scope, is_uniform=variable.is_uniform), plan.pick(1, 2, 3))
    return update(plan, scope, variable.name, variable, value.value(variable.dtype, variable.grade))


def update(plan: Plan, scope: Scope, target: str, like: Variable | Table, value: str) -> str:
    """Mixes `value` into `target`, so that what was there before still shows."""
    if like.dtype is bool_:
        return f"{target} ^= {value}"
    if like.dtype.is_integer:
        return plan.pick(f"{target} += {value}", f"{target} ^= {value}", f"{target} = {target} * 5 - {value}")
    if like.grade > plan.deciding:
        return plan.pick(f"{target} = tame({target}) + {value}", f"{target} = tame({target}) * 0.5 - {value}")
    return lines(optional(traced(plan, scope, target, like.dtype)), f"{target} = {value}")


def swap(plan: Plan, scope: Scope) -> str:
    first = plan.pick(*(v for v in scope.assignable if not v.is_uniform))
    second = plan.pick(*(v for v in scope.assignable if replace(v, name=first.name) == first))
    digest = Expressions(plan, scope).digest(first.name, first.dtype) if first.grade is plan.deciding else "1"
    return f"{first.name}, {second.name}, trace = {second.name}, {first.name}, trace * 3 + {digest}"


def store(plan: Plan, scope: Scope) -> str:
    table, write = plan.pick(*scope.owned), Expressions(plan, scope)
    if plan.chance(0.3):  # converts
        source = plan.dtype() if table.dtype.is_float or table.dtype is bool_ else plan.dtype(INTEGERS)
        if table.grade > Grade.PORTABLE or converts_exactly(source, table.dtype):
            return f"{write.element(table)} = {write.value(source, table.grade if table.dtype.is_float else None)}"
    return update(plan, scope, write.element(table), table, write.value(table.dtype, table.grade))


def load_from_either(plan: Plan, scope: Scope) -> str:
    """Loads from one of two arrays, and then stores to one. A compiler may merge the loads, and forget the store."""
    name, write, dtype = plan.name("loaded"), Expressions(plan, scope, 1), plan.argument_type()
    stored = Table(plan.array("out", dtype, plan.grid, Fill.VARIED, plan.deciding), dtype, plan.deciding, plan.position)
    others = [table for table in (*scope.tables, *scope.owned) if table.dtype is dtype and table.grade <= plan.deciding]
    if not others or plan.chance(0.5):
        others = [Table(plan.array("x", dtype, (37,), Fill.VARIED), dtype, plan.deciding, (), ("37",))]
    first, second = plan.random.sample([write.element(stored), write.element(plan.pick(*others))], 2)
    condition = write.condition()
    ways = [
        f"{name} = {first} if {condition} else {second}",
        lines(suite(f"if {condition}", f"{name} = {first}"), suite("else", f"{name} = {second}")),
    ]
    overwrite = f"{write.element(stored)} = {write.value(dtype)}"
    return lines(plan.pick(*ways), optional(overwrite), traced(plan, scope, name, dtype))


def join(plan: Plan, scope: Scope) -> str:
    """A variable that takes the promotion of what its paths assign. `cpython` explains the annotations."""
    name, write, dtype = plan.name("joined"), Expressions(plan, scope, 1), plan.dtype()
    first, second = map(write.value, write.operand_types(dtype, plan.deciding))
    has_literal = plan.chance(0.4)
    if has_literal:
        first, second, dtype = plan.pick("0", "1", "100"), write.value(dtype), joined_with_integer_literal(dtype)
    target, condition = f"{name}: kp.{dtype}", write.condition()
    chooser = suite(f"def choose_{name}()", suite(f"if {condition}", f"return {first}"), f"return {second}")
    ways = [
        f"{target} = {first} if {condition} else {second}",
        lines(f"{target} = {first}", suite(f"if {condition}", f"{target} = {second}")),
        lines(chooser, f"{target} = choose_{name}()"),
    ]
    if not has_literal:
        ways.append(f"{target} = {first} {plan.pick('and', 'or')} {second}")
    elif not plan.is_elementwise and (dtype.is_integer or plan.deciding > Grade.PORTABLE):
        ways += [lines(f"{target} = {first}", suite(f"for _ in range({write.below(4)})", f"{name} += {second}"))] * 2
    return lines(plan.pick(*ways), traced(plan, scope, name, dtype))


def jump(plan: Plan, scope: Scope) -> str:
    condition = Expressions(plan, replace(scope, is_uniform=scope.is_converged)).condition()
    return suite(f"if {condition}", plan.pick(*scope.jumps)(scope))


def report(plan: Plan, scope: Scope) -> str:
    """An assertion that holds, or a print or a `raise` that no thread reaches."""
    write = Expressions(plan, scope, 1)
    if plan.chance(0.7):
        return f"assert {write.condition()} or n > 0"
    return suite("if n < 0", plan.pick(f"print('never', {write.value(plan.dtype())})", "raise ValueError('never')"))
