"""Keeps ranks from waiting for ever on one that has failed, has left, or is doing something else.

Every operation starts with a handshake of fixed size, which a rank that exits answers too.
"""

from __future__ import annotations

import atexit
import hashlib
import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:  # the second is for a missing MPI library
    raise ImportError("tensor.distributed needs mpi4py and an MPI library: pip install mpi4py mpich") from error

Comm = MPI.Intracomm

_ANSWER = np.dtype([("has_exited", "?"), ("plan", "S32"), ("weight", "f8")])
_FORWARDING_SECONDS = 1.0  # an abort drops whatever output mpiexec has not yet passed on
_groups: list[Group] = []


class Group:
    """The ranks of a communicator, on a duplicate of it, so that our messages never meet the user's."""

    def __init__(self, original: Comm) -> None:
        self.original, self.comm = original, original.Dup()
        self.exited: list[int] = []

    @contextmanager
    def agreed(self, plan: Sequence[str], weight: float = 1.0) -> Iterator[float]:
        """Gives the sum of the weights, or raises on every rank unless all have this plan."""
        if not self.exited:
            request, answers = self.handshake(False, hashlib.sha256(repr(plan).encode()).digest(), weight)
            request.Wait()
            self.exited = np.flatnonzero(answers["has_exited"]).tolist()
        if self.exited:
            raise RuntimeError(f"rank {self.exited[0]} has exited, but rank {self.comm.rank} calls {plan[0]}")
        if len(set(answers["plan"])) > 1:
            raise ValueError(_first_difference(self.comm.allgather(plan)))
        if not (total := float(answers["weight"].sum())):
            raise ValueError(f"the weight is 0 on every rank in {plan[0]}")
        try:
            yield total
        except BaseException as error:  # the others are inside a transfer, where nothing else can reach them
            if self.comm.size == 1:
                raise
            _abort(type(error), error, error.__traceback__)

    def handshake(self, has_exited: bool, plan: bytes, weight: float) -> tuple[MPI.Request, np.ndarray[Any, Any]]:
        answers = np.zeros(self.comm.size, _ANSWER)
        answers[self.comm.rank] = has_exited, plan, weight
        return self.comm.Iallgather(MPI.IN_PLACE, answers.view(np.uint8)), answers


def group_of(comm: Comm | None) -> Group:
    original = _checked(comm)
    for group in _groups:
        if group.original is original or group.original == original:
            return group
    _groups.append(Group(original))
    return _groups[-1]


def rank(comm: Comm | None = None) -> int:
    """The number of this process, from 0."""
    return _checked(comm).rank


def size(comm: Comm | None = None) -> int:
    """How many processes there are: 1 without `mpiexec`."""
    return _checked(comm).size


def _checked(comm: Comm | None) -> Comm:
    if not isinstance(comm, Comm | None):
        raise TypeError(f"comm must be an mpi4py communicator, not {type(comm).__name__}")
    return MPI.COMM_WORLD if comm is None else comm


def _first_difference(plans: Sequence[Sequence[str]]) -> str:
    other = next(number for number, plan in enumerate(plans) if plan != plans[0])
    pairs = itertools.zip_longest(plans[0], plans[other], fillvalue="nothing more")
    first, second = next(pair for pair in pairs if pair[0] != pair[1])
    return f"the ranks disagree: rank 0 has {first}, where rank {other} has {second}"


def _leave() -> None:
    if not MPI.Is_finalized():
        group_of(None)  # the others may be about to make it
        calls = [group.handshake(True, b"", 0.0) for group in _groups if not group.exited]
        MPI.Request.Waitall([request for request, _ in calls])


def _abort(*exception: Any, report: Any = sys.excepthook) -> NoReturn:
    """Python would wait in `MPI_Finalize` for ranks that are waiting for this one."""
    try:
        print(f"rank {rank()} failed, which ends all {size()} ranks:", file=sys.stderr)
        report(*exception)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(_FORWARDING_SECONDS)
    finally:
        MPI.COMM_WORLD.Abort(1)


if size() > 1:
    sys.excepthook = _abort
    atexit.register(_leave)
