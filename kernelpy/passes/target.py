"""What the passes need to know about a backend."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass

from kernelpy.ir.nodes import Program
from kernelpy.ir.ops import Op
from kernelpy.ir.types import DType

# (op, operand type, result type) to a routine that defines it. Operand `n` is the `Param` in slot `n`.
Library = Callable[[Op, DType, DType], Program]


class Stopping(enum.Enum):
    """What a thread that fails a check can do."""

    WORKGROUP = enum.auto()  # end its whole workgroup
    THREAD = enum.auto()  # end itself; barriers do not wait for it
    NOTHING = enum.auto()  # it must still reach every barrier, and each `return` would deepen a driver's nesting


@dataclass(frozen=True, eq=False)
class Target:
    # Whether the backend can emit (op, operand type, result type, fast maths allowed) without the maths library.
    is_legal: Callable[[Op, DType, DType, bool], bool]
    stopping: Stopping
    is_gpu: bool
    lower_tiles: Callable[[Program], Program] | None = None  # unless they go to the registers of a workgroup
    shuffle_width: int = 1  # how many consecutive threads can exchange values without memory; it divides 32
    shared_bytes: int = 16 << 10  # that a workgroup can count on
    most_shared_bytes: float = math.inf  # that it can be given, if that is known before the launch
    core_shared_bytes: int = 96 << 10  # about what the workgroups of one multiprocessor have between them
    launches_spare_groups: bool = False
    proves_uniformity: bool = False  # whether it refuses a barrier under a condition that was read from memory
    has_wide_offsets: bool = False  # 64 bits, which saves scalar code a conversion for each access
    mixes_access_widths: bool = False  # whether single elements can be written to an array that moves in packs
