"""Writes a call of `check_parity` as a script that needs nothing around it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelpy.lang.data_classes import is_dataclass
from kernelpy.runtime.arrays.array import Array
from kernelpy.runtime.kernel import Kernel
from kernelpy.runtime.structures import RecordType, field_names
from kernelpy.testing.snippets.arrays import is_writable, write_arrays
from kernelpy.testing.snippets.literals import WIDTH
from kernelpy.testing.snippets.script import Script
from kernelpy.testing.specs import Output


def snippet(
    kernel: Kernel,
    grid: tuple[int, ...],
    arguments: Mapping[str, Any],
    *,
    workgroup: tuple[int, ...] | None,
    devices: Sequence[str],
    reference: Callable[..., Any] | None,
    gradients: bool = False,
) -> str:
    """Python that repeats this check wherever it is pasted. A large array is saved in the temporary folder."""
    flat, kernel = kernel, kernel._whole or kernel
    script = Script(compiled=Script(main=kernel))
    script.imports += ["import numpy as np", "import kernelpy as kp"]
    check = script.reserve("check_parity")
    output = script.reserve("output")
    has_output = any(isinstance(value, Output) for value in arguments.values())
    script.imports.append(f"from kernelpy.testing import {check}{f', {output}' * has_output}")

    arguments = {name: value.numpy() if isinstance(value, Array) else value for name, value in arguments.items()}
    arrays: dict[int, tuple[str, np.ndarray[Any, Any]]] = {}
    for name, value in arguments.items():
        if is_writable(value) and id(value) not in arrays:
            arrays[id(value)] = script.reserve(name.replace(".", "_")), value
    script.statements += write_arrays(dict(arrays.values()), script)

    def argument(name: str, value: object) -> str:
        if id(value) in arrays:
            return arrays[id(value)][0]
        return repr(value) if isinstance(value, Output) else script.for_compiler(value, name)

    def written(kind: Any, parts: list[str]) -> str:
        if kind is tuple:
            return f"({', '.join(parts)}{',' * (len(parts) == 1)})"
        if isinstance(kind, RecordType):
            fields = zip(field_names(kind) or (), parts, strict=True)
            dtype = ", ".join(f"({name!r}, ({part}).dtype, {kind.dtype[name].shape})" for name, part in fields)
            return f"np.rec.fromarrays([{', '.join(parts)}], [{dtype}])"
        if is_dataclass(kind):
            parts = [
                f"{each.name}={part}" for each, part in zip(dataclasses.fields(kind), parts, strict=True) if each.init
            ]
        return f"{script.for_compiler(kind, kind.__name__)}({', '.join(parts)})"

    texts = {name: argument(name, value) for name, value in arguments.items()}
    if flat is not kernel:
        texts = flat._parameters.assembled(list(texts.values()), written)
    if rest := kernel._parameters.rest:
        texts = kernel._parameters.gathered(list(texts.values()))
        texts[rest.name] = f"[{', '.join(texts[rest.name])}]"
    parts = [
        script.for_compiler(kernel, kernel.__name__),
        repr(tuple(map(int, grid))),
        f"dict({', '.join(f'{name}={text}' for name, text in texts.items())})",
        f"devices={list(map(str, devices))}",
    ]
    if reference is not None:
        parts.append(f"reference={script.expression(reference, 'reference')}")
    if workgroup is not None:
        parts.append(f"workgroup={script.expression(workgroup, 'workgroup')}")
    parts += ["gradients=True"] * gradients
    call = f"{check}({', '.join(parts)})"
    if len(call) > WIDTH:
        call = "".join([f"{check}(\n", *(f"    {part},\n" for part in parts), ")"])
    return f"{script.text()}\n{call}"
