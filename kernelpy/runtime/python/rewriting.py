"""Compiles a function again, with a call of a hook in place of each operation. Its lines and its variables stay.

    out[i] = a * x[i]   ->   hooks.target(0, out)[i] = hooks.evaluate(1, a, hooks.evaluate(2, x, i))

The number is that of the original node. `hooks` is a constant of the code, so a debugger shows no extra variable.
"""

from __future__ import annotations

import ast
import copy
import warnings
from collections.abc import Sequence
from types import CodeType
from typing import Any, TypeVar

from kernelpy.lang.source import FunctionNode, Source, assigned_names, indexed_names
from kernelpy.runtime.python.joins import is_fold

N = TypeVar("N", bound=ast.AST)

_HOOKS = "the hooks of kernelpy.runtime.python"  # stands for them until the code is compiled
_BEFORE = {ast.If: "enter", ast.For: "enter", ast.While: "enter", ast.Break: "jump", ast.Continue: "jump"}


def rewritten(source: Source, code: CodeType, hooks: object, nodes: list[Any]) -> CodeType:
    """It adds each node that a hook may be asked about to `nodes`."""
    function = _Rewrite(nodes).function(source.node)
    # An enclosing function makes the same names free variables as before.
    module = ast.parse(f"def enclosing({', '.join(code.co_freevars)}): pass")
    enclosing: Any = module.body[0]
    enclosing.body = [function if isinstance(function, ast.stmt) else _at(ast.Expr(function), function)]
    if source.name not in code.co_freevars and isinstance(function, ast.stmt):
        enclosing.body.insert(0, _at(ast.Global([source.name]), function))
    with warnings.catch_warnings(action="ignore"):  # Python gave these when it loaded the file
        compiled = compile(module, source.file, "exec", dont_inherit=True)
    return _with_hooks(_last_code(_last_code(compiled)), hooks).replace(co_qualname=code.co_qualname)


def _last_code(code: CodeType) -> CodeType:
    return [each for each in code.co_consts if isinstance(each, CodeType)][-1]


def _with_hooks(code: CodeType, hooks: object) -> CodeType:
    def constant(old: Any) -> Any:
        return (
            _with_hooks(old, hooks)
            if isinstance(old, CodeType)
            else hooks
            if type(old) is str and old == _HOOKS
            else old
        )

    return code.replace(co_consts=tuple(map(constant, code.co_consts)))


def _at(node: N, place: ast.AST) -> N:
    """Gives the parts of `node` that have no position that of `place`."""
    return ast.fix_missing_locations(ast.copy_location(node, place))


def _start_of(node: ast.stmt | ast.expr) -> ast.AST:
    return ast.Pass(
        lineno=node.lineno, end_lineno=node.lineno, col_offset=node.col_offset, end_col_offset=node.col_offset
    )


