"""Arrays pass to and from NumPy, PyTorch and CuPy without a copy."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.runtime.arrays import dlpack
from tests.support.devices import only_on
from tests.support.pytorch import torch
from tests.support.running import run_python
from tests.support.values import DTYPES, assert_same, counting, for_dtypes, small_numbers

VIEWS = [
    lambda x: x,
    lambda x: x.T,
    lambda x: x[1:, ::2],
    lambda x: x[2, 1, ...],
    lambda x: x[:0],
    lambda x: x[:, None],
]


@kp.kernel
def increment(x, out):
    i = kp.global_id()
    out[i] = x[i] + 1


class Legacy:
    """A producer from before capsules had versions."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        self.capsule = self.array.__dlpack__(stream=stream)
        return self.capsule


def peer(device):
    return pytest.importorskip("cupy") if device == "cuda" else np


@only_on("cpu", "cuda")
@for_dtypes(*DTYPES)
@pytest.mark.parametrize("wrap", [lambda x: x, Legacy], ids=["versioned", "legacy"])
def test_every_dtype_and_layout_goes_to_torch_and_back(device, dtype, wrap):
    data = small_numbers((3, 4), dtype)
    ours = kp.asarray(data, device=device)
    for view in VIEWS:
        if device == "cuda" and not torch.cuda.is_available():
            theirs = Legacy(view(ours))
        else:
            theirs = torch.from_dlpack(wrap(view(ours)))
            assert str(theirs.dtype) == f"torch.{dtype.dtype.name}"
            assert_same(theirs.cpu().double().numpy(), view(data).astype(np.float64))
        back = kp.from_dlpack(wrap(theirs))
        assert (back.device, back.dtype, back.writeable) == (device, dtype, True)
        assert_same(back.numpy(), view(data))
        assert not back.size or (back._address, back.strides) == (view(ours)._address, view(ours).strides)


@only_on("cpu", "cuda")
def test_each_side_sees_what_the_other_writes(device):
    xp, ours = peer(device), kp.asarray(counting(6), device=device)
    exported, theirs = xp.from_dlpack(ours[::-2]), xp.zeros(6, np.int32)
    exported += 10
    increment[3](ours[1::2], kp.from_dlpack(theirs[::-2]))
    assert theirs.tolist() == [0, 16, 0, 14, 0, 12]
    assert kp.from_dlpack(xp.broadcast_to(theirs[:2], (2, 2))).numpy().tolist() == [[0, 16]] * 2


def test_a_negative_stride_that_was_divided_as_unsigned():
    producer = Legacy(counting(3)[::-1])
    capsule = producer.__dlpack__()
    dlpack._opened(capsule).tensor.strides[0] = (2**64 - 4) // 4
    producer.__dlpack__ = lambda stream: capsule
    assert_same(kp.from_dlpack(producer), [2, 1, 0])


def test_an_import_keeps_its_producer_until_its_last_view_goes():
    theirs = counting(4)
    alive, used = weakref.ref(theirs), kp.device("cpu").memory_used
    view = kp.from_dlpack(theirs)[2:]
    del theirs
    assert alive() is not None
    assert kp.device("cpu").memory_used <= used
    assert_same(view, [2, 3])
    del view
    assert alive() is None


@only_on("cpu", "cuda")
def test_an_export_keeps_its_memory_whether_or_not_it_is_consumed(device):
    gc.collect()
    before = device.memory_used
    for export in (peer(device).from_dlpack, kp.Array.__dlpack__, lambda x: x.__dlpack__(max_version=(1, 3))):
        held = export(kp.zeros(100, kp.u8, device))
        assert device.memory_used == before + 100
        del held
        assert device.memory_used == before
    with pytest.raises(ZeroDivisionError):  # the capsule goes while the exception is in flight
        print(kp.zeros(100, kp.u8, device).__dlpack__(), 1 / 0)
    assert device.memory_used == before


@only_on("cpu", "cuda")
def test_arrays_may_be_alive_at_exit(device):
    script = f"""
        import os, sys, kernelpy as kp, {peer(device).__name__} as xp
        sys.unraisablehook = lambda *_, leave=os._exit: leave(1)
        ours = kp.zeros(3, kp.i32, sys.argv[1])
        sys.kept = kept = [ours.__dlpack__(), xp.from_dlpack(ours), kp.from_dlpack(xp.from_dlpack(ours))]
        kept += kept, xp.from_dlpack(kp.from_dlpack(xp.ones(2)))
        print(kept[-1])
    """
    assert run_python(script, device) == "[1. 1.]"


