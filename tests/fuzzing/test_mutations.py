"""Plants faults in the compiler, and expects the fuzzer to find each one.

The programs are numbered, so hypothesis has no say in them. A clue picks those in which a fault could show,
which only saves compiling the rest.
"""

import ast
import functools
import re
from dataclasses import replace

import pytest

from kernelpy.analysis import intervals
from kernelpy.backends.cpu import atomics as cpu_atomics
from kernelpy.backends.cpu import instruction_set as llvm
from kernelpy.backends.cpu import lanes as cpu_lanes
from kernelpy.backends.cpu.scheduling import interior, narrowing, staging
from kernelpy.backends.cuda import instruction_set as cuda
from kernelpy.backends.webgpu import instruction_set as wgsl
from kernelpy.backends.webgpu.shader import legalise_types
from kernelpy.ir import ops
from kernelpy.ir.nodes import const
from kernelpy.lang import operators, promotion
from kernelpy.passes import atomics, jumps, normalise_loops
from kernelpy.passes.combining import tables
from kernelpy.passes.packing import jamming, registers
from kernelpy.testing import ParityError
from kernelpy.testing.programs import Mismatch, check
from kernelpy.testing.programs.comparison import is_refusal
from kernelpy.testing.programs.generator import generate
from kernelpy.testing.programs.series import Family
from kernelpy.testing.programs.series import generate as generate_in_series
from tests.support.devices import only_on

pytestmark = pytest.mark.slow

MAX_TRIES = 25


@functools.cache
def shortest_first(family):
    write = functools.partial(generate_in_series, length=1, family=family) if family else generate
    return sorted((write(0, number).program() for number in range(400)), key=lambda program: len(program.source))


@pytest.fixture
def expect_found(device, monkeypatch):
    """Call it once the fault is planted. The program that finds it must pass without it."""

    def search(clue, family=None):
        # Each copy compiles afresh.
        for program in [program for program in shortest_first(family) if re.search(clue, program.source)][:MAX_TRIES]:
            try:
                check(replace(program), device)
            except (Mismatch, ParityError):
                monkeypatch.undo()
                return check(replace(program), device)
            except Exception as error:
                if not is_refusal(error):
                    raise
        pytest.fail("the fuzzer missed the fault")

    return search


@only_on("cpu")
@pytest.mark.parametrize(
    ("op", "opcodes", "clue"),
    [
        pytest.param(ops.SHR_WRAPPING, ("lshr", "lshr", ""), r" >> 2\)", id="shift loses the sign"),
        pytest.param(ops.MAX, ("@smax", "@smax", "@maximum"), r"max\(kp\.u", id="unsigned max is signed"),
        pytest.param(ops.RINT, ("", "", "@round"), r"rint|round", id="ties round away from zero"),
    ],
)
def test_a_fault_in_the_llvm_table(monkeypatch, expect_found, op, opcodes, clue):
    monkeypatch.setitem(llvm._OPCODES, op, opcodes)
    expect_found(clue)


@only_on("cpu")
def test_idle_lanes_that_take_part_in_an_atomic(monkeypatch, expect_found):
    monkeypatch.setattr(cpu_atomics, "identity", lambda combine, dtype: const(dtype, 1))
    expect_found(r"atomic_\w+\(tally|tally\d+\[.*\] [-+^]= ")


@only_on("cpu")
def test_an_update_that_does_not_try_again(monkeypatch, expect_found):
    same = atomics.have_same_bits
    monkeypatch.setattr(
        atomics, "have_same_bits", lambda b, x, y: same(b, x, x if getattr(x, "op", None) is ops.ATOMIC_CAS else y)
    )
    expect_found(r"tally\d+\[.*\] \*= ")


@only_on("cpu")
def test_an_affine_index_that_is_trusted_past_a_clamp(monkeypatch, expect_found):
    monkeypatch.setattr(cpu_lanes.LaneArithmetic, "_same_in_all_lanes", lambda *_: None)
    expect_found(r"min\(max\(\(*(i|me)\b")


@only_on("cpu")
def test_an_interior_that_takes_the_wrong_side_of_a_clamp(monkeypatch, expect_found):
    right = interior._if_ordered
    monkeypatch.setattr(interior, "_if_ordered", lambda *args, is_rising: right(*args, is_rising=not is_rising))
    expect_found(r"min\(max\(", Family.ARRAYS)


@only_on("cpu")
def test_narrow_lanes_that_overflow(monkeypatch, expect_found):
    monkeypatch.setattr(narrowing._Narrow, "fitting", lambda *_: narrowing.i16)
    expect_found(r"kp\.i32\(", Family.ARRAYS)


