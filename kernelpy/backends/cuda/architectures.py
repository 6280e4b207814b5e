"""What each generation of NVIDIA's GPUs has."""

from __future__ import annotations

from typing import NamedTuple


class Architecture(NamedTuple):
    name: str  # as NVRTC takes it
    shared_bytes: int  # the most that a workgroup can have

    @property
    def capability(self) -> int:
        return int(self.name.removeprefix("sm_").removesuffix("a"))

    @property
    def has_async_copies(self) -> bool:
        """`cp.async`, and the barriers in shared memory that wait for it."""
        return self.capability >= 80

    @property
    def is_hopper(self) -> bool:
        """It has `wgmma` and `setmaxnreg`, and we use its clusters and its tensor memory accelerator, TMA."""
        return self.name == "sm_90a"


HOPPER = Architecture("sm_90a", 227 << 10)
