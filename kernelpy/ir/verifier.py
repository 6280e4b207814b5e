"""Checks a program against the rules in `nodes` and the op table. A failure is a bug in kernelpy."""

from __future__ import annotations

from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Block,
    Break,
    Buffer,
    Cell,
    Const,
    For,
    If,
    Instr,
    MatrixInstruction,
    Param,
    Position,
    Program,
    Shape,
    Statement,
    Value,
)
from kernelpy.ir.ops import Rule
from kernelpy.ir.tiles import (
    Access,
    Dot,
    Fill,
    Gather,
    MaskedGather,
    Mma,
    MmaWait,
    Move,
    Reduction,
    Transpose,
    operands_of,
)
from kernelpy.ir.traversal import blocks, operands
from kernelpy.ir.types import DType, bool_, i32, void
from kernelpy.ir.updates import AtomicUpdate

_READ_SHARED_TILES = ops.MMA, ops.CONVERT_LAYOUT, ops.TILE_GATHER


class InvalidProgram(Exception):
    pass


def verify(program: Program) -> None:
    _verify_block(program.body, set(), program.flat)


def _verify_block(block: Block, visible: set[object], flat: bool) -> None:
    defined: list[object] = []
    for statement in block:
        problem = _scope_problem(statement, visible) or _type_problem(statement, flat)
        if isinstance(statement, Break) and statement is not block[-1]:
            problem = "statements follow it"
        if problem:
            what = statement.op if isinstance(statement, Instr) else type(statement).__name__
            raise InvalidProgram(f"invalid {what} from {statement.where}: {problem}")
        if isinstance(statement, Instr):
            defined.append(statement.cell if statement.op is ops.DECLARE else statement)
            visible.add(defined[-1])
        for inner in blocks(statement):
            within = {statement, statement.index} if isinstance(statement, For) else {statement}
            visible |= within
            _verify_block(inner, visible, flat)
            visible -= within
    visible.difference_update(defined)


def _scope_problem(statement: Statement, visible: set[object]) -> str | None:
    if any(value not in visible and not isinstance(value, Const | Param | Position) for value in operands(statement)):
        return "an operand is out of scope"
    if isinstance(statement, Break) and statement.target not in visible:
        return "it is outside its target"
    if isinstance(statement, Instr) and statement.op in (ops.READ, ops.WRITE) and statement.cell not in visible:
        return "its cell is out of scope"
    return None


def _type_problem(statement: Statement, flat: bool) -> str | None:
    types = [value.dtype for value in operands(statement)]
    if any(value.layout for value in operands(statement)) and getattr(statement, "op", None) not in _READ_SHARED_TILES:
        return "it takes no tile in shared memory"
    if isinstance(statement, If):
        well_typed = types[0] is bool_
    elif isinstance(statement, For):
        well_typed = types[0].is_integer and set(types) == {statement.index.dtype}
    else:
        well_typed = not isinstance(statement, Instr) or _is_well_typed(statement, flat)
    return None if well_typed else f"its operands are {types}"


def _is_well_typed(instr: Instr, flat: bool) -> bool:
    op, types = instr.op, [arg.dtype for arg in instr.args]
    if op.rule is Rule.TILE:
        return _is_well_typed_tile_op(instr)
    if op in (ops.ASM, ops.ASM_VOLATILE):
        return not instr.shape
    if op.arity not in (None, len(types)) or (op.rule is Rule.VOID) != (instr.dtype is void):
        return False
    if isinstance(instr.target, Cell | Buffer):
        rank = 0 if isinstance(instr.target, Cell) else 1 if flat else len(instr.target.shape)
        if isinstance(op, AtomicUpdate):
            return [instr.dtype, *types[rank:]] == [value.dtype for value in op.inputs]
        indices, values = types[:rank], [*types[rank:], *([instr.dtype] if op.rule is Rule.READ else [])]
        return all(index.is_integer for index in indices) and all(value is instr.target.dtype for value in values)
    if op is ops.CHECK:
        return types[0] is bool_
    if op.rule is Rule.SELECT:
        return types == [bool_, instr.dtype, instr.dtype]
    if op.rule is Rule.SHUFFLE:
        return types == [instr.dtype, i32]
    if op.rule in (Rule.SAME, Rule.MARK, Rule.TEST):
        result = bool_ if op.rule is Rule.TEST else types[0]
        return instr.dtype is result and types[0].kind in op.kinds and all(dtype is types[0] for dtype in types)
    if op is ops.BITCAST and types[0].bits != instr.dtype.bits:
        return False
    return not types or types[0].kind in op.kinds


