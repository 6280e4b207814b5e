"""`@kp.raw_kernel`: a kernel whose CUDA or WGSL is written by hand."""

from __future__ import annotations

import dis
import functools
import math
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from kernelpy.backends.compiling import compiler_lock, compiling
from kernelpy.backends.device import SLOT_BYTES, Device, Executable, Storage
from kernelpy.backends.kinds import EMITTERS
from kernelpy.backends.raw import Constant, RawParameter, RawSource, as_xyz
from kernelpy.errors import DeviceError
from kernelpy.ir.nodes import Buffer, Param
from kernelpy.ir.types import as_dtype
from kernelpy.runtime.arrays.descriptors import require_dtype
from kernelpy.runtime.arrays.views import View
from kernelpy.runtime.kernel import Kernel, Lengths
from kernelpy.runtime.signature import Signature, declare
from kernelpy.runtime.specialisation import Specialisation
from kernelpy.signals import import_whole, signals_held

Names = str | Iterable[str]

_LANGUAGES = {"cuda": "cuda", "webgpu": "wgsl"}
_RECENT_LAUNCHES = 64


class RawKernel(Kernel):
    """Launched like any kernel. Its Python function only declares the parameters."""

    _is_raw = True

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        cuda: str | None = None,
        wgsl: str | None = None,
        writes: Names = (),
        updates: Names = (),
        workgroup: Lengths | None = None,
        entry: str | None = None,
        fast_math: bool = False,
    ) -> None:
        super().__init__(function, workgroup=workgroup)
        name, texts = self.__name__, {"cuda": cuda, "wgsl": wgsl}
        self._texts = {language: text for language, text in texts.items() if text is not None}
        if not self._texts or not all(isinstance(text, str) for text in self._texts.values()):
            raise TypeError(f"raw kernel {name} needs its source as a string, in cuda= or wgsl= or both")
        if any(step.opname.startswith(("STORE", "CALL")) for step in dis.get_instructions(function)):
            raise TypeError(f"the Python body of raw kernel {name} would never run; write ... or a docstring")
        if self._parameters.rest:
            raise TypeError(f"raw kernel {name} cannot take *{self._parameters.rest.name}; name each parameter")
        writes, updates = ((names,) if isinstance(names, str) else tuple(names) for names in (writes, updates))
        if not (written := {*writes, *updates}) or not written <= self._signature.parameters.keys():
            raise TypeError(
                f"writes= and updates= must name the arrays that {name} changes, "
                f"among {', '.join(self._signature.parameters)}; they name {', '.join(sorted(written)) or 'none'}"
            )
        self._options = {**self._texts, "writes": writes, "updates": updates}
        self._options |= {"entry": entry or name, "fast_math": bool(fast_math)}

    def __repr__(self) -> str:
        return f"<raw kernel {self.__name__} in {' and '.join(self._texts)}>"

    def _runs_on(self, device: Device) -> bool:
        return _language(device) in self._texts

    def _compile(self, signature: Signature, integers: Mapping[int, int] | None) -> Specialisation:
        return _RawSpecialisation(self, signature)


