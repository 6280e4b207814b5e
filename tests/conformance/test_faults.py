"""A bad index or a failed assertion is reported, touches nothing outside the array, and leaves the device usable."""

import inspect

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import require
from tests.support.values import assert_same, counting, for_dtypes, ints


@kp.kernel
def pick(values, index, out):
    out[0] = values[index]


@kp.kernel
def copy(x, out):
    i = kp.global_id()
    out[i] = x[i]


def assert_usable(device):
    out = ints(0)
    pick[1](ints(1, 2, 3), -1, out, device=device)
    device.synchronize()
    assert_same(out, [3])


@pytest.mark.parametrize("checked", [True, False])
def test_raise_gives_its_error_even_in_an_unchecked_kernel(device, checked):
    @kp.kernel(checked=checked, workgroup=2)
    def total(x, out):
        value = x[kp.global_id()]
        if value < 0:
            raise ValueError(f"{value} is negative")
        out[kp.global_id()] = kp.group_sum(value)

    out = ints(0, 0)
    total[2](ints(3, 4), out, device=device)
    assert_same(out, [7, 7])
    with pytest.raises(ValueError, match="in kernel total: -4 is negative"):
        total[2](ints(3, -4), out, device=device)
    assert_usable(device)


def test_the_error_names_the_kernel_line_array_index_and_shape(device):
    with pytest.raises(IndexError) as caught:
        pick[1](ints(1, 2, 3), 3, ints(0), device=device)
    line = inspect.getsourcelines(pick.python_function)[1] + 2
    for part in ("kernel pick", f"line {line}", __file__, "of values", "index 3", "(3,)", "out[0] = values[index]"):
        assert part in str(caught.value)
    assert_usable(device)


@pytest.mark.parametrize(
    "index",
    [-4, 2**31 - 1, -(2**31), 2**32, 2**32 + 1, -(2**63), np.uint32(2**32 - 1), np.uint64(2**64 - 1), np.int8(-128)],
    ids=repr,
)
def test_no_index_wraps_round_into_range(device, index):
    require(device, *[kp.i64] * (np.asarray(index).itemsize == 8 and not -(2**31) <= index < 2**31))
    with pytest.raises(IndexError, match=f"index {index} is"):
        pick[1](ints(1, 2, 3), index, ints(0), device=device)


def test_an_array_that_is_passed_twice_is_named_as_the_line_names_it(device):
    @kp.kernel
    def shift(x, out):
        out[1] = x[0]

    x = ints(0)
    with pytest.raises(IndexError, match="of out"):
        shift[1](x, x, device=device)


def test_an_empty_array_has_no_valid_index(device):
    for index in (0, -1):
        with pytest.raises(IndexError, match=r"\(0,\)"):
            pick[1](ints(), index, ints(0), device=device)


def test_each_axis_is_checked_by_itself(device):
    @kp.kernel
    def element(x, i, j, out):
        out[0] = x[i, j]

    for i, j, message in [(0, 4, "index 4 .* axis 1"), (3, -1, "index 3 .* axis 0"), (1, -5, "index -5 .* axis 1")]:
        with pytest.raises(IndexError, match=rf"{message} of x.*\(3, 4\)"):
            element[1](counting(3, 4), i, j, ints(0), device=device)


@for_dtypes(kp.u8, kp.f32)
def test_one_thread_too_many_is_found_at_every_size(device, dtype):
    for size in (1, 3, 4, 15, 16, 63, 64, 255, 256, 1023, 1024, 70_000):
        for name, lengths in (("x", (size, size + 1)), ("out", (size + 1, size))):
            with pytest.raises(IndexError, match=f"index {size} .* of {name}"):
                copy[size + 1](*(np.zeros(length, dtype) for length in lengths), device=device)


