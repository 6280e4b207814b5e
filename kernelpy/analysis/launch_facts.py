"""Finds the inequalities between a launch's arguments that complete a proof, and has later launches test them.

On a grid with two axes, `out[i * width + j]` belongs to one thread only if `grid1 <= width`. So every such inequality
that holds at the launch being compiled for is offered to the proof. If that succeeds, the few that it needs become
assumptions.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from kernelpy.analysis import symbolic
from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.integer_bounds import argument_term
from kernelpy.analysis.intervals import Interval, result_interval
from kernelpy.analysis.program_info import ProgramInfo
from kernelpy.analysis.symbolic import Expression, Term
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, Instr, Param, Value, const
from kernelpy.ir.types import i64

Fact = tuple[Value, Value]  # the first is at most the second
Proof = Callable[[Sequence[Fact]], bool]

_MAX_VALUES = 12  # each pair of them gives a fact
_MAX_DEPTH = 6


class LaunchFacts:
    def __init__(self, info: ProgramInfo, assumptions: Assumptions) -> None:
        self._info, self._assumptions = info, assumptions
        self._assumed: set[Term] = set()  # each is at most 0

    def complete(self, proof: Proof, values: Iterable[Value]) -> bool:
        """Whether `proof`, which fails alone, succeeds given facts about the grid and the arguments among `values`."""
        facts = self._true_facts([*self._info.program.grid, *values])
        known = [fact for fact, difference in facts.items() if difference in self._assumed]
        if known and proof(known):
            return True
        if len(facts) == len(known) or not proof(list(facts)):
            return False
        for fact in _needed(proof, known, [fact for fact in facts if fact not in known]):
            self._assumed.add(facts[fact])
            self._assumptions.assume_at_most(facts[fact], 0)
        return True

    def _true_facts(self, values: Sequence[Value]) -> dict[Fact, Term]:
        """Each with the difference of its sides. Those that most launches share come first, and are preferred."""
        by_term = {term: value for value in reversed(values) if isinstance(term := self._term(value), Expression)}
        variables = list(by_term.values())[-_MAX_VALUES:]
        strides = {arg.value for x in values if isinstance(x, Instr) for arg in x.args if isinstance(arg, Const)}
        strides |= set(self._info.program.workgroup or ())  # often there is one workgroup along an axis
        limits = sorted({1} | {abs(n) for n in strides if isinstance(n, int) and abs(n) <= i64.max}, reverse=True)
        candidates = [
            *((const(i64, least), x) for least in (0, 1) for x in variables),
            *itertools.permutations(variables, 2),
            *((length, const(i64, most)) for most in limits[-_MAX_VALUES:] for length in self._info.program.grid),
        ]
        facts: dict[Fact, Term] = {}
        for fact in candidates:
            lower, upper = map(self._term, fact)
            assert lower is not None and upper is not None
            difference = symbolic.add(lower, symbolic.negate(upper))
            if symbolic.high(difference) > 0 and self._assumptions.could_assume_at_most(difference, 0):
                facts[fact] = difference
        return facts

    def _term(self, value: Value, depth: int = _MAX_DEPTH) -> Term | None:
        """An integer's exact value, if the arguments decide it."""
        if not value.dtype.is_integer or not self._info.is_invariant(value):
            return None
        if isinstance(value, Const):
            return int(value.value)
        if isinstance(value, Param):
            return argument_term(self._info.program, value)
        assert isinstance(value, Instr)
        terms = [term for arg in value.args if depth and (term := self._term(arg, depth - 1)) is not None]
        if len(terms) < len(value.args) or value.op is ops.LOAD or not self._info.never_wraps(value):
            return None
        result = result_interval(value.op, [Interval(term, term) for term in terms], value.dtype.bits)
        return result.low if result and result.low == result.high else None


def _needed(proof: Proof, given: list[Fact], facts: list[Fact]) -> list[Fact]:
    """Few of `facts`, which with `given` are enough, if all of them are and none is not. This is QuickXplain."""
    if len(facts) == 1:
        return facts
    first, second = facts[: len(facts) // 2], facts[len(facts) // 2 :]
    later = [] if proof(given + first) else _needed(proof, given + first, second)
    return later + ([] if later and proof(given + later) else _needed(proof, given + later, first))
