"""Shows another compiler the kernels that the suite runs on `reference`."""

import weakref

import pytest

import kernelpy as kp
from kernelpy.runtime.launch.taping import deferrer_of


def on_each_specialisation(config, visit):
    """Calls `visit(kernel, specialisation)` once for each that a GPU would have compiled, after the launch."""
    launch, seen = kp.Kernel._launch_general, weakref.WeakSet()

    def specialise(kernel, grid, *call):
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
