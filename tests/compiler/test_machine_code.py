"""The CPU backend makes its own vectors, for processors and systems other than this one too."""

import math
import re

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.backends.cpu import interrupts, jit, pool
from kernelpy.backends.cpu.emitter import emit
from kernelpy.backends.cpu.machine import Machine
from tests.support.compiling import translation

SSE2 = Machine("x86_64-unknown-linux-gnu", "x86-64")
AVX2 = Machine("x86_64-pc-windows-msvc", "x86-64-v3", "+avx2,+f16c,+fma")
AVX512 = Machine("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx2,+f16c,+fma,+avx512f,+avx512bw")
ARM_LINUX = Machine("aarch64-unknown-linux-gnu", "generic")
ARM_MAC = Machine("arm64-apple-darwin", "apple-m1")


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
    with jit.optimised(emit(translation(kernel, *arguments), machine).text, machine) as module:
        return jit._target_machine(machine).emit_assembly(module)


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


@pytest.mark.parametrize(("machine", "pause"), [(AVX2, "pause"), (ARM_LINUX, "isb")])
def test_the_thread_pool_compiles(machine, pause):
    with jit.optimised(pool.source(machine), machine) as module:
        assert pause in jit._target_machine(machine).emit_assembly(module)


@pytest.mark.parametrize(
    ("machine", "registers"),
    [(SSE2, ["xmm15"]), (AVX2, ["ymm0", "ymm15"]), (AVX512, ["zmm0", "zmm31", "k7"]), (ARM_MAC, [])],
    ids=lambda value: getattr(value, "model", ""),
)
def test_a_poll_restores_every_register_on_x86(machine, registers):
    with jit.optimised(interrupts.source(machine), machine) as module:
        text = jit._target_machine(machine).emit_assembly(module)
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
    text = assembly(powers, machine, floats(), floats(), abs)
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
def list_sums(starts, where, x, out, term: kp.Const):
    i, total = kp.global_id(), 0
    for k in range(starts[i], starts[i + 1]):
        total += term(x[where[k]])
    out[i] = total


@pytest.mark.parametrize(("term", "has_lanes"), [(abs, False), (math.sin, True)])
def test_ragged_lists_have_lanes_only_for_arithmetic(term, has_lanes):
    indices = np.zeros((2, 4), np.int32)
    text = assembly(list_sums, AVX512, indices[0].copy(), indices[1].copy(), floats(), floats(), term)
    assert ("vaddps" in text) == has_lanes


def test_scalar_code_wraps_and_checks_its_indices():
    starts, x, out = np.int32([0, 2, 2, 3]), np.float32([1, -2, 4]), np.full(3, np.nan, np.float32)
    list_sums[3](starts, np.int32([0, -2, -1]), x, out, abs)
    assert out.tolist() == [3, 0, 4]
    with pytest.raises(IndexError, match="index 3 is out of range for axis 0 of x"):
        list_sums[3](starts, np.int32([0, 1, 3]), x, out, abs)
