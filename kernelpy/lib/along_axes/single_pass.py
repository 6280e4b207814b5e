"""Prefix sums of long rows that read each element once, for devices on which a workgroup may wait for another.

Each workgroup scans a block and posts its total. The totals are the leaves of a tree, and the last block
under a node posts that node's. What comes before a block is the sum of the earlier siblings on its way to
the root, so the order of the additions does not depend on which workgroup is first.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import kernelpy as kp
from kernelpy.lib import teams
from kernelpy.lib.along_axes import prefixes
from kernelpy.lib.folds import Fold
from kernelpy.lib.operands import Operand, Place
from kernelpy.lib.teams import GROUP_THREADS, Team, ceil_div, unsigned

_THREAD_ELEMENTS = 32
_BLOCK = GROUP_THREADS * _THREAD_ELEMENTS
_MIN_BLOCKS = 4  # in a row, or too much of the last one is idle
_FAN = GROUP_THREADS  # a thread fetches one sibling
_POSTED = 1 << 32  # beside a total's bits, so that one atomic carries both


def suits(place: Place, lines: Operand, fold: Fold) -> bool:
    is_long = lines.ndim == 2 and lines.shape[1] >= _MIN_BLOCKS * _BLOCK
    fits_i32 = lines.size < kp.i32.max - _BLOCK
    return place.is_cuda and prefixes.is_plain_sum(fold) and fold.dtype.bits == 32 and is_long and fits_i32


def scan(place: Place, lines: Operand, fold: Fold, dtype: kp.DType) -> Operand:
    rows, blocks, run = len(lines), ceil_div(lines.shape[1], _BLOCK), teams.run_of(lines)
    levels = next(count for count in range(1, 4) if _FAN**count >= blocks)
    team = Team(kp.subgroup_size(), run, _THREAD_ELEMENTS // run, GROUP_THREADS // kp.subgroup_size())
    posts, out = kp.zeros((rows, levels + 1, blocks), kp.u64, place.device), place.empty(lines.shape, dtype)
    _kernel(team, fold, levels)[rows * blocks * team.per_group, team.threads](lines, posts, out, device=place.device)
    return out


@cache
def _kernel(team: Team, fold: Fold, levels: int) -> kp.Kernel:
    working, nothing = fold.dtype, prefixes.nothing_of(fold)

    def fetch(posts: Any, index: Any) -> Any:
        word = kp.u64(0)
        while word == 0:
            word = kp.atomic_or(posts, index, 0)
        return kp.bitcast(kp.u32(word), working)

    def sum_before(posts: Any, row: Any, node: Any, total: Any, thread: Any) -> Any:
        before, is_last = nothing, thread == 0
        for level in kp.unroll(range(levels)):
            if is_last:
                kp.atomic_exchange(posts, (row, level, node), kp.u64(kp.bitcast(total, kp.u32)) | _POSTED)
            place = node % _FAN
            earlier = kp.group_sum(fetch(posts, (row, level, node - place + thread)) if thread < place else nothing)
            before, total = earlier + before, earlier + total
            node, is_last = node // _FAN, is_last and place == _FAN - 1
        return before

    def cumsum(lines: Any, posts: Any, out: Any) -> None:
        part, totals = kp.local_id(0), kp.shared(team.per_group, working)
        thread = kp.u32(part * team.threads + team.thread())
        # Blocks go to workgroups in the order that they start, so none waits for one that is not running.
        ticket = kp.group_max(kp.u32(kp.atomic_add(posts, (0, levels, 0), 1)) if thread == 0 else kp.u32(0))
        row, block = divmod(ticket, kp.u32(posts.shape[2]))
        start = kp.i32(block) * _BLOCK + part * team.tile
        left = lines.shape[1] - start

        def at(j: Any) -> Any:
            return row, unsigned(j)

        values = team.each(lambda j, _: fold.state(lines[at(j)], j), start, left, nothing)
        sums, total = prefixes.scan_tile(team, fold, nothing, values)
        if team.thread() == 0:
            totals[part] = total
        kp.barrier()
        carry = total = nothing
        for other in kp.unroll(range(team.per_group)):
            carry = total if other == part else carry
            total += totals[other]
        base = sum_before(posts, row, block, total, thread)
        team.store(out, at, tuple(base + (carry + value) for value in sums), start, left)

    return team.kernel(cumsum)