@for_dtypes(kp.u8, kp.i32)
@pytest.mark.parametrize("start", [16, 21])
def test_nothing_outside_a_view_is_touched(device, dtype, start):
    @kp.kernel
    def spill(shift, out):
        out[kp.global_id() + shift] = 9

    for whole in (np.ones(400, dtype), kp.asarray(np.ones(400, dtype), device=device)):
        view = whole[start : start + 13]
        for launch, argument in [(copy, np.zeros(300, dtype)), (spill, 2), (spill, -30), (spill, 2**31 - 50)]:
            with pytest.raises(IndexError):
                launch[300](argument, view, device=device)
                device.synchronize()
        assert (np.delete(np.asarray(whole), np.s_[start : start + 13]) == 1).all()


@pytest.mark.parametrize(
    "statement",
    [
        "x[i] = x[i + 1]",
        "x[i] = x[i - 41]",
        "x[i] = x[min(i + 1, 40)]",
        "x[i] = x[max(i - 50, -41)]",
        "x[i] = x[i % 41 + 1]",
        "x[i] = x[i // 2 + 21]",
        "x[i] = x[kp.u32(i) - 1]",
        "x[i] = x[i * 2**30]",
        "x[i] = x[i + 1] if i + 1 <= len(x) else 0",
        "unused = x[i + 1]",
        "for k in range(len(x) + 1): kp.atomic_add(x, k, 1)",
        "for k in range(i, -42, -1): kp.atomic_add(x, k, 1)",
        "kp.atomic_add(x, i + 1, 1)",
        "own = kp.local(4, kp.i32); own[i % 5] = 1; x[i] = own[0]",
        "x[i] = (1, 2, 3)[i % 4]",
    ],
)
def test_a_check_that_almost_holds_is_not_removed(device, statement):
    faulty = kp.kernel_from_source(f"def faulty(x):\n    i = kp.global_id()\n    {statement}")
    with pytest.raises(IndexError, match="line 3"):
        faulty[40](np.zeros(40, np.int32), device=device)


def test_an_access_that_no_thread_makes_is_no_error(device):
    @kp.kernel
    def careful(x, far, count):
        i = kp.global_id()
        for _ in range(count):
            x[far] = 1
        if x[i] < 0:
            x[i] = x[far] + x[1000]
            assert False  # noqa: B011
        x[i] += 1

    x = counting(21)
    careful[21](x, 10**9, 0, device=device)
    assert_same(x, counting(21) + 1)


@pytest.mark.parametrize("read", [kp.Array.numpy, np.asarray, lambda array: array.device.synchronize()])
def test_an_error_on_device_arrays_surfaces_once_by_the_time_results_are_read(device, read):
    x, out = kp.asarray(ints(1, 2, 3), device=device), kp.zeros(1, kp.i32, device)
    with pytest.raises(IndexError, match="index 7"):
        pick[1](x, 0, out)
        pick[1](x, 7, out)
        pick[1](x, 8, out)
        copy[1](x, out)
        read(out)
    pick[1](x, 1, out)
    assert_same(out.numpy(), [2])


def test_the_error_outlives_its_kernel(device):
    x = kp.zeros(3, kp.i32, device)
    with pytest.raises(IndexError, match="kernel brief"):
        kp.kernel_from_source("def brief(x):\n    x[5] = 1")[1](x)
        x.numpy()


def test_an_assertion_gives_its_text_or_its_message(device):
    def require_small(value, limit):
        assert value < limit, f"{value} is not below {limit / 2:.1f} * 2"

    @kp.kernel
    def validate(x):
        value = x[kp.global_id()]
        assert value >= 0
        assert value != 13, "unlucky {braces}"
        require_small(value, 101)

    x = np.zeros(300, np.int32)
    validate[300](x, device=device)
    for value, message in [(-1, "assert value >= 0"), (13, "unlucky {braces}"), (200, "200 is not below 50.5 * 2")]:
        x[277] = value
        with pytest.raises(AssertionError) as caught:
            validate[300](x, device=device)
        assert str(caught.value).startswith(f"in kernel validate: {message}\n")
    assert_usable(device)


