"""Random kernels with tiles on every device, against the same text in NumPy.

`KERNELPY_TILE_PROGRAMS=0:500` runs that range of programs, in place of the first few.
"""

import contextlib
import itertools
import math
import os

import numpy as np

import kernelpy as kp
from kernelpy.passes.tiles import panel_products, turning
from tests.fuzzing.tile_oracle import outputs_of
from tests.fuzzing.tile_programs import KINDS, draw
from tests.support.devices import only_on
from tests.support.values import assert_same

COUNTS = {"reference": 4, "cpu": 4, "cuda": 2, "webgpu": 2}
WEBGPU_CHARACTERS = 800  # of a program, since lavapipe takes minutes to compile a long one
CUDA_COPIES = 100  # of each kind of thread, so that a workgroup stays to run several


def numbers(device):
    return range(*map(int, os.environ.get("KERNELPY_TILE_PROGRAMS", str(COUNTS[device.family])).split(":")))


def exact_program(number, most_characters=math.inf):
    """With its outputs. The odd numbers suit the tensor cores."""
    for attempt in itertools.count():
        program = draw(f"{number}.{attempt}", for_tensor_cores=number % 2)
        if len(program.text) <= most_characters:
            with contextlib.suppress(OverflowError):
                return program, outputs_of(program)


def check(number, device):
    program, expected = exact_program(number, WEBGPU_CHARACTERS if device.family == "webgpu" else math.inf)
    copies = CUDA_COPIES if device == "cuda" else 1
    outputs = [np.concatenate([x] * copies) for x in program.outputs]
    try:
        kernel = kp.kernel_from_source(program.text, dict(tile=kp.tile))
        kernel[KINDS * copies](*program.inputs, *outputs, device=device)
        for position, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
            actual[actual == 0] = 0  # the sign of a zero sum depends on the order of its terms
            assert_same(actual, np.concatenate([wanted] * copies), f"output {position}")
    except Exception as error:
        error.add_note(f"KERNELPY_TILE_PROGRAMS={number}:{number + 1} runs this alone:\n{program.text}")
        raise


def test_a_device_agrees_with_numpy(device):
    too_large = []
    for number in numbers(device):
        try:
            check(number, device)
        except kp.DeviceError as error:
            if device.family != "webgpu" or "(shared_bytes)" not in str(error):
                raise
            too_large.append(number)
    assert len(too_large) <= len(numbers(device)) // 4, "too many programs need more shared memory than the adapter has"


@only_on("cpu")
def test_a_turned_program_agrees_with_numpy(device, monkeypatch):
    """Few random programs would gain by it, so all are turned."""
    monkeypatch.setattr(panel_products, "turn_if_faster", lambda program, lanes: turning.turn(program))
    for number in numbers(device):
        check(number, device)
