"""Evaluates the expressions of one inlined call."""

from __future__ import annotations

import ast
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from inspect import Parameter, Signature
from types import MethodType
from typing import Any

import numpy as np

from kernelpy import limits
from kernelpy.errors import CompileError
from kernelpy.ir.nodes import Const
from kernelpy.lang import data_classes, folds, iterators, messages, vectors
from kernelpy.lang.arrays import ArrayView, pick
from kernelpy.lang.data_classes import Fields
from kernelpy.lang.frames import Closure
from kernelpy.lang.generators import Generators
from kernelpy.lang.intrinsics.maths import to_bool
from kernelpy.lang.intrinsics.tiles import arithmetic, rearranging
from kernelpy.lang.iterables import items_of
from kernelpy.lang.operators import BINARY, UNARY, binary, compare, is_traced
from kernelpy.lang.records import Records
from kernelpy.lang.rows import creation, functions, numerical
from kernelpy.lang.scalars import Scalar, as_number, describe
from kernelpy.lang.source import FunctionNode
from kernelpy.lang.structs import is_struct, overload
from kernelpy.lang.tables import captured
from kernelpy.lang.vectors import Compound, Matrix, Vector
from kernelpy.lang.views.computed import gathered
from kernelpy.lang.views.shapes import is_array, is_mask_of, with_new_axes
from kernelpy.lang.visitor import unsupported

_ITERATORS = (zip, enumerate, reversed, itertools.product, itertools.combinations, np.ndindex)


