"""A backward kernel compiled for one signature, and the checks of its gradients."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple

from kernelpy.analysis.effects import buffers
from kernelpy.backends.device import Device, Executable
from kernelpy.errors import CompileError
from kernelpy.ir.complex import as_written, parts_of
from kernelpy.ir.nodes import Buffer, Param, Program, Space
from kernelpy.ir.ops import Effect
from kernelpy.ir.traversal import instructions
from kernelpy.ir.types import f32
from kernelpy.passes.tiles.rules import has_tiles
from kernelpy.passes.vjp.backward import differentiate
from kernelpy.passes.vjp.in_place.arrays import updated_arrays
from kernelpy.passes.vjp.plan import Plan
from kernelpy.passes.vjp.request import Request
from kernelpy.passes.vjp.tiles.backward import differentiate_tiles
from kernelpy.passes.vjp.tiles.results import SavedArray
from kernelpy.runtime.arguments import Arguments, ArrayArgument
from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.parameters import Parameters
from kernelpy.runtime.signature import Alias, Signature
from kernelpy.runtime.specialisation import Specialisation
from kernelpy.runtime.vjp.saving import Selection

Names = tuple[str, ...]


class Extras(NamedTuple):
    """The parameters that come before the forward kernel's, by the names of the arguments that they are for."""

    gradients: Names
    claimed: Names
    summed: Names  # in two stages
    saved: Names  # these are the names of variables


class NewLimits(Exception):
    """Other gradients need partial sums than the caller thought."""

    def __init__(self, most_threads: Mapping[str, float]) -> None:
        super().__init__(most_threads)
        self.most_threads = most_threads


class UpdatesInPlace(Exception):
    """The kernel updates these arrays in place, and the caller has not kept their old values."""

    def __init__(self, names: Names) -> None:
        super().__init__(names)
        self.names = names


class BackwardSpecialisation(Specialisation):
    plan: Plan | None = None  # if one launch will not do; then the body is empty, and `staged.py` takes over

    def __init__(
        self,
        kernel: Kernel,
        forward: Kernel,
        extras: Extras,
        most_threads: Mapping[str, float],
        selection: Selection | None,
        updated: Names | None,
        signature: Signature,
        integers: Mapping[int, int] | None,
    ) -> None:
        """`updated` names the arrays to treat as updated in place, which are otherwise those that are."""
        self._forward, self._extras, self._most_threads = forward, extras, most_threads
        self._selection, self._updated = selection, updated
        super().__init__(kernel.python_function, kernel._parameters, signature, integers, **kernel._options)

    def _translate(
        self, function: FunctionType, parameters: Parameters, program: Program, arguments: dict[str, Any]
    ) -> tuple[Program, set[str]]:
        (of_gradients, of_claims, of_sums, of_saved), forward = self._extras, self._forward
        names, values = list(arguments), list(arguments.values())
        first = sum(map(len, self._extras))
        first_saved = first - len(of_saved)
        if self._selection and not self._selection.is_current():
            raise ValueError(f"a global or another variable that {forward.__name__} read has changed since it saved")
        gradients = dict(zip(of_gradients, values, strict=False))
        # An array that is passed twice has a gradient under each of its names.
        own = {n: replace(v, name=n) if isinstance(v, Buffer) else v for n, v in list(arguments.items())[first:]}
        for name, gradient in gradients.items():
            _check_gradient(forward.__name__, name, gradient, own)
        self._names = names
        self.same_shapes = [(at, names.index(n)) for at, n in enumerate(of_gradients) if isinstance(own[n], Buffer)]
        program.marks_derivatives = True
        program, written = super()._translate(forward.python_function, forward._parameters, program, own)
        inputs = {name: gradient for name, gradient in gradients.items() if name not in written}
        updated = [array.name for array in updated_arrays(program)]
        if self._updated is not None:
            if unexpected := tuple(name for name in updated if name not in self._updated):
                raise UpdatesInPlace(unexpected)
            updated = [name for name in self._updated if name in written]
        _check_roles(program, own, gradients, written, updated)
        if not written.isdisjoint(of_sums):
            raise NewLimits(dict.fromkeys(written.intersection(of_sums), math.inf))
        request = Request(
            {part: gradient for name, gradient in inputs.items() for part in parts_of(own[name])},
            {own[name]: gradient for name, gradient in gradients.items() if name in written},
            {own[name]: claims for name, claims in zip(of_claims, values[len(of_gradients) :], strict=False)},
            {gradients[name]: sums for name, sums in zip(of_sums, values[first_saved - len(of_sums) :], strict=False)},
            [own[name] for name in updated],
        )
        backward, most_threads = self._differentiate(program, request, values[first_saved:first])
        limits = {name: most_threads.get(gradient, math.inf) for name, gradient in inputs.items()}
        if lower := {name: limit for name, limit in limits.items() if limit < self._most_threads.get(name, math.inf)}:
            raise NewLimits(lower)
        return backward, {name for name, of in zip(names, of_gradients, strict=False) if of in inputs or of in updated}

    def _differentiate(
        self, forward: Program, request: Request, saved: Sequence[Buffer]
    ) -> tuple[Program, Mapping[Buffer, float]]:
        marked = self._selection and self._selection.with_stores(forward, [*map(SavedArray.of, saved)])
        max_arrays = self._selection and self._selection.max_arrays
        derive = differentiate_tiles if has_tiles(forward) else differentiate
        plan, most_threads = derive(marked or forward, request, self._assumed)
        if max_arrays and any(len(buffers(stage.program.body, Space.GLOBAL)) > max_arrays for stage in plan.stages):
            plan, most_threads = differentiate_tiles(forward, request, self._assumed)
        if plan.is_one_launch and not (max_arrays and len(forward.arrays) > max_arrays):  # a stage takes what it uses
            return plan.stages[0].program, most_threads
        self.plan = plan
        return replace(forward, body=[], marks_derivatives=False), most_threads

    def launch(
        self, device: Device, grid: tuple[int, ...], arguments: Arguments, run: Executable | None = None
    ) -> None:
        self.check_shapes(arguments)
        super().launch(device, grid, arguments, run)

    def check_shapes(self, arguments: Arguments) -> None:
        def shape(position: int) -> tuple[int, ...]:
            type = self.signature.arguments[position]
            array = arguments.values[type.position if isinstance(type, Alias) else position]
            assert isinstance(array, ArrayArgument)
            return array.array.shape

        for gradient, array in self.same_shapes:
            if shape(gradient) != shape(array):
                name = self._names[array]
                raise ValueError(f"grads[{name!r}] has shape {shape(gradient)}, but {name} has shape {shape(array)}")


