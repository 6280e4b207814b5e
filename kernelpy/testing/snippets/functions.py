"""A function's definition, taken out of its surroundings."""

from __future__ import annotations

import ast
import builtins
import copy
import symtable
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

from kernelpy.lang.source import source_of


def definition(function: FunctionType, name: str) -> ast.FunctionDef:
    """A `def` with the same body, and none of the decorators, annotations and defaults that ran outside it."""
    node = copy.deepcopy(source_of(function).node)
    if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
        node.body = node.body[1:] or [ast.Pass()]
    bare = ast.parse(f"def {name}(): pass").body[0]
    assert isinstance(bare, ast.FunctionDef)
    bare.args, bare.body = node.args, node.body if isinstance(node.body, list) else [ast.Return(node.body)]
    bare.args.defaults, bare.args.kw_defaults = [], [None] * len(bare.args.kwonlyargs)
    for part in ast.walk(bare):
        if isinstance(part, ast.arg):
            part.annotation = None
        elif isinstance(part, ast.FunctionDef):
            part.returns = None
    return bare


def set_defaults(node: ast.FunctionDef, function: FunctionType, write: Callable[[Any, str], str]) -> None:
    positional, keywords = node.args.posonlyargs + node.args.args, function.__kwdefaults__ or {}
    defaults = function.__defaults__ or ()
    pairs = zip(positional[len(positional) - len(defaults) :], defaults, strict=True)
    node.args.defaults = [ast.Name(write(value, parameter.arg)) for parameter, value in pairs]
    node.args.kw_defaults = [
        ast.Name(write(keywords[p.arg], p.arg)) if p.arg in keywords else None for p in node.args.kwonlyargs
    ]


def captured(node: ast.FunctionDef, function: FunctionType) -> dict[str, Any]:
    """The globals, builtins and closure values that the definition mentions."""
    visible = vars(builtins) | function.__globals__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            visible[name] = cell.cell_contents
    names = _global_names(symtable.symtable(ast.unparse(node), "<snippet>", "exec"))
    return {name: visible[name] for name in names if name in visible}


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    for child in table.get_children():
        yield from (symbol.get_name() for symbol in child.get_symbols() if symbol.is_global())
        yield from _global_names(child)


def identifiers(node: ast.AST) -> set[str]:
    fields = (getattr(part, field, None) for part in ast.walk(node) for field in ("id", "arg", "name"))
    return {field for field in fields if isinstance(field, str)}


def rename(node: ast.AST, names: Mapping[str, str]) -> None:
    if isinstance(node, ast.Name):
        node.id = names.get(node.id, node.id)
    inside = names
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        parameters = {part.arg for part in ast.iter_child_nodes(node.args) if isinstance(part, ast.arg)}
        inside = {old: new for old, new in names.items() if old not in parameters}
    for child in ast.iter_child_nodes(node):
        rename(child, names if isinstance(child, ast.arguments) else inside)
