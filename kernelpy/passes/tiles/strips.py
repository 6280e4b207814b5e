"""Strip-mines a loop along the depth of its products, so that an iteration's tiles take fewer registers.

for i in ...:                                 for i, top in ..., (0, 64):
    p = f(q[128 * i :][:128])           ->        p = f(q[128 * i + top :][:64])
    total += p.T @ g[128 * i :][:128]             total += p.T @ g[128 * i + top :][:64]
"""

from __future__ import annotations

from dataclasses import replace

from kernelpy.analysis.effects import has_effect, has_exits
from kernelpy.ir import ops
from kernelpy.ir.nodes import Breakable, For, Instr, Program, Value, is_const
from kernelpy.ir.ops import Effect
from kernelpy.ir.tiles import Access, Dot
from kernelpy.ir.traversal import instructions, operands
from kernelpy.passes.normalise_loops import emit_trip_count
from kernelpy.passes.tiles.axes import Resize, TileAxis, linked_axes, side_along, sums_over
from kernelpy.passes.tiles.indices import Index

_LINEAR = ops.MUL, ops.NEG, ops.TILE_TRANSPOSE
_ACROSS = ops.TILE_GATHER, ops.TILE_MIN, ops.TILE_MAX


def strip_mine(program: Program, loop: For, depth: int) -> Program | None:
    """None unless the loop's last product is several times as deep, and the loop only sums along that axis."""
    instrs = list(instructions(loop.body))
    last = Dot.of([x for x in instrs if x.op is ops.TILE_DOT][-1].args)
    if last.k == depth or last.k % depth or last.a.shape[1:] != (last.k,):
        return None
    if has_exits(loop) or has_effect(loop.body, Effect.STORE, Effect.ATOMIC):
        return None
    axes = linked_axes([(last.a, 1)], instructions(program.body))
    own = {*instrs, *(x.cell for x in instrs if x.op is ops.DECLARE)}
    if any(tile not in own or (tile, 1 - axis) in axes for tile, axis in axes) or not _only_sums(instrs, axes, own):
        return None
    return _Strips(program, axes, depth, loop, last.k // depth).run()


def _only_sums(instrs: list[Instr], axes: set[TileAxis], own: set[object]) -> bool:
    """Whether the sums over the axes are just what the loop adds to the tiles that it carries."""
    parts: set[Value] = set()  # the old value is the sum of these over the strips
    totals: dict[Value, object] = {}  # each is a carried cell plus parts
    for instr in instrs:
        op, kinds = instr.op, [("part" if x in parts else "total" if x in totals else "") for x in instr.args]
        is_carried = op.effect is Effect.CELL and instr.cell not in own
        if is_carried and not instr.shape:  # a flag may be set twice
            if op is not ops.WRITE or not is_const(instr.args[0], True):
                return False
        elif is_carried and op is ops.READ:
            totals[instr] = instr.cell
        elif is_carried:
            if totals.get(instr.args[0]) is not instr.cell:
                return False
        elif op is ops.ADD and sorted(kinds) == ["part", "total"]:
            totals[instr] = totals[instr.args[kinds.index("total")]]
        elif (op in (ops.ADD, ops.SUB) and kinds == ["part"] * 2) or (op in _LINEAR and "".join(kinds) == "part"):
            parts.add(instr)
        elif any(kinds):
            return False
        elif sums_over(instr, axes) and (op is ops.TILE_SUM or is_const(Dot.of(instr.args).addend, 0)):
            parts.add(instr)
        elif sums_over(instr, axes) or (op in _ACROSS and _uses_axes(instr, axes)):
            return False
    return True


def _uses_axes(instr: Instr, axes: set[TileAxis]) -> bool:
    """Whether a gather has one of the axes, or an extremum is taken along one."""
    tiles = (instr, *instr.args)
    along = [axis for axis in (0, 1) if instr.op is ops.TILE_GATHER or instr.shape[axis] == 1]
    return any((tile, axis) in axes for tile in tiles for axis in along)


class _Strips(Resize):
    offset: Value

    def __init__(self, program: Program, axes: set[TileAxis], depth: int, loop: For, count: int) -> None:
        super().__init__(program, axes, depth)
        self.loop, self.count = loop, count

    def region(self, old: Breakable) -> None:
        if old is not self.loop:
            return super().region(old)
        b, dtype = self.b, self.loop.index.dtype
        start, stop, step = (Index(b, self.value(bound)) for bound in operands(old))
        iterations = Index(b, b.cast(emit_trip_count(b, start.value, stop.value, step.value), dtype))
        with b.counting((iterations * self.count).value, "strip") as loop:
            strip = Index(b, loop.index)
            self.values[self.loop.index] = (strip // self.count * step + start).value
            self.offset = (strip % self.count * self.length).value
            self.block(old.body)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        axis = next((axis for axis in (0, 1) if (instr, axis) in self.axes), None)
        if axis is not None and instr.op is ops.TILE_LOAD:
            access = Access.of(args)
            moved = side_along(access, axis)
            sides = (x._replace(origin=self.shifted(x.origin)) if x is moved else x for x in access.sides)
            args = replace(access, sides=tuple(sides)).args()
        result = super().instr(instr, args)
        return self.shifted(result) if axis is not None and instr.op is ops.TILE_INDEX else result

    def shifted(self, index: Value) -> Value:
        return self.b.emit(ops.ADD, self.b.cast(self.offset, index.dtype), index)
