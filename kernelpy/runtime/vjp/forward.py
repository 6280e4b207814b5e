"""`kp.vjp(k).forward`: the launch of `k` that saves results for its backward pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelpy.backends.compiling import compiler_lock
from kernelpy.backends.device import Device
from kernelpy.backends.hooks import export_target
from kernelpy.bounded import insert_bounded
from kernelpy.ir.types import DType, i32
from kernelpy.passes.tiles.rules import has_tiles
from kernelpy.runtime import dynamo
from kernelpy.runtime.arguments import Arguments
from kernelpy.runtime.arrays.array import empty
from kernelpy.runtime.kernel import Kernel, Lengths
from kernelpy.runtime.specialisation import Specialisation
from kernelpy.runtime.vjp.calls import Call, describe
from kernelpy.runtime.vjp.saving import Layout, SavingKernel, Selection, StaleSelection, select

Allocate = Callable[[tuple[int, ...], DType, Device], Any]

_REMEMBERED = 256
_MOST_TIMES = 4  # the bytes of the kernel's arrays
_FREE_BYTES = 1 << 20  # since a whole tile may be far larger than a small array


@dataclass(slots=True, eq=False)
class Saved:
    """What `kp.vjp(k).forward` gives, for `saved=`. It keeps only its own `arrays` alive, and may have none."""

    arrays: Sequence[Any]
    _call: Call
    _selection: Selection | None

    def __repr__(self) -> str:
        return f"<{len(self.arrays)} saved arrays of kernel {self._call.kernel.__name__}>"


class _Site(NamedTuple):
    """How to launch calls of one description."""

    kernel: SavingKernel
    layouts: list[Layout]


class Forward:
    """Launched like its kernel, and returns a `Saved`."""

    __iter__ = None  # or Python would iterate by subscripting, for ever

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._sites: dict[Call, _Site | None] = {}
        self._saving: dict[tuple[Specialisation, Device], SavingKernel | None] = {}
        self._has_tiles: bool | None = None  # in any call so far

    def __getitem__(self, grid: Lengths) -> Callable[..., Saved]:
        return functools.partial(self._launch, grid)

    @dynamo.untraced
    def _launch(self, grid: Lengths, /, *args: Any, **keywords: Any) -> Saved:
        # A launch on tensors goes on their tape, which knows only the kernel itself.
        return self._save(grid, args, keywords, None if _is_taped((*args, *keywords.values())) else empty)

    def _save(
        self, grid: Lengths, args: Sequence[Any], keywords: Mapping[str, Any], allocate: Allocate | None
    ) -> Saved:
        call = describe(self._kernel, grid, args, keywords)
        if allocate and not export_target() and (site := self._site(call, args, keywords)):
            arrays = tuple([allocate(shape, dtype, call.device) for shape, dtype in site.layouts])
            try:
                site.kernel._dispatcher.bind(grid, *arrays, *args, **keywords)
                return Saved(arrays, call, site.kernel.selection)
            except StaleSelection:
                self._sites.pop(call, None)
        self._kernel._dispatcher.bind(grid, *args, **keywords)
        return Saved((), call, None)

    def _site(self, call: Call, args: Sequence[Any], keywords: Mapping[str, Any]) -> _Site | None:
        """None if nothing is to be saved."""
        try:
            return self._sites[call]
        except KeyError:
            pass
        given, workgroup = self._kernel._bound(args, keywords)
        flat, given = self._kernel._flattened(given)
        device = flat._choose_device(keywords.get("device"), given)
        _, arguments = flat._read_arguments(call.grid, workgroup, given, device._in_host_memory)
        plain, site = flat._specialise(arguments, warns=True), None
        with compiler_lock:
            self._has_tiles = self._has_tiles or has_tiles(plain.translation.unoptimised)
            if (plain, device) not in self._saving:
                selection = select(flat, plain, arguments.integers(), device.capabilities.max_arrays)
                saving = selection and SavingKernel(self._kernel, selection)
                insert_bounded(self._saving, (plain, device), saving, _REMEMBERED)
            if saving := self._saving[plain, device]:
                layouts = saving.selection.layouts(call.grid)
                site = _Site(saving, layouts) if _has_room(layouts, arguments, device) else None
            insert_bounded(self._sites, call, site, _REMEMBERED)
        return site


def _has_room(layouts: Sequence[Layout], arguments: Arguments, device: Device) -> bool:
    saved = [(math.prod(shape), dtype.itemsize) for shape, dtype in layouts]
    given = [(math.prod(array.view.shape), array.dtype.itemsize) for array in arguments.arrays]
    if sum(map(math.prod, saved)) > _MOST_TIMES * sum(map(math.prod, given)) + _FREE_BYTES:
        return False
    if (most := device.capabilities.max_arrays) is not None:
        # An array that is too long for one binding counts as several, and so may its gradient in f32.
        longest = max(size * max(itemsize, 4) for size, itemsize in saved + given)
        if len(saved + given) > most or longest > device.info["limits"]["binding_bytes"]:
            return False
    # A longer one would change the type of the kernel's indices.
    return all(0 < size <= i32.max for size, _ in saved) and all(device.supports(dtype) for _, dtype in layouts)


def _is_taped(values: Sequence[Any]) -> bool:
    return any(hasattr(x, "__kernelpy_tape__") or (isinstance(x, tuple) and _is_taped(x)) for x in values)
