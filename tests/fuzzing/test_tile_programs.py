"""Generated programs with tiles, on every device and in layouts that only a GPU would otherwise choose."""

import pytest

from kernelpy.passes import pipeline
from kernelpy.passes.tiles import panel_lowering, transposes
from kernelpy.passes.tiles.coarsening import coarsen, find_tiling
from kernelpy.passes.tiles.fusion import fuse_tiles
from kernelpy.passes.tiles.layouts import Axis
from kernelpy.passes.tiles.products import MultiplyingTiles
from kernelpy.testing.programs import check
from kernelpy.testing.programs.series import Family, generate
from kernelpy.testing.programs.tiles import products
from tests.support.devices import only_on

COUNTS = {"reference": 4, "cpu": 4, "cuda": 4, "webgpu": 1}


def check_first(count, device, seed=0):
    for number in range(count):
        try:
            check(generate(seed, number, 1, Family.TILES).program(), device)
        except Exception as error:
            error.add_note(
                f"It is program {number} of python -m kernelpy.testing.programs --tiles --length 1 --seed {seed}"
            )
            raise


def test_a_device_agrees_with_numpy(device):
    check_first(COUNTS[device.family], device)


@only_on("cpu")
def test_a_transposed_program_agrees_with_numpy(device, monkeypatch):
    """Few random programs would gain by it, so all are transposed."""
    monkeypatch.setattr(
        panel_lowering, "transpose_if_faster", lambda program, lanes: transposes.transpose_tiles(program)
    )
    check_first(4, device, seed=1)


@only_on("cuda", "cpu")
def test_tiled_products_agree_with_numpy(device):
    for number in range(12 if device.family == "cuda" else 3):
        check(products.generate(0, number).program(), device)


@only_on("cpu")
def test_a_reshaped_product_agrees_with_numpy(device, monkeypatch):
    """Here the second half of the grid still runs, and must do nothing."""
    joined = []

    def reshaped(program):
        program = transposes.absorb_transposes(transposes.transpose_tiles(fuse_tiles(program)))
        for axis in (0, 1):
            if tiling := find_tiling(program, axis):
                program = coarsen(program, tiling)
                joined.append(axis)
        return program

    monkeypatch.setattr(pipeline, "fuse_tiles", reshaped)
    for number in range(6):
        check(products.generate(2, number).program(), device)
    assert set(joined) == {0, 1}


@only_on("reference")
@pytest.mark.parametrize("thrift", [1, 8], ids=["with room", "in little shared memory"])
def test_the_layout_of_the_tensor_cores_agrees_with_numpy_and_has_no_race(device, monkeypatch, thrift):
    layout = Axis(32, run=1, band=8, repeats=2), Axis(4, run=2, band=4)
    monkeypatch.setattr(pipeline, "to_elements", lambda program: MultiplyingTiles(program, layout, (), thrift).run())
    check_first(2, device, seed=thrift)
