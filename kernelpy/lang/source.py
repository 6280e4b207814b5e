"""Finds the syntax tree of a Python function, and makes sure that it is the code that Python loaded."""

from __future__ import annotations
import __future__

import ast
import dis
import inspect
import linecache
import sys
import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from kernelpy.errors import CompileError, Location
from kernelpy.lang.notebooks import texts_of_magics

FunctionNode = ast.FunctionDef | ast.Lambda
TEXT_KEY = "__kernel_source__"  # a namespace that was filled from a string keeps the string here

_remembered: WeakKeyDictionary[FunctionType, list[str]] = WeakKeyDictionary()
_received: WeakKeyDictionary[FunctionType, str] = WeakKeyDictionary()
_latest_received: dict[str, str] = {}  # by file, for the functions that come without a kernel
_found: WeakKeyDictionary[FunctionType, tuple[CodeType, Source]] = WeakKeyDictionary()
_assigned: WeakKeyDictionary[ast.AST, tuple[str, ...]] = WeakKeyDictionary()
_indexed: WeakKeyDictionary[ast.AST, tuple[str, ...]] = WeakKeyDictionary()
_OPAQUE = (ast.Name, ast.FunctionDef, ast.Lambda, ast.comprehension)  # nothing within binds a variable outside
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree}
# Any other instruction counts, so one that a later Python adds cannot hide a change.
_WITHOUT_MEANING = ("PUSH_NULL", "NOP", "EXTENDED_ARG")


@dataclass(frozen=True)
class Source:
    node: FunctionNode
    file: str
    lines: list[str]

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "<lambda>")

    def locate(self, node: ast.stmt | ast.expr, caller: Location | None = None) -> Location:
        text = self.lines[node.lineno - 1]
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        return Location(self.file, self.name, node.lineno, node.col_offset, end or len(text.encode()), text, caller)


def remember(function: FunctionType) -> None:
    """Keeps the text as it is now, so that editing the file does not disturb a running program."""
    _remembered[function] = linecache.getlines(function.__code__.co_filename, function.__globals__)


def receive(function: FunctionType, text: str) -> None:
    """Keeps the text that came with a function from another process."""
    _received[function] = _latest_received[function.__code__.co_filename] = text


def source_of(function: FunctionType) -> Source:
    found = _found.get(function)
    if found is None or found[0] is not function.__code__:
        found = _found[function] = function.__code__, _search(function)
    return found[1]


def _search(function: FunctionType) -> Source:
    code = function.__code__
    has_file = False
    for text in filter(None, _candidate_texts(function)):
        has_file = not code.co_filename.startswith("<")
        source = _find(code, code.co_filename, text)
        if source is not None:
            return source
    if has_file:
        raise CompileError(
            f"the text of {function.__name__}() in {code.co_filename} is not the code that Python loaded",
            "The file has probably changed since it was imported: reload the module or restart Python.",
        )
    raise CompileError(
        f"Python kept no source text for {function.__name__}()",
        "Define it in a file or a notebook cell, or pass its text to kp.kernel_from_source(text).",
    )


def assigned_names(node: ast.AST) -> tuple[str, ...]:
    """The variables that running `node` may bind."""
    return _collected(node, _assigned, _bound_by)


def indexed_names(node: ast.AST) -> tuple[str, ...]:
    """The variables to whose items or attributes running `node` may assign."""
    return _collected(node, _indexed, _indexed_by)


def root_name(target: ast.expr) -> str | None:
    """The variable that `a.b[c]` and the like start from."""
    while isinstance(target, ast.Subscript | ast.Attribute):
        target = target.value
    return target.id if isinstance(target, ast.Name) else None


def _collected(
    node: ast.AST, known: WeakKeyDictionary[ast.AST, tuple[str, ...]], own: Callable[[ast.AST], tuple[str, ...]]
) -> tuple[str, ...]:
    pending = [node]  # a long sum or `elif` chain is too deep to recurse into
    while node not in known:
        top = pending[-1]
        children = [] if isinstance(top, _OPAQUE) else list(ast.iter_child_nodes(top))
        unknown = [child for child in children if child not in known]
        pending += unknown
        if not unknown:
            inner = (name for child in children for name in known[child])
            known[pending.pop()] = tuple(dict.fromkeys(inner)) or own(top)
    return known[node]


