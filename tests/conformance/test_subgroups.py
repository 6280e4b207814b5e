"""Operations over 32 consecutive threads of a workgroup."""

import math

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.testing import ParityError, check_parity
from tests.support.devices import require
from tests.support.values import INTEGERS, assert_same, for_dtypes, random_bits, small_numbers


@kp.kernel
def combine(x, out):
    i = kp.global_id()
    for row, operation in enumerate((kp.subgroup_sum, kp.subgroup_min, kp.subgroup_max, kp.subgroup_scan)):
        out[row, i] = operation(x[i])


@kp.kernel
def shuffle(x, lanes, out):
    i = kp.global_id()
    out[i] = kp.subgroup_shuffle(x[i], lanes[i])


def subgroups(x, workgroup):
    return [part for group in x.reshape(-1, workgroup) for part in np.split(group, range(32, workgroup, 32))]


def combined(x, workgroup):
    return np.hstack([np.broadcast_arrays(s.sum(), s.min(), s.max(), s.cumsum()) for s in subgroups(x, workgroup)])


def shuffled(x, lanes, workgroup):
    pairs = zip(subgroups(x, workgroup), subgroups(lanes, workgroup), strict=True)
    return np.hstack([np.append(s, np.zeros(32, x.dtype))[lane % 32] for s, lane in pairs])


@pytest.mark.parametrize("workgroup", [5, 32, 40, 96])
def test_whole_and_partial_subgroups(device, workgroup):
    @kp.kernel(workgroup=workgroup)
    def vote(x, out):
        i = kp.global_id()
        out[0, i], out[1, i] = kp.subgroup_ballot(x[i] > 0), kp.subgroup_lane()

    n = 2 * workgroup
    x, lanes = small_numbers((2, n), below=200) - 100
    results, moved, votes = np.zeros((4, n), np.int32), np.zeros(n, np.int32), np.zeros((2, n), np.uint32)
    combine[n](x, results, workgroup=workgroup, device=device)
    shuffle[n](x, lanes, moved, workgroup=workgroup, device=device)
    vote[n](x, votes, device=device)
    assert_same(results, combined(x, workgroup).astype(np.int32))
    assert_same(moved, shuffled(x, lanes, workgroup))
    ballots = [np.broadcast_arrays(sum(1 << np.flatnonzero(s > 0)), range(len(s))) for s in subgroups(x, workgroup)]
    assert_same(votes, np.hstack(ballots).astype(np.uint32))


@for_dtypes(kp.bool, kp.i8, kp.bf16, kp.f64)
def test_sums_and_extremes_of_other_types(device, dtype):
    require(device, dtype)
    x = random_bits(64, dtype) if dtype in INTEGERS else small_numbers(64, dtype, below=4)
    out = np.zeros((4, 64), kp.i32 if dtype == kp.bool else dtype)
    combine[64](x, out, workgroup=64, device=device)
    assert_same(out, combined(x if dtype in INTEGERS else x.astype(np.float64), 64).astype(out.dtype))


@for_dtypes(kp.bool, kp.i8, kp.f16, kp.i64, kp.f64)
def test_a_shuffle_moves_types_of_every_width(device, dtype):
    require(device, dtype)
    x = small_numbers(64) % 2 == 0 if dtype == kp.bool else random_bits(64, dtype)
    lanes, out = small_numbers(64, kp.u8), np.zeros(64, dtype)
    shuffle[64](x, lanes, out, workgroup=64, device=device)
    assert_same(out, shuffled(x, lanes, 64))


def test_nan_and_signed_zeros_stay_in_their_subgroup(device):
    x, out = np.zeros(96, np.float32), np.ones((4, 96), np.float32)
    x[41], x[70] = math.nan, -0.0
    combine[96](x, out, workgroup=96, device=device)
    assert_same(out[1:3], np.float32([[0, math.nan, -0.0], [0, math.nan, 0]]).repeat(32, axis=1))


def test_subgroups_follow_c_order_across_rows(device):
    @kp.kernel(workgroup=(8, 12))
    def number(out):
        here = kp.global_id(0), kp.global_id(1)
        out[0][here], out[1][here] = kp.subgroup_lane(), kp.subgroup_scan(1) + kp.subgroup_size()

    out = np.zeros((2, 8, 12), np.int32)
    number[8, 12](out, device=device)
    assert_same(out.reshape(2, -1), np.arange(96, dtype=np.int32) % 32 + np.int32([[0], [33]]))


def test_a_failed_check_before_a_shuffle_is_reported(device):
    with pytest.raises(IndexError):
        shuffle[64](*np.zeros((2, 40), np.int32), np.zeros(64, np.int32), workgroup=64, device=device)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("if kp.local_id() < 32: x[0] = kp.subgroup_sum(1)", "may skip this kp.subgroup_sum"),
        ("if kp.subgroup_ballot(x[0] > 0): kp.barrier()", "depends on kp.subgroup_ballot"),
        ("x[0] = kp.subgroup_shuffle(1, 0.5)", "a lane must be an integer"),
    ],
)
def test_misuse_is_refused(body, complaint):
    with pytest.raises(kp.CompileError, match=complaint):
        kp.kernel_from_source(f"def k(x):\n    {body}", workgroup=64).source("ir", np.zeros(1, np.int32))


def test_parity_allows_a_sums_rounding_through_a_shuffle_and_no_more(device):
    @kp.kernel(workgroup=40)
    def first_prefix(x, out):
        i = kp.global_id()
        out[i] = kp.subgroup_shuffle(kp.subgroup_scan(x[i]), 7)

    def reference(x):
        return np.hstack([np.full(len(s), s[:8].sum()) for s in subgroups(x, 40)])

    arguments = np.random.default_rng(0).random(80, np.float32), np.zeros(80, np.float32)
    check_parity(first_prefix, 80, arguments, devices=[device], reference=reference)
    with pytest.raises(ParityError):
        check_parity(first_prefix, 80, arguments, devices=[device], reference=lambda x: reference(x) * 1.00001)
