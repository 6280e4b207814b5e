"""What a user might write first. `installing.py` runs it, and checks its types, against each installed copy."""

import sys
from pathlib import Path
from typing import Annotated, NamedTuple, assert_type

import numpy as np

import kernelpy as kp
import tensor as T
from kernelpy import kernel, tile
from kernelpy.testing import check_parity
from tensor import nn


@kernel
def saxpy(a: float, x: kp.Array, y: kp.Array, out: Annotated[kp.Array, kp.Array[kp.f32, 1]]) -> None:
    i = kp.global_id()
    out[i] = a * x[i] + y[i]


@kp.autotune(workgroup=[32])
@kp.kernel
def sum_of_roots(x: kp.Array, out: kp.Array, times: kp.Const) -> None:
    part = kp.local(1, kp.f32)
    for _ in kp.unroll(range(times)):
        part[0] += kp.sqrt(x[kp.global_id()])
    total = kp.group_sum(part[0])
    if kp.local_id() == 0:
        kp.atomic_add(out, 0, total)


class Bodies(NamedTuple):
    position: kp.Array
    wind: kp.vec3


@kernel(fast_math=True)
def drift(bodies: Bodies, dt: Annotated[float, kp.f32]) -> None:
    i = kp.global_id()
    step = dt * kp.normalize(bodies.wind) - kp.vec3(0.0, bodies.wind.y, 0.0)
    bodies.position[i] = kp.vec3(bodies.position[i]) + step


@kernel
def square(a: kp.Array, out: kp.Array) -> None:
    block = tile.load(a, (0, 0), (16, 16))
    tile.store(out, (0, 0), block @ block)


def run_kernels(device: str) -> None:
    x, y, out = np.ones((3, 1000), np.float32)
    saxpy[1000](2.0, x, y, out, device=device)
    assert (out == 3).all()
    check_parity(saxpy, 1000, (2.0, x, y, out), devices=[device])

    d_x = np.zeros_like(x)
    kp.vjp(saxpy)[1000](2.0, x, y, out, grads={"out": y, "x": d_x}, device=device)
    assert (d_x == 2).all()

    total, position = kp.zeros(1, kp.f32, device), kp.zeros((4, 3), device=device)
    sum_of_roots[64](x, total, times=2)
    assert abs(total.numpy()[0] - 128) < 1e-3
    with kp.capture(device) as graph:
        drift[4](Bodies(position, kp.vec3(2.0, 0.0, 0.0)), 0.5)
        largest = kp.lib.max(position[:, 0])
    graph.replay()
    assert abs(largest.numpy() - 0.5) < 1e-6

    matrix, product = np.ones((2, 16, 16), np.float32)
    square[1](matrix, product, device=device)
    assert (product == 16).all()
    assert "__global__" in square.source("cuda", matrix, product)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x: T.Tensor) -> T.Tensor:
        return self.last(nn.relu(self.first(x)))


def train(device: str) -> None:
    T.manual_seed(0)
    model = Network().to(device)
    optimiser = T.optim.Adam(model.parameters(), lr=0.05)
    x = T.randn(32, 4, device=device)
    labels = T.astype(x[:, 0] > 0, T.int32)

    @T.jit
    def step(x: T.Tensor, labels: T.Tensor) -> T.Tensor:
        optimiser.zero_grad()
        loss = nn.cross_entropy(assert_type(model(x), T.Tensor), labels)
        loss.backward()
        optimiser.step()
        return loss

    losses = [assert_type(step(x, labels), T.Tensor).item() for _ in range(20)]
    assert losses[-1] < losses[0] / 2, losses

    with T.no_grad():
        assert assert_type((T.exp(-x) @ x.T + 1).sum(axis=0), T.Tensor).shape == (32,)
    T.save(model.state_dict(), "model.safetensors")
    model.load_state_dict(T.load("model.safetensors"))
    T.export(model, x, to=device)
    assert all(Path(device, name).stat().st_size for name in ("kernelpy.js", "kernelpy.d.ts", "index.html"))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        run_kernels(name)
        train(name)
        print(f"kernelpy {kp.__version__} ran on {name}, from {Path(kp.__file__).parent}")
