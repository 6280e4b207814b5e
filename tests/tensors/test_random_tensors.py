import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tensor.random import Generator
from tests.support.running import run_python
from tests.support.tensors import assert_close

COUNT = 20_000


def assert_follows(samples, distribution):
    """Kolmogorov and Smirnov's test, at a level of one in a thousand."""
    ordered = np.sort(samples.numpy().astype(np.float64))
    distance = np.abs(np.vectorize(distribution)(ordered) - (np.arange(len(ordered)) + 0.5) / len(ordered)).max()
    assert distance < 1.95 / math.sqrt(len(ordered))


def test_a_seed_gives_the_same_numbers_on_every_device(device):
    def draws(device):
        options = {"device": device, "generator": Generator(2**70)}
        return [
            T.rand(3, 5, **options),
            T.randint(-5, 2**31, (9,), **options),
            T.random.bernoulli(9, **options),
            T.randperm(9, **options),
            T.random.categorical(T.asarray(np.zeros((9, 5), np.float32), device=device), generator=Generator(1)),
            T.randn(9, **options),
        ]

    (*exact, gaussian), (*expected, expected_gaussian) = draws(device), draws("cpu")
    assert [x.tolist() for x in exact] == [x.tolist() for x in expected]
    assert_close(gaussian, expected_gaussian.numpy(), 1e-5 if device.family == "webgpu" else 1e-30)


@pytest.mark.parametrize("frozen", [False, True])
def test_replays_draw_what_eager_calls_would_and_follow_a_new_seed(device, frozen):
    def draw():
        return T.rand(4, device=device) + T.rand(4, device=device)

    runs, step = [], T.jit(draw, frozen=frozen)
    for function in (draw, step, step):
        T.manual_seed(3)
        runs.append([function().tolist() for _ in range(3)])
    assert runs[0] == runs[1] == runs[2] and step.recordings == 1
    assert len({number for numbers in runs[0] for number in numbers}) == 12
    with pytest.raises(kp.CaptureError, match="seeding"):
        T.jit(lambda: T.manual_seed(0), frozen=True)()


def test_draws_and_seeds_are_independent():
    first, second = Generator(0), Generator(1)
    rows = [T.randn(COUNT, generator=each).numpy() for each in (first, first, second, second, Generator())]
    assert np.abs(np.corrcoef(rows) - np.eye(5)).max() < 0.05


@pytest.mark.parametrize("dtype", [T.float32, T.float64])
def test_distributions_of_floats(dtype):
    options = {"dtype": dtype, "generator": Generator(0)}
    assert_follows(uniform := T.random.uniform(COUNT, -1, 3, **options), lambda x: (x + 1) / 4)
    assert_follows(T.random.normal(COUNT, 5, 2, **options), lambda x: (1 + math.erf((x - 5) / 2 / math.sqrt(2))) / 2)
    assert (uniform.numpy().astype(np.float32) != uniform.numpy()).any() == (dtype is T.float64)


def test_rounding_never_reaches_the_upper_bound():
    assert T.rand(COUNT, dtype=T.bfloat16, generator=Generator(0)).numpy().max() < 1


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(-128, 128, T.int8), (0, 3 * 2**30, T.uint32), (0, 2**32, T.uint32), (-(2**63), 2**62, T.int64)],
)
def test_integers_are_even_over_wide_ranges(low, high, dtype):
    drawn = [number - low for number in T.randint(low, high, COUNT, dtype=dtype, generator=Generator(0)).tolist()]
    assert 0 <= min(drawn) and max(drawn) < high - low
    for parts in ([number * 4 // (high - low) for number in drawn], [number % 3 for number in drawn]):
        assert np.ptp(np.bincount(parts)) < 400 and max(parts) >= 2


@pytest.mark.parametrize("n", [0, 1, 2000])
def test_permutations(n):
    order = T.randperm(n, generator=Generator(0)).numpy()
    assert sorted(order) == list(range(n))
    assert n < 2 or abs(np.corrcoef(order, np.arange(n))[0, 1]) < 0.08


def test_categorical():
    logits = np.float32([[0, math.log(3), -math.inf, math.log(4)]] * COUNT) + 1000
    counts = np.bincount(T.random.categorical(T.asarray(logits), generator=Generator(0)).numpy())
    assert_close(counts / COUNT, [1 / 8, 3 / 8, 0, 1 / 2], 0.025)
    assert counts[2] == 0


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: T.rand(2, dtype=T.int32), TypeError, "floats, not i32"),
        (lambda: T.rand(-1), ValueError, "shape"),
        (lambda: T.rand(2, generator=0), TypeError, "Generator"),
        (lambda: T.random.uniform(2, 1, 0), ValueError, "low <= high"),
        (lambda: T.random.normal(2, std=-1), ValueError, "std >= 0"),
        (lambda: T.randint(3, 3), ValueError, "low < high"),
        (lambda: T.randint(300, (2,), dtype=T.uint8), ValueError, "range of u8"),
        (lambda: T.random.categorical(T.asarray([[0, 1], [0, math.nan]])), AssertionError, "row 1 of the logits"),
        (lambda: T.manual_seed(0.5), TypeError, "integer"),
    ],
)
def test_bad_arguments(draw, error, message):
    with pytest.raises(error, match=message):
        draw()


