"""Loads, stores and atomic additions of tiles under masks, and on slices of arrays."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from tests.support.devices import only_on
from tests.support.values import assert_same, counting, for_dtypes, padded, signed


def test_a_mask_picks_what_is_loaded_and_what_is_stored(device):
    @kp.kernel
    def triangles(x, out, shift):
        rows, columns = tile.rows(12), tile.columns(20)
        lower = tile.load(x, (shift, 0), (12, 20), fill=-1, mask=columns <= rows)
        tile.store(out[0], (0, 0), lower)
        tile.store(out[1], (0, 0), lower, mask=rows % 2 == 0)
        tile.store(out[2], (0, 0), lower, mask=shift > 0)

    x = counting(10, 19)
    for shift in (0, 3):
        out, lower = (
            np.full((3, 12, 20), 7, np.int32),
            np.where(np.tri(12, 20), padded(x, (shift, 0), (12, 20), -1), -1),
        )
        triangles[1](x, out, shift, device=device)
        assert_same(out, [lower, np.where(np.arange(12)[:, None] % 2, 7, lower), lower if shift else 0 * lower + 7])


@kp.kernel
def reverse_segments(x, starts, by_mask: kp.Const):
    first, last = starts[kp.global_id()], starts[kp.global_id() + 1]
    if by_mask:
        is_own = tile.columns(16) < last - first
        tile.store(
            x, first, tile.load(x, first, 16, mask=is_own)[:, ::-1][0, tile.columns(16) + first - last], mask=is_own
        )
    else:
        tile.store(x[first:last], 0, tile.load(x[first:last][::-1], 0, 16))


@pytest.mark.parametrize("by_mask", [True, False], ids=["mask", "slice"])
def test_threads_update_ragged_segments_in_place_without_a_race(device, by_mask):
    x, starts = counting(30), np.int32([0, 5, 5, 21, 22, 30])
    expected = np.concatenate([part[::-1] for part in np.split(x, starts[1:-1])])
    reverse_segments[5](x, starts, by_mask, device=device)
    assert_same(x, expected)


@only_on("reference")
def test_a_small_tile_reads_nothing_beyond_itself(device):
    @kp.kernel
    def doubled(x, out):
        tile.store(out[kp.global_id()], (0, 0), tile.zeros((8, 8)))
        tile.store(x, (3 * kp.global_id(), 0), 2 * tile.load(x, (3 * kp.global_id(), 0), (3, 8)))

    x = counting(6, 8)
    doubled[2](x, np.ones((2, 8, 8), np.float32), device=device)
    assert_same(x, 2 * counting(6, 8))


def test_a_product_stops_at_the_edge_of_each_sequence(device):
    @kp.kernel
    def grams(x, starts, out):
        s, head = kp.global_id(0), kp.global_id(1)
        sequence, total = x[starts[s] : starts[s + 1], head], tile.zeros((16, 16))
        for k in range(0, len(sequence), 16):
            part = tile.load(sequence, (k, 0), (16, 16))
            total += tile.load(sequence, (k, 0), (16, 16)).T @ part
        tile.store(out[s, :, :, head], (0, 0), total)

    x, starts, out = signed((60, 2, 16), np.float16), np.int32([0, 37, 37, 60]), np.ones((3, 16, 16, 2), np.float32)
    grams[3, 2](x, starts, out, device=device)
    assert_same(out, [np.einsum("shi,shj->ijh", part, part) for part in np.split(x.astype(np.float32), [37, 37])])


@for_dtypes(kp.i8, kp.i32, kp.bf16, kp.f32)
def test_many_threads_add_tiles_to_the_same_place(device, dtype):
    @kp.kernel
    def pile(x, out):
        i = kp.global_id()
        tile.atomic_add(out, (i % 3 - 1, 2), tile.load(x[i], (0, 0), (5, 9)), mask=tile.columns(9) != i)
        tile.atomic_add(out[:, 0], 1, tile.full((3, 1), 1, out.dtype))

    x, out, expected = signed((20, 5, 9), dtype.dtype), np.zeros((5, 10), dtype.dtype), np.zeros((9, 11))
    for i, part in enumerate(x.astype(float)):
        expected[i % 3 :][:5, 2:] += part * (np.arange(9) != i)
    expected[2:5, 0] = 20
    pile[20](x, out, device=device)
    assert (out.astype(float) == expected[1:6, :10]).all()


def test_an_update_beside_an_added_tile_is_atomic(device):
    @kp.kernel
    def both(out):
        out[kp.global_id()] += 100
        tile.atomic_add(out, 0, tile.full(8, 1))

    out = np.zeros(8, np.int32)
    both[8](out, device=device)
    assert_same(out, [108] * 8)
