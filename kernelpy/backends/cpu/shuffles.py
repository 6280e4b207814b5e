"""Rearranges records between the order of memory and a vector for each field.

    [x0 y0 z0 x1] [y1 z1 x2 y2] [z2 x3 y3 z3]   <->   [x0 x1 x2 x3] [y0 y1 y2 y3] [z0 z1 z2 z3]

Every vector here fits one register, so that each shuffle is about one instruction.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernelpy.backends.cpu.assembly import Function, Operand


def pick(f: Function, sources: Sequence[Operand], wanted: Sequence[int | None]) -> Operand:
    """A vector of these elements, which are numbered through the sources. None is any value."""
    n = sources[0].type.width
    pieces = [
        (source, [None if at is None or at // n != number else at % n for at in wanted])
        for number, source in enumerate(sources)
    ]
    pieces = [(source, lanes) for source, lanes in pieces if any(lane is not None for lane in lanes)]
    while len(pieces) > 1:
        (a, of_a), (b, of_b), *pieces = pieces
        lanes = [x if y is None else n + y for x, y in zip(of_a, of_b, strict=True)]
        pieces.append((f.shuffle(a, lanes, b), [None if lane is None else at for at, lane in enumerate(lanes)]))
    return f.shuffle(*pieces[0])


def deinterleave(f: Function, vectors: Sequence[Operand]) -> list[Operand]:
    """The fields of records that fill as many vectors as they have fields."""
    count, n = len(vectors), vectors[0].type.width
    if count % 2:
        return [pick(f, vectors, range(field, count * n, count)) for field in range(count)]
    pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
    halves = ([f.shuffle(a, range(parity, 2 * n, 2), b) for a, b in pairs] for parity in (0, 1))
    return [field for pair in zip(*(deinterleave(f, half) for half in halves), strict=True) for field in pair]


def interleave(f: Function, fields: Sequence[Operand]) -> list[Operand]:
    count, n = len(fields), fields[0].type.width
    if count % 2:
        order = [at % count * n + at // count for at in range(count * n)]
        return [pick(f, fields, order[start : start + n]) for start in range(0, count * n, n)]
    pairs = zip(interleave(f, fields[::2]), interleave(f, fields[1::2]), strict=True)
    order = [at % 2 * n + at // 2 for at in range(2 * n)]
    return [f.shuffle(a, half, b) for a, b in pairs for half in (order[:n], order[n:])]


def transpose(f: Function, rows: Sequence[Operand]) -> list[Operand]:
    """Of each square that lies side by side in these vectors. There is a power of two of them."""
    count, n, half = len(rows), rows[0].type.width, len(rows) // 2
    low = [at - at % count + at % count // 2 + at % 2 * n for at in range(n)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [f.shuffle(a, [at + skipped for at in low], b) for a, b in pairs for skipped in (0, half)]
    return list(rows)
