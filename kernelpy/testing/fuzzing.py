"""`fuzz`: parity checks on drawn arguments."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import hypothesis
import numpy as np
from hypothesis import strategies as st

from kernelpy.runtime.grids import as_lengths
from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.parameters import Const
from kernelpy.testing import specs, strategies
from kernelpy.testing.findings import EndlessLoop, Finding
from kernelpy.testing.launch_case import Launch
from kernelpy.testing.parity import Comparison, Devices, bind
from kernelpy.testing.reference_function import Reference
from kernelpy.testing.specs import LAYOUTS, Dimensions, Input, Output, Scalar, Shape
from kernelpy.testing.strategies import EVERY_EDGE_CASE, EXTREME, KEY_SIZES, WELL_BEHAVED, Draw

_MAX_VOLUME = 1 << 16  # of all the dimensions together, which stands for the work of a launch
_SPARE_ITERATIONS = 10_000
_MAX_CLEARINGS = 48
_TRIES_PER_GOAL = 12
_ROOM_FOR_EDGE_CASES = 65  # elements, which is more than any dtype has edge cases


def fuzz(
    kernel: Kernel,
    *,
    grid: Shape,
    args: Mapping[str, Any] | Sequence[Any],
    reference: Reference | None = None,
    devices: Devices = None,
    max_examples: int = 50,
    sizes: Mapping[str, Any] | None = None,
    workgroup: Any = None,
    seed: int | None = 0,
    gradients: bool = False,
) -> dict[str, int]:
    """Runs `check_parity` on drawn sizes, layouts and values, and shrinks a failure.

    `sizes` gives a dimension a number or a Hypothesis strategy. With `seed=None`, each call draws afresh.
    """
    __tracebackhide__ = True
    if max_examples < 1:
        raise ValueError(f"max_examples must be at least 1, not {max_examples}")
    described = bind(kernel, specs.as_text(grid), args, workgroup)
    search = _Search(described, Comparison(devices, reference, gradients), sizes or {}, seed)
    search.run(max_examples, _Goal({}))
    for goal in search.goals():
        if search.failure is None and not search.has_tried(goal):
            search.run(_TRIES_PER_GOAL, goal)
    if search.failure is not None:
        search.clear_what_does_not_matter()
        raise search.comparison.error(*search.failure)
    return search.comparison.coverage.totals(kernel.__name__)


class _Goal(NamedTuple):
    """A size, a layout or a kind of values that the fuzzer must try. Every example of one run has it."""

    sizes: Dimensions
    layout: str | None = None
    has_edge_cases: bool = False


class _Search:
    def __init__(self, described: Launch, comparison: Comparison, sizes: Mapping[str, Any], seed: int | None) -> None:
        self.described = described
        self.comparison = comparison
        self.sizes = {
            name: st.sampled_from(size) if isinstance(size, Sequence) else size for name, size in sizes.items()
        }
        self.seed = seed
        self.constants = {p.name for p in described.parameters if p.annotation is Const}
        shapes = [self.shape_of(*argument) for argument in described.arguments.items()]
        texts = [shape for shape in shapes if isinstance(shape, str)]
        if isinstance(described.grid, str) and not any(map(specs.names_in, texts)):  # otherwise a new name is a typo
            texts.append(described.grid)
        texts += [name for name in specs.names_in(described.grid) if name in sizes]
        self.dimensions = list(dict.fromkeys(name for text in texts for name in specs.names_in(text)))
        if unknown := sizes.keys() - self.dimensions:
            raise ValueError(f"sizes= names {min(unknown)}, but the dimensions are: {', '.join(self.dimensions)}")
        self.seen: defaultdict[str, set[int]] = defaultdict(set)
        self.free_layouts = [
            name for name, spec in described.arguments.items() if isinstance(spec, Input | Output) and not spec.layout
        ]
        self.untried = {layout: set(self.free_layouts) for layout in LAYOUTS}  # the arrays that have not had it
        self.has_tried_edge_cases = False
        self.failure: tuple[Launch, Finding] | None = None  # the latest, which Hypothesis makes the smallest

    def shape_of(self, name: str, spec: Any) -> Shape:
        """A string that is no constant stands for a size."""
        if isinstance(spec, Input | Output):
            return spec.shape
        return spec if isinstance(spec, str) and name not in self.constants else ()

    def goals(self) -> list[_Goal]:
        """The cases that are too important to be left to chance."""
        free = [name for name in self.dimensions if name not in self.sizes]
        return [
            *(_Goal({name: size}) for name in free for size in KEY_SIZES),
            *(_Goal({}, layout) for layout in LAYOUTS),
            _Goal(dict.fromkeys(free[:2], _ROOM_FOR_EDGE_CASES), has_edge_cases=True),
        ]

    def run(self, examples: int, goal: _Goal) -> None:
        @hypothesis.settings(
            max_examples=examples,
            database=None,
            deadline=None,
            derandomize=False,
            phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(st.data())
        def check(data: st.DataObject) -> None:
            dimensions = self.draw_dimensions(data.draw, goal.sizes)
            layouts = self.draw_layouts(data.draw, goal.layout)
            launch = self.draw_launch(data.draw, dimensions, layouts, has_edge_cases=goal.has_edge_cases)
            if self.failure or not self.has_tried(goal):
                self.check(launch, dimensions)
                self.note(launch, dimensions, layouts, goal)

        # A device that fails only now and then has still failed. If every size is passed over, nothing is compared.
        with suppress(_Failed, _Abandoned, hypothesis.errors.Flaky, hypothesis.errors.Unsatisfiable):
            (check if self.seed is None else hypothesis.seed(self.seed)(check))()

    def has_tried(self, goal: _Goal) -> bool:
        if goal.has_edge_cases:
            return self.has_tried_edge_cases
        if goal.layout is not None:
            return not self.untried[goal.layout]
        return bool(goal.sizes) and all(size in self.seen[name] for name, size in goal.sizes.items())

    def check(self, launch: Launch, dimensions: Dimensions) -> None:
        volume = math.prod(max(1, size) for size in dimensions.values())
        try:
            self.comparison.check(launch, _SPARE_ITERATIONS + volume, may_be_undefined=0 in dimensions.values())
        except Finding as finding:
            self.failure = launch, finding
        else:
            return
        raise _Abandoned if isinstance(self.failure[1], EndlessLoop) else _Failed

    def clear_what_does_not_matter(self) -> None:
        """Hypothesis cannot shrink seeded elements, so this zeroes them by bisection while the failure stays alike."""
        assert self.failure is not None
        launch, finding = self.failure
        free = [
            name for name, spec in self.described.arguments.items() if isinstance(spec, Input) and spec.elements is None
        ]
        pending = [(name, 0, launch.arguments[name].size) for name in free if not isinstance(finding, EndlessLoop)]
        for name, start, stop in itertools.islice(pending, _MAX_CLEARINGS):  # it grows on the way
            flat = launch.arguments[name].flat
            kept, flat[start:stop] = flat[start:stop], 0
            if any(kept.tobytes()) and not self.fails_alike(launch, finding):
                flat[start:stop], middle = kept, (start + stop) // 2
                pending += [(name, start, middle), (name, middle, stop)] * (stop - start > 1)

    def fails_alike(self, launch: Launch, finding: Finding) -> bool:
        try:
            self.comparison.check(launch, _SPARE_ITERATIONS + _MAX_VOLUME)
        except Finding as found:
            if str(found).split()[:4] == str(finding).split()[:4]:
                self.failure = launch, found
                return True
        return False

    def note(self, launch: Launch, dimensions: Dimensions, layouts: Mapping[str, str], goal: _Goal) -> None:
        """A goal counts as tried only if the rest of the example gave a fault the chance to show."""
        arrays = [value for value in launch.arguments.values() if isinstance(value, np.ndarray) and value.size]
        if all(any(array.tobytes()) for array in arrays):
            for name, size in dimensions.items():
                if size == 0 or 0 not in dimensions.values():
                    self.seen[name].add(size)
            if all(size > 1 or name in self.sizes for name, size in dimensions.items()):
                self.has_tried_edge_cases |= goal.has_edge_cases and goal.sizes.items() <= dimensions.items()
                for name, layout in layouts.items():
                    self.untried[layout].discard(name)

    def draw_dimensions(self, draw: Draw, pinned: Dimensions) -> Dimensions:
        given = {**self.sizes, **{name: strategies.sizes([size]) for name, size in pinned.items()}}
        dimensions = {name: draw(size) if isinstance(size, st.SearchStrategy) else size for name, size in given.items()}
        workgroup = as_lengths(self.described.workgroup or 1, "workgroup", 1)
        for name in draw(st.permutations([name for name in self.dimensions if name not in given])):
            room = _MAX_VOLUME // math.prod(max(1, size) for size in dimensions.values())
            dimensions[name] = draw(strategies.sizes(strategies.boundaries(workgroup, max(room, 3))))
        return {name: dimensions[name] for name in self.dimensions}

    def draw_layouts(self, draw: Draw, pinned: str | None) -> dict[str, str]:
        choices = (pinned,) if pinned else LAYOUTS if draw(st.booleans()) else LAYOUTS[:1]
        return {name: draw(st.sampled_from(choices)) for name in self.free_layouts}

    def draw_launch(
        self, draw: Draw, dimensions: Dimensions, layouts: Mapping[str, str], *, has_edge_cases: bool
    ) -> Launch:
        kinds = EVERY_EDGE_CASE if has_edge_cases else WELL_BEHAVED if draw(st.booleans()) else EXTREME

        def argument(name: str, spec: Any) -> Any:
            if isinstance(spec, st.SearchStrategy):
                return draw(spec)
            if not isinstance(spec, Scalar | Input | Output):
                return specs.lengths(spec, dimensions)[0] if self.shape_of(name, spec) else spec
            shape = () if isinstance(spec, Scalar) else _lengths(spec.shape, dimensions)
            elements = None if isinstance(spec, Output) or 0 in shape else _elements(spec.elements, dimensions)
            salt = list(self.described.arguments).index(name) if has_edge_cases else 0
            if isinstance(spec, Scalar):
                return strategies.draw_array(draw, spec.dtype, (), elements, kinds, salt)[()]
            layout = spec.layout or layouts[name]
            if isinstance(spec, Output):
                return replace(spec, shape=shape, layout=layout)
            return specs.laid_out(strategies.draw_array(draw, spec.dtype, shape, elements, kinds, salt), layout)

        arguments = {name: argument(name, spec) for name, spec in self.described.arguments.items()}
        return self.described._replace(grid=_lengths(self.described.grid, dimensions), arguments=arguments)


def _lengths(shape: Shape, dimensions: Dimensions) -> tuple[int, ...]:
    """Passes over sizes that are too small for a shape such as "n - 2"."""
    lengths = specs.lengths(shape, dimensions)
    hypothesis.assume(all(length >= 0 for length in lengths))
    return lengths


def _elements(given: Any, dimensions: Dimensions) -> Any:
    """Passes over sizes that leave no values, as an empty axis leaves no index."""
    if not callable(given):
        return given
    try:
        strategy = specs.applied(given, dimensions)
        strategy.validate()
    except hypothesis.errors.InvalidArgument:
        hypothesis.assume(0 not in dimensions.values())
        raise
    return strategy


class _Failed(Exception):
    """Hypothesis shrinks the example that raised it."""


class _Abandoned(BaseException):
    """Hypothesis lets it through."""
