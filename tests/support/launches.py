"""Shows another compiler the kernels that the suite runs on `reference`."""

import os
import weakref
import zlib

import pytest

import kernelpy as kp
from kernelpy.runtime.launch.taping import deferrer_of

# Their kernels are mostly more combinations of what the other tests compile.
_SAMPLED = ("tests/tensors/", "tests/release/", "tests/testing/")
_SAMPLED += ("tests/fuzzing/test_generator.py", "tests/fuzzing/test_mutations.py")


def _is_left_out(config):
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    return test.startswith(_SAMPLED) and zlib.crc32(test.encode()) % config.option.sample != 0


def on_each_specialisation(config, visit):
    """Calls `visit(kernel, specialisation)` once for each that a GPU would have compiled, after the launch."""
    launch, seen = kp.Kernel._launch_general, weakref.WeakSet()

    def specialise(kernel, grid, *call):
        if _is_left_out(config):
            return
        *given, device, workgroup = call
        kernel, given = kernel._flattened(given)
        # Reading the arguments of a deferred launch would end its step's replay. It comes here again when it runs.
        if any(map(deferrer_of, given)) or kernel._choose_device(device, given) != "reference":
            return
        _, arguments = kernel._read_arguments(grid, workgroup or kernel._workgroup, given, in_host_memory=False)
        specialisation = kernel._specialise(arguments)
        if specialisation not in seen:
            visit(kernel, specialisation)
            seen.add(specialisation)

    def launch_and_visit(kernel, *call):
        try:
            example = launch(kernel, *call)
        except (IndexError, AssertionError, OverflowError):  # the kernel ran
            specialise(kernel, *call)
            raise
        specialise(kernel, *call)
        return example

    patch = pytest.MonkeyPatch()
    patch.setattr(kp.Kernel, "_launch_general", launch_and_visit)
    config.add_cleanup(patch.undo)
