"""The buffer of 32-bit words through which GPU threads report to the host.

A header comes first, then room for one fault, then printed lines. A record is the number of its
kernel, the number of its site, and two words for each value.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kernelpy.backends.device import Bytes
from kernelpy.backends.reports import Site
from kernelpy.errors import DeviceError

LAYOUT = {
    "KP_HAS_FAULT": 0,  # claimed by the first thread to fail
    "KP_FAULTED_LAUNCH": 1,  # the serial number of the latest launch that failed
    "KP_PRINTED": 2,  # how many words threads have asked for
    "KP_TRUNCATED": 3,  # the number of a kernel whose loops the driver cut short
    "KP_FAULT": 4,
    "KP_LINES": 256,  # which leaves the fault room for `limits.MESSAGE_VALUES`
    "KP_LINE_WORDS": 1 << 20,
}
HEADER_BYTES = 4 * LAYOUT["KP_FAULT"]
LOG_BYTES = 4 * (LAYOUT["KP_LINES"] + LAYOUT["KP_LINE_WORDS"])

Kernels = Mapping[int, tuple[str, Sequence[Site]]]  # the name and the sites of each kernel, by number


def is_empty(read: Callable[[int, int], Bytes]) -> bool:
    return not read(0, HEADER_BYTES).any()


def drain(read: Callable[[int, int], Bytes], clear: Callable[[int], None], kernels: Kernels) -> None:
    """Prints the lines in the log and raises its fault, leaving it empty. Offsets are in bytes."""
    has_fault, _, printed, truncated = read(0, HEADER_BYTES).view(np.uint32).tolist()
    if not (has_fault or printed or truncated):
        return
    used = 4 * (LAYOUT["KP_LINES"] + min(printed, LAYOUT["KP_LINE_WORDS"]))
    data = read(0, used).tobytes()
    clear(used)

    def record(at: int) -> tuple[Site | None, list[object], int]:
        kernel, number = np.frombuffer(data, np.uint32, 2, at).tolist()
        if kernel not in kernels:  # a line that did not fit leaves zeros
            return None, [], len(data)
        site = kernels[kernel][1][number]
        end = at + 8 + 8 * len(site.dtypes)
        return site, site.decode(data[at + 8 : end]), end

    at = 4 * LAYOUT["KP_LINES"]
    while at < len(data):
        site, values, at = record(at)
        if site is not None:
            site.print(values)
    if printed > LAYOUT["KP_LINE_WORDS"]:
        print(
            f"kernelpy: the rest of the output did not fit the device's log of {LOG_BYTES >> 20} MiB", file=sys.stderr
        )
    if truncated:
        raise DeviceError(
            f"the driver cut the loops of kernel {kernels[truncated][0]} short, so its results are wrong: this "
            "version of lavapipe stops a thread after 65535 iterations in all. Use a newer Mesa, a GPU or the cpu."
        )
    site, values, _ = record(4 * LAYOUT["KP_FAULT"]) if has_fault else (None, [], 0)
    if site is not None:
        raise site.error(values)