def test_the_values_of_an_error_come_from_one_thread(device):
    @kp.kernel
    def all_fail(x):
        i = kp.global_id()
        assert x[0] > 0, f"<{i} {i} {i}>"

    with pytest.raises(AssertionError, match=r"<(\d+) \1 \1>"):
        all_fail[50_000](ints(0), device=device)


def search_past_the_end(x, out):
    k = kp.global_id()
    while x[k] != 5:
        k += 1
    out[0] = k


def count_for_ever(x, out):
    k = 0
    while True:
        k += x[0] + 1
        assert k < 100 + kp.global_id()


def nest_for_ever(x, out):
    while x[0] == 0:
        for k in range(2**31 - 1):
            if x[k] == 1 + kp.global_id():
                out[0] = k


def nest_deeply_with_atomics(x, out):
    while x[0] == 0:
        while x[1] == 0:
            for _ in range(2**31 - 1):
                for k in range(2**31 - 1):
                    kp.atomic_add(out, 0, x[k])


def nest_deeply_with_barriers(x, out):
    while x[0] == 0:
        for _ in range(2**31 - 1):
            for k in range(2**31 - 1):
                kp.barrier()
                kp.atomic_add(out, 0, x[k])


def wait_at_barriers(x, out):
    k = kp.local_id()
    while kp.group_max(x[k]) == 0:
        kp.barrier()
        k += 1


def fail_alone_between_barriers(x, out):
    part, t = kp.shared(48, kp.i32), kp.local_id()
    for step in range(len(x)):
        part[t + (kp.global_id() == 95 and step == 3)] = step
        kp.barrier()
        kp.atomic_add(out, 0, part[47 - t])
        kp.barrier()


def wait_for_a_thread_that_failed(x, out):
    flag, t = kp.shared(1, kp.i32), kp.local_id()
    if t == 0:
        flag[0] = 0
    kp.barrier()
    while flag[0] == 0:
        kp.barrier()
        if t == 7:
            assert x[0] == 1
            flag[0] = 1
        kp.barrier()


@pytest.mark.parametrize(
    ("function", "workgroup", "error"),
    [
        (search_past_the_end, None, IndexError),
        (count_for_ever, None, AssertionError),
        (nest_for_ever, None, IndexError),
        (nest_deeply_with_atomics, None, IndexError),
        (nest_deeply_with_barriers, 48, IndexError),
        (wait_at_barriers, 48, IndexError),
        (fail_alone_between_barriers, 48, IndexError),
        (wait_for_a_thread_that_failed, 48, AssertionError),
    ],
)
def test_an_error_ends_every_loop_and_hangs_no_barrier(device, function, workgroup, error):
    with pytest.raises(error, match=f"in kernel {function.__name__}"):
        kp.kernel(function, workgroup=workgroup)[96](np.zeros(100, np.int32), ints(0), device=device)
    assert_usable(device)


def test_a_step_of_zero_is_an_error_as_in_python(device):
    @kp.kernel
    def stuck(step, out):
        for k in range(0, 5, step):
            out[0] += k

    with pytest.raises(ValueError, match="step of range"):
        stuck[1](0, ints(0), device=device)


def test_an_unchecked_kernel_drops_assertions_and_keeps_negative_indices(device):
    @kp.kernel(checked=False)
    def rotate(x, out):
        i = kp.global_id()
        assert i < 0
        out[i] = x[i - 1]

    out = np.zeros(37, np.int32)
    rotate[37](counting(37), out, device=device)
    assert_same(out, np.roll(counting(37), 1))


@pytest.mark.parametrize("allocate", [kp.local, kp.shared], ids=["local", "shared"])
@pytest.mark.parametrize("index", [4, -7])
def test_an_index_that_folds_to_a_bad_constant_fails_only_if_it_is_reached(device, allocate, index):
    @kp.kernel(workgroup=1)
    def poke(n, out):
        own = allocate(4, kp.i32)
        own[1] = n
        if n > 3:
            own[n * 0 + index] = 3
        out[0] = own[1]

    out = ints(0)
    poke[1](2, out, device=device)
    assert_same(out, [2])
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        poke[1](9, out, device=device)
