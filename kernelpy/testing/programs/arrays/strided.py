"""Writes whole programs as users of CUDA write them: neighbouring threads take neighbouring elements of a row.

They aim at what a compiler does for a GPU: coarsening threads through loops and barriers, and combining atomics.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from random import Random

from kernelpy.ir.types import DType, bf16, f16, f32, f64, i16, i32, i64, u8, u32
from kernelpy.testing.programs.arrays.generator import graded
from kernelpy.testing.programs.arrays.histograms import table_updates
from kernelpy.testing.programs.arrays.plan import Axis, Plan, Span
from kernelpy.testing.programs.arrays.reductions import reduction
from kernelpy.testing.programs.arrays.values import Term, Values
from kernelpy.testing.programs.program import Fill, Program
from kernelpy.testing.programs.reducible import ReducibleProgram, lines, optional, suite

_DTYPES = (f32, f32, f32, i32, i32, u32, bf16, f16, i16, u8, f64, i64)


@dataclass(frozen=True)
class _Launch:
    """Thread `x` of row `y` is the only one with those two numbers."""

    plan: Plan
    rows: int
    threads: int  # in a row
    has_workgroup: bool
    dtype: DType  # of most arrays

    def array(self, stem: str, *shape: int) -> tuple[str, DType]:
        dtype = self.dtype if self.plan.chance(0.75) else self.plan.pick(*_DTYPES)
        return self.plan.array(stem, dtype, shape), dtype


def generate(seed: int, number: int, length: int = 3) -> ReducibleProgram:
    """`length` caps the pieces."""
    random = Random(f"strided/{seed}/{number}")
    plan = Plan(random, random.choice(["padded"] * 7 + ["mixed"]))
    has_workgroup, rows = plan.chance(0.55), plan.pick(1, 2, 3)
    threads = plan.pick(64, 128, 128, 256) if has_workgroup else plan.pick(37, 64, 130, 256, 300, 1031 // rows)
    workgroup = (plan.pick(1, 1, rows if threads * rows <= 256 else 1), threads) if has_workgroup else None
    plan.preamble += ["y = kp.global_id(0)", f"x = kp.{plan.pick('global', 'local') if workgroup else 'global'}_id(1)"]
    plan.axes = Axis(Span("y", 0, rows - 1), str(rows), rows), Axis(Span("x", 0, threads - 1), str(threads), threads)
    launch = _Launch(plan, rows, threads, has_workgroup, plan.pick(*_DTYPES))
    pieces = random.choices([_strided_loop, _element, _columns], [5, 3, 2], k=min(plan.pick(1, 1, 2), length))
    body = [optional(graded(plan, partial(piece, launch))) for piece in pieces]
    source = suite("def generated(...)", *plan.preamble, *body) + "\n"
    return ReducibleProgram(Program(source, (rows, threads), workgroup, plan.chance(0.85), plan.arguments))


def _strided_loop(launch: _Launch) -> str:
    """One or two passes along a row, with the workgroup's verdict on the first between them."""
    plan, threads, j = launch.plan, launch.threads, launch.plan.name("j")
    size = threads * plan.pick(0, 1, 2, 2, 3) + plan.pick(0, 0, 0, 16, 21, threads - 1) or threads // 2
    step = plan.pick(str(threads), str(threads), "kp.grid_size(1)")
    header = f"for {j} in range(x, {plan.length(size)}, {step})"
    values = _reads(launch, j, size)
    carried = [reduction(values, j) for _ in range(plan.pick(0, 1, 1, 2))]
    body = [*(each.step for each in carried), *_effects(launch, values, j, size, at_least=not carried)]
    results = [result for each in carried for result in each.results]
    statements = [*(each.start for each in carried), _sometimes(plan, suite(header, *body)), *_own(launch, results)]
    if results and launch.has_workgroup:
        verdict, term = plan.name("verdict"), plan.pick(*results).to(i32)
        function = plan.pick("group_sum", "group_sum", "group_max", "group_min")
        again = values.also(*[Term(verdict, i32)] * 3)
        second = suite(header, *_effects(launch, again, j, size, at_least=True))
        statements.append(
            optional(lines(f"{verdict} = kp.{function}({term})", *["kp.barrier()"] * plan.chance(0.3), second))
        )
    return lines(*statements)


def _element(launch: _Launch) -> str:
    plan, size = launch.plan, launch.threads - launch.plan.pick(0, 0, 0, 3, 16)
    body = lines(*_effects(launch, _reads(launch, "x", size), "x", size, at_least=True))
    return suite(f"if x < {plan.length(size)}", body) if size < launch.threads else _sometimes(plan, body)


def _columns(launch: _Launch) -> str:
    """Each thread walks down its own column."""
    plan, k, depth = launch.plan, launch.plan.name("k"), launch.plan.pick(1, 3, 5)
    (matrix, dtype), (vector, other) = launch.array("src", depth, launch.threads), launch.array("vector", depth)
    order = plan.array("order", i32, (depth,), Fill.SMALL)
    row = plan.pick(k, k, f"{depth - 1} - {k}", f"{order}[{k}] % {depth}")
    values = Values(plan, (*[Term(f"{matrix}[{row}, x]", dtype)] * 3, Term(f"{vector}[{k}]", other), Term(k, None)))
    carried = reduction(values, k)
    body = [carried.step]
    if plan.chance(0.4):
        body += table_updates(Values(plan, (Term(k, None), values.terms[0])))
    if plan.chance(0.25):
        body.insert(0, optional(suite(f"if {vector}[{k}] > 2", plan.pick("break", "continue"))))
    loop = suite(f"for {k} in range({plan.length(depth, f'len({vector})')})", *body)
    return lines(carried.start, _sometimes(plan, loop), *_own(launch, list(carried.results)))


