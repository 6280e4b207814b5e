"""The nodes of the IR: data only.

A program is what one thread does. Its body is a block: statements that run in order.

- A value never changes. An instruction's value is in scope from the instruction to the end of its
  block. Constants, parameters and positions stand in no block and are in scope everywhere.
- A cell is a mutable variable of one thread, like an `alloca` in LLVM. It is in scope from its `declare` to the end
  of that block. There are no phis, so a value can leave a block only through a cell.
- Control flow is structured. `Break` leaves the loop or `Scope` that it names, and is last in its
  block. After `passes.jumps` there are no scopes, and a `Break` leaves the innermost loop.
- Operands are never converted implicitly, and memory accesses are never checked implicitly: casts
  and checks are instructions.
- Distinct buffers share no element that either writes.
- A value or cell with a `shape` is a *tile*: a small matrix, on whose elements the ordinary ops work one by
  one, with broadcasting. `passes.tiles` spreads each over the threads of a workgroup, and leaves none.
- A tile that has a `layout` lies in shared memory, and only the ops of the tensor cores take it.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from kernelpy.errors import CompileError, Location
from kernelpy.ir.ops import ADD, SUB, Op, Rule
from kernelpy.ir.types import ArrayType, DType, Layout

Shape = tuple[int, ...]  # rows and columns, or nothing
_TILE, _MARK = Rule.TILE, Rule.MARK  # looking up a member of an enum is slow


@dataclass(eq=False, slots=True, weakref_slot=True)
class Value:
    dtype: DType
    name: str = field(default="", kw_only=True)  # the user's name for it, if any
    shape: Shape = field(default=(), kw_only=True)

    @property
    def layout(self) -> SharedLayout | None:
        return None


@dataclass(eq=False, slots=True)
class Const(Value):
    scalar: Any  # a NumPy scalar
    value: Any  # the same as a Python number


@dataclass(eq=False, slots=True)
class Param(Value):
    """A scalar from the launch's argument block, which is a row of 8-byte slots."""

    slot: int
    is_size: bool = False
    is_python: bool = False  # a Python int or float, which the kernel sees as a `PythonType`
    part: int = 0  # 1 for the imaginary part of a complex argument


class Id(enum.Enum):
    GLOBAL = "global_id"
    LOCAL = "local_id"
    GROUP = "group_id"


@dataclass(eq=False, slots=True)
class Position(Value):
    """The thread's index along one axis, like CUDA's `threadIdx.x`. A GPU's own indices are unsigned."""

    id: Id
    axis: int
    group_size: int

    def count(self, size_limit: int) -> int:
        """The position is at least 0, and below this."""
        if self.id is Id.LOCAL:
            return self.group_size
        threads: int = min(size_limit, self.dtype.max) if self.dtype.kind == "i" else self.dtype.max
        return -(-threads // self.group_size)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Cell:
    dtype: DType
    name: str
    shape: Shape = ()


class Space(enum.Enum):
    GLOBAL = "global"
    SHARED = "shared"
    LOCAL = "local"


@dataclass(eq=False, slots=True, weakref_slot=True)
class Buffer:
    """An array. Strides count elements. An argument has a `type`, and its address is in `slot`."""

    dtype: DType
    name: str
    space: Space
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]
    type: ArrayType | None = None
    slot: int = -1
    is_complex: bool = False  # its last axis has the two parts of a number, which on a GPU are an aligned pack

    @property
    def has_aligned_rows(self) -> bool:
        is_aligned = self.type is not None and self.type.layout is Layout.ALIGNED and self.type.ndim > 0
        return is_aligned and not self.is_complex

    @property
    def size(self) -> int:
        """The number of elements in a shared or local array."""
        return math.prod(length.value for length in self.shape if isinstance(length, Const))


@dataclass(frozen=True, slots=True)
class Message:
    """What a `check` or `report` says: a `str.format` template, and the exception that carries it."""

    template: str
    error: type[Exception] | None = None  # None prints
    is_explicit: bool = False  # from an `assert` or a `raise`, and not added by the compiler


@dataclass(frozen=True, slots=True)
class Native:
    """A backend's own function, by its name, or its own assembly."""

    template: str
    buffers: tuple[Buffer, ...] = ()  # that it uses
    updates: int = 0  # this many of the last operands are the first values of the results


