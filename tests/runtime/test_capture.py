"""`kp.capture` and `replay`."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on, require
from tests.support.running import run_python
from tests.support.values import assert_same, counting, ints, small_numbers


@kp.kernel
def append_digit(digit, x):
    i = kp.global_id()
    x[i] = x[i] * 10 + digit


@kp.kernel
def add_into(x, out):
    i = kp.global_id()
    out[i] += x[i]


@kp.kernel
def count_up_to(where, table, out):
    """With an atomic, a long loop looks out for a failure of its launch, and must not take an old one for that."""
    i = kp.global_id()
    stop, count = table[where[0]], 0
    while count < stop:
        count += table[0]
    kp.atomic_exchange(out, i, count)


def other_than(device):
    return "reference" if device == "cpu" else "cpu"


def test_nothing_runs_until_the_replay_and_then_in_order(device):
    x = kp.zeros(3, kp.i32, device)
    for _ in range(2):  # the kernel has a launcher by now
        append_digit[3](1, x)
    before = device.launches
    with kp.capture(device) as graph:
        append_digit[3](2, x)
        append_digit[0](9, x)
        append_digit[2](3, x[1:])
    assert_same(x, [11] * 3)
    assert (graph.launches, device.launches) == (2, before)
    append_digit[3](4, x)
    graph.replay()
    append_digit[3](5, x)
    graph.replay()
    assert_same(x, [114252, 11423523, 11423523])
    assert device.launches == before + 6


def test_zeros_are_zeroed_on_every_replay(device):
    x = kp.asarray(ints(1, 2, 3), device=device)
    with kp.capture(device) as graph:
        kp.zeros(0, kp.i32, device)
        total = kp.zeros(3, kp.i32, device)
        add_into[3](x, total)
        add_into[3](total, x)
    for scale in (1, 2, 4):
        graph.replay()
        assert_same(total, [scale, 2 * scale, 3 * scale])


def test_an_empty_graph_launches_nothing(device):
    with kp.capture(device) as graph:
        pass
    before = device.launches
    graph.replay()
    assert device.launches == before


@only_on("cpu", "cuda", "webgpu")
def test_a_long_graph_keeps_the_arguments_of_every_launch(device):
    x = kp.zeros(2000, kp.i32, device)
    with kp.capture(device) as graph:
        for position in range(2000):
            append_digit[1](position, x[position:])
    graph.replay()
    assert_same(x, counting(2000))


@pytest.mark.slow
def test_the_library_works_inside_and_its_temporaries_stay_its_own(device):
    host = small_numbers(3000)
    x = kp.asarray(host, device=device)
    with kp.capture(device) as graph:
        total = kp.lib.sum(kp.lib.cumsum(x))
    gc.collect()
    bystanders = [kp.zeros(size, kp.i32, device) for size in (1, 3000) for _ in range(8)]
    for scale in (1, 2):
        graph.replay()
        assert total.numpy() == scale * host.cumsum().sum()
        add_into[3000](x, x)
    assert not any(bystander.numpy().any() for bystander in bystanders)


@only_on("cuda")
def test_a_product_on_tensor_cores(device):
    host = small_numbers((256, 256), np.float16, below=3)
    a = kp.asarray(host, device=device)
    with kp.capture(device) as graph:
        product = kp.lib.matmul(a, a)
    graph.replay()
    assert_same(product, (host.astype(np.float32) @ host.astype(np.float32)).astype(np.float16))


@only_on("cuda")
def test_a_replay_goes_on_the_current_stream_which_the_capture_leaves_as_it_was(device):
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = kp.zeros(1, kp.i32, device)
        with kp.capture(device) as graph:
            append_digit[1](1, x)
        assert cupy.cuda.get_current_stream().ptr == stream.ptr
        graph.replay()
        append_digit[1](2, x)
        graph.replay()
        assert_same(x, [121])


@pytest.mark.slow
def test_a_graph_keeps_a_kernel_that_compiled_inside_it_and_then_lets_go(device):
    x = kp.zeros(2, kp.i32, device)
    with kp.capture(device) as graph:
        add = kp.kernel_from_source("def add(x): x[kp.global_id()] += 7")
        add[2](x)
    (specialisation,) = next(iter(add._specialisations.values()))  # --nvrtc adds another
    executable = weakref.ref(specialisation.executable(device))
    del add, specialisation
    gc.collect()
    device.synchronize()  # which unloads dropped kernels
    graph.replay()
    assert_same(x, [7, 7])
    assert executable() is not None
    del graph
    gc.collect()
    assert executable() is None


def test_what_cannot_be_recorded_is_refused_and_the_device_stays_usable(device):
    x, host = kp.zeros(2, kp.i32, device), ints(0, 0)
    elsewhere = kp.zeros(2, kp.i32, other_than(device))
    append_digit[2](0, host, device=device)
    with kp.capture(device) as finished:
        append_digit[2](1, x)
    for mistake, reason in [
        (lambda: append_digit[2](1, host, device=device), "argument x is a NumPy array"),
        (x.numpy, "reading an array"),
        (device.synchronize, "a wait"),
        (lambda: kp.asarray(host, device=device), "an upload"),
        (lambda: append_digit[2](1, elsewhere), f"append_digit on {elsewhere.device}"),
        (lambda: kp.zeros(1, kp.i32, elsewhere.device), f"kp.zeros on {elsewhere.device}"),
        (lambda: kp.capture(device).__enter__(), "another capture"),
        (finished.replay, "the replay of a graph"),
        (lambda: kp.profile().__enter__(), "kp.profile"),
        (lambda: kp.benchmark(lambda: None, device), "kp.benchmark"),
    ]:
        with pytest.raises(kp.CaptureError, match=reason), kp.capture(device) as graph:
            append_digit[2](5, x)
            mistake()
        with pytest.raises(kp.CaptureError, match="ended with an error"):
            graph.replay()
    append_digit[2](3, x)
    assert_same(x, [3, 3])
    assert not host.any() and not elsewhere.numpy().any()


@only_on("cuda", "webgpu")
def test_a_launch_that_the_device_refuses_leaves_it_usable(device):
    @kp.kernel(workgroup=1)
    def mark(x):
        x[0] = 1

    require(device, kp.i64)
    x = kp.zeros(1, kp.i32, device)
    with pytest.raises(kp.DeviceError, match="number of workgroups"), kp.capture(device):
        append_digit[1](5, x)
        mark[2**33](x)
    append_digit[1](3, x)
    assert_same(x, [3])


def test_a_bad_index_is_raised_by_every_replay_and_does_not_stop_a_later_one(device):
    where, table, out = (kp.asarray(data, device=device) for data in (ints(2), ints(1, 1100), ints(0, 0, 0)))
    mend = kp.asarray(ints(-1), device=device)
    with kp.capture(device) as graph:
        kp.zeros(1, kp.i32, device)
        count_up_to[3](where, table, out)
    for _ in range(2):
        with pytest.raises(IndexError, match=r"in kernel count_up_to: index 2 .*table"):
            graph.replay()
            device.synchronize()
    with pytest.raises(IndexError):  # a GPU reports this one only after the next has run
        graph.replay()
        add_into[1](mend, where)
        graph.replay()
        device.synchronize()
    if device in ("cpu", "reference"):
        add_into[1](mend, where)
        graph.replay()
    assert_same(out, [1100] * 3)


def test_an_error_from_before_the_capture_is_still_raised(device):
    x = kp.zeros(2, kp.i32, device)
    with pytest.raises(IndexError, match="add_into"):
        add_into[3](x, x)
        with kp.capture(device):
            append_digit[2](1, x)
        device.synchronize()


def test_other_threads_are_not_captured(device):
    ours, theirs = kp.zeros(1, kp.i32, device), kp.zeros(1, kp.i32, device)

    def work():
        append_digit[1](7, theirs)
        return theirs.numpy()

    with ThreadPoolExecutor(1) as other, kp.capture(device) as graph:
        append_digit[1](1, ours)
        assert_same(other.submit(work).result(), [7])
    graph.replay()
    assert_same(ours, [1])
    assert_same(theirs, [7])


@only_on("webgpu")
def test_a_replay_is_one_submission(device, monkeypatch):
    x, submissions, queue = kp.asarray(counting(4), device=device), [], device._device.queue
    with kp.capture(device) as graph:
        for _ in range(2):
            total = kp.zeros(4, kp.i32, device)
            for _ in range(300):
                add_into[4](x, total)
    submit = queue.submit
    monkeypatch.setattr(queue, "submit", lambda buffers: submissions.append(submit(buffers)))
    graph.replay()
    assert len(submissions) == 1
    assert_same(total, 300 * counting(4))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@only_on("cpu")
def test_a_large_launch_starts_the_thread_pool_in_a_replay_and_again_in_a_forked_child(device):
    script = """
        import os
        import numpy as np
        import kernelpy as kp

        @kp.kernel
        def add_one(x):
            x[kp.global_id()] += 1

        def replay():
            was_started = bool(x.device._pool._started)
            graph.replay()
            print(was_started, bool(x.device._pool._started), x.numpy().sum(), flush=True)

        x = kp.asarray(np.zeros(2_000_003, np.int32))  # `kp.zeros` would start the pool
        with kp.capture("cpu") as graph:
            add_one[len(x)](x)
            add_one[5](x)
        replay()
        if os.fork() == 0:
            replay()
            os._exit(0)
        os.wait()
    """
    assert run_python(script, KERNELPY_NUM_THREADS=3).split("\n") == ["False True 2000008", "False True 4000016"]
