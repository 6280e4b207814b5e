"""`check_parity`, and the checking of one launch that `fuzz` shares with it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelpy import reflection
from kernelpy.backends.device import Device
from kernelpy.runtime import devices as registry
from kernelpy.runtime.arrays.array import unwrapped
from kernelpy.runtime.grids import as_lengths
from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.raw import RawKernel
from kernelpy.testing.coverage import Coverage
from kernelpy.testing.device_comparison import compare_devices
from kernelpy.testing.findings import Finding, ParityError
from kernelpy.testing.gradients import Gradients
from kernelpy.testing.launch_case import Launch, LaunchCase
from kernelpy.testing.raw import RawLaunchCase
from kernelpy.testing.reference_function import Reference, ReferenceFunction
from kernelpy.testing.snippets import snippet
from kernelpy.testing.stages import checked_in_turn

Devices = Iterable[str | Device] | str | Device | None


def check_parity(
    kernel: Kernel,
    grid: Any,
    args: Sequence[Any] | Mapping[str, Any],
    *,
    devices: Devices = None,
    reference: Reference | None = None,
    workgroup: Any = None,
    gradients: bool = False,
) -> dict[str, int]:
    """Runs one launch on each device, and raises `ParityError` unless each agrees with the interpreter.

    `reference` is a NumPy function of the inputs that returns the outputs; for a raw kernel, it is the `@kernel` that
    the interpreter runs. The arguments are left as they were. Returns how many elements were compared for each
    device, and for `reference=`. `gradients` checks `kp.vjp(kernel)` too, against finite differences in f64 and
    then on each device.
    """
    __tracebackhide__ = True
    comparison, launch = Comparison(devices, reference, gradients), bind(kernel, grid, args, workgroup)
    try:
        comparison.check(launch)
    except Finding as finding:
        raise comparison.error(launch, finding) from None
    return comparison.coverage.totals(kernel.__name__)


def bind(kernel: Kernel, grid: Any, args: Sequence[Any] | Mapping[str, Any], workgroup: Any) -> Launch:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"expected a @kernel, but got {kernel!r}")
    if not isinstance(args, Mapping | tuple | list):
        raise TypeError(f"args is a tuple or a dict of the kernel's arguments, not {type(args).__name__}")
    signature = reflection.signature(kernel.python_function, follow_wrapped=False)
    declared, rest = kernel._parameters.declared, kernel._parameters.rest
    try:
        if isinstance(args, Mapping) and rest and rest.name in args:
            bound = signature.bind(**{name: value for name, value in args.items() if name != rest.name})
            bound.arguments[rest.name] = tuple(args[rest.name])
        else:
            bound = signature.bind(**args) if isinstance(args, Mapping) else signature.bind(*args)
    except TypeError as error:
        raise TypeError(f"args does not fit kernel {kernel.__name__}: {error}") from None
    bound.apply_defaults()
    values = [
        value for p in declared for value in (bound.arguments[p.name] if p is rest else [bound.arguments[p.name]])
    ]
    kernel, leaves = kernel._flattened(values)
    arguments = {
        p.name: unwrapped(value) for p, value in zip(kernel._parameters.taking(len(leaves)), leaves, strict=True)
    }
    return Launch(kernel, grid, kernel._workgroup if workgroup is None else workgroup, arguments)


class Comparison:
    """What launches are compared with, and how many elements have been so far."""

    def __init__(self, devices: Devices, reference: Reference | None, gradients: bool = False) -> None:
        self.are_chosen = devices is not None
        named = [devices] if isinstance(devices, str | Device) else registry.devices() if devices is None else devices
        self.devices = [device for device in dict.fromkeys(map(registry.device, named)) if device != "reference"]
        self.reference = reference
        self.gradients = gradients
        self.coverage = Coverage()

    def check(self, launch: Launch, max_iterations: float = np.inf, *, may_be_undefined: bool = False) -> None:
        """If `may_be_undefined`, a launch whose arguments `reference` refuses is passed over."""
        with np.errstate(all="ignore"):
            case, function = self._case(launch)
            if function and may_be_undefined and not function.is_defined():
                return
            case.run_checker(max_iterations)
            if function:
                function.compare(self.coverage)
            compare_devices(case, self._capable_devices(case, launch.kernel), self.coverage)
            if self.gradients:
                gradients = Gradients(case, max_iterations)
                gradients.compare(self.coverage)
                for stage in checked_in_turn(gradients.backward, max_iterations):
                    compare_devices(stage, self._capable_devices(stage, launch.kernel), self.coverage)

    def _case(self, launch: Launch) -> tuple[LaunchCase, ReferenceFunction | None]:
        if not launch.kernel._is_raw:
            case = LaunchCase(launch)
            return case, None if self.reference is None else ReferenceFunction(case, self.reference)
        if not isinstance(self.reference, Kernel) or self.reference._is_raw:
            raise TypeError(
                f"the interpreter cannot run raw kernel {launch.kernel.__name__}; "
                "give it a @kernel that does the same work, as reference="
            )
        return RawLaunchCase(launch, self.reference), None

    def _capable_devices(self, case: LaunchCase, kernel: Kernel) -> list[Device]:
        """A device that was asked for by name stays, and refuses the launch itself."""
        capable = []
        for device in self.devices:
            if isinstance(kernel, RawKernel) and not (kernel._runs_on(device) or self.are_chosen):
                continue
            lacking = [dtype for dtype in case.dtypes() if not device.supports(dtype)]
            if lacking and not self.are_chosen:
                warnings.warn(f"{case.program.name} is not checked on {device}, which lacks {lacking[0]}", stacklevel=2)
            else:
                capable.append(device)
        return capable

    def error(self, launch: Launch, finding: Finding) -> ParityError:
        kernel, grid, workgroup, arguments = launch
        code = snippet(
            kernel,
            as_lengths(grid, "grid", 0),
            arguments,
            workgroup=None if workgroup == kernel._workgroup else as_lengths(workgroup, "workgroup", 1),
            devices=finding.devices,
            reference=self.reference if finding.needs_reference or kernel._is_raw else None,
            gradients=self.gradients,
        )
        return ParityError(f"{finding}\n\nTo reproduce:\n\n{code}")
