"""The table of backends. Each name is a kind of device, and a folder here."""

from __future__ import annotations

from typing import NamedTuple

_HOST = 1


class Kind(NamedTuple):
    language: str | None  # the target of `Kernel.source` that its `emitter.source` writes
    dlpack_type: int  # DLPack's number for its memory
    is_numbered: bool = False  # whether a machine can have several, as in `cuda:1`


KINDS = {
    "cpu": Kind("llvm", _HOST),
    "cuda": Kind("cuda", 2, is_numbered=True),
    "webgpu": Kind("wgsl", 15, is_numbered=True),
    "vulkan": Kind("spirv", 7, is_numbered=True),
    "reference": Kind(None, _HOST),
}

EMITTERS = {kind.language: name for name, kind in KINDS.items() if kind.language}
HOST_TARGETS = {"ir", *(language for language, name in EMITTERS.items() if KINDS[name].dlpack_type == _HOST)}
