"""Writes a call of `check_parity` as a script that needs nothing around it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelpy.runtime.arrays.array import Array
from kernelpy.runtime.kernel import Kernel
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

    def written(part: Any) -> str:
        if isinstance(part, str):
            return part
        return f"{script.for_compiler(type(part), type(part).__name__)}({', '.join(map(written, part))})"

    texts = {name: argument(name, value) for name, value in arguments.items()}
    if flat is not kernel:
        texts = {name: written(part) for name, part in flat._parameters.assembled(list(texts.values())).items()}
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
