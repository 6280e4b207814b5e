"""Generated programs on every device. On `reference` they are compared with CPython."""

import pytest

from kernelpy.testing.programs import check
from kernelpy.testing.programs.comparison import is_refusal
from kernelpy.testing.programs.series import generate

COUNTS = {"reference": 30, "cpu": 15, "cuda": 16, "webgpu": 6}


def test_a_device_agrees_with_its_oracle(device):
    agreed = 0
    for number in range(COUNTS[device.family]):
        try:
            check(generate(0, number).program(), device)
            agreed += 1
        except Exception as error:
            error.add_note(f"python -m kernelpy.testing.programs --devices {device.name} --replay {number}")
            if not is_refusal(error):
                raise
    if not agreed:
        pytest.skip("the adapter lacks a 64-bit type that each program needs")
