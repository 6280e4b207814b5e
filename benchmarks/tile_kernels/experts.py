"""A mixture of experts: rows are sorted by expert, and each expert has whole blocks of them. Sizes are M, K and N."""

from itertools import pairwise
from types import ModuleType

import kernelpy as kp
from benchmarks.tile_kernels.case import Case, blocks, normal
from kernelpy import tile

ROWS = 128  # in a block
_COLUMNS, _DEPTH = 256, 64
_EXPERTS = 8


@kp.kernel
def multiply_groups(x, weights, owners, out):
    top, left = kp.global_id(0) * ROWS, kp.global_id(1) * _COLUMNS
    weight, total = weights[owners[kp.global_id(0)]], tile.zeros((ROWS, _COLUMNS))
    for k in range(0, x.shape[1], _DEPTH):
        total += tile.load(x, (top, k), (ROWS, _DEPTH)) @ tile.load(weight, (left, k), (_COLUMNS, _DEPTH)).T
    tile.store(out, (top, left), total)


def grouped(torch: ModuleType, m: int, k: int, n: int) -> Case:
    # Later experts are more popular.
    owners = (torch.linspace(0, 0.999, m // ROWS) ** 0.7 * _EXPERTS).int()
    ends = (owners.bincount(minlength=_EXPERTS).cumsum(0) * ROWS).int()
    spans = list(pairwise([0, *ends.tolist()]))

    def ours(x, weights, owners):
        out = kp.empty((m, n), x.dtype, x.device)
        multiply_groups[m // ROWS, blocks(n, _COLUMNS)](x, weights, owners, out)
        return out

    def in_turn(x, weights, _):
        out = x.new_empty(m, n)
        for expert, (start, end) in enumerate(spans):
            torch.mm(x[start:end], weights[expert].T, out=out[start:end])
        return out

    def at_once(x, weights, _):
        return torch.nn.functional.grouped_mm(x, weights.mT, offs=ends)

    inputs = normal(torch, m, k), normal(torch, _EXPERTS, n, k, deviation=k**-0.5), owners
    return Case(inputs, ours, [in_turn, at_once])


@kp.kernel
def multiply_gathered(x, tokens, weights, owners, out):
    top, left = kp.global_id(0) * ROWS, kp.global_id(1) * _COLUMNS
    weight, total = weights[owners[kp.global_id(0)]], tile.zeros((ROWS, _COLUMNS))
    picked = tile.load(tokens, top, ROWS).T
    for k in range(0, x.shape[1], _DEPTH):
        total += x[picked, k + tile.columns(_DEPTH)] @ tile.load(weight, (left, k), (_COLUMNS, _DEPTH)).T
    tile.store(out, (top, left), total)


def gathered(torch: ModuleType, m: int, k: int, n: int) -> Case:
    """The rows are read from where they lie, and each is used twice."""

    def ours(x, tokens, weights, owners):
        out = kp.empty((m, n), x.dtype, x.device)
        multiply_gathered[m // ROWS, blocks(n, _COLUMNS)](x, tokens, weights, owners, out)
        return out

    def after_gathering(multiply):
        return lambda x, tokens, *experts: multiply(x.index_select(0, tokens), *experts)

    (x, *experts), _, peers = grouped(torch, m, k, n)
    tokens = (torch.randperm(m) % (m // 2)).int()
    return Case([x[: m // 2], tokens, *experts], ours, [after_gathering(peer) for peer in peers])
