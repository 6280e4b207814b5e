"""What the generator covers, and that what it writes can show a fault."""

import ast
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, find, given, settings

import kernelpy.lang
from kernelpy.backends.cuda.emitter import TARGET
from kernelpy.ir import ops
from kernelpy.ir.nodes import Buffer, Space
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import DTYPES
from kernelpy.ir.updates import AtomicUpdate
from kernelpy.lang.operators import BINARY
from kernelpy.passes.packing.coarsening import coarsen_threads
from kernelpy.testing.programs import check, programs
from kernelpy.testing.programs.comparison import results_on
from kernelpy.testing.programs.generator import generate
from kernelpy.testing.programs.shrinking import smaller_failures
from tests.support.compiling import translation

pytestmark = pytest.mark.slow

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def batch():
    return [generate(0, number).program() for number in range(300)]


@pytest.fixture(scope="module")
def translations(batch):
    return [translation(p.kernel, *p.bound_to(p.blocks()), grid=p.grid, for_gpu=True) for p in batch]


@pytest.fixture(scope="module")
def emitted(translations):
    return [instr for each in translations for instr in instructions(each.unoptimised.body)]


def test_a_batch_has_every_op_that_the_front_end_names(emitted):
    trees = [ast.parse(file.read_text()) for file in Path(kernelpy.lang.__file__).parent.rglob("*.py")]
    names = {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    wanted = {op for op in ops.TABLE.values() if op.name.upper() in names} - {ops.RESULT}  # the maths library's
    wanted -= {op for op in wanted if op.rule is ops.Rule.TILE or op in ops.IN_SUBGROUP}  # as docs/testing.md says
    wanted -= {op for op in wanted if op.rule is ops.Rule.MARK}  # no forward kernel has them
    wanted -= {ops.UPDATE}  # each is a store or an atomic by now
    wanted -= {ops.CHECK_RANGE}  # it ends as a `check`, or as nothing
    assert len(wanted) > 70
    assert wanted - {instr.op for instr in emitted} == set()


@pytest.mark.parametrize("space", Space, ids=lambda space: space.value)
def test_a_batch_stores_every_dtype_in_every_kind_of_memory(emitted, space):
    stored = {instr.buffer.dtype for instr in emitted if instr.op is ops.STORE and instr.buffer.space is space}
    assert stored == set(DTYPES)


def test_a_batch_casts_from_and_to_every_dtype(emitted):
    casts = [instr for instr in emitted if instr.op is ops.CAST]
    assert {cast.dtype for cast in casts} == {cast.args[0].dtype for cast in casts} == set(DTYPES)


def test_a_batch_has_every_atomic_on_global_and_shared_memory(emitted):
    found = {(instr.op, instr.target.space) for instr in emitted if isinstance(instr.target, Buffer)}
    assert {(op, space) for op in ops.ATOMICS for space in (Space.GLOBAL, Space.SHARED)} - found == set()


def test_a_batch_has_atomics_of_every_dtype_and_the_updates_that_hardware_lacks(emitted):
    updates = [instr for instr in emitted if isinstance(instr.op, AtomicUpdate)]
    assert {instr.dtype for instr in emitted if instr.op.effect is ops.Effect.ATOMIC} == set(DTYPES)
    assert {instr.buffer.space for instr in updates} == {Space.GLOBAL, Space.SHARED}
    assert {instr.op.combine for instr in updates} >= set(BINARY.values()) - {ops.SUB, ops.AND, ops.OR, ops.XOR}


def test_a_batch_has_every_kind_of_statement_within_every_other(batch):
    holders = (ast.If, ast.For, ast.While, ast.FunctionDef)
    statements = (*holders, ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Assert, ast.Expr, ast.Return)
    statements += (ast.Break, ast.Continue, ast.BoolOp, ast.IfExp)
    nestings = {
        (type(outer), type(inner))
        for program in batch
        for statement in ast.parse(program.source).body[-1].body
        for outer in ast.walk(statement)
        if isinstance(outer, holders)
        for inner in ast.walk(outer)
        if inner is not outer
    }
    assert {(outer, inner) for outer in holders for inner in statements} - nestings == set()
    for depth in (2, 3):
        assert any(f"\n{'    ' * depth}kp.barrier()" in program.source for program in batch)


def test_a_batch_has_every_kind_of_launch(batch, translations):
    launches = {(len(program.grid), bool(program.workgroup)) for program in batch}
    assert launches == {(rank, has_workgroup) for rank in (1, 2, 3) for has_workgroup in (False, True)}
    assert sum(coarsen_threads(each.optimised, TARGET).coarsening > 1 for each in translations) >= 5


def test_most_statements_reach_an_output_and_few_outputs_collapse():
    choose, noticed, outputs = random.Random(0).choice, [], []
    for number in range(20):
        whole = generate(0, number)
        program = whole.program()
        results = results_on("reference", program)
        outputs += [results[name].ravel() for name, data in program.arrays.items() if name.startswith("out")]
        statement = choose([part for part in whole.parts() if part.replacement == "pass"])
        without = results_on("reference", whole.without(statement).program())
        noticed.append(any(block.tobytes() != results[name].tobytes() for name, block in without.items()))
    numbers = np.concatenate([output.astype(float) for output in outputs if output.dtype != bool])
    assert np.mean(noticed) > 0.5
    assert np.mean((numbers == 0) | ~np.isfinite(numbers)) < 0.1


@settings(SEEDED, max_examples=10)
@given(programs())
def test_a_program_stays_well_formed_as_it_loses_parts(program):
    check(program, "reference")


def test_hypothesis_shrinks_a_program():
    quickly = settings(SEEDED, phases=[Phase.generate, Phase.shrink])
    smallest = find(programs(), lambda program: "trace * 31" in program.source, settings=quickly)
    assert smallest.source.count("trace * 31") == 1


def test_a_known_failure_shrinks_to_the_statement_that_causes_it():
    whole = next(d for number in range(100) if "        kp.atomic_max(" in (d := generate(0, number)).program().source)
    *_, smallest = smaller_failures(whole, lambda program: "kp.atomic_max(" in program.source)
    assert smallest.source.count("\n") < 12 < whole.program().source.count("\n")
