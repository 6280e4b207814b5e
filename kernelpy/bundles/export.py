"""`kp.export`: checks what it is given, and puts the parts of a bundle together."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelpy.backends.hooks import refuse_in_capture
from kernelpy.runtime.arrays.array import Array, unwrapped
from kernelpy.runtime.arrays.complex_views import view_as_real
from kernelpy.runtime.capture import Graph
from kernelpy.version import __version__

VERSION = 1  # of the manifest; docs/browser.md says what may change without a new one
_WEIGHTS, _EXAMPLES = "weights.safetensors", "examples.safetensors"


@dataclass(frozen=True)
class Entry:
    """One function of a bundle. A page fills the `inputs`, replays the graph, and gets the `outputs`."""

    graph: Graph
    inputs: Mapping[str, Any] = field(default_factory=dict)
    outputs: Mapping[str, Any] = field(default_factory=dict)


def export(
    graph: Graph | Mapping[str, Entry],
    /,
    *,
    to: str | os.PathLike[str],
    inputs: Mapping[str, Any] | None = None,
    outputs: Mapping[str, Any] | None = None,
    state: Mapping[str, Any] | None = None,
    state_if_used: Mapping[str, Any] | None = None,
    examples: bool = False,
) -> Path:
    """Writes a graph from `kp.capture(for_export=True)`, or several entries by name, as a bundle for browsers.

    Arrays start with what they hold now. A page can read and set those named in `state`, and those in
    `state_if_used` of which the functions use every element; in these, what they overwrite before any read starts as
    zeros. What the inputs hold is left out, unless `examples` is true. Returns the folder.
    """
    # These import the shader compiler and safetensors, which `import kernelpy` should not wait for.
    import safetensors.numpy

    from kernelpy.bundles import folders
    from kernelpy.bundles.buffers import Buffers
    from kernelpy.bundles.steps import Shaders

    refuse_in_capture("an export", "export after the capture has ended")
    entries, state = _entries(graph, inputs, outputs), _arrays("state", {} if state is None else state)
    buffers = Buffers({storage for entry in entries.values() for storage in entry.graph._temporaries or ()})
    shaders = Shaders(buffers)
    functions = [
        {
            "name": name,
            "inputs": buffers.start_function(name, entry.inputs),
            "steps": [shaders.step(entry.graph.device, step) for step in entry.graph._steps],
            "outputs": [buffers.output(*item) for item in entry.outputs.items()],  # which are read after the steps
        }
        for name, entry in entries.items()
    ]
    candidates = _arrays("state_if_used", state_if_used or {})
    used = {name: x for name, x in candidates.items() if name not in state and buffers.is_all_used(x)}
    named = [buffers.state(name, x, is_public=name in state) for name, x in (state | used).items()]
    described, weights = buffers.finish()
    given = {
        f"{number}.{name}": array.numpy()
        for number, entry in enumerate(entries.values())
        for name, array in entry.inputs.items()
        if examples
    }
    files = {path.name: path.read_bytes() for path in sorted(Path(__file__).with_name("static").iterdir())}
    files |= shaders.files | {_WEIGHTS: safetensors.numpy.save(weights), _EXAMPLES: safetensors.numpy.save(given)}
    manifest = {
        "format": folders.FORMAT,
        "version": VERSION,
        "generator": f"kernelpy {__version__}",
        "files": {name: folders.digest(data) for name, data in files.items()},
        "weights": _WEIGHTS,
        "examples": _EXAMPLES,
        "buffers": described,
        "state": named,
        "shaders": shaders.described,
        "functions": functions,
    }
    folders.replace_bundle(Path(to), files | {folders.MANIFEST: json.dumps(manifest).encode()})
    return Path(to)


def _entries(given: object, inputs: Mapping[str, Any] | None, outputs: Mapping[str, Any] | None) -> dict[str, Entry]:
    if isinstance(given, Graph):
        given = {"main": Entry(given, {} if inputs is None else inputs, {} if outputs is None else outputs)}
    elif not isinstance(given, Mapping):
        raise TypeError(f"export takes a graph, or a dict of names to kp.Entry, not {type(given).__name__}")
    elif inputs is not None or outputs is not None:
        raise TypeError("with several functions, give inputs and outputs to each kp.Entry")
    if not given:
        raise ValueError("there is no function to export")
    entries = {}
    for name, entry in given.items():
        if not isinstance(name, str) or not isinstance(entry, Entry) or not isinstance(entry.graph, Graph):
            raise TypeError(f"export takes a dict of strings to kp.Entry(graph, ...), but got {name!r}: {entry!r}")
        if entry.graph._temporaries is None:
            raise ValueError(f"the graph of {name!r} must come from a finished kp.capture(..., for_export=True)")
        entries[name] = Entry(entry.graph, _arrays("inputs", entry.inputs), _arrays("outputs", entry.outputs))
    return entries


def _arrays(role: str, given: object) -> dict[str, Array]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{role} is a dict of names to arrays, not {type(given).__name__}")
    arrays = {name: unwrapped(value) for name, value in given.items()}
    for name, array in arrays.items():
        if not isinstance(name, str) or not isinstance(array, Array):
            raise TypeError(f"{role} is a dict of strings to kp.Array, but {name!r} is {type(array).__name__}")
    # JavaScript has no complex arrays.
    return {name: view_as_real(array) if array.dtype.is_complex else array for name, array in arrays.items()}