def test_read_only_memory_is_never_written():
    data = counting(4)
    for _ in range(2):
        increment[4](counting(4), kp.from_dlpack(data))
    data.flags.writeable = False
    frozen = kp.from_dlpack(data)
    assert not any(x.writeable for x in (frozen, frozen[1:], frozen.as_strided((1,), (4,))))
    assert not np.from_dlpack(frozen).flags.writeable
    assert np.from_dlpack(frozen, copy=True).flags.writeable
    for source in (counting(4), frozen, kp.zeros(4, kp.i32)):
        with pytest.raises(ValueError, match="out, which is read-only"):
            increment[4](source, frozen[:])
    with pytest.raises(BufferError, match="read-only"):
        frozen.__dlpack__()
    assert_same(data, [1, 2, 3, 4])


@only_on("cpu", "cuda")
def test_overlap_is_seen_through_imports_and_exports(device):
    xp, ours = peer(device), kp.asarray(counting(8), device=device)
    theirs = xp.from_dlpack(ours)
    ways = [ours.__getitem__, lambda part: kp.from_dlpack(theirs[part]), *[theirs.__getitem__] * (xp is np)]
    for source in ways:
        for out in ways:
            for _ in range(2):
                increment[4](source(slice(4)), out(slice(4, 8)))
            with pytest.raises(ValueError, match="overlaps x"):
                increment[4](source(slice(4)), out(slice(3, 7)))
    assert_same(ours, [0, 1, 2, 3, 1, 2, 3, 4])
    increment[8](ours, kp.from_dlpack(theirs))  # the same array
    assert_same(ours, [1, 2, 3, 4, 2, 3, 4, 5])


def test_a_copy_on_the_host(device):
    ours = kp.asarray(counting(2, 3), device=device).T
    copy = np.from_dlpack(ours, device="cpu", copy=True)
    assert_same(copy, counting(2, 3).T)
    copy[...] = 0
    assert_same(ours, counting(2, 3).T)


@only_on("cuda", "webgpu")
def test_a_gpu_array_reaches_the_host_only_as_a_copy(device):
    ours = kp.asarray(counting(3), device=device)
    assert ours.__dlpack_device__() == ({"cuda": 2, "vulkan": 7, "webgpu": 15}[device.name], 0)
    assert_same(np.from_dlpack(ours, device="cpu"), [0, 1, 2])
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(ours, device="cpu", copy=False)
    with pytest.raises(BufferError, match=r"dl_device=\(1, 0\)"):
        ours.__dlpack__(dl_device=(2, 99) if device == "cuda" else None)


@only_on("cuda")
def test_a_copy_on_cuda(device):
    ours = kp.asarray(counting(2, 3), device=device).T
    producer = Legacy(ours)
    producer.__dlpack__ = lambda stream: ours.__dlpack__(stream=stream, copy=True)
    copy = kp.from_dlpack(producer)
    assert (copy.device, copy._address != ours._address) == (device, True)
    assert_same(copy, counting(2, 3).T)


def with_four_lanes(**options):
    capsule = np.zeros(4, np.float32).__dlpack__()
    dlpack._opened(capsule).tensor.lanes = 4
    return capsule


def test_what_cannot_be_exchanged():
    with pytest.raises(TypeError, match="list does not support DLPack"):
        kp.from_dlpack([1])
    with pytest.raises(BufferError, match="no dtype"):
        kp.from_dlpack(SimpleNamespace(__dlpack__=with_four_lanes, __dlpack_device__=lambda: (1, 0)))
    with pytest.raises(BufferError, match="not aligned"):
        kp.from_dlpack(np.zeros(9, np.uint8)[1:].view(np.int32))
    with pytest.raises(ValueError, match="no streams"):
        kp.zeros(1).__dlpack__(stream=1)
    with pytest.raises(kp.CaptureError, match="DLPack"), kp.capture():
        np.from_dlpack(kp.zeros(1))
    producer = Legacy(counting(1))
    kp.from_dlpack(producer)
    producer.__dlpack__ = lambda stream: producer.capsule
    with pytest.raises(BufferError, match="not yet used"):
        kp.from_dlpack(producer)
