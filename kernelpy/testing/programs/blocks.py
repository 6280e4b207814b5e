"""Writes blocks, and the statements that hold them: branches, loops, helpers, and phases between barriers."""

from __future__ import annotations

import math
from dataclasses import replace

from kernelpy.ir.types import i16, i32, i64, u32
from kernelpy.testing.programs import cooperation, statements, updates
from kernelpy.testing.programs.expressions import Expressions
from kernelpy.testing.programs.program import Fill
from kernelpy.testing.programs.python_ints import python_ints
from kernelpy.testing.programs.reducible import lines, optional, suite
from kernelpy.testing.programs.scopes import Accumulator, Plan, Scope, Table, Variable
from kernelpy.testing.programs.statements import Writer, traced, update

_MAX_ARRAYS = 14  # a WebGPU adapter binds few


def block(plan: Plan, scope: Scope, length: int | None = None) -> str:
    return lines(*(optional(_statement(plan, scope)) for _ in range(length or plan.pick(1, 2, 2, 3))))


def _statement(plan: Plan, scope: Scope) -> str:
    plan.statements_left -= 1
    weights: dict[Writer, float] = {
        statements.assignment: 5,
        statements.observation: 2,
        statements.store: 2,
        statements.load_from_either: 0.8 * _has_room(plan, 2),
        statements.join: 1,
        python_ints: 1.5 * (not plan.is_elementwise),
        statements.swap: 0.4,
        statements.report: 0.6,
        statements.jump: 3 * bool(scope.jumps),
        cooperation.contended_atomic: 1.5 * len(scope.accumulators),
        cooperation.global_atomics: 0.5 * _has_room(plan),
        updates.global_updates: 1.5 * _has_room(plan),
        cooperation.tickets: 0.15 * _has_room(plan),
    }
    cooperates = scope.is_converged and plan.workgroup is not None
    if cooperates:
        weights |= {cooperation.group_operation: 4, cooperation.tree_reduction: 1, cooperation.shared_atomics: 1.5}
        weights |= {updates.shared_updates: 1.5}
    if scope.depth > 0 and plan.statements_left > 0:
        weights |= {_branch: 5, _helper: 2, _unrolled_loop: 0.7}
        if not plan.is_elementwise:
            weights |= {_for_loop: 4, _while_loop: 2}
        if cooperates:
            weights |= {_exchange: 4, _shared_accumulator: 2}
    return plan.weighted(weights)(plan, scope)


def _has_room(plan: Plan, arrays: int = 1) -> bool:
    return len(plan.arguments) + arrays <= _MAX_ARRAYS


def _nested(plan: Plan, scope: Scope) -> tuple[Scope, Expressions]:
    """The scope inside a branch or loop, and a writer for what steers it."""
    converged = scope.is_converged and plan.chance(0.6 if plan.workgroup else 0.4)
    # Threads that part ways here may not jump past a barrier that comes later.
    jumps = () if scope.is_converged and not converged else scope.jumps
    control = Expressions(plan, replace(scope, is_uniform=converged or plan.chance(0.1)))
    return replace(scope, depth=scope.depth - 1, is_converged=converged, jumps=jumps), control


def _branch(plan: Plan, scope: Scope) -> str:
    inner, control = _nested(plan, scope)
    headers = [f"{keyword} {control.condition()}" for keyword in ["if", *["elif"] * plan.pick(0, 0, 0, 1, 2)]]
    arms: list[str] = []
    for header in headers + ["else"] * plan.chance(0.5):
        body = block(plan, inner)
        ending = [optional(plan.pick(*inner.jumps)(inner))] if inner.jumps and plan.chance(0.2) and not arms else []
        arms.append(suite(header, body, *ending))
    return lines(*arms)


def _loop_body(plan: Plan, inner: Scope, counter: Variable) -> str:
    jumps = (*inner.jumps, lambda _: "break", lambda _: "continue")
    scope = replace(inner, variables=(*inner.variables, counter, counter), jumps=jumps)
    return lines(optional(traced(plan, scope, counter.name, counter.dtype)), block(plan, scope))


def _for_loop(plan: Plan, scope: Scope) -> str:
    inner, control = _nested(plan, scope)
    name, dtype, setup = plan.name("index"), i32, []
    if plan.chance(0.4):  # from anywhere in the type; if the end wraps, the range is empty
        dtype = plan.pick(i32, i32, i64, u32)
        sign = "1" if dtype is u32 else plan.pick("1", "-1", f"(1 - {control.below(2)} * 2)")
        start, direction = f"{name}_start", f"{name}_sign"
        setup = [f"{start}, {direction} = {control.value(dtype)}, {sign}"]
        span, step = (f"{direction} * kp.{dtype}({size})" for size in (control.below(7), f"{control.below(3)} + 1"))
        items = f"range({start}, {start} + {span}, {step})"
    else:
        count = control.below(5)
        constant = plan.pick("range(3)", "range(7, 0, -3)", "range(1)")
        items = plan.pick(f"range({count})", f"range({count}, -2, -2)", f"reversed(range(1, {count}))", constant)
    counter = Variable(name, dtype, plan.deciding, inner.is_converged)
    return lines(
        *setup, suite(f"for {name} in {items}", f"{name} = kp.{dtype}({name})", _loop_body(plan, inner, counter))
    )


