"""Writes a whole array program. It is free of races, fails no check, and has one right answer."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random

from kernelpy.ir.types import u8
from kernelpy.testing.programs.arrays import histograms, local_arrays, rows, stencils
from kernelpy.testing.programs.arrays.plan import Axis, Plan, Span
from kernelpy.testing.programs.arrays.values import edge_test
from kernelpy.testing.programs.program import Data, Grade, Program
from kernelpy.testing.programs.reducible import ReducibleProgram, lines, optional, suite

_Piece = Callable[[Plan], str]

# How often each is drawn, and the most threads for which it has time.
_PIECES: dict[_Piece, tuple[float, int]] = {
    stencils.pointwise: (5, 700),
    stencils.stencil: (10, 600),
    rows.walk: (10, 160),
    rows.recurrence: (4, 140),
    rows.distances: (2.5, 140),
    rows.sparse: (2, 300),
    rows.search: (2.5, 200),
    local_arrays.scratch: (1.5, 200),
    local_arrays.small_matrix: (0.6, 300),
    local_arrays.insertion_sort: (1.2, 200),
    local_arrays.stack: (0.7, 200),
    local_arrays.edit_distance: (0.8, 140),
    histograms.histogram: (4, 700),
}
_ITERATIONS = 11_000  # of all the threads together, which CPython runs one by one
_LONG = (40, 47, 64, 65, 67, 70, 73, 96, 128, 131, 137, 150, 193, 200)
_FLOAT = re.compile(r"kp\.b?f\d")


def generate(seed: int, number: int, length: int = 3) -> ReducibleProgram:
    """`length` caps the pieces. Half have only one, since each may keep a compiler from transforming the others."""
    random = Random(f"arrays/{seed}/{number}")
    plan = Plan(random, random.choice(["C"] * 5 + ["Fortran"] + ["mixed"] * 3))
    count = min(plan.pick(1, 1, 1, 2, 2, 3), length)
    pieces = random.choices(list(_PIECES), [weight for weight, _ in _PIECES.values()], k=count)
    grid = _grid(plan, min(_PIECES[piece][1] for piece in pieces))
    plan.steps = 2 * _ITERATIONS // (math.prod(grid) * (count + 1))
    is_flat = len(grid) > 1 and plan.chance(0.25)
    outside = _add_axes(plan, grid, is_flat)
    body = [optional(_guarded(plan, graded(plan, partial(piece, plan)))) for piece in pieces]
    if outside and plan.chance(0.4):
        body = [suite(f"if {' and '.join(f'{x} < {n}' for x, n in outside)}", *body)]
    elif outside:
        body.insert(0, suite(f"if {' or '.join(f'{x} >= {n}' for x, n in outside)}", "return"))
    launched = (max(1, math.prod(grid) - plan.pick(0, 0, 1)),) if is_flat else grid
    source = suite("def generated(...)", *plan.preamble, *body) + "\n"
    return ReducibleProgram(Program(source, launched, None, plan.chance(0.85), plan.arguments))


def _grid(plan: Plan, most: int) -> tuple[int, ...]:
    """One axis is long, except in a few grids, where only a loop can fill a vector."""
    rank = plan.pick(1, 1, 2, 2, 2, 3) if most > 200 else plan.pick(1, 1, 1, 2, 2, 3)
    while True:
        grid = [plan.pick(1, 2, 3, 3, 4, 5) for _ in range(rank)]
        if plan.chance(0.97):
            grid[plan.pick(-1, plan.random.randrange(rank), plan.random.randrange(rank))] = plan.pick(*_LONG)
        if math.prod(grid) <= most:
            return tuple(grid)


def _add_axes(plan: Plan, grid: tuple[int, ...], is_flat: bool) -> list[tuple[str, str]]:
    """Returns each position that may pass the end of the arrays, with their length."""
    fit = plan.pick(*["exact"] * 5, "inside", "inside", "beyond", "beyond")
    firsts = [plan.pick(0, 1, 1, 2) if fit == "inside" else 0 for _ in grid]
    spares = {"exact": (0,), "inside": (0, 1, 1, 2, 3), "beyond": (0, -1, -3, -17)}[fit]
    sizes = [
        first + threads + plan.pick(*(spare for spare in spares if threads + 2 * spare > 0))
        for first, threads in zip(firsts, grid, strict=True)
    ]
    positions = _unravelled(plan, grid) if is_flat else [f"kp.global_id({axis})" for axis in range(len(grid))]
    shaped, axes, outside = plan.array("frame", u8, tuple(sizes)), [], []
    for axis, (x, first, threads, size) in enumerate(zip("zyx"[-len(grid) :], firsts, grid, sizes, strict=True)):
        plan.preamble.append(f"{x} = {positions[axis]}{f' + {first}' * bool(first)}")
        length = plan.length(
            size, f"{shaped}.shape[{axis}]", *[f"kp.grid_size({axis})"] * (size == threads and not is_flat)
        )
        axes.append(Axis(Span(x, first, min(first + threads, size) - 1), length, size))
        outside += [(x, length)] * (first + threads > size or (fit == "beyond" and plan.chance(0.5)))
    plan.axes = tuple(axes)
    return outside


def _unravelled(plan: Plan, grid: tuple[int, ...]) -> list[str]:
    """The positions in a grid of two or three axes, from that in a flat one."""
    *inner, w = (plan.length(size, f"{plan.array('frame', u8, (size,))}.shape[0]") for size in grid[1:])
    i = plan.define("i", "kp.global_id()")
    column = plan.pick(f"{i} % {w}", f"{i} % {w}", f"({i} - {i} // {w} * {w})")
    if not inner:
        return [f"{i} // {w}", column]
    plane = f"({inner[0]} * {w})"
    return [
        plan.pick(f"{i} // {plane}", f"{i} // {w} // {inner[0]}"),
        plan.pick(f"{i} // {w} % {inner[0]}", f"{i} % {plane} // {w}"),
        plan.pick(column, f"{i} % {plane} % {w}"),
    ]


def graded(plan: Plan, piece: Callable[[], str]) -> str:
    """Writes a piece. If it has a float anywhere, that may decide any of its outputs."""
    known = set(plan.arguments)
    text = piece()
    named = set(re.findall(r"\w+", text)) - known
    arrays = {name: data for name, data in plan.arguments.items() if name in named and isinstance(data, Data)}
    if _FLOAT.search(text) or any(data.dtype.is_float for data in arrays.values()):
        plan.arguments |= {
            name: replace(data, grade=Grade.IEEE) for name, data in arrays.items() if data.grade is not None
        }
    return text


def _guarded(plan: Plan, text: str) -> str:
    if plan.chance(0.8):
        return text
    test = edge_test(plan)
    return plan.pick(suite(f"if {test}", text), lines(optional(suite(f"if {test}", "return")), text))
