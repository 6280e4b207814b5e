"""Writes the blocks and variables of one SPIR-V function. A subclass supplies the instructions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kernelpy.backends.vulkan.assembler import Assembler, Words, encode
from kernelpy.backends.vulkan.instruction_set import opcode
from kernelpy.backends.vulkan.numbers import NO_CONTROL, Code, Glsl, Storage
from kernelpy.ir import ops
from kernelpy.ir.nodes import Block, Break, Cell, Const, For, If, Instr, Value, const
from kernelpy.ir.ops import Effect
from kernelpy.ir.types import DType, bool_, void


class Function(ABC):
    def __init__(self, module: Assembler, name: str, parameters: Sequence[Value] = ()) -> None:
        self.module = module
        self.id = module.name(module.new_id(), name)
        self.ids: dict[Value | Cell, int] = {value: module.name(module.new_id(), value.name) for value in parameters}
        self._parameters = parameters
        self._variables: Words = []
        self._words: Words = []
        self._is_open = True  # whether the current block still lacks its jump
        self._loop_ends: list[int] = []

    @abstractmethod
    def operation(self, instr: Instr, args: list[int]) -> int | None:
        """Writes any instruction but those on cells, and gives its value."""

    def finish(self) -> int:
        module, nothing = self.module, self.module.type(void)
        types = [module.type(value.dtype) for value in self._parameters]
        words = encode(
            Code.Function, nothing, self.id, NO_CONTROL, module.shared_type(Code.TypeFunction, nothing, *types)
        )
        for value, type in zip(self._parameters, types, strict=True):
            words += encode(Code.FunctionParameter, type, self.ids[value])
        words += encode(Code.Label, module.new_id()) + self._variables + self._words
        module.functions += words + encode(Code.Return) + encode(Code.FunctionEnd)
        return self.id

    def value(self, value: Value) -> int:
        if value not in self.ids:
            assert isinstance(value, Const)
            self.ids[value] = self.module.constant(value)
        return self.ids[value]

    def do(self, code: Code, *operands: int) -> None:
        self._words += encode(code, *operands)

    def compute(self, code: Code | Glsl, dtype: DType, *operands: int) -> int:
        if isinstance(code, Glsl):
            return self.compute(Code.ExtInst, dtype, self.module.glsl, code, *operands)
        id = self.module.new_id()
        self.do(code, self.module.type(dtype), id, *operands)
        return id

    def address(self, storage: Storage, dtype: DType, base: int, *indices: int) -> int:
        id = self.module.new_id()
        self.do(Code.AccessChain, self.module.pointer(storage, self.module.type(dtype)), id, base, *indices)
        return id

    def variable(self, name: str, type: int) -> int:
        id = self.module.new_id()
        self._variables += encode(Code.Variable, self.module.pointer(Storage.Function, type), id, Storage.Function)
        return self.module.name(id, name)

    def block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Instr):
                self._instr(statement)
            elif isinstance(statement, If):
                self._branch(statement)
            elif isinstance(statement, Break):
                self._jump(self._loop_ends[-1])
            elif isinstance(statement, For):
                self._count(statement)
            else:
                with self._loop() as again:
                    self.block(statement.body)
                    self._start(again)

    def _instr(self, instr: Instr) -> None:
        op, args = instr.op, list(map(self.value, instr.args))
        if op is ops.DECLARE:
            self.ids[instr.cell] = self.variable(instr.cell.name, self.module.type(instr.cell.dtype))
        if op is ops.READ:
            self.ids[instr] = self.compute(Code.Load, instr.dtype, self.ids[instr.cell])
        elif op.effect is Effect.CELL:
            self.do(Code.Store, self.ids[instr.cell], args[0])
        elif (result := self.operation(instr, args)) is not None:
            self.ids[instr] = self.module.name(result, instr.name)

    def _jump(self, label: int) -> None:
        if self._is_open:
            self.do(Code.Branch, label)
        self._is_open = False

    def _start(self, label: int) -> None:
        """Starts a block, into which the current one falls unless it has jumped."""
        self._jump(label)
        self.do(Code.Label, label)
        self._is_open = True

    def _fork(self, condition: int, then: int, otherwise: int, end: int) -> None:
        self.do(Code.SelectionMerge, end, NO_CONTROL)
        self.do(Code.BranchConditional, condition, then, otherwise)
        self._is_open = False

    @contextmanager
    def when(self, condition: int, *, holds: bool = True) -> Iterator[None]:
        inside, end = self.module.new_id(), self.module.new_id()
        self._fork(condition, inside if holds else end, end if holds else inside, end)
        self._start(inside)
        yield
        self._start(end)

    def _branch(self, branch: If) -> None:
        condition = self.value(branch.condition)
        if not (branch.then and branch.otherwise):
            with self.when(condition, holds=bool(branch.then)):
                return self.block(branch.then or branch.otherwise)
        then, otherwise, end = (self.module.new_id() for _ in range(3))
        self._fork(condition, then, otherwise, end)
        for label, side in (then, branch.then), (otherwise, branch.otherwise):
            self._start(label)
            self.block(side)
            self._jump(end)
        self._start(end)

    @contextmanager
    def _loop(self) -> Iterator[int]:
        """Gives the label of the block that leads to the next iteration, which the caller starts after the body."""
        head, body, again, end = (self.module.new_id() for _ in range(4))
        self._start(head)
        self.do(Code.LoopMerge, end, again, NO_CONTROL)
        self._start(body)
        self._loop_ends.append(end)
        yield again
        self._loop_ends.pop()
        self._jump(head)
        self._start(end)

    def _count(self, loop: For) -> None:
        dtype = loop.index.dtype
        counter = self.variable(loop.index.name, self.module.type(dtype))
        self.do(Code.Store, counter, self.value(loop.start))
        with self._loop() as again:
            index = self.ids[loop.index] = self.compute(Code.Load, dtype, counter)
            goes_on = self.compute(opcode(ops.LT, dtype, bool_), bool_, index, self.value(loop.stop))
            with self.when(goes_on, holds=False):
                self._jump(self._loop_ends[-1])
            self.block(loop.body)
            self._start(again)
            index = self.compute(Code.Load, dtype, counter)
            self.do(Code.Store, counter, self.compute(Code.IAdd, dtype, index, self.value(const(dtype, 1))))