class _RawSpecialisation(Specialisation):
    """It has no IR. The launch is that of any kernel."""

    stored_by_position = ()
    may_report = True

    def __init__(self, kernel: RawKernel, signature: Signature) -> None:
        name, options = kernel.__name__, kernel._options
        if signature.workgroup is None:
            raise TypeError(f"raw kernel {name} needs a workgroup=, in its decorator or in the launch")
        names = [parameter.name for parameter in kernel._parameters.declared]
        program, arguments = declare(name, signature, names)
        self.signature, self.guards, self._executables, self._texts = signature, (), {}, kernel._texts
        self.declared, self.jobs = tuple(arguments.values()), {}
        self._written_names = {*options["writes"], *options["updates"]}
        self.written_parameters = tuple(key in self._written_names for key in names)

        parameters, workgroup = [], as_xyz(signature.workgroup)
        constants: dict[str, Constant] = {f"WORKGROUP_{axis}": workgroup[at] for at, axis in enumerate("XYZ")}
        for key, value in arguments.items():
            is_written = key in self._written_names
            if isinstance(value, Buffer):
                at = program.arrays.index(value)
                parameters.append(RawParameter(key, value.dtype, value.slot, len(value.shape), at, is_written))
            elif is_written:
                raise TypeError(f"kernel {name} writes {key}, so it must be an array")
            elif isinstance(value, Param) and value.dtype.is_complex:
                raise TypeError(f"argument {key} of raw kernel {name} is complex; pass its .real and its .imag")
            elif isinstance(value, Param):
                parameters.append(RawParameter(key, value.dtype, value.slot))
            else:
                constants[key] = _constant(value, f"argument {key} of kernel {name}")

        uses = Counter(parameter.storage for parameter in parameters if parameter.ndim is not None)
        shared = (at for at, x in enumerate(program.arrays) if uses[at] > 1 or (x.type and x.type.shares_storage))
        self._source = RawSource(
            name=name,
            entry=options["entry"],
            text="",
            parameters=tuple(parameters),
            constants=constants,
            workgroup=workgroup,
            slots=program.slots,
            fast_math=options["fast_math"],
            shared_storages=frozenset(shared),
        )
        read_names = {*names} - {*options["writes"]} | {*options["updates"]}
        self.written, self.read = (
            tuple(any(arguments[key] is array for key in keys) for array in program.arrays)
            for keys in (self._written_names, read_names)
        )

    def identity(self) -> str:
        return str(self._source)

    def source(self, target: str) -> str:
        if target not in self._texts:
            raise ValueError(f"raw kernel {self._source.name} has {' and '.join(self._texts)} source, and no {target}")
        backend = import_whole(f"kernelpy.backends.{EMITTERS[target]}.raw")
        return str(backend.source(self._source._replace(text=self._texts[target])))

    def executable(self, device: Device) -> Executable:
        with signals_held(), compiler_lock:
            if device not in self._executables:
                self._executables[device] = _refusing_gaps(self._source, self._compiled(device))
        return self._executables[device]

    executable_or_pending = executable

    def _compiled(self, device: Device) -> Executable:
        raw, text = self._source, self._texts.get(_language(device))
        if text is None:
            kinds = " or ".join(EMITTERS[language] for language in self._texts)
            raise DeviceError(
                f"raw kernel {raw.name} has no source for {device}; launch it on {kinds}, with arrays there or device="
            )
        for parameter in raw.parameters:
            require_dtype(device, parameter.dtype, f"argument {parameter.name} of kernel {raw.name}")
        device._require(f"the workgroup size of {raw.name}", math.prod(raw.workgroup), "workgroup_threads")
        with compiling(raw.name):
            return device._compile_raw(raw._replace(text=text))


def _language(device: Device) -> str:
    return _LANGUAGES.get(device.family, "")


def _constant(value: Any, subject: str) -> Constant:
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) is float and not math.isfinite(value):
        raise ValueError(f"{subject} is {value}, for which source text has no literal; pass it as a scalar")
    if type(value) in (bool, int, float):
        return value  # type: ignore[no-any-return]
    try:
        return as_dtype(value)
    except TypeError:
        raise TypeError(f"{subject} must be a bool, an int, a float or a dtype, not {value!r}") from None


def _refusing_gaps(raw: RawSource, run: Executable) -> Executable:
    """The source is given no strides. They are tested in the block, since a launcher passes on any rows."""

    @functools.lru_cache(_RECENT_LAUNCHES)
    def check(block: bytes) -> None:
        for name, dtype, slot, ndim, *_ in raw.parameters:
            if ndim:
                geometry = struct.unpack_from(f"<{2 * ndim}q", block, SLOT_BYTES * (slot + 1))
                view = View(0, geometry[:ndim], tuple(n * dtype.itemsize for n in geometry[ndim:]), dtype.itemsize)
                if view.normalised() != View.contiguous(0, view.shape, dtype.itemsize):
                    raise ValueError(
                        f"argument {name} of kernel {raw.name} must be contiguous, but has the shape {view.shape} "
                        f"and the strides {view.strides}; pass a copy"
                    )

    def checked(block: bytes, grid: tuple[int, ...], storages: tuple[Storage, ...]) -> None:
        check(block)
        run(block, grid, storages)

    return checked


def raw_kernel(
    *,
    cuda: str | None = None,
    wgsl: str | None = None,
    writes: Names = (),
    updates: Names = (),
    workgroup: Lengths | None = None,
    entry: str | None = None,
    fast_math: bool = False,
) -> Callable[[Callable[..., Any]], RawKernel]:
    """Makes a kernel of hand-written source, whose parameters are those of a function with an empty body.

    `writes` names the arrays that it only writes, and `updates` those that it reads too. `entry` is the function in
    the source, if it has another name. `fast_math` is for NVRTC.
    """
    options: Mapping[str, Any] = {"writes": writes, "updates": updates, "workgroup": workgroup, "entry": entry}
    return functools.partial(RawKernel, cuda=cuda, wgsl=wgsl, fast_math=fast_math, **options)
