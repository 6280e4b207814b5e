"""Launches on another library's CUDA arrays are in order with its current stream.

Every stream here is non-blocking, and every test has several rounds: compiling could hide a missing wait in the
first, and the later ones take the fast path.
"""

import numpy as np
import pytest

import kernelpy as kp
from tests.runtime.test_foreign_arrays import OtherArray
from tests.runtime.test_streams import LENGTH, STEPS, write_slowly, written
from tests.support.devices import only_on
from tests.support.pytorch import torch
from tests.support.values import assert_same

pytestmark = only_on("cuda")

CYCLES = 50_000_000  # tens of milliseconds
ROUNDS = range(1, 4)


@kp.kernel
def copy(x, out):
    out[kp.global_id()] = x[kp.global_id()]


@kp.kernel
def gather(x, index, out):
    out[kp.global_id()] = x[index[kp.global_id()]]


@pytest.fixture(params=["torch", "cupy", "both"])
def side_streams(device, request):
    """Takes one library, or both, off the default stream."""
    import cupy

    if not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA")
    theirs = torch.cuda.default_stream() if request.param == "cupy" else torch.cuda.Stream()
    ours = cupy.cuda.Stream.null if request.param == "torch" else cupy.cuda.Stream(non_blocking=True)
    with torch.cuda.stream(theirs), ours:
        yield
    device.synchronize()


def zeros():
    return torch.zeros(LENGTH, dtype=torch.int32, device="cuda")


def filled_slowly(value):
    x = zeros()
    torch.cuda._sleep(CYCLES)
    return x.fill_(value)


@pytest.mark.parametrize("wrap", [lambda x: x, kp.asarray, OtherArray], ids=["tensor", "asarray", "other"])
def test_a_launch_falls_between_the_owners_earlier_and_later_work(device, side_streams, wrap):
    for value in ROUNDS:
        expected, x = written(value), filled_slowly(value)
        write_slowly[LENGTH](STEPS, wrap(x))
        assert x.sum().item() == LENGTH * int(expected)


def test_a_launch_on_a_tensor_and_our_array_follows_both_streams(device, side_streams):
    for value in ROUNDS:
        expected, ours, later, out = written(0), *(kp.zeros(LENGTH, kp.i32, device) for _ in "ab"), zeros()
        write_slowly[LENGTH](STEPS, ours)
        copy[LENGTH](ours, out)
        assert out.sum().item() == LENGTH * int(expected)
        copy[LENGTH](filled_slowly(value), ours)
        copy[LENGTH](ours, later)
        assert_same(later, np.full(LENGTH, value, np.int32))


def test_the_library_reads_a_tensor_before_its_owner_changes_it(device, side_streams):
    for value in ROUNDS:
        busy, x = kp.zeros(LENGTH, kp.i32, device), filled_slowly(value)
        write_slowly[LENGTH](STEPS, busy)
        total = kp.lib.sum(x)
        x.zero_()
        assert torch.from_dlpack(total).item() == LENGTH * value


def test_cupy_arrays_follow_cupys_stream(device):
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        for value in ROUNDS:
            expected, x = written(value), cupy.asarray(np.full(LENGTH, value, np.int32))
            write_slowly[LENGTH](STEPS, x)
            assert_same(x.get(), np.full(LENGTH, expected, np.int32))


def test_a_torch_graph_replays_a_launch_and_its_errors_are_raised(device, side_streams):
    x, index, out, graph = zeros(), zeros(), zeros(), torch.cuda.CUDAGraph()
    gather[LENGTH](x, index, out)
    with torch.cuda.graph(graph):
        x += 1
        gather[LENGTH](x, index, out)
        out *= 2
    device.synchronize()
    for value in ROUNDS:
        index[0] = LENGTH
        graph.replay()
        with pytest.raises(IndexError, match=f"index {LENGTH}"):
            device.synchronize()
        index[0] = 0
        graph.replay()
        assert out.sum().item() == LENGTH * 4 * value


def test_each_kind_of_graph_refuses_the_other_librarys_arrays(device, side_streams):
    x, ours = zeros(), kp.zeros(LENGTH, kp.i32, device)
    copy[LENGTH](x, ours)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(kp.CaptureError, match="all of the arrays"):
            copy[LENGTH](x, ours)
    with pytest.raises(kp.CaptureError, match="another library's stream"), kp.capture(device):
        copy[LENGTH](x, ours)
