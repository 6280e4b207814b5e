"""A kernel as a function from inputs to new arrays, whichever library those belong to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from kernelpy import lib
from kernelpy.interop.flat import assembled, fields_of, flat_gradients, flat_parameters, flattened, joined
from kernelpy.ir.types import f32
from kernelpy.lang.structs import is_struct
from kernelpy.runtime.arrays.array import Array, unwrapped
from kernelpy.runtime.arrays.foreign import producer_of
from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.parameters import Const, Parameter
from kernelpy.runtime.tuning.autotune import TunedKernel
from kernelpy.runtime.vjp.backward import Backward, vjp
from kernelpy.runtime.vjp.forward import Allocate
from kernelpy.runtime.vjp.saving import Selection
from kernelpy.runtime.vjp.specialisation import UpdatesInPlace

Outputs = Callable[..., Mapping[str, tuple[Any, Any]]]


class KernelOp:
    """What `T.custom_op`, `torch_op` and `jax_op` share.

    The inputs are the kernel's parameters but for its outputs. Each method takes them as `flattened` gives them.
    """

    flattened = staticmethod(flattened)

    def __init__(
        self,
        kernel: Kernel | TunedKernel,
        outputs: Outputs,
        grid: Callable[..., Any],
        backward: Callable[..., Any] | None = None,
        updates: Sequence[str] = (),
    ) -> None:
        """`updates` names the inputs that the kernel may write."""
        if not isinstance(kernel, Kernel | TunedKernel):
            raise TypeError(f"an op takes a @kernel, not {type(kernel).__name__}")
        for name, function in {"outputs": outputs, "grid": grid, "backward": backward or callable}.items():
            if not callable(function):
                raise TypeError(f"{name}= is a function of the inputs, not {function!r}")
        self.name, self._grid, self.backward = kernel.__name__, grid, backward
        self._kernel, self._outputs = kernel, outputs
        self._plain = kernel.kernel if isinstance(kernel, TunedKernel) else kernel
        tuned = kernel._tuned if isinstance(kernel, TunedKernel) else ()
        self._parameters = [p for p in self._plain._parameters.declared if p.name not in tuned]
        self._rest = self._plain._parameters.rest
        self._names = [p.name for p in self._parameters if p is not self._rest]
        self._keywords = {p.name for p in self._plain._signature.parameters.values() if p.kind is p.KEYWORD_ONLY}
        self.has_constants = any(p.annotation is Const for p in self._parameters)
        # A tuned kernel's backward pass may be launched with other settings.
        self._may_save = backward is None and kernel is self._plain and not self._plain._is_raw
        self._reread: tuple[str, ...] = ()  # the outputs that the kernel has been found to read back
        declared = [p.name for p in self._parameters]
        if any(name not in declared for name in updates):
            raise ValueError(f"the op is to update {list(updates)}, but the parameters of {self.name} are {declared}")
        self.updated = tuple(declared.index(name) for name in updates)
        self._last = len(declared) if self._rest is None else declared.index(self._rest.name)

    def is_updated(self, position: int) -> bool:
        """Whether the kernel may write this input, counted with its structs whole."""
        return min(position, self._last) in self.updated

    def grid(self, inputs: Sequence[Any]) -> Any:
        return self._grid(*assembled(inputs))

    def outputs(self, inputs: Sequence[Any]) -> Mapping[str, tuple[Any, Any]]:
        """The shape and the dtype of each output, by name."""
        wanted, names = self._outputs(*assembled(inputs)), self._names
        if not isinstance(wanted, Mapping):
            raise TypeError(f"outputs= of {self.name} must give {{name: (shape, dtype)}}, not {type(wanted).__name__}")
        if not wanted or any(name not in names for name in wanted):
            raise ValueError(f"the outputs are {list(wanted)}, but the parameters of {self.name} are {names}")
        return wanted

    def parameters(self, inputs: Sequence[Any], outputs: Mapping[str, Any]) -> list[Parameter]:
        """The one that each input is for."""
        count = len(whole := assembled(inputs))
        found: list[Parameter] = []
        for parameter in self._parameters:
            if parameter is self._rest:
                found += [parameter._replace(name=f"{parameter.name}[{n}]") for n in range(count - len(found))]
            elif parameter.name not in outputs:
                found.append(parameter)
        if count > len(found):
            raise TypeError(f"the op {self.name} takes {', '.join(p.name for p in found)}, but got {count} inputs")
        return list(flat_parameters(found, whole))

    def launch(
        self, grid: Any, inputs: Sequence[Any], results: Mapping[str, Any], allocate: Allocate | None = None
    ) -> tuple[Selection | None, Sequence[Any]]:
        """Writes to `results`, which the caller has zeroed.

        If a gradient will be needed, `allocate` makes arrays in which to save. They are returned, for `launch_vjp`.
        """
        guarded = [x if self.is_updated(at) else _guarded(x, self.name, at) for at, x in enumerate(assembled(inputs))]
        positional, named = self._arguments(guarded, results)
        # A kernel without tiles saves nothing, and is spared the time that it takes to find that out again.
        if allocate and self._may_save and (forward := vjp(self._plain).forward)._has_tiles is not False:
            saved = forward._save(grid, positional, named, allocate)
            return saved._selection, saved.arrays
        self._kernel[grid](*positional, **named)
        return None, ()

    def launch_vjp(
        self,
        grid: Any,
        inputs: Sequence[Any],
        results: Mapping[str, Any],
        seeds: Mapping[str, Any],
        sums: Mapping[int, Any],
        selection: Selection | None = None,
        saved: Sequence[Any] = (),
        updated: Sequence[int] = (),
    ) -> None:
        """Reads `seeds`, the gradients of results, and adds those of the inputs at some positions into `sums`.

        Each input that was `updated` holds its old values, and its entry in `sums` is replaced by their gradient.
        """
        if self._plain._is_raw:
            raise RuntimeError(f"the op {self.name} has no gradient, since it is a raw kernel; give it a backward=")
        parameters = self.parameters(inputs, results)
        while True:
            in_place = *self._reread, *(parameters[at].name for at in updated)
            backward = vjp(self._plain)._loading(selection) if selection else vjp(self._plain)._variant((), in_place)
            grads = {**seeds, **{parameters[at].name: grad for at, grad in sums.items()}}
            given = dict(results)
            for name in results.keys() & self._reread:  # it started as zeros, and its gradient is not ours to replace
                given[name] = _mapped(_zero, results[name])
                grads |= {name: _mapped(_same, seeds[name], is_wide=True)} if name in seeds else {}
            try:
                return self._launch_backward(backward, grid, assembled(inputs), given, grads, saved)
            except UpdatesInPlace as error:
                self._reread += error.names

    def _launch_backward(
        self, backward: Backward, grid: Any, whole: Sequence[Any], results: Mapping[str, Any], grads: Any, saved: Any
    ) -> None:
        positional, named = self._arguments(whole, results)
        if isinstance(self._kernel, TunedKernel):
            settings = self._kernel.choice or self._kernel._settings[0]
            grid = grid(SimpleNamespace(**settings)) if callable(grid) else grid
            positional, named = self._arguments(whole, {**results, **settings}, self._plain._parameters.declared)
        backward[grid](*saved, *positional, **named, grads=grads)

    def run_backward(self, grads: Sequence[Any], results: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
        """What `backward` gives for each input: None, or something of the input's shape."""
        assert self.backward is not None
        first = (grads[0], results[0]) if len(results) == 1 else (tuple(grads), tuple(results))
        whole = assembled(inputs)
        given = self.backward(*first, *whole)
        return list(
            flat_gradients(
                self.name, [given] if len(whole) == 1 and is_struct(type(given)) else given, dict(enumerate(whole))
            )
        )

    def _arguments(
        self, inputs: Sequence[Any], others: Mapping[str, Any], parameters: Sequence[Parameter] = ()
    ) -> tuple[list[Any], dict[str, Any]]:
        """By position as far as possible, and then by name."""
        positional: list[Any] = []
        named, pending = dict(others), list(inputs)
        for parameter in parameters or self._parameters:
            is_keyword = parameter.name in self._keywords
            if parameter is self._rest:
                positional, pending = positional + pending, []
            elif parameter.name in others:
                positional += [] if is_keyword else [named.pop(parameter.name)]
            elif not pending:
                break
            elif is_keyword:
                named[parameter.name] = pending.pop(0)
            else:
                positional.append(pending.pop(0))
        if pending:
            self.parameters(inputs, others)  # which says that they are too many
        return positional, named


