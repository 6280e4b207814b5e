"""Exactly the threads of the grid run, each at its own position."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on
from tests.support.values import SIZES, assert_same, counting, for_dtypes, ints, small_numbers

GUARD = 77


@kp.kernel
def add_one_more(x, out):
    i = kp.global_id()
    out[i] += x[i] + 1


@for_dtypes(kp.u8, kp.f16, kp.f32)
@pytest.mark.parametrize("offset", [16, 3], ids=["aligned", "offset"])
def test_every_size_updates_each_element_once_and_no_other(device, dtype, offset):
    for size in SIZES:
        x, expected = small_numbers(size, dtype), np.full(offset + size + 40, GUARD, dtype)
        on_host, on_device = expected.copy(), kp.asarray(expected, device=device)
        expected[offset : offset + size] += x + 1
        add_one_more[size](x, on_host[offset : offset + size], device=device)
        add_one_more[size](kp.asarray(x, device=device), on_device[offset : offset + size])
        assert_same(on_host, expected, f"{size} on the host")
        assert_same(on_device.numpy(), expected, f"{size} on the device")


@for_dtypes(kp.u8, kp.f32)
def test_a_grid_smaller_than_the_array_leaves_the_rest(device, dtype):
    x = kp.asarray(small_numbers(4200, dtype), device=device)
    for size in SIZES:
        out = kp.zeros(4200, dtype, device)
        add_one_more[size](x, out)
        assert_same(out.numpy(), np.where(np.arange(4200) < size, x.numpy() + 1, 0), f"size {size}")


@kp.kernel
def visit(visits):
    position = tuple(kp.global_id(axis) for axis in range(visits.ndim))
    number = 0
    for axis in kp.unroll(range(visits.ndim)):
        number = number * kp.grid_size(axis) + position[axis]
    visits[position] += number + 1


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 1), (1, 300), (300, 1), (3, 5), (17, 16), (7, 64), (33, 257), (70_000, 2), (0, 3), (3, 0)],
        [(1, 1, 1), (2, 3, 4), (5, 1, 33), (9, 17, 1), (3, 5, 64), (70_000, 1, 1), (1, 70_000, 1), (2, 0, 2)],
    ],
    ids=["2-D", "3-D"],
)
def test_the_axes_of_a_grid_are_numpys(device, shapes):
    for shape in shapes:
        visits = np.zeros(shape, np.int32)
        visit[visits.shape](visits, device=device)
        assert_same(visits, counting(*shape) + 1, f"shape {shape}")


def test_threads_without_a_guard_never_exceed_the_grid(device):
    @kp.kernel
    def census(counts):
        kp.atomic_add(counts, 0, 1)
        kp.atomic_max(counts, 1, kp.global_id(-1) + 1)

    for shape in [*((size,) for size in SIZES), (3, 5), (17, 33), (2, 3, 7)]:
        counts = ints(0, 0)
        census[shape](counts, device=device)
        assert_same(counts, [np.prod(shape), shape[-1]], f"shape {shape}")


@kp.kernel
def positions(out, rank: kp.Const):
    here = out[tuple(kp.global_id(axis) for axis in range(rank))]
    for axis in kp.unroll(range(rank)):
        ids = (kp.global_id, kp.local_id, kp.group_id, kp.group_size, kp.num_groups, kp.grid_size)
        for k, read in enumerate(ids):
            here[axis, k] = read(axis)


@pytest.mark.parametrize(
    ("grid", "workgroup"),
    [
        ((5,), 1),
        ((10,), 3),
        ((201,), 100),
        ((1025,), 1024),
        ((9, 17), (4, 8)),
        ((7, 2), (5, 1)),
        ((3, 20), 16),
        ((3, 4, 11), (2, 3, 5)),
        ((130, 1, 2), (128, 1, 1)),
    ],
    ids=str,
)
def test_a_grid_is_rounded_up_to_whole_workgroups(device, grid, workgroup):
    sizes = workgroup if isinstance(workgroup, tuple) else (1,) * (len(grid) - 1) + (workgroup,)
    whole = tuple(-(-length // size) * size for length, size in zip(grid, sizes, strict=True))
    out = np.full((*whole, len(grid), 6), -1, np.int32)
    positions[grid](out, len(grid), workgroup=workgroup, device=device)
    for axis, (ids, size, length) in enumerate(zip(np.indices(whole), sizes, whole, strict=True)):
        expected = np.broadcast_arrays(ids, ids % size, ids // size, size, length // size, length)
        assert_same(out[..., axis, :], np.stack(expected, axis=-1).astype(np.int32), f"axis {axis}")


def test_the_workgroup_of_a_launch_overrides_the_decorators(device):
    @kp.kernel(workgroup=4)
    def size(out):
        if kp.global_id() == 0:
            out[0] = kp.group_size()

    out, seen = ints(0), []
    for workgroup in (None, 8, None, 8):
        size[1](out, workgroup=workgroup, device=device)
        seen.append(out.item())
    assert seen == [4, 8, 4, 8]


@pytest.mark.parametrize("workgroup", [64, None])
def test_more_workgroups_than_one_webgpu_dimension_holds(device, workgroup):
    @kp.kernel
    def tally(out, threads):
        i = kp.global_id()
        if i < len(out):
            out[i] += i + 1
        else:
            kp.atomic_add(threads, 0, 1)

    size = 4_194_241
    out, spare_threads = np.zeros(size, np.int32), ints(0)
    tally[size](out, spare_threads, workgroup=workgroup, device=device)
    assert np.array_equal(out, np.arange(1, size + 1))
    assert spare_threads.item() == (63 if workgroup else 0)


@only_on("cpu", "cuda")
def test_the_last_of_more_than_two_billion_elements_is_reached(device):
    @kp.kernel
    def mark_the_end(x, out):
        i = kp.global_id()
        if i >= len(x) - 7:
            x[i] = i % 251
        if i == len(x) - 1:
            out[0], out[1] = i, x[-1]

    size = 2**31 + 5
    x, out = kp.empty(size, kp.u8, device), kp.zeros(2, kp.i64, device)
    mark_the_end[size](x, out)
    assert_same(x[-7:].numpy(), [i % 251 for i in range(size - 7, size)])
    assert_same(out.numpy(), [size - 1, (size - 1) % 251])