@dataclass(frozen=True, eq=False, slots=True)
class SharedLayout:
    """A tile's place in shared memory, padded to this shape, and swizzled as the tensor cores want it."""

    dtype: DType
    name: str
    shape: Shape
    is_tf32: bool = False  # elements are rounded on their way in


@dataclass(frozen=True, slots=True)
class MatrixInstruction:
    """Adds the product of an `a` of `rows` by `depth` and a `b` to some columns of a `total`."""

    a: DType
    b: DType
    total: DType
    rows: int
    depth: int
    is_asynchronous: bool = False
    most_terms: int | None = None  # that it may add up itself, if it keeps fewer digits than `total` has

    def __str__(self) -> str:
        return f"{'wgmma' if self.is_asynchronous else 'mma.sync'}.m{self.rows}k{self.depth}.{self.a}.{self.b}"


@dataclass(frozen=True, slots=True)
class LaneOrder:
    """The lanes that a shuffle picks, numbered through both its operands."""

    lanes: tuple[int, ...]


Subject = Cell | Buffer | Message | Native | LaneOrder | SharedLayout | MatrixInstruction


@dataclass(eq=False, slots=True)
class Instr(Value):
    op: Op
    args: tuple[Value, ...] = field(repr=False)  # which would spell out all that it is computed from
    target: Subject | None = None
    where: Location | None = None
    fast: bool = False  # may be fused, reordered or approximated

    def __post_init__(self) -> None:
        if (rule := self.op.rule) is _TILE:
            self.shape = constants(self.args[:2])
        elif type(self.target) is Cell:
            self.shape = self.target.shape
        elif rule is _MARK:
            self.shape = self.args[0].shape
        else:
            for arg in self.args:
                if arg.shape:
                    self.shape = broadcast(self.shape, arg.shape)

    @property
    def layout(self) -> SharedLayout | None:
        return self.target if isinstance(self.target, SharedLayout) else None

    @property
    def cell(self) -> Cell:
        assert isinstance(self.target, Cell)
        return self.target

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.target, Buffer)
        return self.target

    @property
    def indices(self) -> tuple[Value, ...]:
        """The operands of a memory access that pick the element."""
        assert self.op.rule is not Rule.TILE
        return self.args[: len(self.buffer.shape)]

    @property
    def message(self) -> Message:
        assert isinstance(self.target, Message)
        return self.target


@dataclass(eq=False, slots=True)
class If:
    condition: Value
    then: Block = field(default_factory=list)
    otherwise: Block = field(default_factory=list)
    where: Location | None = None


@dataclass(eq=False, slots=True)
class For:
    """Runs `body` for each `index` in Python's `range(start, stop, step)`; never, if `step` is 0."""

    index: Value
    start: Value
    stop: Value
    step: Value
    body: Block = field(default_factory=list)
    where: Location | None = None


@dataclass(eq=False, slots=True)
class Loop:
    """Repeats `body` until a `Break`."""

    body: Block = field(default_factory=list)
    where: Location | None = None


@dataclass(eq=False, slots=True)
class Scope:
    """Runs `body` once. Python's `return` and `continue` are breaks from a scope."""

    body: Block = field(default_factory=list)
    where: Location | None = None


@dataclass(eq=False, slots=True)
class Break:
    target: Breakable
    where: Location | None = None


Breakable = For | Loop | Scope
Statement = Instr | If | For | Loop | Scope | Break
Block = list[Statement]


