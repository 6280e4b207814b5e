"""The operands of the ops on tiles, by name.

An instruction keeps its operands in one flat tuple, so that the passes which know nothing of tiles can copy it. A
record here reads that tuple and writes it. Its `int` and `bool` fields are attributes, which the tuple holds as
constants. An operand that is a smaller tile than the op needs, or a single number, is broadcast.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, Instr, Shape, Value, const, constants
from kernelpy.ir.types import PACK_BYTES, bool_, i32


@dataclass(frozen=True)
class Operands:
    """Every op begins with the shape of its result, or of what it stores."""

    rows: int
    columns: int

    @classmethod
    def of(cls, args: Sequence[Value]) -> Self:
        pairs = zip(fields(cls), args, strict=True)
        return cls(*(arg if field.type == "Value" else constants([arg])[0] for field, arg in pairs))  # type: ignore[arg-type]

    @classmethod
    def shaped(cls, shape: Shape, *others: Any) -> Self:
        return cls(shape[0], shape[1], *others)

    @property
    def shape(self) -> Shape:
        return self.rows, self.columns

    def named(self) -> Iterator[tuple[str, Any]]:
        """The fields after the shape."""
        return ((field.name, getattr(self, field.name)) for field in fields(self)[2:])

    def args(self) -> tuple[Value, ...]:
        return tuple(_as_value(getattr(self, field.name)) for field in fields(self))


@dataclass(frozen=True)
class Fill(Operands):
    value: Value


@dataclass(frozen=True)
class Transpose(Operands):
    tile: Value


@dataclass(frozen=True)
class Dot(Operands):
    """`a @ b + addend`, in the type of the addend."""

    k: int
    a: Value
    b: Value
    addend: Value
    is_tf32: bool  # whether `a` and `b` are first rounded to 11 bits

    @property
    def factors(self) -> tuple[Value, Value]:
        return self.a, self.b


@dataclass(frozen=True)
class Reduction(Operands):
    tile_rows: int
    tile_columns: int
    tile: Value

    @property
    def tile_shape(self) -> Shape:
        return self.tile_rows, self.tile_columns


@dataclass(frozen=True)
class Gather(Operands):
    """`tile[from_row, from_column]` for each element, or `fill` where that lies outside the tile."""

    from_row: Value
    from_column: Value
    fill: Value
    tile: Value


@dataclass(frozen=True)
class Move(Operands):
    """The same elements in another layout."""

    is_transposed: bool
    tile: Value

    @property
    def tile_shape(self) -> Shape:
        return self.shape[::-1] if self.is_transposed else self.shape


@dataclass(frozen=True)
class Mma(Operands):
    """`a @ b + addend`. `b` lies in shared memory, and `a` may. A factor there can be read as its transpose."""

    k: int
    a: Value
    b: Value
    addend: Value
    transposes_a: bool
    transposes_b: bool
    a_start: int = 0  # where along the depth a factor begins in its shared tile, which may be deeper
    b_start: int = 0
    takes_turn: bool = False  # as `take_turn` does, once its operands are in their registers


@dataclass(frozen=True)
class MmaWait(Operands):
    """The result of a product, once no more than the last few are running."""

    running: int
    total: Value


class Side(NamedTuple):
    """One axis of the view of an array that a tile is placed on."""

    axis: int  # of the array
    origin: Value  # where in the view the tile starts, which may be outside it
    length: Value
    step: Value


@dataclass(frozen=True)
class Access(Operands):
    """A load, store or atomic addition, of the elements of a tile that lie inside a view and whose mask is true."""

    is_transposed: bool  # whether the tile's rows run along the last side
    value: Value  # what is stored, or what a load gives for the other elements
    mask: Value
    sides: tuple[Side, ...]  # two for a matrix, and one for a vector
    corner: tuple[Value, ...]  # the index of the view's first element in the array

    @classmethod
    def of(cls, args: Sequence[Value]) -> Self:
        rows, columns, is_transposed, count = constants([*args[:3], args[5]])
        starts = range(6, 6 + 4 * count, 4)
        sides = tuple(Side(constants([args[at]])[0], *args[at + 1 : at + 4]) for at in starts)
        return cls(rows, columns, is_transposed, args[3], args[4], sides, tuple(args[starts.stop :]))

    def transposed(self) -> Self:
        """The same elements of the array, in a tile whose rows and columns are swapped."""
        return replace(self, rows=self.columns, columns=self.rows, is_transposed=not self.is_transposed)

    def args(self) -> tuple[Value, ...]:
        head = self.rows, self.columns, self.is_transposed, self.value, self.mask, len(self.sides)
        return tuple(map(_as_value, (*head, *(field for side in self.sides for field in side), *self.corner)))


class MaskedGather(NamedTuple):
    """The elements of a load by tiles of indices where `mask` equals `keeps`, and zeros elsewhere."""

    load: Instr
    mask: Value
    keeps: bool

    @staticmethod
    def of(tile: Value) -> MaskedGather | None:
        if not isinstance(tile, Instr) or not tile.shape:
            return None
        if tile.op is ops.LOAD:
            return MaskedGather(tile, const(bool_, True), True)
        if tile.op is ops.SELECT:
            mask, *arms = tile.args
            for keeps, (load, other) in ((True, arms), (False, arms[::-1])):
                is_zero = isinstance(other, Const) and not any(other.scalar.tobytes())
                if is_zero and isinstance(load, Instr) and load.op is ops.LOAD and load.shape == tile.shape:
                    return MaskedGather(load, mask, keeps)
        return None

    @property
    def run(self) -> int:
        """The elements in a pack."""
        return PACK_BYTES // self.load.dtype.itemsize


RECORDS: dict[ops.Op, type[Operands]] = {
    ops.TILE_FILL: Fill,
    ops.TILE_INDEX: Operands,
    ops.TILE_TRANSPOSE: Transpose,
    ops.TILE_GATHER: Gather,
    ops.TILE_DOT: Dot,
    **dict.fromkeys((ops.TILE_SUM, ops.TILE_MIN, ops.TILE_MAX), Reduction),
    **dict.fromkeys((ops.TILE_LOAD, ops.TILE_STORE, ops.TILE_ATOMIC_ADD), Access),
    **dict.fromkeys((ops.CONVERT_LAYOUT, ops.ASYNC_COPY), Move),
    **dict.fromkeys((ops.WAIT, ops.RELEASE), Operands),
    ops.MMA: Mma,
    ops.MMA_WAIT: MmaWait,
}


def operands_of(instr: Instr) -> Operands:
    return RECORDS[instr.op].of(instr.args)


def _as_value(field: Any) -> Value:
    return field if isinstance(field, Value) else const(bool_ if isinstance(field, bool) else i32, field)