def test_16_bit_uniforms_have_no_bias_beyond_rounding(device):
    count = 100_000
    draws = T.rand(count, dtype=T.bfloat16, device=device, generator=Generator(0)).numpy().astype(float)
    assert draws.max() < 1 and (draws == 0).sum() == 0
    assert abs((draws < 0.001).sum() - count / 1000) < 40


def test_only_the_first_device_to_draw_gets_the_numbers_of_the_seed(device):
    other = "reference" if device == "cpu" else "cpu"
    generator, alone = Generator(5), T.randint(0, 2**30, 8, generator=Generator(5)).tolist()
    replayed = T.jit(lambda: T.randint(0, 2**30, 8, device=device, generator=generator), device=device)

    def eager():
        return T.randint(0, 2**30, 8, device=other, generator=generator)

    for first, second in ((replayed, eager), (eager, replayed), (replayed, eager)):
        generator.seed(5)
        assert first().tolist() == alone and not set(second().tolist()) & set(alone)


def test_a_saved_state_gives_the_same_next_draws(device, tmp_path):
    def draw(names):
        return {name: T.randint(0, 2**30, 4, device=name).tolist() for name in names}

    names = [device.name, "reference" if device == "cpu" else "cpu"]
    T.manual_seed(1)
    draw(names)
    T.save(T.random.get_state(), tmp_path / "state")
    expected = draw(names)
    T.manual_seed(2)
    draw(names)
    T.random.set_state(T.load(tmp_path / "state"))
    assert draw(names[::-1]) == expected


@pytest.mark.parametrize("change", [{"seed": None}, {"stream.cpu": 1}, {"weight": 1}])
def test_a_state_that_does_not_fit_changes_nothing(change):
    generator = Generator(3)
    with pytest.raises(ValueError, match=next(iter(change))):
        generator.set_state(Generator(4).get_state() | change)
    assert T.rand(3, generator=generator).tolist() == T.rand(3, generator=Generator(3)).tolist()


forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
FORKS = """
import os
import tensor as T

T.manual_seed(0)
step = T.jit(lambda: T.randint(0, 2**30, ()))
step()
for _ in range(2):
    if os.fork() == 0:
        print(step().item(), flush=True)
        os._exit(0)
    os.wait()
print(step().item())
"""


@forks
def test_forked_workers_draw_their_own_numbers_and_the_same_in_each_run():
    first, second = (run_python(FORKS).split() for _ in range(2))
    assert first == second and len(set(first)) == 3


@forks
def test_a_resumed_run_forks_the_workers_that_it_would_have(tmp_path):
    start = f"import os, tensor as T; path = {str(tmp_path / 'state')!r}\n"
    epoch = "if os.fork() == 0: print(T.rand(()).item(), flush=True); os._exit(0)\nos.wait()\n"
    whole = run_python(f"{start}T.manual_seed(0)\n{epoch}T.save(T.random.get_state(), path)\n{epoch}").split()
    assert whole[0] != whole[1] == run_python(f"{start}T.random.set_state(T.load(path))\n{epoch}").strip()


def test_a_seed_reaches_a_captured_graph(device):
    T.manual_seed(1)
    expected = T.rand(2, device=device).tolist()
    T.manual_seed(1)
    with kp.capture(device) as graph:
        drawn = T.rand(2, device=device)
    for _ in range(2):
        T.manual_seed(1)
        graph.replay()
        assert drawn.tolist() == expected


def test_threads_that_share_a_generator_draw_different_numbers():
    generator, interval = Generator(0), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            draws = list(threads.map(lambda _: T.randint(0, 2**31, (), generator=generator).item(), range(2000)))
    finally:
        sys.setswitchinterval(interval)
    assert len(set(draws)) == len(draws)
