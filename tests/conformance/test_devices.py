"""What every device says about itself, where work runs, and what happens at a device's limits."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on
from tests.support.values import DTYPES, assert_same, counting, floats, ints


@kp.kernel
def saxpy(a, x, y, out):
    i = kp.global_id()
    out[i] = a * x[i] + y[i]


def test_a_device_describes_itself(device):
    assert kp.device(device.name) is device is kp.device(f"{device.name}:0")
    assert device.info["adapter"] and isinstance(device.info["driver"], str)
    assert device.info["limits"]["workgroup_threads"] >= 256
    assert not device.supports(np.datetime64)
    assert all(device.supports(dtype) for dtype in DTYPES if device.family != "webgpu" or dtype.itemsize < 8)


def test_a_software_adapter_says_that_it_is_one(device):
    adapter = device.info["adapter"].lower()
    if any(word in adapter for word in ("llvmpipe", "swiftshader", "interpreter")):
        assert device.is_software is True
    elif device in ("cpu", "cuda") or "nvidia" in adapter:
        assert device.is_software is False
    assert device.is_software == repr(device).endswith(", software>")


def test_a_type_is_either_supported_or_refused(device):
    @kp.kernel
    def through(dtype: kp.Const, x):
        x[0] = kp.i32((dtype(x[0]) * 2**30 + 1) - dtype(x[0]) * 2**30)

    for dtype in (kp.i64, kp.u64, kp.f64):
        x = ints(1000)
        if device.supports(dtype):
            through[1](dtype, x, device=device)
            assert_same(x, [1])
        else:
            with pytest.raises(kp.DeviceError, match=str(dtype)):
                through[1](dtype, x, device=device)


def test_launches_are_counted_on_the_device_that_ran_them_and_no_other(device):
    others = [kp.device(name) for name in ("cpu", "reference") if device != name]
    before = [each.launches for each in (device, *others)]
    x, out = counting(100, dtype=np.float32), np.zeros(100, np.float32)
    on_device = kp.asarray(x, device=device)
    for _ in range(3):
        saxpy[100](2.0, x, x, out, device=device.name)
        saxpy[100](2.0, on_device, on_device, on_device)
        saxpy[0](2.0, x, x, out, device=device)
    assert [each.launches for each in (device, *others)] == [before[0] + 6, *before[1:]]
    assert_same(out, 3 * x)
    assert_same(on_device, 27 * x)


def test_numpy_arrays_beside_device_arrays_are_written_when_the_launch_returns(device):
    x, out = kp.asarray(floats(1, 2), device=device), floats(0, 0)
    for a in (2.0, 3.0, 4.0):
        saxpy[2](a, x, floats(10, 20), out)
        assert_same(out, [10 + a, 20 + 2 * a])


def test_a_long_chain_of_launches_keeps_its_order_its_scalars_and_its_temporaries(device):
    @kp.kernel
    def mix(n, x, y, out):
        i = kp.global_id()
        out[i] = x[i - 1] * 3 + y[i] + n

    expected = counting(50)
    x = kp.asarray(expected, device=device)
    for n in range(700):
        out, y = kp.empty(50, kp.i32, device), counting(50) * (n % 2)
        mix[50](n, x, kp.asarray(y, device=device) if n % 2 else kp.zeros(50, kp.i32, device), out)
        x, expected = out, np.roll(expected, 1) * 3 + y + n
    assert_same(x, expected)


def test_a_kernel_with_no_arguments_or_no_effect_runs(device):
    @kp.kernel
    def idle():
        """Nothing but a docstring."""

    launches = device.launches
    idle[5](device=device)
    device.synchronize()
    assert device.launches == launches + 1


def test_too_large_a_workgroup_is_refused_with_the_figure_and_the_limit(device):
    limit = device.info["limits"]["workgroup_threads"]
    with pytest.raises(kp.DeviceError, match=f"{limit + 1}.*{limit}"):
        saxpy[1](1.0, floats(0), floats(0), floats(0), workgroup=limit + 1, device=device)


@pytest.mark.parametrize("space", ["shared", "local"])
def test_too_much_memory_is_refused_with_the_figure_and_the_limit(device, space):
    limit = device.info["limits"][f"{space}_bytes"]

    @kp.kernel(workgroup=1)
    def greedy(x):
        array = getattr(kp, space)(limit // 4 + 4, kp.i32)
        array[x[0]] = 1
        x[0] = array[x[1]]

    with pytest.raises(kp.DeviceError, match=f"{limit + 16}.*{limit}"):
        greedy[1](ints(0, 0), device=device)


def test_an_allocation_that_cannot_succeed_leaves_the_device_usable(device):
    with pytest.raises((MemoryError, kp.DeviceError) if device.family == "webgpu" else MemoryError):
        kp.empty(2**55, kp.f32, device)
    assert_same(kp.zeros(2, kp.f32, device), [0, 0])


@only_on("webgpu")
def test_an_array_just_over_the_binding_limit_works_or_is_refused_with_the_figures(device):
    @kp.kernel
    def mark_ends(x):
        x[0], x[-1] = 1, 2

    limit = min(n for name, n in device.info["limits"].items() if "binding" in name or "array" in name)
    try:
        x = kp.empty(limit // 4 + 1, kp.i32, device)
        mark_ends[1](x)
    except kp.DeviceError as error:
        assert str(limit) in str(error) and str((limit // 4 + 1) * 4) in str(error)
    else:
        assert (x[0].numpy(), x[-1].numpy()) == (1, 2)
