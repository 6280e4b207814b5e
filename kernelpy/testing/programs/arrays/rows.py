"""Writes pieces in which each thread walks a row."""

from __future__ import annotations

from kernelpy.ir.types import DType, bool_, i16, i32, i64, u8
from kernelpy.testing.programs.arrays.fields import BOUNDARIES, Field, constant, neighbour, output, shift, source
from kernelpy.testing.programs.arrays.plan import Axis, Plan, Span
from kernelpy.testing.programs.arrays.reductions import Reduction, reduction, stored
from kernelpy.testing.programs.arrays.values import Term, Values, index_type
from kernelpy.testing.programs.program import Fill
from kernelpy.testing.programs.reducible import lines, optional, suite

_LENGTHS = (3, 7, 16, 33, 33, 64, 64, 70, 70, 150, 150)
_LOOPS = (*["whole"] * 5, "backwards", "backwards", "stepped", "part", "part", "ragged", "loaded")


def row_length(plan: Plan, most: int) -> int:
    """Mostly one of the longest for which there is time."""
    lengths = [length for length in _LENGTHS if length <= max(most, 7)]
    return plan.pick(0, 1, 2, 7) if plan.chance(0.1) else plan.pick(*lengths, *lengths[-3:] * 4)


def loaded_count(plan: Plan) -> str:
    """A number from 0 to 15."""
    return source(plan, plan.pick(i32, i32, i64, i16, u8), (), Fill.SMALL).at()


def walk(plan: Plan) -> str:
    """Reductions, running values and recurrences along a row."""
    src = source(plan, plan.dtype(), (row_length(plan, plan.steps),))
    axis, head = _loop(plan, src)
    values, t = _along(plan, src, axis), axis.position.text
    carried = [reduction(values, t) for _ in range(plan.pick(0, 0, 1, 1, 1, 2))]
    body = [each.step for each in carried]
    for _ in range(plan.pick(0, 0, 1) if carried else plan.pick(1, 1, 2)):
        running = plan.pick(*carried).results[0] if carried else None
        # A running value is stored after its step or, as in an exclusive scan, before it.
        body.insert(plan.pick(0, len(body), len(body)), _row_store(values, axis, running))
    if plan.chance(0.25):
        jump = suite(f"if {values.rare_condition()}", plan.pick("break", "break", "continue", "continue", "return"))
        body.insert(plan.random.randint(0, len(body)), optional(jump))
    return _around(values, carried, suite(head[0], *head[1:], *body))