def _zero(element: Any) -> Any:
    return 0


def _same(element: Any) -> Any:
    return element


def _mapped(function: Callable[[Any], Any], x: Any, *, is_wide: bool = False) -> Any:
    """A new array like `x`, in f32 if it `is_wide` and `x` is narrower."""
    array = unwrapped(x)
    dtype = f32 if is_wide and array.dtype.itemsize < f32.itemsize else array.dtype
    result = lib.map(function, array, dtype=dtype)
    return result if isinstance(result, Array) else np.asarray(result)


def _guarded(value: Any, op: str, position: int) -> Any:
    if isinstance(value, Array) or hasattr(type(value), "__kernelpy_array__") or producer_of(type(value)):
        return _Input(value, op, position)
    fields = fields_of(value)
    return value if fields is None else joined(type(value), [_guarded(each, op, position) for each in fields.values()])


class _Input:
    """A kernel argument that refuses to be written, since the library that differentiates would not know."""

    def __init__(self, array: Any, op: str, position: int) -> None:
        producer = producer_of(type(array))
        self._array: Array = Array(*producer.view(array)) if producer else unwrapped(array)
        self._op, self._position = op, position

    def __kernelpy_array__(self, written: bool) -> Array:
        if written:
            raise ValueError(
                f"kernel {self._op} writes to input {self._position}, which is not among its outputs or mutates_args"
            )
        return self._array