class Expressions(Generators):
    def condition(self, node: ast.expr) -> Any:
        """`bool(node)`. The operands of `and` and `or` need no common type here."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node, self.condition)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            self.b.budget.enter(is_statement=False)
            operand = self.condition(node.operand)
            self.b.budget.leave()
            return UNARY[ast.Not](operand)
        return to_bool(self.visit(node))

    def _short_circuit(self, node: ast.BoolOp, evaluate: Callable[[ast.expr], Any]) -> Any:
        result = evaluate(node.values[0])
        for operand in node.values[1:]:
            sides = (lambda: evaluate(operand), lambda: result)  # noqa: B023
            result = self.choose(operand, result, *(sides if isinstance(node.op, ast.And) else sides[::-1]))
        return result

    def closure(self, node: FunctionNode) -> Closure:
        arguments = node.args
        kinds = [(arg, Parameter.POSITIONAL_ONLY) for arg in arguments.posonlyargs]
        kinds += [(arg, Parameter.POSITIONAL_OR_KEYWORD) for arg in arguments.args]  # type: ignore[misc]
        defaults = [None] * (len(kinds) - len(arguments.defaults)) + arguments.defaults
        parameters = [self._parameter(arg, kind, default) for (arg, kind), default in zip(kinds, defaults, strict=True)]
        if arguments.vararg:
            parameters.append(Parameter(arguments.vararg.arg, Parameter.VAR_POSITIONAL))
        for arg, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
            parameters.append(self._parameter(arg, Parameter.KEYWORD_ONLY, default))
        return Closure(replace(self.frame.source, node=node), Signature(parameters), self.frame)

    def _parameter(self, arg: ast.arg, kind: Any, default: ast.expr | None) -> Parameter:
        return Parameter(arg.arg, kind, default=Parameter.empty if default is None else self.visit(default))

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        value = captured(self.frame.lookup(node.id), node.id)
        iterators.check_use(value, self.frame, node.id)
        return value

    def visit_Tuple(self, node: ast.Tuple | ast.List) -> tuple[Any, ...]:
        items = tuple(self._spread(node.elts))
        self.b.budget.spend_on_contents(items)
        return items

    visit_List = visit_Tuple

    def _spread(self, nodes: list[ast.expr]) -> Iterator[Any]:
        for node in nodes:
            yield from items_of(self.visit(node.value)) if isinstance(node, ast.Starred) else [self.visit(node)]

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        if isinstance(owner, np.generic):
            owner = as_number(owner)
        if isinstance(owner, Fields) or (is_struct(type(owner)) and is_traced(owner)):
            return self._member(owner, node.attr)
        if isinstance(owner, Records):
            return owner.attribute(node.attr)
        if isinstance(owner, ArrayView | Compound) and node.attr in {*functions.ATTRIBUTES} - {*owner._ATTRIBUTES}:
            return functions.attribute(owner, node.attr)
        if isinstance(owner, Vector) and node.attr not in owner._ATTRIBUTES and not node.attr.strip("xyzw"):
            return getattr(owner, node.attr)
        if not isinstance(owner, Scalar | ArrayView | Compound):
            return captured(self.frame.observe(getattr, owner, node.attr), node.attr)
        if isinstance(owner, Scalar) and owner.shape and node.attr == "reshape":
            return MethodType(rearranging.reshape, owner)
        if node.attr not in owner._ATTRIBUTES:
            is_tile = isinstance(owner, Scalar) and bool(owner.shape)
            names = (*owner._ATTRIBUTES, *functions.ATTRIBUTES * isinstance(owner, ArrayView))
            hint = f"It has .{', .'.join(names)}" + ", .reshape, and the functions of kp.tile" * is_tile
            raise CompileError(f"{describe(owner)} has no .{node.attr} in a kernel", hint + ".")
        return getattr(owner, node.attr)

    def _member(self, struct: Any, name: str) -> Any:
        """Only the class can be guarded, and a property is inlined as a method is."""
        if name not in struct._fields and not hasattr(kind := data_classes.class_of(struct), name):
            raise CompileError(
                f"{describe(struct)} has no .{name}",
                f"A kernel sees its fields, which are {', '.join(struct._fields)}.",
            )
        if name not in struct._fields:
            member = self.frame.observe(getattr, kind, name)
            if isinstance(member, property):
                return self.call(member.fget, [struct], {})
            if isinstance(struct, Fields):
                return captured(data_classes.member(struct, name), name)
        return captured(getattr(struct, name), name)

    def visit_Slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.visit(part) for part in (node.lower, node.upper, node.step)))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        return self._item(self.visit(node.value), self.visit(node.slice))

    def _item(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, Matrix) and isinstance(index, tuple) and len(index) == 2 and is_traced(index):
            row, column = index
            if isinstance(row, slice):
                return self._item(owner.T, column)[row]
            return self._item(self._item(owner, row), column)
        if isinstance(owner, ArrayView):
            items = index if isinstance(index, tuple) else (index,)
            if is_mask_of(owner, index):
                return self.call(numerical.masked, [creation.flat_view(owner), creation.flat_view(index)], {})
            if any(map(is_array, items)):
                return gathered(owner, items)
            return with_new_axes(owner, items) if any(item is None for item in items) else owner[index]
        if isinstance(owner, Records):
            return owner.item(index)
        if isinstance(owner, Scalar) and owner.shape:
            return rearranging.item(owner, index)
        if isinstance(owner, Scalar):
            raise CompileError(f"{describe(owner)} cannot be indexed", "Pass an array for this parameter.")
        if isinstance(index, Scalar) and isinstance(index.value, Const):
            index = index.value.value
        if isinstance(index, Scalar) and isinstance(owner, tuple | list | range):
            return pick(items_of(owner), index, describe(owner if isinstance(owner, Compound) else ()))
        if is_traced(index):
            raise CompileError(f"{describe(owner)} cannot be indexed at run time", "Use a tuple or an array.")
        if isinstance(index, slice):
            part = items_of(owner)[index] if isinstance(owner, list) else owner[index]
            self.b.budget.spend_on_contents(part)
            return part
        item = owner[index] if isinstance(owner, tuple) else self.frame.observe(operator.getitem, owner, index)
        return captured(item, "this item")

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self.condition(node)
        operand = self.visit(node.operand)
        if method := overload(operand, node.op):
            return self.call(method, [operand], {})
        return UNARY[type(node.op)](operand)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        # A long sum leans left; walking down that side in a loop spares Python's stack.
        chain = [node]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        result = self.visit(chain[-1].left)
        for link in reversed(chain):
            self.b.budget.spend(1)
            result = self.operate(link.op, result, self.visit(link.right))
        return result

    def operate(self, operator: ast.operator, left: Any, right: Any, *, in_place: bool = False) -> Any:
        if method := (in_place and overload(left, operator, "i")) or overload(left, operator):
            return self.call(method, [left, right], {})
        if method := overload(right, operator, "r"):
            return self.call(method, [right, left], {})
        self.b.call = self.call
        if type(operator) not in BINARY and (is_array(left) or is_array(right)):
            return functions.matmul(left, right)
        if type(operator) not in BINARY:
            has_vector = isinstance(left, Compound) or isinstance(right, Compound)
            return vectors.product(left, right) if has_vector else arithmetic.dot(left, right)
        result = binary(BINARY[type(operator)], left, right)
        self.b.budget.spend_on_contents(result)
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._short_circuit(node, self.visit)

    def visit_Compare(self, node: ast.Compare) -> Any:
        def chain(left: Any, link: int) -> Any:
            limits.NESTING.check(self.b.budget.nesting + link)
            right = self.visit(node.comparators[link])
            self.b.budget.spend_on_contents(left, right)
            self.b.call = self.call
            result = compare(type(node.ops[link]), left, right)
            if link + 1 == len(node.ops):
                return result
            return self.choose(node, result, lambda: chain(right, link + 1), lambda: False)

        return chain(self.visit(node.left), 0)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        test = self.condition(node.test)
        return self.choose(node, test, lambda: self.visit(node.body), lambda: self.visit(node.orelse))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        if self.frame.enclosing is not None and self.frame.enclosing.source is self.frame.source:
            raise unsupported("`:=` in a comprehension", "Write a loop over kp.unroll(...).")
        value = self.visit(node.value)
        self.assign(node.target, value)
        return value

    def visit_Lambda(self, node: ast.Lambda) -> Closure:
        return self.closure(node)

    def visit_Call(self, node: ast.Call) -> Any:
        function = self.visit(node.func)
        match node.args:
            case [ast.GeneratorExp() as items] if (function is all or function is any) and not node.keywords:
                stream = self.stream(items, "condition")
                return self.call(function, [stream], {}) if stream else self.all_or_any(function, items)
            case [ast.GeneratorExp() | ast.ListComp() as items, *others] if folds.needs_every_item(function):
                args = [self.stream(items) or self.visit(items), *self._spread(others)]
            case _:
                args = list(self._spread(node.args))
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            keywords |= {keyword.arg: value} if keyword.arg else self.keywords(value)
        result = self.call(function, args, keywords)
        return iterators.note(result, self.frame) if any(function is each for each in _ITERATORS) else result

    def keywords(self, mapping: dict[str, Any]) -> dict[str, Any]:
        """A guarded copy of keyword arguments that were made outside the kernel."""
        return dict(self.frame.observe(_dict_items, mapping))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> messages.Text | str:
        text = messages.join([messages.text_of(self.visit(part)) for part in node.values])
        return text if text.values else text.template.format()

    def visit_FormattedValue(self, node: ast.FormattedValue) -> messages.Text:
        value = self.visit(node.value)
        if node.conversion == ord("r") and isinstance(value, str):
            value = repr(value)
        return messages.text_of(value, self.visit(node.format_spec) if node.format_spec else "")


def _dict_items(mapping: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    return tuple(mapping.items())
