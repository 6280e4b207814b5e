"""Writes a whole program. It is well typed and free of races, it ends, and it has one right answer."""

from __future__ import annotations

import math
from dataclasses import replace
from random import Random

import numpy as np

from kernelpy.ir.types import DTYPES, f32, f64, i32, u8, u32
from kernelpy.testing.programs import differentiable
from kernelpy.testing.programs.blocks import block
from kernelpy.testing.programs.cooperation import SUMS, commuting
from kernelpy.testing.programs.expressions import HELPERS, Expressions
from kernelpy.testing.programs.program import Data, Fill, Grade, Program
from kernelpy.testing.programs.promotion import FLOATS
from kernelpy.testing.programs.python_ints import LONG_LENGTHS, python_ints
from kernelpy.testing.programs.reducible import ReducibleProgram, lines, optional, suite
from kernelpy.testing.programs.scopes import Accumulator, Plan, Scope, Table, Variable
from kernelpy.testing.programs.statements import update

# Around the widths of vectors, packs and warps.
_GRIDS = [
    *((length,) for length in (1, 7, 16, 31, 33, 47, 64, 65, 70, 100, 129, 257)),
    *((1, 40), (3, 17), (5, 16), (2, 67), (19, 3), (33, 1), (9, 9), (2, 3, 11), (3, 1, 33), (4, 5, 4), (7, 3, 2)),
]
_LARGE_GRIDS = [(47_001,), (2, 46_400)]
_LARGE_EVERY = 100  # programs
_WORKGROUPS: dict[int, list[tuple[int, ...]]] = {
    1: [(1,), (5,), (8,), (20,), (32,), (33,), (48,), (64,), (96,), (128,)],
    2: [(1, 32), (2, 16), (4, 4), (3, 5), (8, 8), (6, 1)],
    3: [(1, 1, 16), (2, 2, 8), (2, 3, 3), (4, 1, 2)],
}


LONGEST = 18  # statements, apart from those that set up and store the results


def generate(seed: int, number: int, length: int = LONGEST, gradients: bool = False) -> ReducibleProgram:
    """The same on every machine, and with every version of hypothesis."""
    if gradients:
        return differentiable.generate(seed, number, length)
    random = Random(f"{seed}/{number}")
    if number % _LARGE_EVERY == _LARGE_EVERY - 1:
        return _large(random, length)
    grid = random.choice(_GRIDS)
    plan = _plan(random, grid, length)
    scope = _read_arguments(plan)
    scope, finish = _declare_outputs(plan, scope)
    body = _body(plan, scope, finish)
    source = HELPERS + suite("def generated(...)", *plan.preamble, body) + "\n"
    return ReducibleProgram(Program(source, grid, plan.workgroup, plan.chance(0.85), plan.arguments))


def _large(random: Random, length: int) -> ReducibleProgram:
    """So many threads that a product of two positions passes 32 bits. CPython has time only for its own integers."""
    plan = Plan(random, random.choice(_LARGE_GRIDS), None, False, Grade.PORTABLE, f32, [i32], length)
    _add_positions(plan)
    traces = plan.array("traces", u32, plan.grid, Fill.VARIED, plan.deciding)
    statements = [optional(python_ints(plan, Scope())) for _ in range(min(length, 2))]
    body = "trace = kp.u32(0)", *statements, f"{traces}[{', '.join(plan.position)}] = trace"
    source = HELPERS + suite("def generated(...)", *plan.preamble, *body) + "\n"
    return ReducibleProgram(Program(source, plan.grid, None, plan.chance(0.85), plan.arguments))


def _plan(random: Random, grid: tuple[int, ...], length: int) -> Plan:
    (style,) = random.choices(["elementwise", "independent", "cooperating"], [5, 7, 8])
    workgroup = random.choice(_WORKGROUPS[len(grid)]) if style == "cooperating" else None
    if workgroup:
        grid = tuple(length + -length % size for length, size in zip(grid, workgroup, strict=True))
    (deciding,) = random.choices([Grade.PORTABLE, Grade.IEEE, Grade.LIBRARY], [68, 30, 2])
    palette = [*random.sample(DTYPES, 3), random.choice(FLOATS), random.choice([i32, u32, f32])]
    default_float = f64 if f64 in palette and random.random() < 0.7 else f32
    size = random.randint(2, 5) if style == "elementwise" else random.randint(6, LONGEST)
    return Plan(random, grid, workgroup, style == "elementwise", deciding, default_float, palette, min(size, length))


def _flat(function: str, count: str, rank: int) -> str:
    text = f"kp.{function}(0)"
    for axis in range(1, rank):
        text = f"({text} * kp.{count}({axis}) + kp.{function}({axis}))"
    return text


def _add_positions(plan: Plan) -> None:
    """Adds them and the integer arguments. Most of a program wraps freely, so it casts each Python integer."""
    random = plan.random
    plan.arguments["n"] = np.int32(random.randint(1, 40))
    plan.arguments["large"] = plan.pick(1, -1) * random.randrange(2 ** plan.pick(8, 17, 24, 31))
    plan.arguments["long"] = Data(u8, (plan.pick(*LONG_LENGTHS),), (1,), False, 0, Fill.VARIED, 0, None)
    plan.preamble += [f"{name} = kp.i32(kp.global_id({axis}))" for axis, name in enumerate(plan.position)]
    plan.preamble.append(f"me = kp.i32({_flat('global_id', 'grid_size', len(plan.grid))})")


