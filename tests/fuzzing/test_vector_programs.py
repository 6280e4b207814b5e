"""Generated programs that change and decompose vectors and matrices agree with CPython, or are refused."""

from kernelpy.testing.programs import check
from kernelpy.testing.programs.comparison import is_refusal
from kernelpy.testing.programs.series import Family, generate

COUNTS = {"reference": 10, "cpu": 1, "cuda": 10, "webgpu": 1}


def test_a_device_agrees_with_python(device):
    refused = 0
    for number in range(COUNTS[device.family]):
        try:
            check(generate(0, number, 3, Family.VECTORS).program(), device)
        except Exception as error:
            error.add_note(f"python -m kernelpy.testing.programs --vectors --length 3 --replay {number}")
            refused += 1
            if not is_refusal(error):
                raise
    assert refused <= COUNTS[device.family] / 2
