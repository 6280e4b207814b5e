"""What the backward pass of a kernel with tiles is made of."""

import re

import ml_dtypes
import numpy as np
import pytest

import kernelpy as kp
from kernelpy import kernel, tile
from kernelpy.runtime.launch import dispatch
from kernelpy.testing.programs import check
from kernelpy.testing.programs.series import Family, generate
from tests.support.devices import only_on
from tests.support.launchers import python_calls, wait_for_compilation
from tests.support.tile_kernels import attention, attention_arguments, flat_matmul, matmul, recurrence


def stages(forward, grid, names, target="ir", **arguments):
    grads = {name: np.empty(arguments[name].shape, np.float32) for name in names.split()}
    text = kp.vjp(forward).source(target, **arguments, grads=grads, grid=grid)
    return re.split(r'^(?:kernel |extern "C")', text, flags=re.MULTILINE)[1:]


def writes(stage):
    return sorted(re.findall(r"tile_(store|atomic_add) @(?!saved)(\w+)", stage))


def empty(*shape, dtype=np.float32):
    return np.empty(shape, dtype)


@pytest.mark.parametrize("rows", [8, 40_000])
def test_a_product_becomes_two_whose_threads_own_their_tiles(rows):
    found = stages(
        matmul, (rows // 4, 2), "out a b", a=empty(rows, 9), b=empty(9, 8), out=empty(rows, 8), side=4, depth=4
    )
    assert [(stage.count("tile_dot"), writes(stage)) for stage in found] == [(1, [("store", f"d_{x}")]) for x in "ba"]
    assert not any("saved" in stage for stage in found)


@pytest.mark.parametrize("loop", ["while", "for"])
def test_so_does_a_product_on_a_flat_grid(loop):
    found = stages(flat_matmul, 6, "out a b", a=empty(5, 9), b=empty(9, 10), out=empty(5, 10), loop=loop)
    assert [writes(stage) for stage in found if "tile_dot" in stage] == [[("store", "d_b")], [("store", "d_a")]]


@pytest.mark.parametrize("variant", ["plain", "guarded", "skipping", "log-sum-exp", "from one"])
def test_attention_needs_no_checkpoints_and_sums_each_tile_in_registers(variant):
    by_queries, by_keys = stages(attention, (2, 3), "out q k v", **attention_arguments(variant))
    assert (by_queries.count("tile_dot"), writes(by_queries)) == (2 + 3, [("store", "d_q")])
    assert (by_keys.count("tile_dot"), writes(by_keys)) == (4, [("atomic_add", "d_k"), ("atomic_add", "d_v")])
    assert "kept" not in by_queries and "tile_transpose" not in by_queries + by_keys
    assert "tile_max" not in by_keys


def test_a_result_that_depends_on_the_maximum_is_a_recurrence():
    (only,) = stages(attention, (2, 3), "out q k v", **attention_arguments("unnormalised"))
    assert "@top_kept" in only


def test_a_recurrence_keeps_only_its_state():
    (only,) = stages(recurrence, 2, "out x", x=empty(2, 9, 2), weights=empty(2, 2), out=empty(2, 9, 2))
    assert set(re.findall(r"@(\w+)_kept", only)) == {"state", "steps"}
    assert [write for write in writes(only) if not write[1].endswith("_kept")] == [("store", "d_x")]


def test_a_norm_is_one_ordinary_launch():
    @kernel
    def norm(x, gain, out):
        at = kp.global_id() * 4, 0
        t = tile.load(x, at, (4, 64))
        tile.store(out, at, t / kp.sqrt(tile.sum(t * t, 1)) * tile.load(gain, 0, 64)[:, ::-1])

    (only,) = stages(norm, 100, "out x gain", x=empty(400, 64), gain=empty(64), out=empty(400, 64))
    assert only.startswith("norm_vjp grid") and writes(only) == [("atomic_add", "d_gain"), ("store", "d_x")]


@only_on("cpu", "cuda")
def test_a_repeated_launch_of_stages_skips_the_general_path_and_follows_its_numbers(device, monkeypatch):
    @kernel
    def scaled(scale, first, a, b, out):
        i, j, total = kp.global_id(0) * 4, kp.global_id(1) * 4, tile.zeros((4, 4))
        for k in range(0, a.shape[1], 4):
            total += tile.load(a, (i, k), (4, 4)) @ tile.load(b, (k, j), (4, 4))
        tile.store(out, (i, j), total * scale * first)

    def launch(scale, first, depth):
        host = [np.arange(m * n, dtype=np.float32).reshape(m, n) % 5 for m, n in [(8, depth), (depth, 8), (8, 8)]]
        a, b, seed = (kp.asarray(x, device=device) for x in host)
        out, d_a, d_b = (kp.zeros(x.shape, device=device) for x in (seed, a, b))
        grads, before = {"out": seed, "a": d_a, "b": d_b}, device.launches
        calls = python_calls(lambda: kp.vjp(scaled)[2, 2](scale, first, a, b, out, grads=grads))
        assert device.launches == before + 2
        assert np.array_equal(d_a, scale * first * host[2] @ host[1].T)
        assert np.array_equal(d_b, scale * first * host[0].T @ host[2])
        return calls

    monkeypatch.setattr(dispatch, "COMPILE_AFTER", 4)
    launch(2.0, 1, 12)
    for numbers in [(2.0, 1, 12), (3.0, -2, 12), (2.0, 1, 20)] * 2:
        assert "_launch_general" not in launch(*numbers)
        wait_for_compilation()
    assert {"_work_out_sizes", "attempt"}.isdisjoint(launch(3.0, -2, 12))


@pytest.mark.slow
def test_every_stage_of_attention_is_on_the_tensor_cores():
    arguments = attention_arguments("plain", length=256, side=64, dim=64)
    arguments |= {name: arguments[name].astype(ml_dtypes.bfloat16) for name in "qkv"}
    assert [".bf16.bf16" in stage for stage in stages(attention, (2, 4), "out q k v", "cuda", **arguments)] == [
        True
    ] * 2


@pytest.mark.slow
def test_generated_programs(device):
    for number in range(1, 13 if device.family == "reference" else 3, 2):
        check(generate(0, number, 2, Family.SMOOTH).program(), device)
