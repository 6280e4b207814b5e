"""The gradients of kernels with tiles, on every device."""

import math

import ml_dtypes
import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from kernelpy import kernel, tile
from kernelpy.testing import ParityError, check_parity
from tests.support.devices import only_on
from tests.support.gradients import assert_gradients, blank, gradients, values
from tests.support.tile_kernels import attention, attention_arguments, flat_matmul, matmul, recurrence

slow = pytest.mark.slow


def follow(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


FUNCTIONS = {
    "reductions": lambda t, r: tile.sum(t, 0) * tile.max(t, 1) + tile.min(t * r, 0),
    "slices": lambda t, r: tile.concat((t[::-2, 1:] * t[1:3, :-1], t[0, 1:], r[:, 1:]), 0),
    "reshape": lambda t, r: t.reshape(6, 4).T * r,
    "repeated indices": lambda t, r: t[tile.rows(4) // 2, tile.argmax(t, 1) * tile.columns(6) % 6] * r,
    "scans": lambda t, r: tile.cumsum(t, 1) + tile.cumprod(t, 0) + tile.scan(follow, (t, r), 1)[1],
    "reduce": lambda t, r: tile.reduce(follow, (t, t * r), 1)[1],
    "sorts": lambda t, r: tile.sort(t, descending=True) * r + tile.topk(t, 1, 0)[0],
    "products": lambda t, r: kp.tanh(t @ t.T * 0.1) @ (t * r),
}


@kernel
def apply(x, row, out, function: kp.Const):
    at = kp.global_id() * 4, 0
    tile.store(out, at, function(tile.load(x, at, (4, 6), fill=0.25), tile.load(row, 0, 6)))


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow if at else ()) for at, name in enumerate(FUNCTIONS)])
def test_each_function_of_tiles(device, name):
    assert_gradients(apply, 2, device, x=values(7, 6), row=values(6), out=blank(7, 6), function=FUNCTIONS[name])


