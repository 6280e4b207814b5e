"""Whole programs that no example covers, written as the docs teach."""

import numpy as np
import pytest

import kernelpy as kp
from benchmarks.kernels import sparse_product
from tests.support.devices import only_on


def test_a_csr_matrix_times_a_vector(device):
    sparse, random = pytest.importorskip("scipy.sparse"), np.random.default_rng(0)
    dense = random.integers(-9, 9, (257, 101)) * (random.random((257, 101)) < random.random((257, 1)) ** 4)
    a, x = sparse.csr_array(dense.astype(np.float32)), np.arange(101, dtype=np.float32)
    out = np.full(257, np.nan, np.float32)
    sparse_product[257](a.indptr, a.indices, a.data, x, out, device=device)
    np.testing.assert_array_equal(out, dense @ x)
    with pytest.raises(TypeError, match=r"csr_array; pass the arrays .* \.indptr"):
        sparse_product[257](a, a.indices, a.data, x, out, device=device)


SIDE = 8  # cells along each side of the unit square


def cell_at(position):
    return int(position.x * SIDE), int(position.y * SIDE)


@kp.kernel
def count(positions, counts, ranks):
    i = kp.global_id()
    column, row = cell_at(kp.vec2(positions[i]))
    ranks[i] = kp.atomic_add(counts, row * SIDE + column + 1, 1)


@kp.kernel
def place(positions, starts, ranks, by_cell):
    i = kp.global_id()
    column, row = cell_at(position := kp.vec2(positions[i]))
    by_cell[starts[row * SIDE + column] + ranks[i]] = position


@kp.kernel
def repel(by_cell, starts, positions, dt):
    i = kp.global_id()
    column, row = cell_at(position := kp.vec2(positions[i]))
    first, stop, force = max(column - 1, 0), min(column + 2, SIDE), kp.vec2(0.0, 0.0)
    for near in range(max(row - 1, 0), min(row + 2, SIDE)):
        for j in range(starts[near * SIDE + first], starts[near * SIDE + stop]):
            apart = position - kp.vec2(by_cell[j])
            force += apart * max(1 - SIDE * kp.norm(apart), 0)
    positions[i] = position + dt * force


def test_particles_in_a_neighbour_grid_move_as_with_all_pairs(device):
    n, dt = 301, 0.1
    start = np.random.default_rng(0).uniform(0.05, 0.95, (n, 2)).astype(np.float32)
    positions, expected = kp.asarray(start.copy(), device=device), start.astype(np.float64)
    ranks, by_cell = kp.empty(n, kp.i32, device), kp.empty((n, 2), kp.f32, device)
    for _ in range(3):
        counts = kp.zeros(SIDE * SIDE + 1, kp.i32, device)
        count[n](positions, counts, ranks)
        starts = kp.lib.cumsum(counts)
        place[n](positions, starts, ranks, by_cell)
        repel[n](by_cell, starts, positions, dt)
        apart = expected[:, None] - expected
        expected += dt * (apart * np.maximum(1 - SIDE * np.linalg.norm(apart, axis=2, keepdims=True), 0)).sum(1)
    np.testing.assert_allclose(positions.numpy(), expected, rtol=0, atol=1e-6)


@kp.kernel(workgroup=(1, 64))
def rms_norm(x, weight, out):
    row, lane, width = kp.global_id(0), kp.local_id(1), x.shape[1]
    squares = 0
    for j in range(lane, width, 64):
        squares += x[row, j] ** 2
    scale = kp.rsqrt(kp.group_sum(squares) / width + 1e-6)
    for j in range(lane, width, 64):
        out[row, j] = x[row, j] * scale * weight[j]


@only_on("cpu", "cuda")
def test_a_fused_norm_has_its_gradient_inside_a_pytorch_model(device):
    torch = pytest.importorskip("torch")
    op = kp.interop.torch_op(rms_norm, outputs=lambda x, _: {"out": (x.shape, x.dtype)}, grid=lambda x, _: (len(x), 64))
    torch.manual_seed(0)
    first, norm, last = model = torch.nn.Sequential(
        torch.nn.Linear(20, 100), torch.nn.RMSNorm(100, 1e-6), torch.nn.Linear(100, 3)
    ).to(device.name)
    torch.nn.init.normal_(norm.weight)
    x = torch.randn(37, 20, device=device.name)
    ours, theirs = (
        [y, *torch.autograd.grad(y.square().mean(), model.parameters())]
        for y in (last(op(first(x), norm.weight)), model(x))
    )
    torch.testing.assert_close(ours, theirs)