def _is_well_typed_tile_op(instr: Instr) -> bool:
    dtype, shape = instr.dtype, instr.shape
    match operands_of(instr):
        case Fill(value=value):
            return _fits(value, dtype, ())
        case Transpose(tile=tile):
            return _fits(tile, dtype, shape[::-1])
        case Reduction(tile=tile) as reduction:
            return _fits(tile, dtype, reduction.tile_shape)
        case Dot(rows, columns, k, a, b, addend):
            return _fits(a, a.dtype, (rows, k)) and _fits(b, b.dtype, (k, columns)) and _fits(addend, dtype, shape)
        case Gather(_, _, row, column, fill, tile):
            are_indices = row.dtype.is_integer and _fits(row, row.dtype, shape) and _fits(column, row.dtype, shape)
            return are_indices and _fits(fill, dtype, shape) and tile.dtype is dtype and bool(tile.shape)
        case Access(_, _, _, value, mask, sides, corner):
            array, is_load = instr.buffer, instr.op is ops.TILE_LOAD
            places = [*corner, *(place for side in sides for place in side[1:])]
            is_placed = len(corner) == len(array.shape) and all(_fits(x, array.shape[0].dtype, ()) for x in places)
            return is_placed and _fits(value, array.dtype, () if is_load else shape) and _fits(mask, bool_, shape)
        case Move(tile=tile) as move if instr.op is ops.ASYNC_COPY:
            is_load = isinstance(tile, Instr) and (tile.op is ops.TILE_LOAD or MaskedGather.of(tile) is not None)
            return is_load and instr.layout is not None and _fits(tile, instr.layout.dtype, move.tile_shape)
        case Move(tile=tile) as move:
            return _fits(tile, dtype, move.tile_shape) and bool(tile.layout) != bool(instr.layout)
        case Mma() as mma:
            return isinstance(instr.target, MatrixInstruction) and _suits(mma, instr.target)
        case MmaWait(total=total):
            return _fits(total, dtype, shape)
    return dtype.is_integer if instr.op is ops.TILE_INDEX else instr.layout is not None


def _suits(mma: Mma, instruction: MatrixInstruction) -> bool:
    def fits(factor: Value, dtype: DType, shape: Shape, depth_axis: int, start: int) -> bool:
        if not factor.layout:
            return _fits(factor, dtype, shape) and not start
        is_deep_enough = factor.shape[depth_axis] >= start + mma.k
        return factor.dtype is dtype and is_deep_enough and factor.shape[1 - depth_axis] == shape[1 - depth_axis]

    a_shape = (mma.k, mma.rows) if mma.transposes_a else (mma.rows, mma.k)
    b_shape = (mma.columns, mma.k) if mma.transposes_b else (mma.k, mma.columns)
    are_placed = bool(mma.b.layout) and (bool(mma.a.layout) or not mma.transposes_a)
    a_fits = fits(mma.a, instruction.a, a_shape, not mma.transposes_a, mma.a_start)
    factors_fit = a_fits and fits(mma.b, instruction.b, b_shape, mma.transposes_b, mma.b_start)
    return are_placed and factors_fit and _fits(mma.addend, instruction.total, mma.shape)


def _fits(operand: Value, dtype: DType, shape: Shape) -> bool:
    """Whether it has this type, and broadcasts to this shape."""
    lengths = zip(operand.shape, shape, strict=False)
    return operand.dtype is dtype and len(operand.shape) <= len(shape) and all(n in (1, whole) for n, whole in lengths)
