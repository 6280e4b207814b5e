"""Dependence analysis: proves that accesses to an array cannot touch the same element.

It supposes that two do (`dependence_system`). If that is impossible, or implies that both come from the same position
in the grid, then no two threads conflict. Needs a simplified program without scopes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.dependence_system import DependenceSystem
from kernelpy.analysis.launch_facts import Fact, LaunchFacts
from kernelpy.analysis.phases import Phases, are_in_same_iteration
from kernelpy.analysis.program_info import ProgramInfo
from kernelpy.analysis.uniformity import Divergence, within_workgroup
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, For, Id, If, Instr, Loop, Position, Program, Space, Statement, Value

# Accesses are compared in pairs. These limits bound the time taken: past them, accesses are assumed to conflict.
_MAX_ACCESSES = 512  # to one array
_MAX_SYSTEMS = 512
_MAX_INDEX_DEPTH = 6


class Dependences:
    def __init__(self, program: Program, assumptions: Assumptions | None = None) -> None:
        """With `assumptions`, a proof need hold only for launches that pass a test, which is recorded there."""
        self._program, self._positions = program, program.positions
        self._info = ProgramInfo(program)
        self._facts = assumptions and LaunchFacts(self._info, assumptions)
        self._systems = 0
        self._scatters: set[Hashable] = set()  # whose indices come from floats, and for which a proof has failed

    def are_private(self, accesses: Sequence[Instr]) -> bool:
        """Whether no element is touched by two threads."""
        pairs = itertools.combinations_with_replacement(accesses, 2)
        return len(accesses) <= _MAX_ACCESSES and all(self._alias_only_within(Id.GLOBAL, a, b) for a, b in pairs)

    def are_accessed_once(self, accesses: Sequence[Instr], except_for: ops.Op | None = None) -> bool:
        """Whether a launch touches no element twice, except by the op `except_for`. `accesses` is in program order."""
        pairs = itertools.combinations_with_replacement(accesses, 2)
        return all(a.op is except_for for a in accesses) or (
            len(accesses) <= _MAX_ACCESSES and not any(self._may_repeat(a, b, b.op is except_for) for a, b in pairs)
        )

    def may_see(self, load: Instr, write: Instr) -> bool:
        """Whether a load may read what this write has left, in a launch without races."""
        if self._info.comes_before(write, load):
            return self._may_repeat(write, load, False)
        around = [{control for control, _ in self._info.paths[x] if not isinstance(control, If)} for x in (load, write)]
        return not around[0].isdisjoint(around[1]) and self._may_repeat(load, write, True)

    def racing(self, some: Sequence[Instr], accesses: Sequence[Instr]) -> set[Instr]:
        """Those of `some` whose element another thread may touch, by one of `accesses`, with no barrier between.

        The elements of a tile count as threads.
        """
        owner = Id.LOCAL if accesses[0].buffer.space is Space.SHARED else Id.GLOBAL
        if self._are_indexed_by(owner, accesses) and not any(access.shape for access in accesses):
            return set()
        # Of the accesses to one element in one block and one phase, the first stands for all.
        firsts: dict[Hashable, Instr] = {}
        first = {
            a: firsts.setdefault((a.indices, self._info.paths[a], self._phases.last_barriers(a)), a) for a in accesses
        }
        if len(firsts) > _MAX_ACCESSES:
            return set(some)
        cleared = {a for a in dict.fromkeys(first[access] for access in some) if not self._may_race(a, a)}
        for pair in itertools.combinations(firsts.values(), 2):
            if not cleared.isdisjoint(pair) and self._may_race(*pair):
                cleared -= set(pair)
        return {access for access in some if first[access] not in cleared}

    def _may_race(self, a: Instr, b: Instr) -> bool:
        if self._are_disjoint(a, b):
            return False
        if a is b and a.shape and not DependenceSystem(self._info, a, b).is_in_one_element_of_a_tile(a.shape):
            return True
        if self._program.workgroup is None:
            return not self._alias_only_within(Id.GLOBAL, a, b)
        if a.buffer.space is Space.GLOBAL and not self._alias_only_within(Id.GROUP, a, b):
            return True
        if not self._phases.may_overlap(a, b) or self._are_indexed_by(Id.LOCAL, (a, b)):
            return False
        return not self._prove_the_same(Id.LOCAL, a, b, self._shared_in_a_phase(a, b))

    def _may_repeat(self, first: Instr, second: Instr, may_follow: bool) -> bool:
        if (may_follow and first.op is second.op) or self._are_disjoint(first, second):
            return False
        if not self._alias_only_within(Id.GLOBAL, first, second):
            return True
        paths = self._info.paths
        if first is second and all(isinstance(control, If) for control, _ in paths[first]):
            return False
        if not self._may_solve_another():
            return True
        system = DependenceSystem(self._info, first, second)
        if system.is_impossible():
            return False
        for (control, side), (other, other_side) in zip(paths[first], paths[second], strict=False):
            if control is not other:
                break
            if side != other_side:
                return False
            if not isinstance(control, If) and not (isinstance(control, For) and system.has_the_same([control.index])):
                return True
        return first is not second and not may_follow

    def _alias_only_within(self, id: Id, a: Instr, b: Instr) -> bool:
        return self._are_disjoint(a, b) or self._are_indexed_by(id, (a, b)) or self._prove_the_same(id, a, b)

    def _are_indexed_by(self, id: Id, accesses: Sequence[Instr]) -> bool:
        """The usual case, as in `out[i, j]`, needs no algebra."""
        alike = {
            column[0] for column in zip(*(access.indices for access in accesses), strict=True) if len(set(column)) == 1
        }
        return not any(map(alike.isdisjoint, zip(self._positions(id), self._positions(Id.GLOBAL), strict=True)))

    def _are_disjoint(self, a: Instr, b: Instr) -> bool:
        """The GCD test: `2 * i` and `2 * j + 1` differ, whatever `i` and `j` are."""
        pairs = zip(*(map(self._info.remainder, access.indices) for access in (a, b)), strict=True)
        return any((r - s) % math.gcd(m, n) if m or n else r != s for (r, m), (s, n) in pairs)

    def _prove_the_same(self, id: Id, a: Instr, b: Instr, is_shared: Callable[[Value], bool] | None = None) -> bool:
        def proof(facts: Sequence[Fact]) -> bool:
            return self._may_solve_another() and system(facts).has_the_same(self._positions(id))

        system = partial(DependenceSystem, self._info, a, b, is_shared)
        # A scatter to the cells around a point would fail once for each cell, and each failure is slow.
        scatter = (
            id,
            a.buffer,
            frozenset(_from_floats([*a.args[: len(a.buffer.shape)], *b.args[: len(b.buffer.shape)]])),
        )
        if scatter in self._scatters or not self._may_solve_another():
            return False
        general = system()
        is_proved = general.has_the_same(self._positions(id)) or bool(
            self._facts and self._facts.complete(proof, general.values())
        )
        if scatter[-1] and not is_proved:
            self._scatters.add(scatter)
        return is_proved

    def _may_solve_another(self) -> bool:
        self._systems += 1
        return self._systems <= _MAX_SYSTEMS

    def _shared_in_a_phase(self, a: Instr, b: Instr) -> Callable[[Value], bool]:
        """Two threads of one workgroup agree on a uniform value, unless it is from different iterations of a loop."""
        info, synchronised = self._info, self._loops_in_same_iteration(a, b)

        def is_shared(value: Value) -> bool:
            if isinstance(value, Position):
                return value.id is Id.GROUP
            if info.is_invariant(value):
                return True
            loops = (control for control, _ in info.paths[value] if not isinstance(control, If))
            return value not in self._divergence and synchronised.issuperset(loops)

        return is_shared

    def _loops_in_same_iteration(self, a: Instr, b: Instr) -> set[Statement]:
        first, second = ([*(control for control, _ in self._info.paths[each]), each] for each in (a, b))
        loops: set[Statement] = set()
        for (control, inner), (other, other_inner) in zip(*map(itertools.pairwise, (first, second)), strict=False):
            if control is not other:
                break
            if isinstance(control, For | Loop):
                if not are_in_same_iteration(control, inner, other_inner):
                    break
                loops.add(control)
        return loops

    @cached_property
    def _phases(self) -> Phases:
        return Phases(self._program)

    @cached_property
    def _divergence(self) -> Divergence:
        return within_workgroup(self._program)


def _from_floats(indices: Sequence[Value], depth: int = _MAX_INDEX_DEPTH) -> Iterator[Value]:
    """The conversions of floats to integers that these are computed from."""
    for index in indices:
        if isinstance(index, Instr) and index.op.effect is ops.Effect.NONE and index.args and depth:
            yield from [index] if index.args[0].dtype.is_float else _from_floats(index.args, depth - 1)


def differ_in_a_constant(a: Instr, b: Instr) -> bool:
    pairs = zip(a.indices, b.indices, strict=True)
    return any(isinstance(x, Const) and isinstance(y, Const) and x.value != y.value for x, y in pairs)