def _read_arguments(plan: Plan) -> Scope:
    """Adds the arguments that the program only reads, and the thread's positions."""
    rank, grade = len(plan.grid), plan.deciding
    _add_positions(plan)
    plan.arguments["scale"] = plan.default_float(plan.pick(0.1, -2.5, 7.3))
    variables = [Variable("n", i32, grade, True), Variable("scale", plan.default_float, grade, True)]
    variables += [Variable(name, i32, grade) for name in (plan.position[-1], "me")]
    if plan.workgroup:
        plan.preamble.append(f"t = kp.i32({_flat('local_id', 'group_size', rank)})")
        plan.preamble.append(f"group = kp.i32({_flat('group_id', 'num_groups', rank)})")
        variables += [Variable("t", i32, grade), Variable("group", i32, grade, True)]
    tables: list[Table] = []
    for _ in range(plan.pick(2, 3, 3)):
        dtype, fill = plan.argument_type(), plan.pick(Fill.VARIED, Fill.EDGE_CASES)
        if fill is Fill.EDGE_CASES and grade > Grade.PORTABLE:
            fill = Fill.SUBNORMAL
        has_grid_shape = not tables or plan.is_elementwise or plan.chance(0.5)
        shape = plan.grid if has_grid_shape else plan.pick((1,), (16,), (37,), (5, 7), (2, 3, 4))
        name = plan.array("x", dtype, shape, fill)
        lengths = (f"len({name})", *(f"{name}.shape[{axis}]" for axis in range(1, len(shape))))
        tables.append(Table(name, dtype, grade, (), lengths, is_uniform=True))
        if has_grid_shape:
            tables += [Table(name, dtype, grade, plan.position)] * 2
            tables.append(Table(name, dtype, grade, plan.position[:-1], lengths[-1:]))
    return Scope(variables=tuple(variables), tables=tuple(tables))


def _declare_outputs(plan: Plan, scope: Scope) -> tuple[Scope, list[str]]:
    """Adds the variables and the arrays that the program writes. The statements store its results, the trace last."""
    own = ", ".join(plan.position)
    plan.preamble.append("trace = kp.u32(me)")
    traces = plan.array("traces", u32, plan.grid, Fill.VARIED, plan.deciding)
    assignable, owned, stores = [], [], []
    for _ in range(plan.pick(1, 2) if plan.statements_left < 6 else plan.pick(3, 4)):
        dtype = plan.argument_type()
        grade = max(plan.deciding, plan.pick(*Grade, Grade.IEEE)) if dtype.is_float else plan.deciding
        variable = Variable(plan.define("v", Expressions(plan, scope, 1).value(dtype, grade)), dtype, grade)
        columns = () if plan.is_elementwise else plan.pick((), (3,))
        name = plan.array("out", dtype, plan.grid + columns, Fill.VARIED, grade)
        assignable.append(variable)
        owned.append(Table(name, dtype, grade, plan.position, tuple(map(str, columns))))
        stores.append(update(plan, scope, f"{name}[{own}{', 0' * len(columns)}]", variable, variable.name))
    uniform = Expressions(plan, replace(scope, is_uniform=True), 1)
    assignable.append(Variable(plan.define("u", uniform.value(i32)), i32, plan.deciding, is_uniform=True))
    summary = [f"trace = trace * 31 + kp.u32({assignable[-1].name})"]
    if not plan.is_elementwise and plan.chance(0.5):
        dtype, shape = plan.dtype(), plan.pick((1,), (4,), (2, 3))
        name = plan.define("local", f"kp.local({shape}, kp.{dtype})")
        owned += [Table(name, dtype, plan.deciding, (), tuple(map(str, shape)))] * 2
        row = f"{name}[me % {shape[0]}]" if len(shape) > 1 else name
        summary.append(suite(f"for element in {row}", f"trace = trace * 31 + {uniform.digest('element', dtype)}"))
    variables = (*scope.variables, *assignable * 2, Variable("trace", u32, plan.deciding))
    scope = replace(
        scope, variables=variables, assignable=tuple(assignable), owned=tuple(owned), accumulators=_accumulators(plan)
    )
    return scope, list(map(optional, [*summary, *stores, f"{traces}[{own}] = trace"]))


def _accumulators(plan: Plan) -> tuple[Accumulator, ...]:
    if plan.chance(0.85 if plan.is_elementwise else 0.5):
        return ()
    dtype, shape = plan.argument_type(), plan.pick((1,), (7,), (40,), (3, 5))
    may_round = dtype.is_float and plan.chance(0.5)
    atomic = commuting(plan, dtype, may_round=may_round)
    grade = Grade.BOUNDED if may_round and atomic in (*SUMS, "*=") else plan.deciding
    name = plan.array("tally", dtype, shape, Fill.SMALL if dtype.is_float else Fill.VARIED, grade)
    return (Accumulator(Table(name, dtype, grade, (), tuple(map(str, shape))), atomic),)


def _body(plan: Plan, scope: Scope, finish: list[str]) -> str:
    """Threads keep together for the first half, and may return one by one in the second."""

    def leave(_: Scope) -> str:
        return lines(finish[-1], suite(f"if me % {plan.pick(2, 3)} == {plan.pick(0, 1)}", "return"))

    length = math.ceil(plan.statements_left / 4)
    scope = replace(scope, depth=2 if plan.is_elementwise else 3)
    together = block(plan, replace(scope, is_converged=True), length + bool(plan.workgroup))
    plan.statements_left = max(plan.statements_left, 0 if plan.workgroup else length)
    apart = block(plan, replace(scope, jumps=(leave,) * plan.chance(0.5)), 1 if plan.workgroup else length)
    return lines(together, apart, *finish)
