"""Writes pieces that keep their work in a `kp.local` array."""

from __future__ import annotations

from kernelpy.ir.types import DType, bool_, i16, i32, u8
from kernelpy.testing.programs.arrays.fields import BOUNDARIES, neighbour, output, source
from kernelpy.testing.programs.arrays.plan import Plan, Span
from kernelpy.testing.programs.arrays.reductions import stored
from kernelpy.testing.programs.arrays.rows import loaded_count, row_length
from kernelpy.testing.programs.arrays.values import Term, Values
from kernelpy.testing.programs.program import Fill
from kernelpy.testing.programs.reducible import lines, optional, suite


def _number_type(plan: Plan) -> DType:
    dtype = plan.dtype()
    return i32 if dtype is bool_ else dtype


def _size(plan: Plan, *sizes: int) -> int:
    return plan.pick(*(size for size in sizes if size <= max(plan.steps, sizes[0])))


def _inputs(plan: Plan, dtype: DType, count: int) -> tuple[str, str, Values]:
    """The header and the counter of a loop over a row or over a window, and what it reads."""
    t = plan.name("t")
    if plan.chance(0.6):
        src = source(plan, dtype, (count,))
        return f"for {t} in range({src.trailing_length(plan)})", t, Values(plan, (Term(src.at(t), dtype),))
    src, offset = source(plan, dtype), Span(f"{t} - {count // 2}", -(count // 2), count - 1 - count // 2)
    longest, boundary = max(src.axes, key=lambda axis: axis.size), plan.pick(*BOUNDARIES)
    place = [
        neighbour(plan, axis, offset, boundary, src.may_wrap) if axis is longest else axis.position.text
        for axis in src.axes
    ]
    return f"for {t} in range({count})", t, Values(plan, (Term(src.at(place=place), dtype),))


def _copied_out(plan: Plan, local: str, dtype: DType, size: int) -> str:
    k, one = plan.name("k"), Term(f"{local}[{plan.pick(size // 2, -1, f'{plan.position()} % {size}')}]", dtype)
    values = Values(plan, (one,))
    if plan.chance(0.3):
        return stored(values, [one])
    return suite(f"for {k} in range({size})", values.store(output(plan, dtype, (size,)).at(k), dtype, f"{local}[{k}]"))


def scratch(plan: Plan) -> str:
    """Sums, bins or a delay line, with constant, counted and loaded indices."""
    dtype, size, local = _number_type(plan), _size(plan, 2, 3, 4, 4, 8, 9, 16, 40), plan.name("local")
    header, t, values = _inputs(plan, plan.pick(dtype, plan.dtype()), row_length(plan, plan.steps // 4))
    body = []
    for _ in range(plan.pick(1, 2, 2)):
        k, way = plan.name("k"), plan.pick("constant", "counter", "data", *["each", "delay"] * (size < 9))
        index = {"counter": f"{t} % {size}", "data": values.below(size)}.get(way, plan.random.randrange(-1, size))
        if way == "each":
            update = values.also(Term(k, None)).store(f"{local}[{k}]", dtype)
            body.append(optional(suite(f"for {k} in range({size})", update)))
        elif way == "delay":
            move = suite(f"for {k} in range({size - 1}, 0, -1)", f"{local}[{k}] = {local}[{k} - 1]")
            body.append(optional(lines(move, f"{local}[0] = {values.value(dtype)}")))
        else:
            added = optional(f"{local}[{index}] += {values.value(dtype)}")
            body.append(plan.pick(added, values.store(f"{local}[{index}]", dtype)))
        values = values.also(Term(f"{local}[{index}]", dtype))
    start = f"{local} = kp.local({size}, kp.{dtype})"
    rest = suite(header, *body), _copied_out(plan, local, dtype, size)
    if plan.steps > 30 and plan.chance(0.2):  # each round starts from zeros again
        return suite(f"for {plan.name('round')} in range(2)", start, *rest)
    return lines(start, *rest)


def small_matrix(plan: Plan) -> str:
    dtype, (rows, columns) = _number_type(plan), plan.pick((2, 2), *[(2, 3), (3, 3)] * (plan.steps > 17))
    src, out = source(plan, dtype, (rows, columns)), output(plan, dtype, (columns, rows))
    local, i, j = plan.name("local"), plan.name("i"), plan.name("j")
    values = Values(plan, (Term(src.at(i, j), dtype),))
    loops = f"for {i} in range({rows})", f"for {j} in range({plan.pick(str(columns), f'{i}, {columns}')})"
    fill = suite(loops[0], suite(loops[1], f"{local}[{i}, {j}] = {values.value(dtype)}"))
    places = f"{i}, {j}", f"{i}, {j}", f"0, {j}", f"{i} - 1, -1", f"{values.below(rows)}, {j}"
    values = Values(plan, tuple(Term(f"{local}[{place}]", dtype) for place in plan.random.sample(places, 3)))
    use = suite(loops[0], suite(f"for {j} in range({columns})", values.store(out.at(j, i), dtype)))
    return lines(f"{local} = kp.local(({rows}, {columns}), kp.{dtype})", optional(fill), use)


def insertion_sort(plan: Plan) -> str:
    """Of a whole window, as for a median, or of the few least in a row."""
    dtype, local, j, value = _number_type(plan), plan.name("local"), plan.name("j"), plan.name("value")
    size = plan.pick(3, *(size for size in (4, 5, 9) if size * size <= 2 * plan.steps))
    count = plan.pick(size, size, row_length(plan, plan.steps // size))
    header, t, values = _inputs(plan, dtype, count)
    first = t if count <= size else f"min({t}, {size - 1})"
    test = f"{j} > 0 and {local}[{j} - 1] {plan.pick('>', '>', '<', '>=')} {value}"
    sink = suite(f"while {test}", f"{local}[{j}] = {local}[{j} - 1]", f"{j} -= 1")
    loop = suite(header, f"{value} = {values.value(dtype, 0)}", f"{j} = {first}", sink, f"{local}[{j}] = {value}")
    return lines(f"{local} = kp.local({size}, kp.{dtype})", loop, _copied_out(plan, local, dtype, size))


def stack(plan: Plan) -> str:
    dtype, size, local, top = _number_type(plan), _size(plan, 4, 8, 16), plan.name("local"), plan.name("top")
    header, _, values = _inputs(plan, dtype, row_length(plan, plan.steps // 3))
    pop = plan.pick(
        suite(f"while {top} > 0 and {local}[{top} - 1] < {values.term().text}", f"{top} -= 1"),
        suite(f"if {top} > 1 and {values.condition()}", f"{top} -= 1", f"{local}[{top} - 1] += {local}[{top}]"),
    )
    push = suite(f"if {top} < {size}", f"{local}[{top}] = {values.value(dtype)}", f"{top} += 1")
    start = f"{local} = kp.local({size}, kp.{dtype})", f"{top} = 0"
    results = stored(values, [Term(top, None)]), _copied_out(plan, local, dtype, size)
    return lines(*start, suite(header, optional(pop), optional(push)), *results)


def edit_distance(plan: Plan) -> str:
    """One row of a dynamic programme, for words whose lengths may be loaded."""
    size = plan.pick(2, *(size for size in (3, 4, 7, 9) if size * size <= plan.steps))
    a, b = (source(plan, u8, (size,), Fill.SMALL) for _ in range(2))
    row, i, j, m, n, diagonal, above = map(plan.name, ("local", "i", "j", "m", "n", "diagonal", "above"))
    dtype = plan.pick(i32, i32, i16, u8)
    lengths = [plan.pick(f"min({loaded_count(plan)}, {size})", word.trailing_length(plan)) for word in (a, b)]
    cost = f"kp.{dtype}({a.at(i)} % 4 != {b.at(f'{j} - 1')} % 4)"
    cell = f"{row}[{j}] = min({above} + 1, {row}[{j} - 1] + 1, {diagonal} + {cost})"
    inner = suite(f"for {j} in range(1, {n} + 1)", f"{above} = {row}[{j}]", cell, f"{diagonal} = {above}")
    result = Term(f"{row}[{n}]", dtype)
    return lines(
        f"{row} = kp.local({size + 1}, kp.{dtype})",
        f"{m} = {lengths[0]}",
        f"{n} = {lengths[1]}",
        optional(suite(f"for {j} in range({n} + 1)", f"{row}[{j}] = {j}")),
        suite(f"for {i} in range({m})", f"{diagonal} = {row}[0]", f"{row}[0] = {i} + 1", optional(inner)),
        stored(Values(plan, (result,)), [result]),
    )