def _check_gradient(kernel: str, name: str, gradient: object, arguments: Mapping[str, Any]) -> None:
    subject = f"grads[{name!r}]"
    if name not in arguments:
        raise ValueError(f"{subject} is for no parameter of {kernel}, which has {', '.join(arguments)}")
    value, gradient = (as_written(x) if isinstance(x, Buffer) else x for x in (arguments[name], gradient))
    if not isinstance(value, Buffer | Param) or not value.dtype.is_inexact:
        kind = value.dtype if isinstance(value, Buffer | Param) else "a kp.Const"
        raise TypeError(f"{subject} is for {name}, which is {kind}; only floats and complex numbers have gradients")
    if not isinstance(gradient, Buffer):
        raise TypeError(f"{subject} must be an array")
    allowed = (
        [value.dtype] if not value.dtype.is_narrow_float else [f32] if isinstance(value, Param) else [value.dtype, f32]
    )
    if gradient.dtype not in allowed:
        raise TypeError(f"{subject} holds {gradient.dtype}, but must hold {' or '.join(map(str, allowed))}")
    if len(gradient.shape) != len(value.shape):
        raise ValueError(f"{subject} has {len(gradient.shape)} axes, but {name} has {len(value.shape)}")


def _check_roles(
    program: Program, own: Mapping[str, Any], gradients: Mapping[str, Buffer], written: set[str], updated: Sequence[str]
) -> None:
    if written.isdisjoint(gradients):
        outputs = ", ".join(sorted(written)) or "nothing"
        raise ValueError(f"grads= has no gradient for {program.name} to start from; the kernel writes {outputs}")
    if updated and has_tiles(program):
        reason = f"{program.name} has tiles, so it has no gradient as an update of {updated[0]} in place"
        raise CompileError(reason, "Read one array and write another, or write the backward pass.")
    read = {f"the argument {name}": value for name, value in own.items() if isinstance(value, Buffer)}
    read |= {f"grads[{name!r}]": gradient for name, gradient in gradients.items() if name in written}
    for name in (name for name in gradients if name in updated or name not in written):
        for other, array in read.items():
            if array.slot == gradients[name].slot and other != f"grads[{name!r}]":
                use = "replaced" if name in updated else "added to"
                raise ValueError(f"grads[{name!r}] is {use}, so it cannot also be {other}; give it its own array")
    outputs_by_slot = {own[name].slot: own[name] for name in written & gradients.keys()}
    for instr in instructions(program.body):
        if instr.op.effect in (Effect.STORE, Effect.ATOMIC):
            output = outputs_by_slot.get(instr.buffer.slot, instr.buffer)
            if output is not instr.buffer:
                reason = f"{instr.buffer.name} and {output.name} are one array, which is written under both names"
                raise CompileError(reason, "Pass two arrays, or write it under one name.", instr.where)