@only_on("cpu")
def test_a_strip_that_is_not_fetched(monkeypatch, expect_found):
    monkeypatch.setattr(staging, "_read_first", lambda *_: None)
    expect_found(r"\[x, t\d+ - lag", Family.ARRAYS)


@only_on("webgpu")
@pytest.mark.parametrize(
    ("table", "op", "template", "clue"),
    [
        pytest.param(wgsl._OPS, ops.FLOOR, "trunc({0})", r"kp\.floor", id="floor truncates"),
        pytest.param(wgsl._OPS, ops.CLZ, "firstLeadingBit({0})", r"kp\.clz", id="clz counts from the wrong end"),
        pytest.param(wgsl.ATOMICS, ops.ATOMIC_XOR, "atomicOr", r"atomic_xor\(own", id="atomic xor is or"),
    ],
)
def test_a_fault_in_a_wgsl_table(monkeypatch, expect_found, table, op, template, clue):
    monkeypatch.setitem(table, op, template)
    expect_found(clue)


@only_on("webgpu")
def test_narrow_integers_that_do_not_wrap_in_a_shader(monkeypatch, expect_found):
    monkeypatch.setattr(legalise_types, "_MAY_OVERFLOW", (ops.CAST, ops.BITCAST))
    expect_found(r"= .*kp\.[iu](8|16)\(\w+\) [*+-] ")


@only_on("cuda")
@pytest.mark.parametrize(
    ("table", "op", "template", "clue"),
    [
        pytest.param(cuda._FLOAT, ops.CEIL, "trunc$f({0})", r"kp\.ceil", id="ceil truncates"),
        pytest.param(cuda._WORD, ops.CTZ, "$T(__ffs({0}))", r"kp\.ctz", id="ctz counts from 1"),
        pytest.param(cuda._ATOMICS, ops.ATOMIC_XOR, "atomicOr", r"atomic_xor\(own", id="atomic xor is or"),
    ],
)
def test_a_fault_in_a_cuda_table(monkeypatch, expect_found, table, op, template, clue):
    monkeypatch.setitem(table, op, template)
    expect_found(clue)


@only_on("cuda", "webgpu")
def test_coarsened_threads_that_store_in_reverse(monkeypatch, expect_found):
    store = registers._Registers.store
    monkeypatch.setattr(registers._Registers, "store", lambda self: self.elements.reverse() or store(self))
    expect_found(r"(?s)\A(?!.*(for |while |kp\.local|kp\.group))")


@only_on("cuda", "webgpu")
def test_coarsened_threads_that_skip_their_last_iterations(monkeypatch, expect_found):
    monkeypatch.setattr(jamming, "remaining_iterations", lambda *args: [])
    expect_found(r"in range\(x,", Family.STRIDED)


@only_on("cuda", "webgpu")
def test_a_table_that_is_never_flushed(monkeypatch, expect_found):
    monkeypatch.setattr(tables.Table, "flush", lambda *args: None)
    expect_found("table", Family.STRIDED)


@only_on("cpu")
def test_a_loop_that_makes_an_even_number_of_iterations(monkeypatch, expect_found):
    iterations = normalise_loops.emit_trip_count
    monkeypatch.setattr(
        normalise_loops, "emit_trip_count", lambda b, *bounds: b.emit(ops.AND, iterations(b, *bounds), 6)
    )
    expect_found(r", -2, -2\)")


@only_on("cpu")
def test_a_return_that_only_leaves_the_loop(monkeypatch, expect_found):
    def jump(self, old):
        self.leave_loop() if old.target not in self.scopes else self.b.write(self.flags[old.target], True)

    monkeypatch.setattr(jumps._RemoveScopes, "jump", jump)
    expect_found(r"\n    (for|while) .*(\n {8}.*)*\n {12,}return\n")


@only_on("cpu")
def test_ranges_that_take_every_remainder_for_smaller_than_it_is(monkeypatch, expect_found):
    monkeypatch.setitem(intervals._RULES, ops.MOD, lambda a, b: intervals.Interval(0, 1))
    expect_found(r" % 5 in ")


@only_on("reference")
def test_a_front_end_that_reads_an_operator_wrongly(monkeypatch, expect_found):
    monkeypatch.setitem(operators.BINARY, ast.BitXor, ops.OR)
    expect_found(r" \^ ")


@only_on("reference")
def test_a_front_end_that_promotes_to_the_left_operand(monkeypatch, expect_found):
    promote = promotion.promote
    monkeypatch.setattr(promotion, "promote", lambda a, b: a if a.kind == b.kind else promote(a, b))
    expect_found(r"\(kp\.[iu](8|16)\(.*\) [*+|&^-] ")