def _sometimes(plan: Plan, text: str) -> str:
    test = plan.pick(
        "y != 1", "x < 50", "x >= 8", "4 < x < 61", "x % 3 != 1", f"x < {plan.integer('n', 0, 32, 45).text}"
    )
    return suite(f"if {test}", text) if plan.chance(0.25) else text


def _own(launch: _Launch, results: list[Term]) -> list[str]:
    plan = launch.plan
    outputs = (plan.array("out", result.dtype or i32, (launch.rows, launch.threads)) for result in results)
    return [f"{out}[y, x] = {result.to(result.dtype or i32)}" for out, result in zip(outputs, results, strict=True)]


def _reads(launch: _Launch, j: str, size: int) -> Values:
    plan, rows = launch.plan, launch.rows
    terms = [Term(j, None)]
    for way in (
        "plain",
        *(plan.pick("plain", "vector", "shifted", "pair", "flat", "lookup", "either") for _ in range(2)),
    )[: plan.pick(1, 2, 2, 3)]:
        if way == "either":  # of two arrays, each of which is too short for the other's threads
            split = plan.pick(size // 2, 16, 1)
            (left, dtype), at = launch.array("src", rows, split), plan.length(split)
            right = plan.array("src", dtype, (rows, max(size - split, 1)))
            terms += [Term(f"({left}[y, {j}] if {j} < {at} else {right}[y, {j} - {at}])", dtype)] * 2
            continue
        if way == "vector":
            (name, dtype), indices = launch.array("vector", size), [j]
        elif way == "shifted":
            shift = plan.pick(plan.integer("shift", -16, -1, 0, 3, 16, 32).text, "1", "16")
            (name, dtype), indices = launch.array("src", rows, size + 32), [f"y, {j} + {shift}"]
        elif way == "pair":
            step = plan.pick(2, 2, 3, 4)
            name, dtype = launch.array("src", rows, step * size)
            indices = [f"y, {step} * {j} + {phase}" for phase in range(step) if not phase or plan.chance(0.8)]
        elif way == "flat":
            pitch = size + plan.pick(0, -size % 16)
            (name, dtype), indices = launch.array("src", rows * pitch), [f"y * {plan.length(pitch)} + {j}"]
        elif way == "lookup":
            which = plan.array("which", plan.pick(i32, i64), (rows,), Fill.SMALL)
            (name, dtype), indices = launch.array("src", 16, size), [f"{which}[y] - {plan.pick(0, 0, 7)}, {j}"]
        else:
            (name, dtype), indices = launch.array("src", rows, size), [f"y, {j}"]
        terms += [Term(f"{name}[{index}]", dtype) for index in indices] * 2
    return Values(plan, tuple(terms))


def _effects(launch: _Launch, values: Values, j: str, size: int, at_least: bool) -> list[str]:
    """Stores to the elements of `j`, and updates of tables."""
    plan, rows, statements = launch.plan, launch.rows, []
    for _ in range(plan.pick(1, 1, 2) if at_least else plan.pick(0, 0, 1)):
        way = plan.pick("plain", "plain", "plain", "halves", "pair", "shifted", "flat", "split", "table", "table")
        if way == "table":
            statements += table_updates(values)
            continue
        if way == "split":
            split = plan.pick(size // 2, 16, 1)
            (left, dtype), (right, other) = (launch.array("out", rows, max(n, 1)) for n in (split, size - split))
            at = plan.length(split)
            sides = values.store(f"{left}[y, {j}]", dtype), values.store(f"{right}[y, {j} - {at}]", other)
            statements.append(lines(suite(f"if {j} < {at}", sides[0]), suite("else", sides[1])))
            continue
        if way == "flat":
            pitch = size + plan.pick(0, -size % 16)
            name, dtype = launch.array("out", rows * pitch)
            statements.append(values.store(f"{name}[{plan.define('start', f'y * {plan.length(pitch)}')} + {j}]", dtype))
            continue
        if way == "halves":
            half = size + plan.pick(0, -size % 16)
            (name, dtype), indices = launch.array("out", rows, 2 * half), [j, f"{j} + {plan.length(half)}"]
        elif way == "pair":
            (name, dtype), indices = launch.array("out", rows, 2 * size), [f"2 * {j}", f"2 * {j} + 1"]
        elif way == "shifted":
            shift = plan.integer("shift", -16, -1, 0, 3, 16).text
            (name, dtype), indices = launch.array("out", rows, size + 16), [f"{j} + {shift}"]
        else:
            (name, dtype), indices = launch.array("out", rows, size), [j]
        statements += [values.store(f"{name}[y, {index}]", dtype) for index in indices]
    return statements
