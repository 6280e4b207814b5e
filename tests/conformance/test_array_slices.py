"""Slices of arrays in kernels, which are views that are clamped as NumPy's are."""

import itertools

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.ir import ops
from tests.support.compiling import count, translation
from tests.support.values import assert_same, counting

BOUNDS = (-(2**31), -8, -7, -3, -1, 0, 2, 6, 7, 9, 2**31 - 1)
STEPS = (-(2**31), -3, -1, 1, 2, 7, 2**31 - 1)


def listed(view, row):
    for k, element in enumerate(view):
        row[k] = element
    row[-1] = len(view)


def expected_of(x, slices):
    return [[*x[each], *[-1] * (len(x) - len(x[each])), len(x[each])] for each in slices]


@pytest.mark.parametrize("length", [0, 7])
def test_bounds_that_are_known_only_at_run_time(device, length):
    @kp.kernel
    def each_slice(x, bounds, out):
        i = kp.global_id()
        start, stop, step = bounds[i, 0], bounds[i, 1], bounds[i, 2]
        listed(x[start:stop:step], out[0, i])
        listed(x[start:stop], out[1, i])
        listed(x[::step], out[2, i])
        listed(x[:stop:-1][1::step], out[3, i])

    x, bounds = counting(length), list(itertools.product(BOUNDS, BOUNDS, STEPS))
    out = np.full((4, len(bounds), length + 1), -1, np.int32)
    each_slice[len(bounds)](x, np.int32(bounds), out, device=device)
    assert_same(out[0], expected_of(x, [slice(*each) for each in bounds]))
    assert_same(out[1], expected_of(x, [slice(a, b) for a, b, _ in bounds]))
    assert_same(out[2], expected_of(x, [slice(None, None, step) for *_, step in bounds]))
    twice = [x[:stop:-1][1::step] for _, stop, step in bounds]
    assert_same(out[3], [[*each, *[-1] * (length - len(each)), len(each)] for each in twice])


def test_literal_bounds(device):
    cases = [
        (1, None, None),
        (None, -2, 3),
        (-99, 99, 2),
        (0, None, -1),
        (5, 1, -2),
        (4, 2, 1),
        (None, 10**30, -(10**30)),
    ]

    @kp.kernel
    def each_slice(x, out):
        for k, (start, stop, step) in kp.unroll(enumerate(cases)):
            listed(x[start:stop:step], out[k])

    x, out = counting(7), np.full((len(cases), 8), -1, np.int32)
    each_slice[1](x, out, device=device)
    assert_same(out, expected_of(x, itertools.starmap(slice, cases)))


def test_slices_mix_with_indices_along_any_axes_and_are_written_through(device):
    @kp.kernel(workgroup=4)
    def mixed(x, out):
        i, staged = kp.global_id(), kp.shared((2, 8), kp.i32)
        staged[1, ::-2][i] = x[1:, 2, ::-1][-1, i] + x[..., 1][0, i]
        kp.barrier()
        out[:, 1:4][i] = kp.vec3(x[0, i, 2:]) + staged[:, 1::2][1, i] + x[1:, :2].size
        kp.atomic_add(out[::-1, 0], 1, i)

    x, out = counting(3, 4, 5), np.zeros((4, 5), np.float32)
    mixed[4](x, out, device=device)
    middle = x[0, :, 2:] + (x[-1, 2, :0:-1] + x[0, :, 1])[::-1, None] + 20
    assert_same(out, np.column_stack([[0, 0, 6, 0], middle, [0] * 4]).astype(np.float32))


@kp.kernel
def copy_part(x, start, step, out):
    out[kp.global_id()] = x[start:5:step][kp.global_id()]


def test_an_index_is_checked_against_the_slice(device):
    x, out = counting(100), np.zeros(64, np.int32)
    with pytest.raises(IndexError, match=r"out of range for axis 0 of a slice of x, whose shape is \(3,\)"):
        copy_part[64](x, 2, 1, out, device=device)
    with pytest.raises(ValueError, match="slice step cannot be zero"):
        copy_part[1](x, 2, 0, out, device=device)


def test_a_gradient_goes_through_a_slice(device):
    @kp.kernel
    def segment_squares(x, starts, out):
        i, total = kp.global_id(), 0.0
        for value in x[starts[i] : starts[i + 1]][::-2]:
            total += value * value
        out[1:][i] = total

    x, dx, weights = counting(9, dtype=np.float32), np.zeros(9, np.float32), np.float32([9, 1, 10])
    kp.vjp(segment_squares)[2](x, np.int32([0, 4, 9]), weights.copy(), grads=dict(out=weights, x=dx), device=device)
    assert_same(dx, [0, 2, 0, 6, 80, 0, 120, 0, 160])


def test_a_loop_over_a_slice_has_no_check_and_a_private_update_no_atomic():
    @kp.kernel
    def sums(x, first, out):
        for value in x[first : first + 9]:
            out[1:][kp.global_id()] += value

    program = translation(sums, counting(20), 3, counting(9), grid=8).optimised
    assert count(program, ops.ATOMIC_ADD) == 0
    assert count(program, ops.CHECK) == 1


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("x[0.5:]", "must be single integers"),
        ("x[kp.tile.rows(2):]", "must be single integers"),
        ("x[::0]", "step cannot be zero"),
        ("x[:, :, :]", "has 2 axes, but is indexed along 3"),
        ("x[..., ...]", "at most one"),
    ],
)
def test_a_mistake_is_refused_with_its_line(statement, message):
    with pytest.raises(kp.CompileError, match=f"(?s)(?=.*line 2).*{message}"):
        kp.kernel_from_source(f"def wrong(x):\n    {statement}")[1](counting(2, 2))
