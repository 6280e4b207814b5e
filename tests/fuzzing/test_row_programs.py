"""Generated programs on whole rows agree with NumPy."""

from kernelpy.testing.programs import check
from kernelpy.testing.programs.series import Family, generate

COUNTS = {"reference": 12, "cpu": 1, "cuda": 12, "webgpu": 1}


def test_a_device_agrees_with_numpy(device):
    for number in range(COUNTS[device.family]):
        try:
            check(generate(0, number, 2, Family.ROWS).program(), device)
        except Exception as error:
            error.add_note(f"python -m kernelpy.testing.programs --rows --length 2 --replay {number}")
            raise
