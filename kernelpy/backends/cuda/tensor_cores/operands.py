"""The operands of a product, as a thread sees them."""

from __future__ import annotations

from typing import NamedTuple

from kernelpy.backends.cuda.tensor_cores.stages import Stage
from kernelpy.ir.nodes import MatrixInstruction
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.registers import Fragment


class SharedFactor(NamedTuple):
    """Its elements have a *place*, which is a row or a column of the result, and a *step* along the depth."""

    stage: Stage
    runs_along_depth: bool  # its rows in shared memory do
    start: int  # its first step, in the stage

    @property
    def places(self) -> int:
        return self.stage.layout.shape[not self.runs_along_depth]

    def at(self, place: Index, step: Index) -> tuple[Index, Index]:
        """The row and the column in the stage."""
        step += self.start
        return (place, step) if self.runs_along_depth else (step, place)


class Product(NamedTuple):
    """Some steps of the depth, for some columns of the result. The ranges are padded."""

    instruction: MatrixInstruction
    a: SharedFactor | Fragment  # in registers, it is in words
    b: SharedFactor
    steps: range
    columns: range
    width: int  # of the result, without padding
    blocks: int  # of 16 rows, in each warp
    period: int  # the rows from one block to the next
    takes_turn: bool
