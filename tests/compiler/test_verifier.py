import pytest

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Break, If, Loop, Param, Program
from kernelpy.ir.types import bool_, f32, i32
from kernelpy.ir.verifier import InvalidProgram, verify

NUMBER, FLAG = Param(i32, 0), Param(bool_, 1)


def value_after_its_block(b):
    with b.when(FLAG):
        inner = b.emit(ops.NEG, NUMBER)
    b.emit(ops.NEG, inner)


def cell_after_its_block(b):
    with b.when(FLAG):
        cell = b.declare("cell", NUMBER)
    b.read(cell)


def break_outside_its_loop(b):
    b.add(Break(b.add(Loop())))


def statement_after_a_break(b):
    loop = b.add(Loop())
    with b.inside(loop.body):
        b.add(Break(loop))
        b.emit(ops.NEG, NUMBER)


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (value_after_its_block, "operand is out of scope"),
        (cell_after_its_block, "cell is out of scope"),
        (break_outside_its_loop, "outside its target"),
        (statement_after_a_break, "statements follow it"),
        (lambda b: b.emit(ops.ADD, NUMBER, Param(f32, 2)), "operands are"),
        (lambda b: b.emit(ops.SQRT, NUMBER), "operands are"),
        (lambda b: b.write(b.declare("cell", NUMBER), FLAG), "operands are"),
        (lambda b: b.add(If(NUMBER)), "operands are"),
    ],
)
def test_a_broken_rule_is_found(build, problem):
    b = Builder()
    build(b)
    with pytest.raises(InvalidProgram, match=problem):
        verify(Program("broken", b.block))