@slow
def test_masks_fills_slices_gathers_and_single_numbers(device):
    @kernel
    def accesses(x, table, picks, out, out_totals):
        i, rows = kp.global_id(), tile.rows(4)
        t = tile.load(x[1:, ::-1], (i * 3 - 1, 0), (4, 6), fill=table[0] * 2, mask=rows != tile.columns(6))
        t = t * table[tile.load(picks, 0, 6)] + x[i, 0]
        tile.store(out[i], (0, 1), t * t, mask=rows != 2)
        tile.atomic_add(out_totals, -1, tile.sum(t, 0))
        out_totals[rows // 2] += tile.max(t, 1)
        out_totals[i] += table[1] * x[0, i]

    arrays = dict(x=values(6, 5), table=values(3), out=blank(2, 4, 6), out_totals=blank(4))
    assert_gradients(accesses, 2, device, picks=np.int32([2, 0, 2, 1, -1, 2]), **arrays)


@slow
def test_a_product_by_tiles(device):
    assert_gradients(matmul, (2, 2), device, a=values(5, 9), b=values(9, 6), out=blank(5, 6), side=4, depth=4)


@slow
@pytest.mark.parametrize("loop", ["while", "for"])
def test_a_product_on_a_flat_grid(device, loop):
    assert_gradients(flat_matmul, 6, device, a=values(5, 9), b=values(9, 10), out=blank(5, 10), loop=loop)


@slow
@only_on("cpu", "cuda", "webgpu")
def test_a_tile_that_a_long_loop_uses_is_summed_accurately(device):
    @kernel
    def shifted(x, bias, out):
        row = tile.load(bias, 0, 2)
        for i in range(len(x)):
            tile.store(out[i], 0, tile.load(x[i], 0, 2) + row)

    x = blank(20_000, 2)
    found = gradients(shifted, 1, device, {"out": x + 0.1}, ["bias"], x=x, bias=blank(2), out=x.copy())
    np.testing.assert_allclose(found["bias"], 2000, 1e-6)


@slow
@pytest.mark.parametrize("variant", ["plain", "guarded", "skipping", "log-sum-exp", "from one", "unnormalised"])
def test_an_online_softmax(device, variant):
    assert_gradients(attention, (2, 3), device, **attention_arguments(variant))


@slow
def test_a_recurrence_of_more_steps_than_one_level_of_checkpoints(device):
    assert_gradients(recurrence, 2, device, x=values(2, 37, 2) - 1, weights=values(2, 2) / 2, out=blank(2, 37, 2))


@slow
@only_on("cpu", "cuda")
def test_threads_take_turns_at_the_memory_for_checkpoints(device, monkeypatch):
    arguments = dict(x=values(300, 6, 2) - 1, weights=values(2, 2) / 2, out=blank(300, 6, 2))
    seeds = {"out": values(300, 6, 2)}
    expected = gradients(recurrence, 300, device, seeds, ["x"], **arguments)["x"]
    monkeypatch.setattr("kernelpy.passes.vjp.tiles.scratch._BYTES", 0)
    found = gradients(kernel(recurrence.python_function), 300, device, seeds, ["x"], **arguments)["x"]
    assert expected.all() and np.array_equal(found, expected)


@slow
def test_only_the_last_store_takes_the_gradient(device):
    @kernel
    def overlapping(x, out):
        i = kp.global_id()
        for k in range(3):
            t = tile.load(x[i], k, 4)
            tile.atomic_add(out[i], k + 1, t * t)
            tile.store(out[i], k, kp.sin(t), mask=tile.columns(4) != 2)

    assert_gradients(overlapping, 2, device, x=values(2, 6), out=blank(2, 7))


@pytest.mark.parametrize("is_scatter", [False, pytest.param(True, marks=slow)])
def test_a_race_between_stores_is_an_error(device, is_scatter):
    @kernel
    def racing(x, out, is_scatter: kp.Const):
        t = tile.load(x, kp.global_id(), 4)
        if is_scatter:
            out[tile.columns(4) // 2 + 2 * kp.global_id()] = t
        else:
            tile.store(out, kp.global_id() * 3, t)

    with pytest.raises(kp.RaceError):
        gradients(racing, 2, device, {"out": values(8)}, ["x"], x=values(8), out=blank(8), is_scatter=is_scatter)
        device.synchronize()


@slow
def test_rows_beyond_the_edge_spoil_no_gradient(device):
    """They are 0 / 0, which a product would spread to every element of the weights' gradient."""

    @kernel
    def normalised(x, weights, out):
        t = tile.load(x, (0, 0), (4, 3))
        tile.store(out, (0, 0), t / kp.sqrt(tile.sum(t * t, 1)) @ tile.load(weights, (0, 0), (3, 2)))

    assert_gradients(normalised, 1, device, x=values(3, 3), weights=values(3, 2), out=blank(3, 2))


@slow
@pytest.mark.parametrize(("dtype", "size"), [(ml_dtypes.bfloat16, 1), (np.float16, 1), (np.float16, 1e-9)])
def test_a_narrow_product_keeps_the_range_of_its_gradient(device, dtype, size):
    a, b, seed = values(32, 32).astype(dtype), values(32, 32, seed=1).astype(dtype), values(32, 32, seed=2) * size
    grads = {"out": seed, "a": blank(32, 32), "b": blank(32, 32)}
    kp.vjp(matmul)[2, 2](a, b, blank(32, 32), 16, 16, grads=grads, device=device)
    rounding = float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(grads["a"], seed @ b.astype(float).T, rounding)
    np.testing.assert_allclose(grads["b"], a.astype(float).T @ seed, rounding)


@slow
def test_many_threads_add_to_one_tile_accurately(device):
    @kernel
    def scaled(x, gain, scale, out):
        tile.store(out[kp.global_id()], 0, tile.load(x[kp.global_id()], 0, 2) * tile.load(gain, 0, 2) * scale)

    x = np.full((50_000, 2), 0.1, np.float32)
    grads = {"out": np.ones_like(x), "gain": blank(2), "scale": blank()}
    kp.vjp(scaled)[len(x)](x, np.float32([1, 1]), 1.0, np.empty_like(x), grads=grads, device=device)
    np.testing.assert_allclose([*grads["gain"], grads["scale"] / 2], 5000, 1e-5)


def test_a_narrow_gradient_is_rounded_once_or_refused():
    a, b, out = np.ones((3, 8, 8), np.float16)
    grads = {"out": out.copy(), "a": np.zeros_like(a)}
    kp.vjp(matmul)[2, 2](a, b, out, 4, 4, grads=grads)
    assert (grads["a"] == 8).all()
    with pytest.raises(kp.CompileError, match="too narrow to sum"):
        kp.vjp(apply)[2](a, b[0], out, FUNCTIONS["reductions"], grads={"out": out.copy(), "row": b[1]})


def test_a_tile_that_is_read_from_an_output_is_refused_with_its_line():
    @kernel
    def in_place(x, out):
        tile.store(out, 0, tile.load(out, 0, 4) + tile.load(x, 0, 4))

    with pytest.raises(kp.CompileError, match=r"(?s)both read and written.*tile\.load\(out.*kp\.tile\.atomic_add"):
        gradients(in_place, 1, "cpu", {"out": values(4)}, ["x"], x=values(4), out=blank(4))


@slow
def test_a_divisor_that_hides_a_dependence_on_the_maximum_is_an_error():
    @kernel
    def weighted(x, signs, out):
        top, total, weight = tile.full(1, -math.inf), tile.zeros(1), tile.zeros(1)
        for k in range(0, len(x), 2):
            t = tile.load(x, k, 2)
            new = max(top, tile.max(t, 1))
            p, shrink = kp.exp(t - new), kp.exp(top - new)
            total, weight = total * shrink + tile.sum(p, 1), weight * shrink + tile.sum(p * signs[k], 1)
            top = new
        tile.store(out, 0, total / kp.where(weight == 0, 1, weight))

    with pytest.raises(ValueError, match="sum is 0"):
        gradients(weighted, 1, "cpu", {"out": values(1)}, ["x"], x=values(4), signs=blank(4), out=blank(1))


@slow
def test_a_row_that_is_masked_by_a_large_number_is_no_error(device):
    @kernel
    def attend(scores, v, out):
        top, weight, total = tile.full((4, 1), -math.inf), tile.zeros((4, 1)), tile.zeros((4, 2))
        for k in range(0, len(v), 2):
            is_seen = tile.rows(4) > k + tile.columns(2)
            s = kp.where(is_seen, tile.load(scores, (0, k), (4, 2)), -1e30)
            new = max(top, tile.max(s, 1))
            p, shrink = kp.where(is_seen, kp.exp(s - new), 0), kp.exp(top - new)
            weight, total = weight * shrink + tile.sum(p, 1), total * shrink + p @ tile.load(v, (k, 0), (2, 2))
            top = new
        tile.store(out, (0, 0), total / kp.where(weight == 0, 1, weight))

    assert_gradients(attend, 1, device, scores=values(4, 4), v=values(4, 2), out=blank(4, 2))


@slow
@pytest.mark.parametrize("is_logarithm", [False, True])
def test_sums_that_are_used_within_the_loop_keep_their_own_maximum(device, is_logarithm):
    """Under the last step's maximum, the early ones would underflow."""

    @kernel
    def prefixes(x, out, is_logarithm: kp.Const):
        top, weight, total = tile.full(2, -1e30), tile.zeros(2), tile.zeros(2)
        for t in range(len(x)):
            s = tile.load(x, (t, 0), (1, 2)) + 200 * (t // 2)
            new = max(top, s)
            p, shrink = kp.exp(s - new), kp.exp(top - new)
            top, weight, total = new, weight * shrink + p, total * shrink + p * x[t, 0]
            tile.store(out, (t, 0), top + kp.log(weight) if is_logarithm else kp.where(weight > 0, total / weight, 0))

    assert_gradients(prefixes, 1, device, x=values(3, 2), out=blank(3, 2), is_logarithm=is_logarithm)


def test_a_maximum_that_goes_to_an_output_without_a_gradient_is_left_alone():
    @kernel
    def highest(x, best, out):
        top = tile.full(2, -math.inf)
        for t in range(len(x)):
            top = max(top, tile.load(x[t], 0, 2))
            tile.store(out[t], 0, tile.load(x[t], 0, 2) * 3)
        tile.store(best, 0, top)

    found = gradients(
        highest, 1, "cpu", {"out": blank(3, 2) + 1}, ["x"], x=values(3, 2), best=blank(2), out=blank(3, 2)
    )
    assert (found["x"] == 3).all()


@kp.derivative(lambda result, t: kp.exp(t - result))
def log_sum_exp(t):
    return kp.log(tile.sum(kp.exp(t), 1))


@kp.derivative(lambda result, t: 1)
def row_sums(t):
    return tile.sum(t, 1)


@slow
def test_a_helper_that_reduces_a_tile_declares_its_derivative(device):
    def function(t, r):
        return tile.concat((log_sum_exp(t), (t - log_sum_exp(t * r))[:, 2:], row_sums(t)), 1)

    assert_gradients(apply, 2, device, x=values(7, 6), row=values(6), out=blank(7, 6), function=function)


@slow
def test_a_launch_on_tensors_is_taped_and_can_be_recorded(device):
    a, b, start = (T.asarray(values(6, 6, seed=n), device=device).requires_grad_() for n in range(3))

    @T.jit
    def step():
        out = start * 2
        matmul[1, 2](a, b, out, 4, 4)  # which leaves the last two rows
        out.sum().backward()

    for _ in range(4):
        step()
    seed = 4.0 * (np.arange(6)[:, None] < 4) * np.ones(6)
    np.testing.assert_allclose(a.grad.numpy(), seed @ b.detach().numpy().T, 1e-5)
    np.testing.assert_allclose(b.grad.numpy(), a.detach().numpy().T @ seed, 1e-5)
    np.testing.assert_array_equal(start.grad.numpy(), 2 * (4 - seed))


@slow
def test_check_parity_follows_every_stage(device):
    compared = check_parity(attention, (2, 3), attention_arguments("plain"), devices=[device], gradients=True)
    assert compared["finite differences"] > 20


@slow
def test_check_parity_finds_a_wrong_stage(monkeypatch):
    monkeypatch.setattr("kernelpy.passes.vjp.tiles.interchange.flipped", lambda b, dot: dot)
    with pytest.raises(ParityError, match=r"the gradient of v\["):
        arguments = attention_arguments("plain", side=2)
        check_parity(kernel(attention.python_function), (2, 5), arguments, devices=["cpu"], gradients=True)
