"""What each rank runs: `mpiexec -n 2 python ranks.py DEVICE SCENARIO...`."""

import sys

import numpy as np
import pytest
from mpi4py import MPI

import tensor as T
from tensor import distributed as dist


class Model(T.nn.Module):
    def __init__(self, seed, device, width=5):
        super().__init__()
        self.first, self.second, self.unused = T.nn.Linear(3, width), T.nn.Linear(width, 2), T.nn.Linear(1, 1)
        random = np.random.default_rng(seed)
        self.load_state_dict({k: T.asarray(random.normal(size=x.shape)) for k, x in self.state_dict().items()})
        self.register_buffer("scale", T.asarray([seed + 1.0, 2.0]), persistent=False)
        self.register_buffer("count", T.asarray(2**24 + 1 + seed))
        self.to(device)

    def forward(self, x):
        return self.second(T.tanh(self.first(x))) * self.scale


def train(model, rows, after_backward):
    batches = np.random.default_rng(7).normal(size=(3, 8, 3)).astype(np.float32)
    optimiser = T.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for batch in batches:
        optimiser.zero_grad()
        T.mean(T.square(model(T.asarray(batch[rows], device=model.scale.device)))).backward()
        after_backward()
        optimiser.step()
    return {name: x.numpy() for name, x in model.state_dict().items()}


def training(device):
    model, rows = Model(dist.rank(), device), [np.s_[:3], np.s_[3:]][dist.rank()]
    dist.broadcast_parameters(model, root=1, bucket_bytes=90)
    state = train(model, rows, lambda: dist.average_gradients(model, weight=[3, 5][dist.rank()], bucket_bytes=90))
    assert model.unused.weight.grad is None
    assert model.count.item() == 2**24 + 2
    for name, alone in train(Model(1, device), np.s_[:], lambda: None).items():
        np.testing.assert_allclose(state[name], alone, rtol=1e-5, atol=1e-6, err_msg=name)
        np.testing.assert_array_equal(*MPI.COMM_WORLD.allgather(state[name]), name)


def exchanging(device):
    def full(dtype, *by_rank):
        return T.asarray([by_rank[dist.rank()]] * 3, dtype=dtype, device=device)

    tensors = [T.nn.Parameter(full(dtype, 0, 1)) for dtype in (T.bfloat16, T.float32, T.float32)]
    dist.broadcast_parameters(tensors, root=1)
    for scale, x in enumerate(tensors, 1):
        x.grad = full(x.dtype, 2.0**127, scale * 2.0**125 + 2.0**127)  # their sum would overflow
    dist.average_gradients(tensors)
    for scale, x in enumerate(tensors, 1):
        assert (x.tolist(), x.grad.tolist()) == ([1] * 3, [scale * 2.0**124 + 2.0**127] * 3)
    x.grad = full(x.dtype, T.nan, 3)
    dist.average_gradients([x], weight=dist.rank())
    assert x.grad.tolist() == [3] * 3


def keeping_in_step(device):
    rank, norms = dist.rank(), T.nn.ModuleList([T.nn.BatchNorm1d(1, momentum=1, device=device) for _ in range(2)])
    for norm in norms:
        norm(T.asarray([[[0.0], [2.0]], [[3.0], [7.0]]][rank], device=device))
    norms[1].eval()
    dist.average_gradients(norms, weight=[1, 3][rank])
    assert [(norm.running_mean.item(), norm.running_var.item()) for norm in norms] == [(4, 6.5), [(1, 2), (5, 8)][rank]]

    weight = T.ones(1, dtype=T.bfloat16, device=device, requires_grad=True)
    optimiser, weight.grad = T.optim.SGD([weight], lr=2.0**-12), T.full_like(weight, 1 + rank)
    optimiser.step()
    dist.broadcast_parameters(optimiser.state_dict())
    assert optimiser.state_dict()["state.0.master"].item() == 1 - 2.0**-12


def disagreeing(device):
    rank, model = dist.rank(), Model(0, device)
    with pytest.raises(ValueError, match=r"rank 0 has first.weight, .*\(5, 3\), where rank 1 has .*\(6, 3\)"):
        dist.broadcast_parameters(Model(0, device, width=5 + rank))
    with pytest.raises(ValueError, match=r"rank 0 has average_gradients, where rank 1 has broadcast_parameters"):
        [dist.average_gradients, dist.broadcast_parameters][rank](model)
    with pytest.raises(ValueError, match="rank 0 has a bucket of"):
        dist.broadcast_parameters(model, bucket_bytes=[1, 1000][rank])
    with pytest.raises(ValueError, match="weight is 0 on every rank"):
        dist.average_gradients(model, weight=0)
    with pytest.raises(ValueError, match="the ranks are 0 to 1"):
        dist.broadcast_parameters(model, root=2)
    model.second.bias.grad = T.ones(2, device=device) if rank else None
    with pytest.raises(ValueError, match=r"second.bias, .* with no gradient, where rank 1 has .* with a gradient"):
        dist.average_gradients(model)
    for _ in range(2 * rank):  # rank 0 runs out of batches
        with pytest.raises(RuntimeError, match="rank 0 has exited, but rank 1 calls average_gradients"):
            dist.average_gradients(model)


def raising(device):
    if dist.rank():
        raise FileNotFoundError("no such shard")
    dist.broadcast_parameters([T.zeros(1)])


if __name__ == "__main__":
    for scenario in sys.argv[2:]:
        globals()[scenario](sys.argv[1])
        print(f"rank {dist.rank()} finished {scenario}", flush=True)
