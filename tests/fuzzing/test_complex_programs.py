"""Generated programs on complex numbers agree with CPython, and their gradients with finite differences."""

from kernelpy.testing.programs import check
from kernelpy.testing.programs.comparison import is_refusal
from kernelpy.testing.programs.series import Family, generate

NUMBERS = {"reference": range(8), "cpu": (6,), "cuda": range(8), "webgpu": (6,)}


def test_a_device_agrees_with_its_oracle(device):
    for number in NUMBERS[device.family]:
        try:
            check(generate(0, number, 2, Family.COMPLEX).program(), device)
        except Exception as error:
            error.add_note(f"python -m kernelpy.testing.programs --complex --length 2 --replay {number}")
            if not is_refusal(error):
                raise
