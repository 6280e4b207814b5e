"""Finds the fastest of a few schedules by timing the user's own launches, each of which runs once as always."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")

_PATIENCE = 0.02  # seconds of a core; a kernel that has not used so much is not worth another compilation
_TOO_SHORT = 20e-6  # seconds, for a launch
_TIMINGS = 3
_HOPELESS = 1.25  # times the best


class Trial(Generic[T]):
    def __init__(self, candidates: Sequence[T], find_more: Callable[[], Sequence[T]] | None = None) -> None:
        """The first candidate runs until the kernel has been worth trying the others."""
        self.current = self.best = candidates[0]  # `current` is for the next launch
        self.is_over = len(candidates) == 1 and find_more is None
        self._timings: dict[T, list[float]] = {
            candidate: [] for candidate in candidates
        }  # for a thread; the least first
        self._find_more = find_more
        self._spent, self._short_launches = 0.0, 0

    def record(self, candidate: T, seconds: float, threads: int, cores: int) -> None:
        """Several Python threads may call it at once. At worst, that loses a timing."""
        timings = dict(self._timings)
        timings[candidate] = sorted([*timings.get(candidate, ()), seconds / threads])[:_TIMINGS]
        self._timings = timings
        self._spent += seconds * cores
        if self._spent < _PATIENCE:
            self._short_launches += seconds < _TOO_SHORT
            self.is_over = self._short_launches >= _TIMINGS
            return
        if find_more := self._find_more:
            self._timings = timings = timings | {rival: [] for rival in find_more()}
            self._find_more = None
        self.best = min(timings, key=lambda each: min(timings[each], default=math.inf))
        limit = _HOPELESS * timings[self.best][0]
        # The very first launch may have paid for page faults, so one slow timing does not rule out the first candidate.
        waiting = [
            each
            for number, (each, some) in enumerate(timings.items())
            if len(some) < (1 if number else 2) or (len(some) < _TIMINGS and some[0] < limit)
        ]
        is_decided = all(each is self.best for each in waiting)
        self.current = self.best if is_decided else min(waiting, key=lambda each: len(timings[each]))
        self.is_over = is_decided
