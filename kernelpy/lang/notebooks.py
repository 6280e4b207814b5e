"""Finds the code that IPython's magics, such as `%%time`, have run. They compile it without keeping its text."""

import ast
from collections.abc import Iterator
from typing import Any

_RUNNERS = ("run_cell_magic", "run_line_magic")


def texts_of_magics(namespace: dict[str, Any]) -> Iterator[str]:
    """What each magic was given in the session that has these globals, from the latest cell to the first."""
    if "get_ipython" in namespace and (shell := namespace["get_ipython"]()):
        for cell in reversed(shell.history_manager.input_hist_parsed):
            yield from _given_to_magics(cell, shell)


def _given_to_magics(cell: str, shell: Any) -> Iterator[str]:
    """In the history, `%time f(x)` has become `get_ipython().run_line_magic("time", "f(x)")`."""
    if not any(runner in cell for runner in _RUNNERS):
        return
    try:
        tree = ast.parse(cell)
    except SyntaxError:
        return
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(attr=runner), [*_, ast.Constant(str(given))]) if runner in _RUNNERS:
                yield (text := shell.transform_cell(given))
                yield from _given_to_magics(text, shell)
