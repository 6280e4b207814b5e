"""A sample of each part of the SPIR-V emitter. `--kernelpy-devices=vulkan` runs the whole suite on it."""

import struct

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.testing.programs import check
from kernelpy.testing.programs.generator import generate
from tests.support import spirv, vulkan_host
from tests.support.devices import require
from tests.support.running import assert_as_in_python, combinations
from tests.support.values import assert_same, floats, ints


@pytest.fixture
def vulkan():
    try:
        return kp.device("vulkan")
    except kp.DeviceError as error:
        pytest.skip(str(error))


@kp.kernel(workgroup=64)
def scale(factor, x, out):
    i = kp.global_id()
    if i < len(out):
        größe = factor * x[i]
        out[i] = größe


def test_the_source_is_a_repeatable_binary_with_the_users_names():
    binary = scale.source("spirv", 2.0, floats(1), floats(1))
    assert binary.startswith(struct.pack("<I", 0x07230203))
    assert all(f"{name}\0".encode() in binary for name in ("scale", "factor", "out", "größe"))
    assert kp.kernel(scale.python_function, workgroup=64).source("spirv", 3.0, floats(1, 2), floats(1, 2)) == binary


@pytest.mark.skipif(not spirv.VALIDATOR, reason=spirv.MISSING)
def test_the_validator_takes_a_module_and_refuses_a_damaged_one():
    binary = scale.source("spirv", 2.0, floats(1), floats(1))
    assert spirv.complaint(binary) is None
    assert "OpFunctionEnd" in spirv.complaint(binary[:-4])


@pytest.fixture
def application(vulkan):
    """Runs a module by the rules in docs/vulkan.md, as kernel 7, and gives its log."""
    if not vulkan_host.LOADER:
        pytest.skip("the Vulkan loader was not found")

    def run(binary, slots, arrays, workgroups):
        uniform, log = np.frombuffer(bytearray(struct.pack("<III4x", 7, 1, 0) + slots)), np.zeros(256, np.uint32)
        vulkan_host.dispatch(vulkan.info["adapter"], binary, dict(enumerate([uniform, log, *arrays])), workgroups)
        return log

    return run


@pytest.mark.parametrize("length", [100, 99], ids=["sound", "faulty"])
def test_an_application_can_run_the_binary_as_documented(application, length):
    x, out = np.arange(100, dtype=np.float32), np.zeros(100, np.float32)
    slots = struct.pack("<q f4x 3q 3q", 128, 2.0, 0, length, 1, 0, 100, 1)
    log = application(scale.source("spirv", 2.0, x, out), slots, [x, out], 2)
    assert_same(out, np.where(x < length, 2 * x, 0))
    assert log[:10].tolist() == ([0] * 10 if length == 100 else [1, 1, 0, 0, 7, 0, 99, 0, 99, 0])


def test_an_application_can_run_the_atomics_that_wgpu_cannot_read(application):
    @kp.kernel(workgroup=64)
    def contend(x, cells, owner, seen):
        i, part = kp.global_id(), kp.shared(1, kp.f32)
        if kp.local_id() == 0:
            part[0] = 0
        kp.barrier()
        kp.atomic_add(part, 0, x[i])
        kp.atomic_min(cells, 1, x[i])
        kp.atomic_max(cells, 2, x[i])
        seen[i] = kp.atomic_cas(owner, 0, -1, i)
        kp.barrier()
        if kp.local_id() == 0:
            kp.atomic_add(cells, 0, part[0])

    arrays = x, cells, owner, seen = np.arange(-60, 68, dtype=np.float32), floats(0, 0, 0), ints(-1), ints(*[0] * 128)
    slots = struct.pack("<13q", 128, *(word for array in arrays for word in (0, len(array), 1)))
    assert not application(contend.source("spirv", *arrays), slots, arrays, 2).any()
    assert_same(cells, [x.sum(), -60, 67])
    assert_same(seen, np.where(np.arange(128) == owner[0], -1, owner[0]))


def test_it_is_listed_and_keeps_its_arrays_apart_from_those_of_webgpu(vulkan):
    assert vulkan in kp.devices() and (vulkan.name, vulkan.family) == ("vulkan", "webgpu")
    with pytest.raises(ValueError, match="vulkan"):
        scale[64](2.0, kp.zeros(1, device=vulkan), kp.zeros(1, device="webgpu"))


def test_signed_arithmetic_and_control_flow(vulkan):
    def function(a, b):
        total = 0
        for k in range(abs(b)):
            if k == 5:
                break
            elif k % 2:
                continue
            total += a >> k
        return a // b, a % b, min(a, b), total, a < b

    assert_as_in_python(vulkan, function, *combinations([-7, -1, 0, 6, 2**29], [-9, -2, 1, 3]))


def test_narrow_arrays_atomics_and_group_operations(vulkan):
    @kp.kernel(workgroup=64)
    def summarise(x, flags, totals, lowest):
        i = kp.global_id()
        flags[i] = kp.clz(kp.i32(x[i])) == 0
        kp.atomic_add(totals, 0, kp.group_sum(kp.i32(x[i])))
        kp.atomic_min(lowest, 0, kp.f32(x[i]))

    x, flags, totals, lowest = np.arange(-60, 68, dtype=np.int8), np.zeros(128, bool), ints(0), floats(0)
    summarise[128](x, flags, totals, lowest, device=vulkan)
    assert_same(flags, x < 0)
    assert (totals[0], lowest[0]) == (64 * x.sum(), -60)


def test_prints_and_a_fault_between_barriers(vulkan, capsys):
    @kp.kernel(workgroup=4)
    def walk(steps):
        part = kp.shared(4, kp.i32)
        if kp.local_id() == 0:
            print(kp.f16(0.5), steps[0], steps[0] > 0)
        for _ in range(steps[0]):
            part[steps[1]] = 1
            kp.barrier()

    with pytest.raises(IndexError, match="index 9"):
        walk[4](ints(3, 9), device=vulkan)
    assert capsys.readouterr().out == "0.5 3 True\n"


@pytest.mark.parametrize("number", range(2))
def test_a_generated_program(vulkan, number):
    require(vulkan, kp.i64, kp.f64)
    check(generate(0, number).program(), vulkan)
