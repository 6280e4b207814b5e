"""The queues in shared memory through which loaded tiles reach the tensor cores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kernelpy.analysis.effects import exited_regions, use_counts
from kernelpy.backends.cuda.tensor_cores.native import step, value_of
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Block, Buffer, For, Instr, Loop, Program, Statement, Value, const, constants
from kernelpy.ir.traversal import all_blocks, instructions, operands, walk
from kernelpy.ir.types import u32
from kernelpy.passes.tiles.indices import Index, round_up
from kernelpy.passes.tiles.products import factor_loads
from kernelpy.passes.tiles.spreading import is_tf32
from kernelpy.passes.tiles.window import is_of_whole_matrix

MAX_SIDE = 256
BOX_ALIGNMENT = 1024
_MAX_RANK = 5
_MAX_ACCUMULATORS = 128 * 256
_MAX_STAGES = 4
PANEL_BYTES = 128  # of each row


@dataclass
class Ring:
    """The boxes of one load, each with a signal that it is full and one that it is empty."""

    array: Buffer
    rows: int
    columns: int
    repeats: bool  # whether the load is in a loop
    number: int
    stages: int = 1
    start: int = 0
    signals: int = 0

    @property
    def box_bytes(self) -> int:
        return self.array.dtype.itemsize * self.rows * self.columns

    @property
    def map_name(self) -> str:
        return f"kp_map{self.number}"


class Cursor:
    """One side's place in a ring."""

    def __init__(self, b: Builder, ring: Ring) -> None:
        self.b, self.ring = b, ring
        self.count = b.declare(f"{ring.array.name}_boxes", const(u32, 0))

    def wait(self, *, for_room: bool) -> tuple[Index, Index]:
        """Takes the next box. Returns its address, and the signal to give when done with it."""
        b, ring = self.b, self.ring
        count, base = Index(b, b.read(self.count)), Index(b, value_of(b, u32, "kp_boxes(kp_shared)"))
        b.write(self.count, ((count + 1) % (2 * ring.stages)).value)
        stage = count % ring.stages
        full = base + ring.signals + stage * 16
        empty = full + 8
        # Waiting for the phase before the first returns at once, so every box starts empty.
        step(b, "kp_await({0}, {1})", empty if for_room else full, (count // ring.stages + int(for_room)) % 2)
        return base + ring.start + stage * ring.box_bytes, full if for_room else empty


def last_use(block: Block, value: Value) -> Statement:
    return next(outer for outer in reversed(block) if any(value in operands(inner) for inner in walk([outer])))


Obstacles = dict[Instr, str]  # why each product misses the tensor cores


def find_rings(program: Program, period: int) -> tuple[dict[Value, Ring], Obstacles]:
    """A ring for each load that goes only into products which the tensor cores can do."""
    homes = {statement: block for block in all_blocks(program.body) for statement in block}
    loads, uses = factor_loads(program), use_counts(program.body)
    repeated = {s for loop in walk(program.body) if isinstance(loop, For | Loop) for s in walk(loop.body)}

    def can_stage(load: Value) -> bool:
        if load not in loads or not isinstance(load, Instr) or len(load.buffer.shape) > _MAX_RANK:
            return False
        if not is_of_whole_matrix(load):
            return False
        block = homes[load]
        held = block[block.index(load) : block.index(last_use(block, load)) + 1]
        return uses[load] == 1 and not any(map(exited_regions, held))  # a break would skip its release

    rings: dict[Value, Ring] = {}
    obstacles: Obstacles = {}
    for product in (instr for instr in instructions(program.body) if instr.op is ops.TILE_DOT):
        (height, width, depth), (left, right) = constants(product.args[:3]), product.args[3:5]
        if not (left.dtype.is_half or is_tf32(product)):
            obstacles[product] = f"its factors are {left.dtype}, and not f16, bf16 or tf32"
        elif width % 16 or depth % 16 or max(width, depth) > MAX_SIDE or height == 1:
            obstacles[product] = f"it needs several rows, and other sides that are multiples of 16 up to {MAX_SIDE}"
        elif round_up(height, period) * width > _MAX_ACCUMULATORS:
            obstacles[product] = "its result does not fit the registers"
        elif not can_stage(right):
            obstacles[product] = (
                "its right factor is not a plain load from the last two axes of an array, which only it uses"
            )
        else:
            for load, shape in ((left, (round_up(height, period), depth)), (right, (depth, width))):
                if can_stage(load):
                    assert isinstance(load, Instr)
                    rows, columns = shape[::-1] if constants(load.args[2:3])[0] else shape
                    columns = round_up(columns, PANEL_BYTES // load.dtype.itemsize)
                    rings[load] = Ring(load.buffer, rows, columns, load in repeated, len(rings))
    return rings, obstacles


def allot(rings: Sequence[Ring], room: int) -> int | None:
    """Gives each ring as many stages as fit, and its place. Returns the bytes that they take."""
    for stages in range(_MAX_STAGES, 0, -1):
        end = 0
        for ring in rings:
            ring.stages, ring.start = stages if ring.repeats else min(stages, 2), end
            end += ring.stages * ring.box_bytes
        for ring in rings:
            ring.signals, end = end, end + 16 * ring.stages
        if end <= room:
            return end + BOX_ALIGNMENT
    return None
