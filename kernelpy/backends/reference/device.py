"""The `reference` device."""

from __future__ import annotations

import numpy as np

from kernelpy.backends.device import Executable, Translation
from kernelpy.backends.host import LIMITS, HostDevice
from kernelpy.backends.reference.races import RaceChecker
from kernelpy.passes.pipeline import interpretable


class ReferenceDevice(HostDevice):
    def __init__(self) -> None:
        super().__init__("reference", "IR interpreter", f"NumPy {np.__version__}", LIMITS, is_software=True)

    def _compile(self, translation: Translation) -> Executable:
        # It runs what the front end wrote, so that it checks the passes too.
        self._require_room(translation.unoptimised)
        program = interpretable(translation.unoptimised)
        return lambda block, grid, storages: RaceChecker(program, block, grid).run()


def open_device(index: int) -> ReferenceDevice:
    return ReferenceDevice()
