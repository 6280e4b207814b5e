"""Gradients through gathers, repeated stores, atomics, shared arrays and group operations."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import kernel
from tests.support.devices import require
from tests.support.gradients import assert_gradients, blank, gradients, values


@kernel
def gather(x, index, out):
    i = kp.global_id()
    out[i] = x[index[i]]


@kernel
def scatter(x, index, out):
    i = kp.global_id()
    out[index[i]] = x[i] ** 2


def test_a_gather_sums_its_gradient(device):
    index = np.int32([2, 0, -1, 2])
    found = gradients(gather, 4, device, {"out": np.ones(4, np.float32)}, ["x"], x=blank(3), index=index, out=blank(4))
    assert found["x"].tolist() == [1, 0, 3]
    with pytest.raises(IndexError, match=r"index -7 is out of range for axis 0 of d_x"):
        gradients(gather, 1, device, {"out": values(1)}, ["x"], x=blank(3), index=np.int32([-7]), out=blank(1))


def test_a_scatter_is_right_or_reports_its_race(device):
    assert_gradients(scatter, 4, device, x=values(4), index=np.int32([2, 0, 4, 1]), out=blank(5))
    with pytest.raises(kp.RaceError, match="two threads store one element of out"):
        gradients(scatter, 3, device, {"out": values(3)}, ["x"], x=values(3), index=np.int32([2, 0, 2]), out=blank(3))


@kernel
def overwrites(x, out, out_sum, out_bins):
    i = kp.global_id()
    out[i] = x[i, 0]
    out_sum[i] = x[i, 1]
    for j in range(x.shape[1]):
        out[i] += x[i, j] * x[i, 0]
        if x[i, j] > 1.3:
            out[i] = x[i, j] ** 3 if j % 2 else 0
        out_sum[i] = out_sum[i] - kp.exp(x[i, j])
        kp.atomic_add(out_bins, j % 2, x[i, j] ** 2)


def test_only_the_last_store_and_the_sums_after_it_count(device):
    assert_gradients(overwrites, 9, device, x=values(9, 5), out=blank(9), out_sum=blank(9), out_bins=blank(2))


@kernel
def multiply(x, y, out):
    i = kp.global_id()
    out[i] = x[i] * x[i] * y[-1 - i]


def test_an_array_that_is_passed_twice_has_a_gradient_under_each_name(device):
    x, seeds = np.float32([2, 3, 5]), {"out": np.ones(3, np.float32)}
    found = gradients(multiply, 3, device, seeds, ["x", "y"], x=x, y=x, out=blank(3))
    assert (found["x"].tolist(), found["y"].tolist()) == ([20, 18, 20], [25, 9, 4])
    both = blank(3)
    kp.vjp(multiply)[3](x, x, blank(3), grads=seeds | {"x": both, "y": both}, device=device)
    assert both.tolist() == [45, 27, 24]


@kernel
def stencil(x, out):
    i, j = kp.global_id(0), kp.global_id(1)
    if 0 < i < x.shape[0] - 1 and j > 0:
        out[i, j] = x[i - 1, j] * x[i + 1, j] + kp.sin(x[i, j - 1]) * x[i, j] + x[i, j + 2]


def test_a_stencil(device):
    assert_gradients(stencil, (5, 6), device, x=values(5, 8), out=blank(5, 6))
    assert_gradients(stencil, (3, 4), device, x=values(5, 8), out=blank(5, 6))


def test_a_stencil_adds_atomically_only_beyond_its_grid():
    arrays = values(5, 8), blank(5, 6)
    source = kp.vjp(stencil).source("ir", *arrays, grid=(5, 6), grads={"x": blank(5, 8), "out": blank(5, 6)})
    assert source.count("store @d_x") == 1


@kernel(workgroup=8)
def group_operations(x, out, out_total):
    i = kp.global_id()
    v = x[i]
    while kp.group_sum(v * v) > 2:
        v = v * 0.7 + 0.01 * kp.group_max(v)
    out[i] = kp.group_scan(v) * kp.group_min(v) + kp.subgroup_sum(v) * kp.subgroup_max(x[i])
    total = kp.group_sum(v * x[i])
    if kp.local_id() == 0:
        out_total[kp.group_id()] = total


@kernel(workgroup=8)
def through_shared_memory(x, out):
    inputs, part = kp.shared((2, 4), x.dtype), kp.shared(8, x.dtype)
    i, t = kp.global_id(), kp.local_id()
    inputs[t // 4, t % 4] = kp.sin(x[i])
    kp.barrier()
    part[t] = inputs[t % 2, t // 2] * inputs[0, 1]
    step = 4
    while step > 0:
        kp.barrier()
        if t < step:
            part[t] += part[t + step]
        step //= 2
    if t == 0:
        out[kp.group_id()] = part[0]


def test_group_operations(device):
    assert_gradients(group_operations, 16, device, x=values(16), out=blank(16), out_total=blank(2))


def test_shared_arrays(device):
    assert_gradients(through_shared_memory, 16, device, x=values(16), out=blank(2))


@pytest.mark.parametrize(
    ("body", "is_private"),
    [
        ("out[i] = x[i, 0] * x[i, 1]", True),
        ("out[i] = x[2 * i, 0] * x[2 * i + 1, 0]", True),
        ("out[i] = x[2 * i, 0] * x[2 * i + 2, 0]", False),
        ("for j in range(3): out[i] += x[3 * i + j, 0]", True),
        ("for j in range(4): out[i] += x[3 * i + j, 0]", False),
        ("for j in range(t, len(x), 4): out[i] += x[j, kp.group_id()]", True),
        ("for j in range(t, len(x), 3): out[i] += x[j, kp.group_id()]", False),
        ("for j in range(i, len(x), kp.grid_size()): out[i] += x[j, 0]", True),
        ("out[i] = x[4 * kp.group_id() + t, 0]", True),
        ("out[i] = x[kp.group_id(), 0] if t == 1 else 0", True),
        ("out[i] = x[kp.group_id(), 0] if t != 1 else 0", False),
        ("out[i] = x[t, 0]", False),
        ("out[i] = x[i // 2, 0]", False),
        ("out[i] = x[i - i, 0]", False),
    ],
)
def test_threads_that_provably_read_their_own_elements_need_no_atomics(body, is_private):
    text = f"def reads(x, out):\n    i, t = kp.global_id(), kp.local_id()\n    {body}"
    reads, x = kp.kernel_from_source(text, workgroup=4), values(26, 2)
    source = kp.vjp(reads).source("ir", x, blank(8), grads={"out": blank(8), "x": blank(26, 2)})
    assert ("atomic" not in source) == is_private
    gradients(reads, 8, "reference", {"out": values(8)}, ["x"], x=x, out=blank(8))  # which looks for races


@kernel
def sums_rows(x, out):
    i = kp.global_id()
    for j in range(len(x)):
        out[i] += kp.vec3(x[j]) * x[i, 0]


def test_vectors_are_summed_into_a_row(device):
    assert_gradients(sums_rows, 2, device, x=values(2, 3), out=blank(2, 3))


@kernel
def stencil_with_a_local(x, out):
    i, weight = kp.global_id(), kp.local((), x.dtype)
    weight[()] = i
    out[i] = weight[()] * x[i + 1] + x[i]


def test_a_stencil_does_not_take_its_own_local_array_for_its_neighbours():
    assert_gradients(stencil_with_a_local, 4, "reference", x=values(5), out=blank(4))


@kernel
def scatter_add(x, index, out, out_wide):
    i = kp.global_id()
    out[index[i]] += x[i] ** 2
    out[0] -= kp.sin(x[i])
    out_wide[index[i]] += kp.f64(x[i]) * 3


def test_updates_from_many_threads_are_differentiated(device):
    require(device, kp.f64)
    assert_gradients(
        scatter_add, 5, device, x=values(5), index=np.int32([2, 0, 2, 2, 1]), out=blank(3), out_wide=blank(3)
    )


@kernel(workgroup=6)
def shared_updates(x, index, out):
    t, bins = kp.local_id(), kp.shared(3, x.dtype)
    if t < 3:
        bins[t] = x[t]
    kp.barrier()
    bins[index[t]] += x[t] ** 2
    bins[index[t]] -= x[t] / 4
    kp.barrier()
    bins[index[t]] *= t + 1
    bins[index[5 - t]] /= 2
    kp.barrier()
    bins[index[t]] %= 100
    kp.barrier()
    if t < 3:
        out[t] = bins[t]


def test_updates_of_a_shared_array_that_need_no_old_value_are_differentiated(device):
    assert_gradients(shared_updates, 6, device, x=values(6), index=np.int32([2, 0, 2, 2, 1, 0]), out=blank(3))


@pytest.mark.parametrize("update", ["out[t // 2] *= x[t]", "out[t // 2] *= 2", "s[t // 2] *= x[t]", "s[t // 2] **= 2"])
def test_other_updates_from_many_threads_are_refused(update):
    body = ["t, s = kp.local_id(), kp.shared(4, kp.f32)", "s[t] = x[t]", "kp.barrier()", update, "kp.barrier()"]
    text = "def scales(x, out):\n" + "".join(f"    {line}\n" for line in [*body, "out[t] += s[t]"])
    with pytest.raises(kp.CompileError, match="the gradient of this update needs what") as caught:
        gradients(
            kp.kernel_from_source(text, workgroup=4), 4, "cpu", {"out": values(4)}, ["x"], x=values(4), out=blank(4)
        )
    assert update in str(caught.value)
