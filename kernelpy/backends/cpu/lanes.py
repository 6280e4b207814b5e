"""The value of an instruction across the lanes of a vector.

Besides its vector, an integer may be known as an *affine index*: lane `k` holds `base + k * stride`. That turns a
gather into one load, and a vector of bounds checks into a scalar test. The form may hold only under a scalar `guard`,
so that it survives wrapping, clamping and division:

    i + 1            base + 1, stride 1
    max(i - 1, 0)    max(base - 1, 0), stride 1, if no lane is clamped; otherwise the access gathers

Then only the paths on which a guard fails need the vector, so in a loop each of them computes it, by a *recipe*.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from kernelpy.backends.cpu.assembly import I1, I32, I64, Function, Operand, sequence
from kernelpy.backends.cpu.instruction_set import emit_op
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, Instr, low_bit_mask
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType, bool_

_MAX_STRIDE = 1 << 16  # so that an affine index of 32-bit lanes wraps at most once
_MAX_RECIPE = 12  # instructions, which each use repeats


class Recipe(NamedTuple):
    emit: Callable[[], Operand]
    length: int


class Lanes(NamedTuple):
    vector: Operand | None  # None if there is a recipe, or if the affine form always holds
    base: Operand | None = None
    stride: int = 0
    guard: Operand | None = None
    recipe: Recipe | None = None

    @staticmethod
    def uniform(scalar: Operand) -> Lanes:
        return Lanes(None, scalar)

    @property
    def is_uniform(self) -> bool:
        return self.is_always_affine and self.stride == 0

    @property
    def is_always_affine(self) -> bool:
        return self.vector is None and self.recipe is None

    @property
    def scalar(self) -> Operand:
        assert self.base is not None
        return self.base


class LaneArithmetic:
    def __init__(self, f: Function, width: int) -> None:
        self.f = f
        self.width = width

    def vector(self, x: Lanes) -> Operand:
        if x.vector is not None:
            return x.vector
        if x.recipe is not None:
            return x.recipe.emit()
        vector = self.f.splat(x.scalar, self.width)
        steps = [lane * x.stride for lane in range(self.width)]
        return self.f.binary("add", vector, sequence(x.scalar.type.element, steps)) if x.stride else vector

    def lane(self, x: Lanes, lane: Operand) -> Operand:
        f, type = self.f, (x.vector or x.scalar).type
        if not x.is_always_affine:
            return f.extract(self.vector(x), lane)
        if x.stride == 0:
            return x.scalar
        lane = f.convert("zext" if lane.type.element_bytes < type.element_bytes else "trunc", lane, type.element)
        return f.binary("add", x.scalar, f.binary("mul", lane, x.stride))

    def leading_mask(self, count: Operand) -> Operand:
        """A mask with `count` lanes on, or all of them."""
        f = self.f
        count = f.convert("trunc", f.intrinsic("smin", count, count.type.constant(self.width)), "i32")
        return f.binary("icmp slt", sequence("i32", range(self.width)), f.splat(count, self.width))

    def first_lane(self, mask: Operand | None) -> Operand:
        if mask is None:
            return I64.constant(0)
        return self.f.intrinsic("cttz", self.f.convert("zext", self.f.mask_bits(mask), "i64"), I1.constant("true"))

    @contextmanager
    def each_lane(self, values: Sequence[Lanes], mask: Operand | None) -> Iterator[tuple[Operand, list[Operand]]]:
        """A loop over the lanes that are on, giving each one's number and values."""
        f = self.f
        columns = [value if value.is_uniform else Lanes(self.vector(value)) for value in values]
        spilled = {}
        for column in columns:
            if column.vector is not None and column.vector.type.element != "i1":
                spilled[column] = f.slot(column.vector.type, "lanes")
                f.store(column.vector, spilled[column])

        def scalar(column: Lanes, lane: Operand) -> Operand:
            if column.vector is None or column not in spilled:
                return self.lane(column, lane)
            return f.load(column.vector.type.scalar, f.offset(spilled[column], column.vector.type.scalar, lane))

        with self._each_set_bit(mask) if mask else f.repeat(I64.constant(0), I64.constant(self.width), "lane") as lane:
            yield lane, [scalar(column, lane) for column in columns]

    @contextmanager
    def _each_set_bit(self, mask: Operand) -> Iterator[Operand]:
        f = self.f
        left, top, end = f.slot(I64, "lanes_left"), f.label("each_lane"), f.label("end_lane")
        f.store(f.convert("zext", f.mask_bits(mask), "i64"), left)
        f.start(top)
        bits = f.load(I64, left)
        f.leave_unless(f.binary("icmp ne", bits, 0), end)
        f.store(f.binary("and", bits, f.binary("sub", bits, 1)), left)
        yield f.intrinsic("cttz", bits, I1.constant("true"))
        f.jump(top)
        f.start(end)

    def shifted(self, x: Lanes, amount: Operand) -> Lanes:
        """`x` plus the same integer in every lane."""
        f = self.f
        vector = None if x.is_always_affine else f.binary("add", self.vector(x), f.splat(amount, self.width))
        return x._replace(vector=vector, recipe=None, base=x.base and f.binary("add", x.base, amount))

    def speculated(self, vector: Operand, stride: int) -> Lanes:
        """`vector`, with a test at run time for whether it is an affine index."""
        base = self.f.extract(vector, I32.constant(0))
        return Lanes(
            vector, base, stride, self.f.all(self.f.binary("icmp eq", vector, self.vector(Lanes(None, base, stride))))
        )

    def apply(
        self, instr: Instr, args: Sequence[Lanes], mask: Operand | None, *, is_index: bool, may_put_off: bool
    ) -> Lanes:
        """The result of a pure instruction. Only an index is worth a guard."""
        f, op, operand = self.f, instr.op, instr.args[-1].dtype
        if all(arg.is_uniform for arg in args):
            return Lanes.uniform(emit_op(f, op, [arg.scalar for arg in args], operand, instr.dtype, instr.fast))
        has_bases = (
            all(arg.base is not None for arg in args) and _can_be_affine(operand) and _can_be_affine(instr.dtype)
        )
        stride = _linear_stride(instr, args) if has_bases else None
        if stride is not None and all(arg.is_always_affine for arg in args):
            return Lanes(None, emit_op(f, op, [arg.scalar for arg in args], operand, instr.dtype), stride)

        def vector() -> Operand:
            vectors = [self.vector(arg) for arg in args]
            if op.partial and mask is not None and not args[1].is_uniform:
                vectors[1] = f.select(mask, vectors[1], vectors[1].type.constant(1))
            return emit_op(f, op, vectors, operand, instr.dtype, instr.fast)

        if not (has_bases and is_index) or (op.partial and not args[1].is_uniform):
            return Lanes(vector())
        stride, guard = (stride, None) if stride is not None else self._guarded_stride(instr, args)
        if stride is None:
            return Lanes(vector())
        for arg in args:
            guard = f.both(guard, arg.guard)
        base = emit_op(f, op, [arg.scalar for arg in args], operand, instr.dtype)
        length = 1 + sum(arg.recipe.length for arg in args if arg.recipe)
        if may_put_off and length <= _MAX_RECIPE:
            return Lanes(None, base, stride, guard, Recipe(vector, length))
        return Lanes(vector(), base, stride, guard)

    def _guarded_stride(self, instr: Instr, args: Sequence[Lanes]) -> tuple[int | None, Operand | None]:
        """The stride of the result, and the condition for it, given that the operands are affine indices."""
        f, op, dtype, x = self.f, instr.op, instr.args[-1].dtype, args[0]
        if op is ops.SELECT:
            return self._chosen(x.scalar, args[1], args[2])
        if op is ops.CAST:
            return x.stride, self._last(x, dtype)[1]
        if op in (ops.LT, ops.LE):
            return 0, self._same_in_all_lanes(op, x, args[1], dtype)
        if op in (ops.EQ, ops.NE):  # no lane is equal
            apart = f.both(
                self._same_in_all_lanes(ops.LT, x, args[1], dtype), self._same_in_all_lanes(ops.LE, x, args[1], dtype)
            )
            return 0, f.both(apart, f.binary("icmp ne", x.scalar, args[1].scalar))
        if op in (ops.MIN, ops.MAX):
            low, high = args if op is ops.MIN else reversed(args)
            stride, guard = self._chosen(emit_op(f, ops.LE, (low.scalar, high.scalar), dtype, bool_), *args)
            return stride, f.both(guard, self._same_in_all_lanes(ops.LE, low, high, dtype))
        if op in (ops.QUOT, ops.SHR_WRAPPING) and args[1].stride == 0:
            return 0, self._same_in_all_lanes(op, x, args[1], dtype)
        if op is ops.AND and (bits := low_bit_mask(instr.args[-1])):
            above = Lanes.uniform(x.scalar.type.constant(bits % dtype.bits))
            return x.stride, self._same_in_all_lanes(ops.SHR_WRAPPING, x, above, dtype)
        return None, None

    def _chosen(self, takes_first: Operand, first: Lanes, second: Lanes) -> tuple[int, Operand | None]:
        """The stride and guard of a choice. If the two strides differ, it speculates on one that is not 0."""
        if first.stride == second.stride:
            return first.stride, None
        return (first.stride, takes_first) if first.stride else (second.stride, self.f.invert(takes_first))

    def _last(self, x: Lanes, dtype: DType) -> tuple[Operand, Operand | None]:
        """The last lane, and whether the affine form gets there without wrapping."""
        if x.stride == 0:
            return x.scalar, None
        last = self.f.binary("add", x.scalar, x.stride * (self.width - 1))
        return last, emit_op(self.f, ops.LE, (x.scalar, last) if x.stride > 0 else (last, x.scalar), dtype, bool_)

    def _same_in_all_lanes(self, op: Op, a: Lanes, b: Lanes, dtype: DType) -> Operand | None:
        """Whether a monotonic op gives the same in every lane, which it does if it does at both ends."""
        f = self.f
        (a_last, a_fits), (b_last, b_fits) = self._last(a, dtype), self._last(b, dtype)
        ends = (emit_op(f, op, pair, dtype, dtype) for pair in ((a.scalar, b.scalar), (a_last, b_last)))
        return f.both(f.both(a_fits, b_fits), f.binary("icmp eq", *ends))


def _can_be_affine(dtype: DType) -> bool:
    return dtype is bool_ or (dtype.is_integer and dtype.bits >= 32)


def _linear_stride(instr: Instr, args: Sequence[Lanes]) -> int | None:
    """The stride of the result, if affine operands always give an affine result."""
    op, strides, last = instr.op, [arg.stride for arg in args], instr.args[-1]
    stride = None
    if not any(strides):
        stride = 0
    elif op in (ops.ADD, ops.SUB):
        stride = strides[0] + (strides[1] if op is ops.ADD else -strides[1])
    elif op in (ops.NEG, ops.NOT):
        stride = -strides[0]
    elif op in (ops.MUL, ops.SHL_WRAPPING) and isinstance(last, Const):
        stride = strides[0] * (last.value if op is ops.MUL else 2 ** (last.value % last.dtype.bits))
    elif op is ops.CAST and instr.dtype.bits <= last.dtype.bits:
        stride = strides[0]
    elif op is ops.SELECT and strides[1] == strides[2]:
        stride = strides[1]
    return stride if stride is not None and abs(stride) <= _MAX_STRIDE else None
