"""The code for tiles on a CPU: what it keeps in memory, what it masks and what it prefetches."""

import re
from dataclasses import replace

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from kernelpy.analysis.effects import buffers
from kernelpy.backends.cpu.emitter import emit
from kernelpy.backends.cpu.scheduling.schedule import Schedule
from kernelpy.ir.nodes import Space
from kernelpy.passes.tiles.panel_lowering import VectorUnit, to_panels
from tests.support.compiling import translation
from tests.support.machines import AVX512


@kp.kernel
def update(x, out, function: kp.Const, shape: kp.Const):
    before = tile.load(out, (0, 0), shape)
    tile.store(out, (0, 0), function(tile.load(x, (0, 0), shape), before))


@kp.kernel
def centre(x, out, width: kp.Const):
    rows = tile.load(x, (0, 0), (8, width))
    tile.store(out, (0, 0), rows - tile.sum(kp.exp(rows), 1))


@kp.kernel
def linear(a, b, out, rows: kp.Const, depth: kp.Const):
    tile.store(out, (0, 0), tile.load(a, (0, 0), (rows, depth)) @ tile.load(b, (0, 0), (64, depth)).T)


def matrices(count):
    return np.zeros((count, 4, 4), np.float32)


def panels(kernel, *arguments):
    program = to_panels(translation(kernel, *arguments).optimised, VectorUnit(64, 32, ()))
    return buffers(program.body, Space.SHARED)


def llvm(kernel, *arguments, machine=AVX512):
    translated = translation(kernel, *arguments)
    return emit(Schedule(translated.optimised), translated.library, machine).text


def test_an_update_in_place_is_one_sweep_however_often_it_uses_a_tile():
    def squared_often(x, before):
        for _ in kp.unroll(range(20)):
            x = x * x + before
        return x

    assert not panels(update, *matrices(2), squared_often, (8, 256))


def test_a_comparison_is_repeated_and_not_kept():
    def clipped(x, before):
        is_low = x < 0
        return kp.where(is_low, before, tile.sum(kp.where(is_low, 0, x), 1))

    assert kp.bool not in {panel.dtype for panel in panels(update, *matrices(2), clipped, (8, 256))}


def test_a_ragged_row_needs_no_mask_between_panels():
    text = llvm(centre, *matrices(2), 777)
    assert "load <9 x float>" in text
    assert "store <9 x float>" in text


@pytest.mark.parametrize(("width", "is_prefetched"), [(777, True), (16, False)])
def test_long_rows_are_prefetched(width, is_prefetched):
    assert ("llvm.prefetch" in llvm(centre, *matrices(2), width)) == is_prefetched


@pytest.mark.parametrize(("rows", "depth", "is_packed"), [(8, 1024, False), (16, 512, False), (8, 64, True)])
def test_a_few_deep_rows_read_a_transposed_factor_in_place(rows, depth, is_packed):
    assert ("strips" in {panel.name for panel in panels(linear, *matrices(3), rows, depth)}) == is_packed


@pytest.mark.parametrize(("features", "word"), [(",+cx16", "i128"), ("", "i64")])
def test_neighbouring_floats_share_a_compare_and_swap(features, word):
    @kp.kernel
    def add(x, out):
        tile.atomic_add(out, (0, 0), tile.load(x, (0, 0), (8, 64)))

    machine = replace(AVX512, features=AVX512.features + features)
    assert re.search(rf"cmpxchg weak ptr \S+ {word} ", llvm(add, *matrices(2), machine=machine))
