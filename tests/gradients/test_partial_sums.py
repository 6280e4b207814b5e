"""A small gradient keeps its digits, however many threads add to it."""

from typing import NamedTuple

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import kernel
from tests.support.gradients import blank, values

TENTH = np.float32(0.1)  # equal terms round the same way, which is the worst case


@kernel
def affine(a, params, x, out):
    i = kp.global_id()
    out[i] = a * x[i] + params[1, 2]


def test_many_threads_add_to_a_float_and_to_one_element(device):
    n = 30_000_000 if device.family in ("cpu", "cuda") else 100_000 if device == "reference" else 1_000_000
    x = np.broadcast_to(TENTH, n)
    d_a, d_params = np.ones((), np.float32), blank(3, 2).T
    grads = {"out": x, "a": d_a, "params": d_params}
    kp.vjp(affine)[n](2.0, blank(2, 3), x, kp.empty(n, kp.f32, device), grads=grads)
    np.testing.assert_allclose(d_a, 1 + n * 0.01, 1e-5)
    np.testing.assert_allclose(d_params, [[0, 0, 0], [0, 0, n * 0.1]], 1e-5)


class Line(NamedTuple):
    slope: float
    offset: float


def test_a_capture_replays_both_stages_and_only_reads_a_small_output(device):
    @kernel(workgroup=(2, 32))
    def loss(line, total, *scales):
        kp.atomic_add(total, 0, line.slope * kp.global_id(0) + line.offset * scales[0][()])

    total, d_slope, d_shared = (kp.zeros(shape, kp.f32, device) for shape in (1, (), ()))
    d_total, scale = (kp.asarray(x, device=device) for x in (np.float32([2]), np.array(3, np.float32)))
    grads = {"total": d_total, "line.slope": d_slope, "line.offset": d_shared, "scales[0]": d_shared}
    with kp.capture(device, reuse_memory=True) as graph:
        kp.vjp(loss)[100, 64](Line(1.0, 5.0), total, scale, grads=grads)
    graph.replay()
    graph.replay()
    assert graph.launches == 4
    assert [x.numpy().item() for x in (d_total, d_slope, d_shared)] == [2, 4 * 64 * 4950, 4 * 6400 * (3 + 5)]


def test_numpy_arguments_of_a_kernel_that_also_marks_its_stores(device):
    @kernel
    def scatter(a, order, out):
        out[order[kp.global_id()]] = a * kp.global_id()

    order, d_out, d_a = np.arange(5000, dtype=np.int32)[::-1], values(5000), blank()
    kp.vjp(scatter)[5000](2.0, order, blank(5000), grads={"a": d_a, "out": d_out}, device=device)
    np.testing.assert_allclose(d_a, d_out[order] @ np.arange(5000.0), 1e-5)


@pytest.mark.parametrize(("target", "has_doubles"), [("llvm", True), ("cuda", False), ("wgsl", False)])
def test_source_is_that_of_the_first_stage(target, has_doubles):
    grads = {"out": blank(3), "a": blank()}
    text = kp.vjp(affine).source(target, 2.0, blank(2, 3), blank(3), blank(3), grads=grads, grid=10**6)
    assert ("fadd double" if has_doubles else "sums_a") in text