@dataclass(eq=False)
class Program:
    name: str
    body: Block
    grid: tuple[Value, ...] = ()  # threads along each axis; whole workgroups, if there are any
    workgroup: tuple[int, ...] | None = None
    arrays: tuple[Buffer, ...] = ()  # the array arguments
    slots: int = 0  # in the argument block
    size_limit: int = 2**63 - 1  # no length of the grid or of an array exceeds it
    checked: bool = True
    fast_math: bool = False
    flat: bool = False  # memory ops take one offset, in elements, where they took an index for each axis
    # What `passes.sizes` has learnt about a launch on a GPU.
    most_coarsening: int = 1  # that leaves enough threads to fill it
    joinable: Mapping[int, int] = field(default_factory=dict)  # with tiles: how many threads along each axis can be one
    small_arrays: Mapping[Buffer, int] = field(default_factory=dict)  # often updated, each with a bound on its size
    rereads_rows: bool = False  # each workgroup does, and they stay in the cache only if few run at a time
    resident_threads: int = 0  # that it holds at once
    coarsening: int = 1  # each thread stands for this many along the last axis, and has the position of the first
    resident_groups: int = 0  # if not 0, only so many workgroups run, and they take turns at the work of the others
    combined_in: Mapping[Buffer, tuple[str, ...]] = field(default_factory=dict)  # where updates meet before memory
    hardware_threads: int = 0  # in each workgroup of a GPU, once the grid is linear
    marks_derivatives: bool = False  # it is for `passes.vjp`, and may have `detach` and `with_slope`
    is_lockstep: bool = False  # the workgroup is one vector of a CPU

    def positions(self, id: Id) -> list[Position]:
        return [position(id, axis, length.dtype, self.workgroup) for axis, length in enumerate(self.grid)]

    def whole_grid(self, launched: Sequence[int]) -> tuple[int, ...]:
        """The grid of a launch, plus the last axis that lowering tiles adds for the threads of a workgroup."""
        return (*launched, *constants(self.grid[len(launched) :]))


def const(dtype: DType, value: Any) -> Const:
    """The constant of `dtype` nearest to `value`. Equal constants are the same object."""
    if type(value) is int and dtype.is_integer:
        return _integer_const(dtype, value)
    scalar = value if isinstance(value, np.generic) and value.dtype == dtype.dtype else dtype(value)
    return _const_from_bytes(dtype, scalar.tobytes())


@lru_cache(maxsize=4096)
def _integer_const(dtype: DType, value: int) -> Const:
    return _const_from_bytes(dtype, dtype(value).tobytes())


_constants: WeakValueDictionary[tuple[DType, bytes], Const] = WeakValueDictionary()


def _const_from_bytes(dtype: DType, data: bytes) -> Const:
    found = _constants.get((dtype, data))
    if found is None:
        scalar = np.frombuffer(data, dtype.dtype)[0]
        found = _constants[dtype, data] = Const(dtype, scalar, scalar.item())
    return found


def is_const(value: Value, number: float) -> bool:
    return isinstance(value, Const) and value.value == number


def low_bit_mask(value: Value) -> int | None:
    """`n`, if `value` is the integer constant `2**n - 1`."""
    is_mask = isinstance(value, Const) and value.value >= 0 and value.value & (value.value + 1) == 0
    return value.value.bit_length() if is_mask and isinstance(value, Const) else None


def base_and_offset(index: Value) -> tuple[Value, int]:
    """Splits `i + 3` into `(i, 3)`."""
    if isinstance(index, Instr) and index.op in (ADD, SUB) and isinstance(step := index.args[1], Const):
        return index.args[0], step.value if index.op is ADD else -step.value
    return index, 0


def constants(values: Sequence[Value]) -> tuple[Any, ...]:
    numbers = tuple(value.value for value in values if isinstance(value, Const))
    assert len(numbers) == len(values)
    return numbers


def broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, dict.fromkeys(filter(None, shapes))))
        raise CompileError(f"tiles of shapes {listed} do not fit together", "Lengths must be equal, or 1.") from None


def position(id: Id, axis: int, dtype: DType, workgroup: tuple[int, ...] | None) -> Position:
    """A thread's position in a program with this workgroup. Equal positions are the same object."""
    return interned_position(id, axis, dtype, workgroup[axis] if workgroup and id is not Id.GLOBAL else 1)


@cache
def interned_position(id: Id, axis: int, dtype: DType, group_size: int) -> Position:
    return Position(dtype, id, axis, group_size, name=f"{id.value}{axis}")


def fixed_buffer(dtype: DType, name: str, space: Space, shape: Sequence[int], index_type: DType) -> Buffer:
    """A shared or local array in C order."""
    if dtype.is_complex:
        return replace(fixed_buffer(dtype.real, name, space, (*shape, 2), index_type), is_complex=True)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    lengths, steps = (tuple(const(index_type, n) for n in numbers) for numbers in (shape, strides))
    return Buffer(dtype, name, space, lengths, steps)