class _Rewrite:
    """Each method gives a new tree, and leaves the old one as it is."""

    def __init__(self, nodes: list[Any]) -> None:
        self.nodes = nodes

    def hook(self, name: str, node: ast.AST, *args: ast.expr, place: ast.AST | None = None) -> ast.expr:
        self.nodes.append(node)
        where: Any = place or node
        # Python gives a call of a method the line on which the method's name ends.
        method = _at(ast.Attribute(ast.Constant(_HOOKS), name, ast.Load()), _start_of(where))
        return _at(ast.Call(method, [ast.Constant(len(self.nodes) - 1), *args], []), where)

    def visit(self, node: Any) -> Any:
        if isinstance(node, list):
            return self.block(node) if node and isinstance(node[0], ast.stmt) else list(map(self.visit, node))
        if not isinstance(node, ast.AST):
            return node
        return getattr(self, f"visit_{type(node).__name__}", self.copied)(node)

    def copied(self, node: N, **fields: Any) -> N:
        new = copy.copy(node)
        for name, old in ast.iter_fields(node):
            setattr(new, name, fields[name] if name in fields else self.visit(old))
        return new

    # Functions

    def function(self, node: FunctionNode) -> Any:
        """Without its defaults, annotations and decorators, which have been evaluated already."""
        arguments = self.copied(node.args, defaults=[], kw_defaults=[None] * len(node.args.kwonlyargs))
        # Code starts at the line of its first decorator. This one never runs.
        marks = [ast.copy_location(ast.Constant(None), each) for each in getattr(node, "decorator_list", ())]
        return self._function(node, arguments, marks)

    def _function(self, node: FunctionNode, arguments: ast.arguments, decorators: Sequence[ast.expr] = ()) -> Any:
        if isinstance(node, ast.Lambda):
            return self.copied(node, args=arguments)
        first = _start_of(node.body[ast.get_docstring(node) is not None and len(node.body) > 1])
        body = [_at(ast.Expr(self.hook("start", node, place=first)), first), *self.block(node.body)]
        return self.copied(node, args=arguments, body=body, decorator_list=[*decorators], returns=None, type_params=[])

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return self.copied(node, annotation=None)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        decorators = [*self.visit(node.decorator_list), self.hook("defining", node, place=_start_of(node))]
        return self._function(node, self.visit(node.args), decorators)

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        return _at(ast.Call(self.hook("defining", node), [self._function(node, self.visit(node.args))], []), node)

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        value = node.value and self.hook("result", node, self.visit(node.value), place=node)
        return self.copied(node, value=value)

    # Control flow

    def block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        """What is added takes the line of the statement that follows, so that a debugger stops there only once.

        If none follows, the statement around this block does the joining.
        """
        new: list[ast.stmt] = []
        for node, following in zip(body, [*map(_start_of, body[1:]), None], strict=True):
            if hook := _BEFORE.get(type(node)):
                new.append(_at(ast.Expr(self.hook(hook, node, place=_start_of(node))), _start_of(node)))
            new.append(self.visit(node))
            if hook == "enter" and following:
                new.append(_at(ast.Expr(self.joining(node, "after", following)), following))
        return new

    def joining(self, node: ast.stmt, where: str, place: ast.AST) -> ast.expr:
        """A tuple, with `(x := hooks.joined(node, x)) if hooks.joins(node, "x") else None` for each variable."""
        items = [self.hook(where, node, place=place)]
        for name in dict.fromkeys((*assigned_names(node), *indexed_names(node))):
            load, is_assigned = ast.Name(name, ast.Load()), name in assigned_names(node)
            value = self.hook("joined" if is_assigned else "joined_in_place", node, load, place=place)
            action = ast.NamedExpr(ast.Name(name, ast.Store()), value) if is_assigned else value
            items.append(
                ast.IfExp(self.hook("joins", node, ast.Constant(name), place=place), action, ast.Constant(None))
            )
        return _at(ast.Tuple(items, ast.Load()), place)

    def test(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BoolOp):  # its operands need no common type here
            return self.copied(node, values=list(map(self.test, node.values)))
        return self.hook("holds", node, self.visit(node))

    def visit_If(self, node: ast.If) -> ast.stmt:
        is_elif = len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If)  # the whole chain has one join
        orelse = [self.visit(node.orelse[0])] if is_elif else self.visit(node.orelse)
        return self.copied(node, test=self.test(node.test), orelse=orelse)

    def visit_While(self, node: ast.While) -> ast.stmt:
        test = ast.BoolOp(ast.And(), [self.joining(node, "top", _start_of(node)), self.test(node.test)])
        return self.copied(node, test=_at(test, node.test))

    def visit_For(self, node: ast.For) -> ast.stmt:
        first = _start_of(node.body[0])
        body = [_at(ast.Expr(self.joining(node, "top", first)), first), *self.block(node.body)]
        return self.copied(
            node, iter=self.hook("items", node.target, self.visit(node.iter), place=node.iter), body=body
        )

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        items = self.hook("unrolled", node.target, self.visit(node.iter), place=node.iter)
        return self.copied(node, iter=items, ifs=list(map(self.test, node.ifs)))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        test = _at(ast.BoolOp(ast.Or(), [self.hook("is_unchecked", node.test), self.test(node.test)]), node.test)
        message = self.visit(node.msg) or _at(ast.Constant(f"assert {ast.unparse(node.test)}"), node)
        return self.copied(node, test=test, msg=message)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return self.hook("chosen", node, self.copied(node, test=self.test(node.test)))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self.short_circuit(node, list(map(self.visit, node.values)), isinstance(node.op, ast.And))

    def short_circuit(self, node: ast.expr, operands: list[ast.expr], is_and: bool) -> ast.expr:
        result = operands[0]
        for operand in operands[1:]:
            sides = (operand, self.hook("held", node))[:: 1 if is_and else -1]
            result = _at(ast.IfExp(self.hook("holds", node, result), *sides), node)
        return self.hook("chosen", node, result)

    # Operations

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        links, left = [], self.visit(node.left)
        for op, right in zip(node.ops, node.comparators, strict=True):
            link = ast.copy_location(ast.Compare(node.left, [op], [right]), node)
            links.append(self.hook("compare", link, left, self.visit(right)))
            left = self.hook("compared", node)
        return links[0] if len(links) == 1 else self.short_circuit(node, links, True)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return self.hook("evaluate", node, self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not) and isinstance(node.operand, ast.BoolOp):
            return self.hook("negated", node, self.test(node.operand))
        return self.hook("evaluate", node, self.visit(node.operand))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        if isinstance(node.ctx, ast.Load):
            return self.hook("evaluate", node, self.visit(node.value), self.visit(node.slice))
        return self.copied(node, value=self.hook("target", node, self.visit(node.value)))

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if isinstance(node.ctx, ast.Load):
            return self.hook("evaluate", node, self.visit(node.value))
        return self.copied(node, value=self.hook("target", node, self.visit(node.value)))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        call = self.copied(node, func=self.hook("callee", node, self.visit(node.func)))
        return self.hook("chosen", node, call) if is_fold(node) else call

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        if isinstance(node.ctx, ast.Load):
            return self.copied(node, value=self.hook("unrolled", node, self.visit(node.value)))
        return self.copied(node)

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        value = self.visit(node.value)
        if isinstance(target := node.targets[0], ast.Tuple | ast.List) and len(node.targets) == 1:
            value = self.hook("unpacked", target, value, place=node.value)
        return self.copied(node, value=value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        return _at(ast.Assign([self.visit(node.target)], self.visit(node.value)) if node.value else ast.Pass(), node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        target, value = node.target, self.visit(node.value)
        if isinstance(target, ast.Name):
            old = _at(ast.Name(target.id, ast.Load()), target)
            return _at(ast.Assign([target], self.hook("augmented", node, old, value)), node)
        parts = [target.value, target.slice] if isinstance(target, ast.Subscript) else [target.value]
        return _at(
            ast.Expr(self.hook("update", node, self.hook("place", target, *map(self.visit, parts)), value)), node
        )

    def visit_pattern(self, node: N) -> N:
        return node

    visit_MatchValue = visit_MatchClass = visit_MatchMapping = visit_pattern