def _indexed_by(node: ast.AST) -> tuple[str, ...]:
    is_target = isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store)
    return (name,) if is_target and (name := root_name(node)) else ()  # type: ignore[arg-type]


def _bound_by(node: ast.AST) -> tuple[str, ...]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        return (node.id,)
    return (node.name,) if isinstance(node, ast.FunctionDef) else ()


def _candidate_texts(function: FunctionType) -> Iterator[str]:
    file = function.__code__.co_filename
    yield _received.get(function, "")
    yield function.__globals__.get(TEXT_KEY, "")
    yield "".join(_remembered.get(function, ()))
    yield "".join(linecache.getlines(file, function.__globals__))
    linecache.checkcache(file)
    yield "".join(linecache.getlines(file, function.__globals__))
    with suppress(OSError):
        yield "".join(inspect.findsource(function)[0])  # from 3.13 on, this has what was typed at the prompt
    if file.startswith("<"):
        yield from texts_of_magics(function.__globals__)
    if file == "<string>" and sys.argv[:1] == ["-c"]:
        yield sys.orig_argv[-len(sys.argv)].removeprefix("-c")
    yield _latest_received.get(file, "")


@lru_cache(maxsize=32)
def _find(code: CodeType, file: str, text: str) -> Source | None:
    try:
        module = _parse(text, code.co_flags & __future__.annotations.compiler_flag)
    except SyntaxError:
        return None
    key = code.co_name, code.co_firstlineno
    codes = module.codes.get(key, [])
    if code not in codes and not _has_rewritten_asserts(code):
        # The columns may have moved, so go on with the text's own code.
        fingerprint = _fingerprint(code)
        if (alike := next((each for each in codes if _fingerprint(each) == fingerprint), None)) is None:
            return None
        code = alike
    nodes = module.nodes.get(key, [])
    if len(nodes) > 1:  # several lambdas on one line: the innermost that holds all of the code
        nodes = [node for node in nodes if _holds(node, code)]
    return Source(nodes[-1], file, module.lines) if nodes else None


@dataclass(frozen=True)
class _Module:
    """A file's functions, by name and first line."""

    lines: list[str]
    nodes: dict[tuple[str, int], list[FunctionNode]]
    codes: dict[tuple[str, int], list[CodeType]]


@lru_cache(maxsize=32)
def _parse(text: str, flags: int) -> _Module:
    with warnings.catch_warnings(action="ignore"):  # Python gave these when it loaded the file
        tree = ast.parse(text)
        compiled = compile(text, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    module = _Module(text.split("\n"), defaultdict(list), defaultdict(list))
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            module.nodes["<lambda>", node.lineno].append(node)
        elif isinstance(node, ast.FunctionDef):
            first = node.decorator_list[0] if node.decorator_list else node
            module.nodes[node.name, first.lineno].append(node)
    for code in _nested_codes(compiled):
        module.codes[code.co_name, code.co_firstlineno].append(code)
    return module


def _nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_codes(constant)


def _has_rewritten_asserts(code: CodeType) -> bool:
    """pytest rewrites a function that asserts, after which its code says nothing about its text."""
    return any("@pytest_ar" in inner.co_names for inner in _nested_codes(code))


def _fingerprint(code: CodeType) -> list[Any]:
    """What the instructions mean. The way that `a.b(c)` is called varies with the rest of the module."""
    return [list(_steps(inner)) for inner in _nested_codes(code)]


def _steps(code: CodeType) -> Iterator[Any]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _WITHOUT_MEANING]
    offsets = [step.offset for step in steps]
    for step in steps:
        if step.opcode in _JUMPS:
            yield step.opname, bisect_left(offsets, step.argval)
        elif step.opcode in _NAMING:
            yield step.opname.replace("METHOD", "ATTR"), step.argval
        elif step.opcode not in dis.hasconst:
            yield step.opname, step.arg
        elif not isinstance(constant := code.co_consts[step.arg or 0], CodeType):
            yield step.opname, sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)


def _holds(node: FunctionNode, code: CodeType) -> bool:
    body = node.body
    assert isinstance(body, ast.expr)
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return all(
        start <= (line or 0, column or 0) and (end_line or 0, end_column) <= end
        for line, end_line, column, end_column in code.co_positions()
        if end_column
    )
