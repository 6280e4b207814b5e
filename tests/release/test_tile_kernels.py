"""The benchmarks' suite of users' tile kernels, at its small sizes."""

import inspect
import math

import pytest

import kernelpy as kp
from benchmarks.__main__ import summary
from benchmarks.results import Result
from benchmarks.rows import ROWS
from benchmarks.suites import TILES
from benchmarks.tile_kernels import SUITE, rows
from benchmarks.tile_kernels.case import check
from benchmarks.timing import Times
from kernelpy.backends.cuda.architectures import HOPPER
from kernelpy.backends.cuda.emitter import emit
from pytest_kernelpy import NAMES
from tests.support.compiling import translation
from tests.support.pytorch import torch

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
WITH_PRODUCTS = [name for name, work in SUITE.items() if inspect.getmodule(work.make) is not rows]


def small(name):
    torch.manual_seed(0)
    return SUITE[name].make(torch, *SUITE[name].small_size)


def on_devices(name):
    """Large products take the interpreter and a software adapter long, and FlexAttention takes long to trace."""
    for device in NAMES:
        is_slow = name == "tile-attention-window" or (name in WITH_PRODUCTS and device not in ("cpu", "cuda"))
        yield pytest.param(device, name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(("device", "name"), [each for name in SUITE for each in on_devices(name)], indirect=["device"])
def test_pytorch_does_the_same_work(device, name):
    case = small(name)
    results = case.on(device)()
    for peer in case.peers:
        check(torch, results, peer(*case.inputs))


@pytest.mark.parametrize("name", WITH_PRODUCTS)
def test_its_products_are_on_the_tensor_cores(monkeypatch, name):
    ours, launches = small(name).on(kp.device("cpu")), []
    monkeypatch.setattr(kp.Kernel, "__getitem__", lambda *launcher: lambda *given: launches.append((*launcher, given)))
    ours()
    [(kernel, grid, given)] = launches
    source = emit(translation(kernel, *given, grid=grid, for_gpu=True), HOPPER)
    assert list(source.obstacles.values()) == []
    assert "wgmma.mma_async" in source.printed.text or "mma.sync" in source.printed.text


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([[100.0, 0], [1, 0.1]], [[100.0, 0], [1, 0]]),  # the error is small beside the other row
        ([[math.nan, 1]], [[1.0, 1]]),
        ([[1.0, 1]], [[1.0, 1], [1, 1]]),
        ([[1000, 1]], [[1000, 2]]),
    ],
)
def test_a_wrong_result_is_refused(ours, theirs):
    ours, theirs = torch.tensor(ours), torch.tensor(theirs)
    check(torch, kp.from_dlpack(theirs), theirs)
    with pytest.raises(AssertionError):
        check(torch, kp.from_dlpack(ours), theirs)


def test_the_mean_leaves_out_triton():
    results = [Result(row, "", Times(1, 1.1 if row in TILES.rows else 9)) for row in ROWS]
    [mean] = summary(TILES, results)
    assert " ".join(mean.split()).endswith("1.10x >= 1.2x speed NO")
    assert sum(row.peer == "Triton" for row in ROWS if "tiles" in row.groups) >= 6
