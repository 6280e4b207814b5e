"""`@kernel`, and the general path from a call to a launch."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, Self, cast, overload

from kernelpy.backends.compiling import compiler_lock
from kernelpy.backends.device import Device
from kernelpy.backends.hooks import export_target
from kernelpy.backends.kinds import EMITTERS, HOST_TARGETS
from kernelpy.bounded import insert_bounded
from kernelpy.lang import source
from kernelpy.lang.guards import Guard
from kernelpy.runtime import devices, grids
from kernelpy.runtime.arguments import Arguments, unwrap_all
from kernelpy.runtime.arrays.array import Array
from kernelpy.runtime.launch.binding import binder
from kernelpy.runtime.launch.dispatch import Dispatcher
from kernelpy.runtime.launch.planner import CompletedLaunch
from kernelpy.runtime.launch.taping import deferrer_of, tape_of
from kernelpy.runtime.parameters import Parameters, signature_of
from kernelpy.runtime.pickling import Parts, Picklable
from kernelpy.runtime.recompiling import warn_if_recompiled
from kernelpy.runtime.signature import Signature
from kernelpy.runtime.specialisation import Specialisation
from kernelpy.runtime.structures import Leaves, Structure, leaves_of, structure_of
from kernelpy.signals import signals_held

if TYPE_CHECKING:
    from kernelpy.runtime.python.launch import PythonKernel

Lengths = int | tuple[int, ...]

_MAX_SIGNATURES = 512
_SHOWN_WORKGROUPS = 64  # along each axis, for `source`; the code for one thread would need no atomics
_MAX_VARIANTS = 16  # of one signature, for different values of the globals that it reads, and for huge integers


class Kernel(Picklable):
    """A Python function that runs once for each thread of a grid: `kernel[grid](arguments)`."""

    __name__: str
    _whole: Kernel | None = None  # the kernel whose structs this one takes as their leaves
    _is_raw = False  # whether its source is written by hand, so that its function has no body

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        workgroup: Lengths | None = None,
        checked: bool = True,
        fast_math: bool = False,
    ) -> None:
        if not isinstance(function, FunctionType) or inspect.iscoroutinefunction(function):
            raise TypeError(f"@kernel takes a plain Python function, and options by name; this is {function!r}")
        functools.update_wrapper(self, function, updated=())
        source.remember(function)
        self.python_function = function
        self._workgroup = None if workgroup is None else grids.as_lengths(workgroup, "workgroup", 1)
        self._options: dict[str, Any] = {"checked": bool(checked), "fast_math": bool(fast_math)}
        self._start(signature_of(function))

    def _start(self, signature: inspect.Signature) -> None:
        self._specialisations: dict[Signature, list[Specialisation]] = {}
        self._flat_kernels: dict[Structure, Kernel] = {}
        self._signature = signature
        self._dispatcher = Dispatcher(self.__name__, signature, self._launch_general)

    if TYPE_CHECKING:

        def __getitem__(self, grid: Lengths) -> Callable[..., None]:
            """The launch of this many threads. Call it with the arguments, and `device=` or `workgroup=`."""

    else:  # the same without running any Python, which would take a tenth of a launch
        __getitem__ = property(operator.attrgetter("_dispatcher.with_grid"))

    __iter__ = None  # or Python would iterate by subscripting, for ever

    def __call__(self, *args: Any, grid: Lengths | None = None, **keywords: Any) -> None:
        """`kernel(arguments, grid=n)` is `kernel[n](arguments)`."""
        if grid is None:
            raise TypeError(f"kernel {self.__name__} needs a grid: launch it as {self.__name__}[n](...)")
        self._dispatcher.bind(grid, *args, **keywords)

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def _parts(self) -> Parts:
        # An annotation that is a string may name a global that the function's code does not, and which stays behind.
        return self.python_function, {"workgroup": self._workgroup, **self._options}, self._parameters

    def _assemble(self, parts: Parts) -> None:
        function, options, self._parameters = parts
        type(self).__init__(self, function, **options)

    def source(self, target: str, /, *args: Any, grid: Lengths | None = None, **keywords: Any) -> Any:
        """What these arguments compile to, with no device: text for "ir", "llvm", "cuda" or "wgsl"; "spirv" bytes."""
        if target != "ir" and target not in EMITTERS:
            raise ValueError(f"there is no target {target!r}; the targets are ir, {', '.join(EMITTERS)}")
        given, workgroup = self._bound(args, keywords)
        if grid is None:
            grid = tuple(_SHOWN_WORKGROUPS * size for size in grids.fit(workgroup or 1, workgroup)[0])
        flat, given = self._flattened(given)
        _, arguments = flat._read_arguments(grid, workgroup, given, in_host_memory=target in HOST_TARGETS)
        if target == "spirv":  # an application launches it, with sizes that nothing tests
            return flat._compile(arguments.signature, None).source_for(target, arguments)
        return flat._specialise(arguments).source_for(target, arguments)

    def explain(self, *args: Any, grid: Lengths, device: str | Device | None = None, **keywords: Any) -> str:
        """What the compiler does with this launch, line by line. Nothing is launched."""
        given, workgroup = self._bound(args, keywords)
        flat, given = self._flattened(given)
        where = flat._choose_device(device, given)
        lengths, arguments = flat._read_arguments(grid, workgroup, given, where._in_host_memory)
        return flat._specialise(arguments).explain(where, lengths, arguments)

    @property
    def python(self) -> PythonKernel:
        """`k.python[grid](...)` runs the function in CPython, a thread at a time, so that a debugger can stop in it."""
        from kernelpy.runtime.python.launch import PythonKernel  # few programs need it

        return PythonKernel(self)

    def _bound(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[tuple[Any, ...], Any]:
        """The value of each parameter in a call, and its workgroup."""
        _, *given, _, workgroup = self._binder(None, *args, **keywords)
        return tuple(given), self._workgroup if workgroup is None else workgroup

    @functools.cached_property
    def _binder(self) -> Callable[..., Any]:
        return binder(self.__name__, self._signature, lambda *call: call)

    @functools.cached_property
    def _parameters(self) -> Parameters:
        return Parameters(self.python_function)

    def _launch_general(self, *call: Any) -> CompletedLaunch | None:
        """The general path, which launches any bound call. A plan for like calls can be made of what it returns."""
        grid, *arguments, device, workgroup = call
        flat, given = self._flattened(arguments)
        if take := next(filter(None, map(deferrer_of, given)), None):
            take(flat, grid, *given, device, workgroup)
            return None
        where, target = flat._choose_device(device, given), export_target()
        lengths, read = flat._read_arguments(
            grid, self._workgroup if workgroup is None else workgroup, given, (target or where)._in_host_memory
        )
        specialisation = flat._specialise(read, warns=True)
        tape = tape_of(flat, flat._parameters.taking(len(given)), specialisation, given)
        if tape and tape.args[0].updated:  # it needs their old values
            read.check_writes(specialisation.written, specialisation._written_names)
            tape(lengths, *given)
        specialisation.launch(where, lengths, read)
        if tape and not tape.args[0].updated:
            tape(lengths, *given)
        if target or isinstance(workgroup, list) or where in specialisation.jobs:
            return None
        structure = (None,) * len(given) if flat is self else cast(Leaves, flat._parameters).structure
        return CompletedLaunch(call, self._parameters, structure, specialisation, where, tape)

    def _flattened(self, given: Sequence[Any]) -> tuple[Kernel, tuple[Any, ...]]:
        """The same call without structs or vectors: a kernel that takes their leaves, and the leaves."""
        structure = None if self._is_raw else structure_of(self.__name__, self._parameters.taking(len(given)), given)
        if structure is None:
            return self, tuple(given)
        if (flat := self._flat_kernels.get(structure)) is None:
            flat = self._flat_kernel(structure)
            with compiler_lock:
                insert_bounded(self._flat_kernels, structure, flat, _MAX_SIGNATURES)
        return flat, leaves_of(given, structure)

    def _flat_kernel(self, structure: Structure) -> Self:
        flat = object.__new__(type(self))
        vars(flat).update({name: value for name, value in vars(self).items() if name not in ("_backward", "_binder")})
        flat._whole, flat._parameters = self._whole or self, Leaves(self._parameters, structure)
        names = (f"a{position}" for position in range(len(flat._parameters.declared)))
        flat._start(inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]))
        return flat

    def _choose_device(self, option: Any, given: tuple[Any, ...]) -> Device:
        parameters = self._parameters.taking(len(given))
        pairs = zip(parameters, unwrap_all(self.__name__, parameters, given), strict=True)
        located = [(parameter.name, value.device) for parameter, value in pairs if isinstance(value, Array)]
        where = devices.device(option if option is not None else located[0][1] if located else "cpu")
        for name, other in located:
            if other is not where:
                cause = f"{located[0][0]} is" if option is None else "it was sent to run"
                raise ValueError(
                    f"argument {name} of kernel {self.__name__} is on {other}, but {cause} on {where}; "
                    f"move it with kp.asarray({name}, device={where.name!r})"
                )
        return where

    def _read_arguments(
        self, grid: Any, workgroup: Any, given: tuple[Any, ...], in_host_memory: bool
    ) -> tuple[tuple[int, ...], Arguments]:
        lengths, sizes = grids.fit(grid, workgroup)
        parameters = self._parameters.taking(len(given))
        return lengths, Arguments(self.__name__, parameters, given, lengths, sizes, in_host_memory)

    def _specialise(self, arguments: Arguments, *, warns: bool = False) -> Specialisation:
        signature = arguments.signature
        for variant in self._specialisations.get(signature, ()):
            if variant.serves(arguments):
                return variant
        with signals_held(), compiler_lock:
            variant = self._compile(signature, arguments.integers())
            others = self._specialisations.pop(signature, [])
            insert_bounded(self._specialisations, signature, [variant, *others][:_MAX_VARIANTS], _MAX_SIGNATURES)
            if warns:
                names = [parameter.name for parameter in self._parameters.taking(len(signature.arguments))]
                warn_if_recompiled(self.python_function, names, signature, self._specialisations)
        return variant

    def _current_guards(self) -> list[Guard]:
        """While these hold, the globals that it reads are as they are now."""
        kernels = [self, *self._flat_kernels.values()]
        variants = [variant for each in kernels for some in [*each._specialisations.values()] for variant in some]
        guards = [guard for variant in variants if variant.is_current() for guard in variant.guards]
        return list({(guard.read, *map(id, guard.args)): guard for guard in guards}.values())

    def _compile(self, signature: Signature, integers: Mapping[int, int] | None) -> Specialisation:
        return Specialisation(self.python_function, self._parameters, signature, integers, **self._options)


@overload
def kernel(
    function: Callable[..., Any], /, *, workgroup: Lengths | None = ..., checked: bool = ..., fast_math: bool = ...
) -> Kernel: ...
@overload
def kernel(
    *, workgroup: Lengths | None = ..., checked: bool = ..., fast_math: bool = ...
) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    workgroup: Lengths | None = None,
    checked: bool = True,
    fast_math: bool = False,
) -> Kernel | Callable[[Callable[..., Any]], Kernel]:
    """Makes a function a kernel.

    `workgroup` groups the threads, which allows shared memory, barriers and group operations.
    `checked=False` drops the bounds checks and assertions. `fast_math=True` lets the compiler fuse,
    reorder and approximate float arithmetic.
    """
    make = functools.partial(Kernel, workgroup=workgroup, checked=checked, fast_math=fast_math)
    return make if function is None else make(function)