def recurrence(plan: Plan) -> str:
    """A pass along contiguous rows that stores as it goes, as a filter or a tridiagonal solver does."""
    layout, plan.layout = plan.layout, "C"
    src = source(plan, plan.dtype(), (size := row_length(plan, 2 * max(plan.steps, 17)),))
    axis, head = _loop(plan, src, ("whole", "backwards", "part"))
    values = _along(plan, src, axis)
    if size and src.may_wrap:
        lag = plan.integer("lag", 0, 1, size // 2, size).text
        values = values.also(Term(src.at(f"{axis.position.text} - {lag}"), src.dtype))
    body = [_row_store(values, axis, None) for _ in range(plan.pick(1, 2))]
    plan.layout = layout
    return suite(*head, *body)


def _around(values: Values, carried: list[Reduction], loop: str) -> str:
    results = [result for each in carried for result in each.results]
    return lines(*(each.start for each in carried), loop, *[stored(values, results)] * bool(results))


def _loop(plan: Plan, src: Field, ways: tuple[str, ...] = _LOOPS) -> tuple[Axis, list[str]]:
    """The counter, which stays within the row; and the loop's header, with what must come first in its body."""
    t, n, (size,) = plan.name("t"), src.trailing_length(plan), src.trailing
    low, high, guard = 0, size - 1, []
    way = plan.pick(*ways)
    items = f"range({n})"
    if way == "backwards":
        items = plan.pick(f"range({n} - 1, -1, -1)", f"reversed(range({n}))", f"range({n} - 2, -1, -1)")
        high -= " - 2" in items
    elif way == "stepped":
        items = plan.pick(f"range(0, {n}, 2)", f"range(1, {n}, 2)", f"range({n} - 1, -1, -2)", f"range(0, {n}, 3)")
    elif way == "part":
        first = plan.integer("first", 0, 1, 5, 17) if plan.chance(0.3) else constant(plan.pick(0, 1, 1, 1, 2))
        spare = plan.pick(0, 0, 1, 3)
        items, low, high = f"range({first.text}, {n}{f' - {spare}' * bool(spare)})", first.low, high - spare
    elif way == "ragged":
        x = plan.position()
        items = plan.pick(f"range(min({x}, {n}))", f"range({x} % 5, {n})", f"range({x}, {n})", f"range({n} - {x} % 3)")
    elif way == "loaded":
        count = loaded_count(plan) + plan.pick("", " * 2", " * 4", " * 11")
        items = plan.pick(f"range(min({count}, {n}))", f"range({count}, {n})")
        if plan.chance(0.35):  # the bound may pass the end of the row
            items, guard = f"range({count})", [suite(f"if {t} >= {n}", plan.pick("break", "continue"))]
    return Axis(Span(t, low, high), n, size), [f"for {t} in {items}", *guard]


def _along(plan: Plan, src: Field, axis: Axis) -> Values:
    """What a thread may read at one step along its row."""
    t, n, size = axis.position.text, axis.length, axis.size
    values = Values(plan, (Term(src.at(t), src.dtype),) * 2)
    for _ in range(plan.pick(0, 1, 1, 2)):
        way = plan.pick("row", "row", "vector", "lag", "near", "near", "mirrored", "gather", "counter", "own")
        dtype = plan.pick(src.dtype, src.dtype, plan.dtype())
        if way == "row":
            term = Term(source(plan, dtype, (size,)).at(t), dtype)
        elif way == "vector":
            term = Term(f"{plan.array('vector', dtype, (size,))}[{t}]", dtype)
        elif way == "lag":
            lag = plan.integer("lag", 0, 1, 5, 16, 40, size + 1).text if plan.chance(0.6) else plan.pick("1", "3", "17")
            term = Term(f"({src.at(f'{t} - {lag}')} if {t} >= {lag} else kp.{src.dtype}(0))", src.dtype)
        elif way == "near":
            offset = shift(plan, size) if plan.chance(0.25) else constant(plan.pick(-1, -1, 1, 1, 2))
            term = Term(src.at(neighbour(plan, axis, offset, plan.pick(*BOUNDARIES), src.may_wrap)), src.dtype)
        elif way == "mirrored":
            term = Term(src.at(plan.pick(f"{n} - 1 - {t}", *[f"-1 - {t}"] * src.may_wrap)), src.dtype)
        elif way == "gather":
            dtype, fill = index_type(plan)
            term = values.lookup(source(plan, dtype, (size,), fill).at(t), dtype)
        else:
            term = Term(t, None) if way == "counter" else Term(source(plan, dtype).at(), dtype)
        values = values.also(term)
    return values


def _row_store(values: Values, axis: Axis, running: Term | None) -> str:
    plan, (t, low, high) = values.plan, axis.position
    dtype = (running and running.dtype) or values.dtype()
    out = output(plan, dtype, (axis.size,))
    if running:
        return values.store(out.at(t), dtype, running.to(dtype))
    if plan.chance(0.35):
        return values.store(out.at(plan.pick(t, t, t, f"{axis.length} - 1 - {t}")), dtype)
    step = plan.pick(-1, -1, -1, 1, 1, -2)
    near = f"{t} {'-' if step < 0 else '+'} {abs(step)}"
    target, other = plan.pick((t, near), (t, near), (t, near), (near, t))
    text = f"{out.at(target)} = {_combined(values, out.at(other), dtype)}"
    least = -axis.size if out.may_wrap and plan.chance(0.3) else 0
    if low + step < least or high + step >= axis.size:
        text = suite(f"if {t} >= {-step}" if step < 0 else f"if {near} < {axis.length}", text)
    return optional(suite(f"if {values.condition()}", text) if plan.chance(0.15) else text)


def _combined(values: Values, earlier: str, dtype: DType) -> str:
    forms = ["{} + {}", "max({}, {})", f"{{}} * {0.5 if dtype.is_float else 3} - {{}}"]
    return ("{} ^ {}" if dtype is bool_ else values.plan.pick(*forms)).format(earlier, values.value(dtype))


def distances(plan: Plan) -> str:
    """Reads the row again for each row of another array, as k-means does."""
    count, other = plan.pick(1, 2, 3, 3, 5), plan.name("other")
    src = source(plan, plan.dtype(), (plan.pick(2, 3, 4, *[row_length(plan, plan.steps // count)] * 5),))
    centres = plan.array("centres", src.dtype, (count, *src.trailing))
    axis, head = _loop(plan, src)
    t, dtype = axis.position.text, src.dtype if src.dtype.bits >= 32 or src.dtype.is_float else i32
    mine, theirs, gap = Term(src.at(t), src.dtype), Term(f"{centres}[{other}, {t}]", src.dtype), plan.name("gap")
    values = Values(plan, (mine, theirs, Term(gap, dtype), Term(gap, dtype)))
    inner, name = reduction(values, t), plan.name("acc")
    if plan.chance(0.5):
        inner = Reduction(f"{name} = kp.{dtype}(0)", f"{name} += {gap} * {gap}", (Term(name, dtype),))
    loop = suite(head[0], *head[1:], f"{gap} = {mine.to(dtype)} - {theirs.to(dtype)}", inner.step)
    found, header = Values(plan, inner.results), f"for {other} in range({plan.length(count, f'len({centres})')})"
    if plan.chance(0.5):
        out = output(plan, inner.results[0].dtype or i32, (count,))
        return suite(header, inner.start, loop, found.store(out.at(other), out.dtype, inner.results[0].to(out.dtype)))
    outer = reduction(found, other)
    return _around(found, [outer], suite(header, inner.start, loop, outer.step))


def sparse(plan: Plan) -> str:
    """A loop whose bounds are loaded, as over a row of a CSR matrix."""
    (x, _, _), _, size = max(plan.axes, key=lambda axis: axis.size)
    t, is_ascending = plan.name("t"), plan.chance(0.7)
    starts = plan.array("starts", plan.pick(i32, i32, i64), (size + 1,), Fill.ASCENDING if is_ascending else Fill.SMALL)
    total = max(int(plan.arguments[starts].view(plan.arguments[starts].block()).max()), 9)
    first, stop = f"{starts}[{x}]", f"{starts}[{x} + 1]"
    items = plan.pick(*[f"{first}, {stop}"] * 4, f"{stop} - 1, {first} - 1, -1", f"{first}, {stop}, 2")
    if plan.chance(0.2):
        items = f"{first} - 9, {stop} - {plan.pick(0, 9)}"  # so some indices count from the end
    dtype, (index, fill) = plan.dtype(), index_type(plan)
    values = Values(plan, (Term(f"{plan.array('entries', dtype, (total,))}[{t}]", dtype),))
    values = values.also(values.lookup(f"{plan.array('columns', index, (total,), fill)}[{t}]", index))
    carried = [reduction(values, t) for _ in range(plan.pick(1, 1, 2))]
    return _around(values, carried, suite(f"for {t} in range({items})", *(each.step for each in carried)))


def search(plan: Plan) -> str:
    """A `while` loop that threads leave at different times, and whose counter is read afterwards."""
    src, t = source(plan, plan.dtype(), (row_length(plan, plan.steps),)), plan.name("t")
    n, step = src.trailing_length(plan), plan.pick(1, 1, 1, 2, -1)
    values = _along(plan, src, Axis(Span(t, 0, src.trailing[0] - 1), n, src.trailing[0]))
    first = f"{n} - 1" if step < 0 else plan.pick("0", "0", "0", "1", f"{plan.position()} % 3")
    test, advance = f"{t} >= 0" if step < 0 else f"{t} < {n}", f"{t} {'-' if step < 0 else '+'}= {abs(step)}"
    carried = [reduction(values, t) for _ in range(plan.pick(0, 1, 1))]
    body, stop = [each.step for each in carried], values.rare_condition()
    if plan.chance(0.3):
        body.append(_row_store(values, Axis(Span(t, 0, src.trailing[0] - 1), n, src.trailing[0]), None))
    way = plan.pick("test", "test", "break", "late break", "continue", "uneven", "never")
    if way == "test":
        test += f" and not {stop}"
    elif way == "late break":
        body, advance = [f"{t}_is_found = {stop}", *body], lines(advance, suite(f"if {t}_is_found", "break"))
    elif way != "never":
        jump = {"break": ["break"], "continue": [advance, "continue"], "uneven": [advance, advance, "continue"]}[way]
        body.insert(plan.pick(0, len(body)), optional(suite(f"if {stop}", *jump)))
    counter = Reduction(f"{t} = {first}", "", (Term(t, None),))
    return _around(values, [counter, *carried], suite(f"while {test}", *body, advance))
