"""A gradient keeps its digits, however many terms it has."""

from typing import NamedTuple

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from kernelpy import kernel
from tests.support.devices import only_on
from tests.support.gradients import blank, values

TENTH = np.float32(0.1)  # equal terms round the same way, which is the worst case


def many(device):
    """One f32 would be wrong by 1e-4 after 100,000 tenths, and by 1e-2 after a million."""
    return 30_000_000 if device == "cpu" or not device.is_software else 100_000 if device == "reference" else 1_000_000


@kernel
def affine(a, params, x, out):
    i = kp.global_id()
    out[i] = a * x[i] + params[1, 2]


def test_many_threads_add_to_a_float_and_to_one_element(device):
    n = many(device)
    x = np.broadcast_to(TENTH, n)
    d_a, d_params = np.ones((), np.float32), blank(3, 2).T
    grads = {"out": x, "a": d_a, "params": d_params}
    kp.vjp(affine)[n](2.0, blank(2, 3), x, kp.empty(n, kp.f32, device), grads=grads)
    np.testing.assert_allclose(d_a, 1 + n * 0.01, 1e-5)
    np.testing.assert_allclose(d_params, [[0, 0, 0], [0, 0, n * 0.1]], 1e-5)


@kernel
def look_up(table, indices, out):
    i = kp.global_id()
    out[i] = table[indices[i]]


@pytest.mark.parametrize(("size", "dtype"), [(300, kp.f32), (1_100_000, kp.f16)], ids=str)
def test_a_gather_with_a_hot_element(device, size, dtype):
    n = many(device)
    indices = np.full(n, 7, np.int32)
    indices[::1000] = np.arange(len(indices[::1000])) % size
    d_table, out = np.ones(size, np.float32), kp.empty(n, dtype, device)
    grads = {"out": np.broadcast_to(TENTH, n), "table": d_table}
    kp.vjp(look_up)[n](np.zeros(size, dtype.dtype), indices, out, grads=grads)
    np.testing.assert_allclose(d_table, 1 + np.bincount(indices, minlength=size) * 0.1, 1e-5)


@pytest.mark.parametrize("fast_math", [False, True])
def test_a_long_loop_in_one_thread(device, fast_math):
    @kernel(fast_math=fast_math)
    def weigh(a, before, within, x, out):
        i, total = kp.global_id(), 0
        loaded = before[i]
        for j in range(len(x)):
            total += (a + loaded + within[i]) * x[j]
        out[i] = total

    n = 1500 if device == "reference" else 20_000 if device.is_software else 1_000_000  # lavapipe cuts long loops short
    grads = {"a": blank(), "before": blank(1), "within": blank(1)}
    arguments = 1.0, blank(1), blank(1), np.full(n, TENTH), blank(1)
    kp.vjp(weigh)[1](*arguments, grads={"out": np.float32([1]), **grads}, device=device)
    np.testing.assert_allclose([gradient.item() for gradient in grads.values()], n * 0.1, 5e-6)


@only_on("reference", "cpu", "cuda")
def test_an_infinite_term_in_a_long_loop_stays_infinite(device):
    @kernel
    def scale(a, x, out):
        for j in range(len(x)):
            out[j] = a * x[j]

    d_a, x = blank(), np.float32([1, np.inf, 1])
    kp.vjp(scale)[1](1.0, x, blank(3), grads={"out": np.ones(3, np.float32), "a": d_a}, device=device)
    assert d_a == np.inf


def test_a_tensor_that_is_gathered_from_very_often(device):
    n = many(device) // 10 + 100_000
    table = T.zeros((300, 2), device=device, requires_grad=True)
    (T.nn.embedding(T.full(n, 7, device=device), table) * 0.1).sum().backward()
    np.testing.assert_allclose(table.grad.numpy(), np.outer(np.arange(300) == 7, [n * 0.1] * 2), 1e-5)


@pytest.mark.parametrize(
    ("element", "has_sums"),
    [
        ("x[i, j]", False),
        ("x[i // 2, j - 1] + x[j, 3 * i + n]", False),
        ("sum(x[i + k, j] for k in range(3))", False),
        ("x[i // 5000, j]", True),
        ("x[i, 0]", True),
        ("x[i % 9, j]", True),
        ("x[i * n, j]", True),
        ("x[i + j, 0]", True),
    ],
)
def test_only_an_element_that_may_be_read_often_gets_partial_sums(element, has_sums):
    source = f"def read(x, n, out):\n    i, j = kp.global_id(0), kp.global_id(1)\n    out[i, j] = {element}"
    backward, grads = kp.vjp(kp.kernel_from_source(source)), {"out": blank(3, 3), "x": blank(3, 3)}

    def text(grid):
        return backward.source("cuda", blank(3, 3), 1, blank(3, 3), grads=grads, grid=grid)

    assert ("sums_x" in text((10**4, 10**4))) == has_sums
    assert "sums_x" not in text((30, 30))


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