def _while_loop(plan: Plan, scope: Scope) -> str:
    inner, control = _nested(plan, scope)
    name, dtype = plan.name("fuel"), plan.pick(i32, i32, i16, u32)
    if plan.chance(0.4):  # the compiler must guess the type of a counter that starts as a literal
        body = _loop_body(plan, inner, Variable(f"kp.i32({name})", i32, plan.deciding, inner.is_converged))
        return lines(f"{name}: kp.i32 = 0", suite(f"while {name} < {control.below(5)}", f"{name} += 1", body))
    setup, decrement = f"{name} = kp.{dtype}({control.below(5)})", plan.pick(f"{name} -= 1", f"{name} >>= 1")
    body = _loop_body(plan, inner, Variable(name, dtype, plan.deciding, inner.is_converged))
    if plan.chance(0.3):
        return lines(setup, suite("while True", suite(f"if not {name}", "break"), decrement, body))
    also = f" and ({name} > 2 or {control.condition()})" * plan.chance(0.4)
    return lines(setup, suite(f"while {name} > 0{also}", decrement, body))


def _unrolled_loop(plan: Plan, scope: Scope) -> str:
    inner, _ = _nested(plan, scope)
    name, items = plan.name("item"), plan.pick("(1, 4)", "kp.unroll(range(2))")
    plan.statements_left -= 3
    counter = Variable(f"(n + {name})", i32, plan.deciding, inner.is_converged)
    return suite(f"for {name} in {items}", _loop_body(plan, replace(inner, depth=min(inner.depth, 1)), counter))


def _helper(plan: Plan, scope: Scope) -> str:
    """A function that takes numbers and an array, sees its caller's variables, and returns a tuple."""
    name, table = plan.name("helper"), plan.pick(*scope.owned)
    result = plan.pick(*(v for v in scope.assignable if not v.is_uniform))
    own, given = replace(result, name=plan.name("value")), replace(table, name=plan.name("array"))

    def leave(at: Scope) -> str:
        value = plan.pick(own.name, Expressions(plan, at, 1).value(own.dtype, own.grade))
        return f"return trace + {plan.pick(1, 2, 3)}, {value}"

    converged = scope.is_converged and plan.chance(0.4)
    inner = replace(scope, variables=(*scope.variables, own), assignable=(own,), owned=(*scope.owned, given))
    inner = replace(inner, jumps=(leave,), depth=scope.depth - 1, is_converged=converged)
    definition = suite(
        f"def {name}(trace, {own.name}, {given.name})", block(plan, inner, plan.pick(2, 3)), leave(inner)
    )
    write = Expressions(plan, scope, 1)
    call = f"{name}(trace, {write.value(own.dtype, own.grade)}, {table.name})"
    if not converged and plan.chance(0.3):
        return lines(definition, suite(f"if {write.condition()} or {call}[0] & 4", "trace += 9"))
    return lines(
        definition, f"trace, {name}_result = {call}", update(plan, scope, result.name, result, f"{name}_result")
    )


def _between_barriers(scope: Scope) -> Scope:
    """A jump from here would skip the barrier that ends the phase."""
    return replace(scope, depth=scope.depth - 1, jumps=())


def _exchange(plan: Plan, scope: Scope) -> str:
    """Each thread writes one element, in shared or global memory, and then all read any."""
    dtype, threads = plan.dtype(), plan.group_threads
    place = plan.pick("t", f"{threads - 1} - t", f"(t + n) % {threads}", "-1 - t")
    if plan.chance(0.25) and _has_room(plan):
        dtype, groups = plan.argument_type(), math.prod(plan.grid) // threads
        name = plan.array("mail", dtype, (groups, threads), Fill.VARIED, plan.deciding)
        table, place = Table(name, dtype, plan.deciding, ("group",), (str(threads),)), f"group, {place}"
    else:
        shape = plan.workgroup if plan.workgroup and plan.chance(0.5) else (threads,)
        table = Table(plan.shared(dtype, shape), dtype, plan.deciding, (), tuple(map(str, shape)), is_uniform=True)
        if len(shape) > 1:
            place = ", ".join(f"kp.local_id({axis})" for axis in range(len(shape)))
    inner = replace(_between_barriers(scope), tables=(*scope.tables, table, table))
    publish = f"{table.name}[{place}] = {Expressions(plan, scope).value(dtype)}"
    read = optional(traced(plan, inner, Expressions(plan, inner).element(table), dtype))
    return lines(publish, "kp.barrier()", read, block(plan, inner, 1), "kp.barrier()")


def _shared_accumulator(plan: Plan, scope: Scope) -> str:
    dtype, length = plan.dtype(), min(plan.pick(1, 3, 8), plan.group_threads)
    table = Table(plan.shared(dtype, length), dtype, plan.deciding, (), (str(length),))
    accumulator, write = (
        Accumulator(table, cooperation.commuting(plan, dtype, may_round=False)),
        Expressions(plan, scope, 1),
    )
    inner = replace(_between_barriers(scope), accumulators=(accumulator,))
    return lines(
        suite(f"if t < {length}", f"{table.name}[t] = {write.small(dtype) if dtype.is_float else write.value(dtype)}"),
        "kp.barrier()",
        optional(cooperation.contended_atomic(plan, inner)),
        block(plan, inner, 1),
        "kp.barrier()",
        traced(plan, scope, write.element(table), dtype),
        "kp.barrier()",
    )
