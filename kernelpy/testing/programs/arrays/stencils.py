"""Writes pieces in which a thread reads its channels or its neighbours, and stores a few elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from kernelpy.ir.types import DType, f32, i32
from kernelpy.testing.programs.arrays import pixels
from kernelpy.testing.programs.arrays.fields import BOUNDARIES, Field, constant, neighbour, output, plus, shift, source
from kernelpy.testing.programs.arrays.plan import CHANNELS, PIXELS, Plan, Span
from kernelpy.testing.programs.arrays.reductions import reduction
from kernelpy.testing.programs.arrays.values import Term, Values, index_type
from kernelpy.testing.programs.reducible import lines, optional, suite

_ZERO = constant(0)


def pointwise(plan: Plan) -> str:
    """Mixes the channels of a pixel, or the components of a point."""
    channels = _channels(plan, plan.steps)
    src = source(plan, plan.pick(plan.dtype(), plan.pick(*PIXELS)), channels)
    loads = [src.at(*channel) for channel in itertools.product(*map(range, channels))]
    loads = plan.random.sample(loads, plan.pick(len(loads), len(loads), len(loads) - 1, 1) or 1)
    other = source(plan, plan.pick(src.dtype, plan.dtype()))
    values = Values(plan, (*(Term(load, src.dtype) for load in loads), Term(other.at(), other.dtype)))
    if plan.chance(0.25):
        dtype, fill = index_type(plan)
        values = values.also(*[values.lookup(source(plan, dtype, (), fill).at(), dtype)] * 2)
    out = output(plan, values.dtype(), plan.pick(channels, channels, (), _channels(plan, plan.steps)))

    def write(channel: Sequence[str]) -> str:
        own = [src.at(*channel)] if out.trailing == channels else []
        inner = values.also(*(Term(load, src.dtype) for load in own * 3))
        if plan.chance(0.25):
            inner = inner.also(Term(out.at(*(plan.random.randrange(size) for size in out.trailing)), out.dtype))
        if src.dtype in PIXELS and plan.chance(0.7):
            total = pixels.weighted_sum(
                plan, [*own, *loads[:3], Term(other.at(), other.dtype).to(src.dtype)], src.dtype
            )
            return inner.store(out.at(*channel), out.dtype, total.to(out.dtype))
        return inner.store(out.at(*channel), out.dtype)

    return _for_channels(plan, out, write)


def stencil(plan: Plan) -> str:
    channels = _channels(plan, plan.steps // 6) if plan.chance(0.4) else ()
    src = source(plan, plan.pick(plan.dtype(), plan.pick(*PIXELS)), channels)
    out = output(plan, plan.pick(src.dtype, src.dtype, plan.dtype()), channels)
    boundary = plan.pick(*BOUNDARIES, "interior", "interior", "skip", "skip")
    way = plan.pick(_written_out, _written_out, _window, _window, _listed)

    def write(channel: Sequence[str]) -> str:
        taps = _Taps(plan, src, channel, boundary)
        before, result = way(taps)
        values = Values(plan, (Term(src.at(*channel), src.dtype),))
        body = lines(*before, values.store(out.at(*channel), out.dtype, result.to(out.dtype)))
        if boundary != "interior" or not taps.tests:
            return body
        inside, edge = " and ".join(taps.tests), values.store(out.at(*channel), out.dtype)
        guarded = suite(f"if {inside}", body)
        inverted = lines(suite(f"if not ({inside})", edge), suite("else", body))
        return plan.pick(guarded, lines(guarded, suite("else", edge)), inverted)

    return _for_channels(plan, out, write)


def _channels(plan: Plan, most: int) -> tuple[int, ...]:
    return plan.pick((), *(shape for shape in CHANNELS if math.prod(shape) <= most))


def _for_channels(plan: Plan, out: Field, write: Callable[[Sequence[str]], str]) -> str:
    """Visits all, some or one of the channels, in loops or one by one."""
    every = list(itertools.product(*map(range, out.trailing)))
    if plan.chance(0.4):
        count = plan.pick(len(every), len(every), len(every) - 1, 1) or 1
        chosen = plan.random.sample(every, count if count <= 4 else 2)
        return lines(*(optional(write(list(map(str, each)))) for each in plan.pick(chosen, sorted(chosen))))
    counters = [plan.name("c") for _ in out.trailing]
    text = write(counters)
    for axis, counter in reversed(list(enumerate(counters))):
        items = plan.pick(*["{}"] * 6, "1, {}", "{} - 1", "0, {}, 2", "{} - 1, -1, -1")
        text = suite(f"for {counter} in range({items.format(out.trailing_length(plan, axis))})", text)
    return text


class _Taps:
    """Writes loads near the thread's place, and gathers the tests without which they would be out of range."""

    def __init__(self, plan: Plan, src: Field, channel: Sequence[str], boundary: str) -> None:
        self.plan, self.src, self.channel, self.boundary = plan, src, channel, boundary
        self.tests: dict[str, None] = {}
        self.most = max(plan.steps // math.prod(src.trailing), 3)
        longest = max(range(len(src.axes)), key=lambda axis: src.axes[axis].size)
        # A test for the interior of a very short axis would pass no thread.
        least = 3 if boundary == "interior" else 1
        others = [k for k, axis in enumerate(src.axes) if k != longest and axis.size >= least and plan.chance(0.7)]
        self.moving = sorted([longest, *others[:1]])

    def load(self, offsets: dict[int, Span]) -> tuple[str, str]:
        """The load, and the condition on which it may be made, if it has its own."""
        plan, place, tests = self.plan, [], []
        for number, axis in enumerate(self.src.axes):
            offset, x, n = offsets.get(number, _ZERO), axis.position.text, axis.length
            if self.boundary in BOUNDARIES or offset == _ZERO:
                place.append(neighbour(plan, axis, offset, self.boundary, self.src.may_wrap))
                continue
            index = plus(x, offset)
            place.append(index)
            if self.boundary == "skip":
                tests.append(plan.pick(f"0 <= {index} < {n}", f"{index} >= 0 and {index} <= {n} - 1"))
            elif offset.text.startswith("shift"):
                self.tests[f"0 <= {index} < {n}"] = None
            else:
                self.tests |= dict.fromkeys([f"{x} > {-offset.low - 1}"] * (offset.low < 0))
                self.tests |= dict.fromkeys([f"{x} < {n} - {offset.high}"] * (offset.high > 0))
        return self.src.at(*self.channel, place=place), " and ".join(tests)


def _written_out(taps: _Taps) -> tuple[list[str], Term]:
    plan, dtype, loads = taps.plan, taps.src.dtype, []
    for _ in range(min(plan.pick(1, 2, 3, 3, 4, 5), taps.most)):
        offsets = {axis: constant(plan.pick(-1, -1, 0, 0, 1, 1, 2, -2)) for axis in taps.moving}
        if plan.chance(0.2):
            axis = plan.pick(*taps.moving)
            offsets[axis] = plan.pick(*[shift(plan, taps.src.axes[axis].size)] * 3, constant(plan.pick(-17, 8, 33)))
        load, test = taps.load(offsets)
        loads.append(f"({load} if {test} else kp.{dtype}(0))" if test else load)
    if dtype in PIXELS:
        return [], pixels.weighted_sum(plan, loads, dtype)
    wide = dtype if dtype.bits > 8 else i32
    terms = [Term(load, dtype).to(wide) for load in loads]
    rest = [optional(f" {plan.pick('+', '+', '-', '+ 3 *')} {term}", "") for term in terms[1:]]
    return [], Term(f"({terms[0]}{''.join(rest)})", wide)


def _window(taps: _Taps) -> tuple[list[str], Term]:
    """Nested loops over a box, whose radius may be an argument."""
    plan, offsets, headers, places, left = taps.plan, {}, [], [], taps.most
    for axis in reversed(taps.moving):
        counter, size = plan.name("d"), taps.src.axes[axis].size
        radii = [radius for radius in (0, 1, 1, 1, 2, 3, size + 1) if 2 * radius < left]
        radius = plan.integer("radius", -1, *radii * 2) if plan.chance(0.35) else constant(plan.pick(*radii))
        r, reach = radius.text, max(radius.high, 0)
        is_centred = plan.chance(0.7)
        headers.append(f"for {counter} in range({f'-{r}, {r} + 1' if is_centred else f'2 * {r} + 1'})")
        offsets[axis] = Span(counter if is_centred else f"{counter} - {r}", -reach, reach)
        places.append((f"{counter} + {r}" if is_centred else counter, 2 * reach + 1))
        left = max(left // (2 * reach + 1), 1)
    index = places[0][0] if len(places) == 1 else f"({places[1][0]}) * {places[0][1]} + {places[0][0]}"
    return _looped(taps, offsets, headers, index, math.prod(count for _, count in places))


def _listed(taps: _Taps) -> tuple[list[str], Term]:
    """One loop over offsets that are in tuples."""
    plan, counter, count, offsets = taps.plan, taps.plan.name("k"), min(taps.plan.pick(2, 4, 5, 9), taps.most), {}
    for axis in taps.moving:
        steps = tuple(plan.pick(-1, -1, 0, 1, 1, 2, -3) for _ in range(count))
        offsets[axis] = Span(f"{plan.define('offsets', steps)}[{counter}]", min(steps), max(steps))
    return _looped(taps, offsets, [f"for {counter} in range({count})"], counter, count)


def _looped(
    taps: _Taps, offsets: dict[int, Span], headers: list[str], index: str, count: int
) -> tuple[list[str], Term]:
    """`headers` are from the innermost loop outwards, and `index` numbers the iterations."""
    plan, (load, test) = taps.plan, taps.load(offsets)
    term = Term(load, taps.src.dtype)
    if plan.chance(0.55):
        start, step, result = _weighted(plan, term, index, count)
    else:
        terms = term, term, term, Term(taps.src.at(*taps.channel), term.dtype)
        start, step, (result, *_) = reduction(Values(plan, terms), index)
    if test:
        step = plan.pick(suite(f"if {test}", step), lines(suite(f"if not ({test})", "continue"), step))
    for header in headers:
        step = suite(header, step)
    return [start, step], result


def _weighted(plan: Plan, term: Term, index: str, count: int) -> tuple[str, str, Term]:
    total, weights = plan.name("acc"), pixels.weights(plan, count, 65535 if term.dtype in PIXELS[-2:] else 255)
    if term.dtype in PIXELS and count < 30:
        # Only the annotation tells CPython that the weight is not a literal, which would take the pixel's type.
        weight = f"{total}_weight: kp.i32 = {plan.define('weights', tuple(weights))}[{index}]"
        step = lines(weight, f"{total} += {total}_weight * {term.text}")
        return f"{total}: kp.i32 = {plan.pick(0, 0, 8, 128)}", step, pixels.scaled(plan, Term(total, i32))
    dtype: DType = term.dtype if term.dtype and term.dtype.bits >= 32 else f32
    if count < 30 and plan.chance(0.6):
        table = plan.define("weights", tuple(weight / 8 if dtype is f32 else abs(weight) for weight in weights))
    else:
        table = plan.array("weights", dtype, (count,))
    step = f"{total} += kp.{dtype}({table}[{index}]) * {term.to(dtype)}"
    return f"{total} = kp.{dtype}(0)", step, Term(total, dtype)
