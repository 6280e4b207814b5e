"""A tile has the shape that NumPy would give it, whatever the compiler can tell about its elements."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from kernelpy.ir import ops
from tests.support.compiling import count, translation
from tests.support.values import assert_same, counting

X = counting(4, 8)
COLUMN = np.broadcast_to(X[:, :1], X.shape)


def kernel_of(*lines):
    """It has all of `x` as `t`, and the first column as `c`."""
    head = "def shaped(x, out):", "t = tile.load(x, (0, 0), (4, 8))", "c = tile.load(x, (0, 0), (4, 1))"
    return kp.kernel_from_source("\n    ".join([*head, *lines]), dict(tile=tile))


def assert_gives(device, expected, *lines):
    out = np.zeros_like(expected, np.int32)
    kernel_of(*lines)[1](X, out, device=device)
    assert_same(out, expected.astype(np.int32))


@pytest.mark.parametrize(
    "lines",
    [["u = c + t * 0"], ["u = kp.where(t >= t, c, t)"], ["u = c", "if len(x) < 0: u = t"]],
    ids=["times zero", "certain mask", "dead branch"],
)
def test_a_broadcast_column_is_a_whole_factor(device, lines):
    assert_gives(device, COLUMN.T @ X, *lines, "tile.store(out, (0, 0), u.T @ t)")


def test_an_atomic_counts_each_element_of_a_constant_index(device):
    assert_gives(device, np.array([32]), "kp.atomic_add(out, t % 1, 1)")


def test_a_tile_of_indices_that_are_proved_needs_no_check():
    kernel = kernel_of("tile.store(out, (0, 0), (5, 6, 7, 8)[t & 3])")
    assert count(translation(kernel, X, X.copy()).optimised, ops.CHECK) == 0


@pytest.mark.parametrize(
    "expression",
    ["kp.where(True, c, t)", "kp.where(False, t, c)", "c * kp.isfinite(t)", "c + kp.isnan(t)", "c + kp.isinf(t)"],
)
def test_an_answer_that_is_known_early_still_broadcasts(device, expression):
    assert_gives(device, COLUMN.sum(axis=1), f"tile.store(out, 0, tile.sum({expression}, axis=1))")


@pytest.mark.parametrize("target", ["out[0, 0]", "out[tile.rows(4), 0]", "out[0, tile.columns(8)]"])
def test_a_tile_is_not_stored_in_fewer_elements(device, target):
    with pytest.raises(kp.CompileError, match=r"(?s)shape \(4, 8\) does not fit.*line 4"):
        kernel_of(f"{target} = t")[1](X, X.copy(), device=device)


def test_a_scatter_broadcasts_its_value_and_one_element_takes_a_tile_of_one(device):
    expected = COLUMN.copy()
    expected[0, 0] = X.sum()
    assert_gives(device, expected, "out[tile.rows(4), tile.columns(8)] = c", "out[0, 0] = tile.sum(tile.sum(t, 0), 1)")


def test_random_numbers_of_a_tile_are_those_of_its_elements(device):
    @kp.kernel
    def singly(x, out):
        i, j = kp.global_id(0), kp.global_id(1)
        out[i, j] = kp.random.normal(7, x[i, j])

    whole, each = np.zeros((2, *X.shape), np.float32)
    kernel_of("tile.store(out, (0, 0), kp.random.normal(7, t))")[1](X, whole, device=device)
    singly[X.shape](X, each, device=device)
    assert_same(whole, each)
