"""Writes atomics, group operations and reductions, each with a result that no order of threads can change."""

from __future__ import annotations

from kernelpy.ir.types import DType, bool_, i32, i64, u32
from kernelpy.testing.programs.expressions import Expressions
from kernelpy.testing.programs.program import Fill, Grade
from kernelpy.testing.programs.promotion import FLOATS, INTEGERS
from kernelpy.testing.programs.reducible import lines, optional, suite
from kernelpy.testing.programs.scopes import Accumulator, Plan, Scope
from kernelpy.testing.programs.statements import traced, update
from kernelpy.testing.programs.updates import commuting_operators, contended_update

ATOMIC_TYPES = (*INTEGERS, *FLOATS)
SUMS = ("add", "+=")


def commuting_atomics(dtype: DType) -> tuple[str, ...]:
    return ("add", "add", "min", "max", *("and", "or", "xor") * dtype.is_integer)


def commuting(plan: Plan, dtype: DType, *, may_round: bool) -> str:
    """An atomic function or an operator for an accumulator. A sum of many 16-bit floats is never exact."""
    options = commuting_operators(dtype) if dtype is bool_ or plan.chance(0.5) else commuting_atomics(dtype)
    return plan.pick(*(each for each in options if may_round or not (dtype.is_narrow_float and each in SUMS)))


def _accumulator_operand(plan: Plan, scope: Scope, accumulator: Accumulator) -> str:
    write, table = Expressions(plan, scope), accumulator.table
    if accumulator.atomic == "add" and table.dtype.is_float:
        return (
            f"tame({write.value(table.dtype, table.grade)})"
            if table.grade is Grade.BOUNDED
            else write.small(table.dtype)
        )
    if accumulator.atomic in ("and", "or"):  # one bit at a time, or the element would soon be all zeros or all ones
        return f"{'~' * (accumulator.atomic == 'and')}(kp.{table.dtype}(1) << kp.u8({write.below(table.dtype.bits)}))"
    return write.value(table.dtype)


def contended_atomic(plan: Plan, scope: Scope) -> str:
    accumulator = plan.pick(*scope.accumulators)
    if accumulator.atomic.endswith("="):
        return contended_update(plan, scope, accumulator.table, accumulator.atomic)
    place = f"{accumulator.table.name}, ({Expressions(plan, scope).indices(accumulator.table)})"
    return f"kp.atomic_{accumulator.atomic}({place}, {_accumulator_operand(plan, scope, accumulator)})"


def _uncontended_atomics(plan: Plan, scope: Scope, array: str, index: str, dtype: DType) -> str:
    """Any atomics, with their old values, on an element that one thread owns. A float in it stays small and whole."""
    write, statements = Expressions(plan, scope, 1), []
    for _ in range(plan.pick(1, 2, 3)):
        atomic = plan.pick(*commuting_atomics(dtype), "exchange", "cas")
        value = write.small(dtype) if dtype.is_float else write.value(dtype)
        expected = f"{array}[{index}] + kp.bool(not {write.condition()}), " if atomic == "cas" else ""
        statements.append(
            optional(traced(plan, scope, f"kp.atomic_{atomic}({array}, ({index}), {expected}{value})", dtype))
        )
    return lines(*statements, traced(plan, scope, f"{array}[{index}]", dtype))


def global_atomics(plan: Plan, scope: Scope) -> str:
    dtype = plan.argument_type(ATOMIC_TYPES)
    array = plan.array("own", dtype, plan.grid, Fill.SMALL if dtype.is_float else Fill.EDGE_CASES, plan.deciding)
    return _uncontended_atomics(plan, scope, array, ", ".join(plan.position), dtype)


def tickets(plan: Plan, scope: Scope) -> str:
    """Threads draw numbers in any order, but the set of numbers is fixed."""
    array = plan.array("tickets", plan.pick(i32, u32, i64), (2,), Fill.SMALL, plan.deciding)
    return f"kp.atomic_add({array}, 1, kp.atomic_add({array}, 0, 1) ** 2)"


def group_operation(plan: Plan, scope: Scope) -> str:
    name, write = plan.pick("sum", "scan", "min", "max"), Expressions(plan, scope)
    variable = plan.pick(*(v for v in scope.assignable if not (v.is_uniform and name == "scan")))
    if plan.chance(0.4):
        dtype = plan.dtype((bool_, *INTEGERS))
        result = i32 if dtype is bool_ and name in ("sum", "scan") else dtype
        return traced(plan, scope, f"kp.group_{name}({write.value(dtype)})", result)
    dtype, operand = variable.dtype, write.value(variable.dtype, variable.grade)
    if dtype is bool_ or (dtype.is_narrow_float and variable.grade is Grade.PORTABLE):
        name = plan.pick("min", "max")
    if dtype.is_float and name in ("sum", "scan"):
        operand = f"tame({operand})" if variable.grade is Grade.BOUNDED else write.small(dtype)
    return update(plan, scope, variable.name, variable, f"kp.group_{name}({operand})")


def tree_reduction(plan: Plan, scope: Scope) -> str:
    dtype, threads, step = plan.dtype(INTEGERS), plan.group_threads, plan.name("step")
    part = plan.shared(dtype, threads)
    combine = suite(f"if t < {step} and t + {step} < {threads}", f"{part}[t] += {part}[t + {step}]")
    return lines(
        f"{part}[t] = {Expressions(plan, scope).value(dtype)}",
        f"{step} = {1 << (threads - 1).bit_length() >> 1}",
        suite(f"while {step} > 0", "kp.barrier()", combine, f"{step} //= 2"),
        "kp.barrier()",
        traced(plan, scope, f"{part}[0]", dtype),
        "kp.barrier()",
    )


def shared_atomics(plan: Plan, scope: Scope) -> str:
    dtype = plan.dtype(ATOMIC_TYPES)
    array = plan.shared(dtype, plan.group_threads)
    start = f"{array}[t] = {Expressions(plan, scope).small(dtype)}"
    return lines(start, _uncontended_atomics(plan, scope, array, "t", dtype))
