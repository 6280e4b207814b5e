"""The CPU backend makes its own vectors, for processors and systems other than this one too."""

import math
import re

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.backends.cpu import interrupts, jit, pool
from kernelpy.backends.cpu.emitter import emit
from kernelpy.backends.cpu.scheduling.schedule import Schedule
from kernelpy.mathlib.library import definition
from tests.support.compiling import translation
from tests.support.machines import ARM_LINUX, ARM_MAC, AVX2, AVX512, SSE2, candidates


@kp.kernel
def halve_until_small(x, out):
    i = kp.global_id()
    value = x[i]
    while value > 1:
        value *= 0.5
    out[i] = value


@kp.kernel(workgroup=48)
def busy(x, where, out, halves):
    part, i, t = kp.shared(48, x.dtype), kp.global_id(), kp.local_id()
    part[t] = math.exp(x[where[i]])
    kp.barrier()
    halves[i] = kp.group_sum(part[47 - t])
    kp.atomic_max(out, where[i] // where[0], part[t])


def floats():
    return np.zeros(4, np.float32)


def assembly(kernel, machine, *arguments):
    translated = translation(kernel, *arguments)
    return jit.assembly(emit(Schedule(translated.optimised), translated.library, machine).text, machine)


@pytest.mark.parametrize(
    ("machine", "multiply"),
    [
        (SSE2, r"mulps\s.*%xmm"),
        (AVX2, r"vmulps\s.*%ymm"),
        (AVX512, r"vmulps\s.*%zmm"),
        (ARM_LINUX, r"fmul\s+v\d+\.4s"),
        (ARM_MAC, r"fmul\.4s"),
    ],
    ids=lambda value: getattr(value, "model", ""),
)
def test_a_divergent_loop_runs_on_full_vectors(machine, multiply):
    text = assembly(halve_until_small, machine, floats(), floats())
    assert re.search(multiply, text)
    assert "gather" not in text


@pytest.mark.parametrize("machine", [SSE2, AVX2, AVX512, ARM_LINUX, ARM_MAC], ids=lambda machine: machine.model)
def test_barriers_gathers_and_atomics_compile_without_half_helpers(machine):
    text = assembly(busy, machine, floats(), np.zeros(4, np.int32), floats(), np.zeros(4, np.float16))
    assert "run_units" in text
    assert not re.search("truncsfhf|extendhfsf|expf", text)


def test_no_function_takes_a_vector_of_bits_which_could_abort_llvm():
    @kp.kernel(workgroup=32)
    def pick(x, where, out):
        i = kp.global_id()
        out[i] = kp.subgroup_shuffle(x[where[i]] > 0, where[i])

    translated = translation(pick, np.zeros(32, np.int16), np.zeros(32, np.int32), np.zeros(32, bool), grid=32)
    headers = re.findall("define internal .*", emit(Schedule(translated.optimised), translated.library, AVX512).text)
    assert any("gather" in header for header in headers)
    assert not any("x i1>" in header for header in headers)


@pytest.mark.parametrize(("machine", "pause"), [(AVX2, "pause"), (ARM_LINUX, "isb")])
def test_the_thread_pool_compiles(machine, pause):
    assert pause in jit.assembly(pool.source(machine), machine)


@pytest.mark.parametrize(
    ("machine", "registers"),
    [(SSE2, ["xmm15"]), (AVX2, ["ymm0", "ymm15"]), (AVX512, ["zmm0", "zmm31", "k7"]), (ARM_MAC, [])],
    ids=lambda value: getattr(value, "model", ""),
)
def test_a_poll_restores_every_register_on_x86(machine, registers):
    text = jit.assembly(interrupts.source(machine), machine)
    poll = text[text.index("kernelpy_poll:") : text.index("kernelpy_report:")]
    assert "PyErr_CheckSignals" in poll
    assert "vzeroupper" not in poll
    assert all(re.search(rf"\(%r[sb]p\), %{register}\b", poll) for register in registers)


@kp.kernel
def powers(x, out, count: kp.Const):
    factor, product = x[kp.global_id()], 1.0
    for _ in range(count(len(x))):
        product *= factor
    out[kp.global_id()] = product


@pytest.mark.parametrize("machine", [AVX2, AVX512], ids=lambda machine: machine.model)
def test_an_innermost_for_polls_outside_its_body(machine):
    text = re.sub(r"\s*#.*", "", assembly(powers, machine, floats(), floats(), abs))
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t[^j].*\n)*)\tjne\t\1$", text, re.MULTILINE)
    tight = [body for _, body in loops if "vmulps" in body and "vblend" not in body]
    assert "kernelpy_poll" in text
    assert tight
    assert not any("call" in body or "rsp" in body for body in tight)


def test_a_loop_that_ranges_prove_short_does_not_poll():
    assert "kernelpy_poll" not in assembly(powers, AVX2, floats(), floats(), lambda n: min(n, 100))


def test_a_workgroup_of_one_can_loop_on_an_atomic():
    @kp.kernel(workgroup=1)
    def count_up(x):
        while kp.atomic_add(x, 0, 1) < 5:
            pass

    x = np.zeros(1, np.int32)
    count_up[1](x)
    assert x[0] == 6


@kp.kernel
def clamp(x, low, high, out):
    i = kp.global_id()
    out[i] = min(max(x[i], low[0]), high[0]) + max(low[0], high[0])


@pytest.mark.parametrize("machine", [SSE2, AVX2, AVX512], ids=lambda machine: machine.model)
def test_the_greater_of_two_floats_needs_no_branch_on_a_sign(machine):
    text = assembly(clamp, machine, floats(), floats(), floats(), floats())
    assert "maxss" in text
    assert not re.search(r"movd\s+%xmm\d+, %[er]", text)


def test_a_loop_computes_a_vector_of_indices_only_where_it_may_need_one():
    @kp.kernel
    def delayed_sums(x, delays, out):
        t, total = kp.global_id(), 0.0
        for c in range(len(delays)):
            total += x[c, t + delays[c]]
        out[t] = total

    x, delays, out = np.arange(400, dtype=np.float32).reshape(4, 100), np.int32([3, 0, -20, -95]), np.zeros(90, "f4")
    _, *blocks = re.split(r"^(\w+):$", delayed_sums.source("llvm", x, delays, out), flags=re.MULTILINE)
    wrapping = [
        label for label, code in zip(blocks[::2], blocks[1::2], strict=True) if re.search("select.*x i32>", code)
    ]
    assert {label.partition("_")[0] for label in wrapping} == {"rare", "slow"}
    delayed_sums[90](x, delays, out)
    assert np.array_equal(out, sum(row[np.arange(90) + delay] for row, delay in zip(x, delays, strict=True)))


def test_the_rows_of_several_arrays_are_transposed_by_one_function():
    @kp.kernel
    def products(a, b, out):
        i, total = kp.global_id(), 0.0
        for t in range(a.shape[1]):
            total = total * a[i, t] + b[i, t]
        out[i] = total

    a, b = np.empty((2, 4096, 1000), np.float32)
    schedule, *_ = candidates(products, 4096, a.copy(), b.copy(), a[:, 0].copy())
    text = emit(schedule, definition, AVX512).text
    assert [len(re.findall(rf"{use} .*@load_rows", text)) for use in ("define", "call")] == [1, 2]
