"""Writes augmented assignments to elements: those that one thread owns, and those that many update in any order."""

from __future__ import annotations

import math

from kernelpy.ir.types import DTYPES, DType, bool_
from kernelpy.testing.programs.expressions import Expressions
from kernelpy.testing.programs.program import Fill, Grade
from kernelpy.testing.programs.promotion import promoted
from kernelpy.testing.programs.reducible import lines, optional
from kernelpy.testing.programs.scopes import Plan, Scope, Table
from kernelpy.testing.programs.statements import traced

_ON_INTEGERS = ("+=", "-=", "*=", "//=", "%=", "**=", "&=", "|=", "^=", "<<=", ">>=")
_ON_FLOATS = ("+=", "-=", "*=", "/=", "//=", "%=")


def commuting_operators(dtype: DType) -> tuple[str, ...]:
    """With the operands that `contended_update` gives them."""
    if dtype.is_float:
        return "+=", "+=", "*="
    return "+=", "*=", "&=", "|=", "^=", *("+=", "//=", "<<=", ">>=") * (dtype is not bool_)


def contended_update(plan: Plan, scope: Scope, table: Table, operator: str) -> str:
    write, dtype = Expressions(plan, scope), table.dtype
    element, is_rare = write.element(table), f"({write.below(64)} == 1)"
    if dtype is bool_:  # most threads change nothing, or the element would soon be stuck
        operand = {"^=": write.value(bool_), "&=": f"not {is_rare}", "*=": f"not {is_rare}"}.get(operator, is_rare)
    elif table.grade is Grade.BOUNDED:
        operand = f"tame({write.value(_operand_type(plan, dtype, among_floats=True), table.grade)})"
        operand = f"1 + squash({operand}) * 0.0625" if operator == "*=" else operand
    elif dtype.is_float:
        operand = f"1 - 2 * ({write.below(2)})" if operator == "*=" else write.small(dtype)
    else:
        value = write.value(_operand_type(plan, dtype))
        if scope.is_converged and plan.workgroup and plan.chance(0.3):  # threads meet between the load and the store
            value = f"kp.group_max({value})"
        bit = f"(kp.{dtype}({is_rare}) << kp.{dtype}({write.below(dtype.bits)}))"
        by_operator = {"+=": value, "^=": value, "*=": f"{value} | True", "|=": bit, "&=": f"~{bit}"}
        operand = by_operator.get(operator, f"kp.{dtype}({is_rare}){' * 2 + 1' * (operator == '//=')}")
    if operator == "+=" and dtype is not bool_:
        operator = plan.pick("+=", "-=")
    elif operator == "*=" and table.grade is Grade.BOUNDED:
        operator = plan.pick("*=", "/=")
    return f"{element} {operator} {operand}"


def global_updates(plan: Plan, scope: Scope) -> str:
    dtype = plan.argument_type()
    array = plan.array("own", dtype, plan.grid, Fill.SMALL, plan.deciding)
    return _private_updates(plan, scope, array, plan.position, dtype)


def shared_updates(plan: Plan, scope: Scope) -> str:
    dtype, threads = plan.dtype(), plan.group_threads
    index = plan.pick("t", f"{threads - 1} - t", f"(t + n) % {threads}")
    return _private_updates(plan, scope, plan.shared(dtype, threads), (index,), dtype)


def _private_updates(plan: Plan, scope: Scope, array: str, index: tuple[str, ...], dtype: DType) -> str:
    """Any operators, on an element that one thread owns. Often the compiler cannot know that."""
    write, unknown_zero = Expressions(plan, scope, 1), f" + me // {math.prod(plan.grid)}" * plan.chance(0.7)
    element = f"{array}[{', '.join(index)}{unknown_zero}]"
    if dtype.is_float and plan.deciding is Grade.PORTABLE:
        first = write.small(dtype)
        updates = [f"{plan.pick('+=', '-=', '*=')} {write.small(_operand_type(plan, dtype, among_floats=True))}"]
    else:
        first, updates = write.value(dtype), []
        for _ in range(plan.pick(1, 2, 3)):
            operator = plan.pick(*(_ON_FLOATS if dtype.is_float else _ON_INTEGERS))
            other = _operand_type(plan, dtype, among_floats=dtype.is_float)
            operand = f"kp.{other}({write.below(5)})" if operator in ("**=", "<<=", ">>=") else write.value(other)
            may_raise = operator in ("//=", "%=") and dtype is other is bool_  # two bools divide as Python's do
            updates.append(f"{operator} {operand}{' | True' * may_raise}")
    statements = (optional(f"{element} {update}") for update in updates)
    return lines(f"{element} = {first}", *statements, traced(plan, scope, element, dtype))


def _operand_type(plan: Plan, dtype: DType, *, among_floats: bool = False) -> DType:
    others = [other for other in DTYPES if other.is_float == among_floats and promoted(dtype, other)]
    return dtype if plan.chance(0.6) else plan.dtype(others)
