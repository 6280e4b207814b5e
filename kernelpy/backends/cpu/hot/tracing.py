"""Follows one call through a shortcut's Python, and emits the straight line that it took.

A call that would turn another way at any `and`, `or` or `if` leaves the line, and Python takes it from
the start. So the tests that a launch must pass are written once, in the shortcut.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import pairwise
from typing import Any

from kernelpy.backends.cpu.assembly import I1, I64, Operand
from kernelpy.backends.cpu.hot.objects import DOUBLE, Objects, UntraceableError, Value, whole

_Spellings = dict[type[ast.AST], tuple[Callable[[Any, Any], Any], str]]
_ARITHMETIC: _Spellings = {
    ast.Add: (operator.add, "add"),
    ast.Sub: (operator.sub, "sub"),
    ast.Mult: (operator.mul, "mul"),
}
_ORDERS: _Spellings = {ast.Lt: (operator.lt, "lt"), ast.LtE: (operator.le, "le")}
_ORDERS |= {ast.Gt: (operator.gt, "gt"), ast.GtE: (operator.ge, "ge")}
_BUILTINS = {"tuple": tuple, "int": int}


class Tracer:
    def __init__(self, objects: Objects, arguments: Mapping[str, Value], namespace: Mapping[str, Any]) -> None:
        self._objects, self._f = objects, objects.f
        self._locals, self._globals = dict(arguments), _BUILTINS | dict(namespace)

    def run(self, statements: str) -> None:
        for statement in ast.parse(statements).body:
            match statement:
                case ast.Assert(test) if self._decide(self._trace(test)):
                    pass
                case ast.Assign([ast.Name(name)], value):
                    self._locals[name] = self._trace(value)
                case ast.Assign([ast.List(names) | ast.Tuple(names)], value):
                    items = self._objects.items(self._trace(value))
                    self._locals.update(zip(map(ast.unparse, names), items, strict=True))
                case _:
                    raise UntraceableError

    def evaluate(self, expression: str) -> Value:
        return self._trace(ast.parse(expression, mode="eval").body)

    def real(self, value: Value) -> Operand:
        return self._f.convert("sitofp", self._objects.number(value), "double")

    def integer(self, value: Value) -> Operand:
        if (number := self._objects.number(value)).type != I64:
            raise UntraceableError
        return number

    def _decide(self, value: Value) -> bool:
        """The way that the traced call turned, which is required of later ones."""
        holds, answer = self._objects.truth(value), bool(value.example)
        self._objects.require(holds if answer else self._f.invert(holds))
        return answer

    def _trace(self, node: ast.expr) -> Value:
        objects, trace = self._objects, self._trace
        match node:
            case ast.Name(name):
                return self._locals.get(name) or objects.constant(self._globals[name])
            case ast.Constant(bool() | None as thing):
                return objects.constant(thing)
            case ast.Constant(int() | float()) | ast.UnaryOp(ast.USub(), ast.Constant()):
                number = ast.literal_eval(node)
                return whole(number) if isinstance(number, int) else Value(DOUBLE.constant(f"{number:.17e}"), number)
            case ast.NamedExpr(ast.Name(name), value):
                self._locals[name] = trace(value)
                return self._locals[name]
            case ast.Attribute(owner, name):
                return objects.attribute(trace(owner), name)
            case ast.Subscript(owner, index):
                return objects.element(trace(owner), trace(index))
            case ast.BoolOp(op, operands):
                decisive = isinstance(op, ast.Or)
                for operand in operands[:-1]:
                    if self._decide(result := trace(operand)) is decisive:
                        return result
                return trace(operands[-1])
            case ast.IfExp(test, body, otherwise):
                return trace(body if self._decide(trace(test)) else otherwise)
            case ast.UnaryOp(ast.Not(), operand):
                result = trace(operand)
                return Value(self._f.invert(objects.truth(result)), not result.example)
            case ast.UnaryOp(ast.USub(), operand):
                return self._binary(ast.Sub(), whole(0), trace(operand))
            case ast.BinOp(left, op, right):
                return self._binary(op, trace(left), trace(right))
            case ast.Compare(left, ops, others):
                pairs = pairwise([trace(operand) for operand in (left, *others)])
                return self._all([self._compare(op, *pair) for op, pair in zip(ops, pairs, strict=True)])
            case ast.Call(ast.Name("int"), [operand], []):
                scalar = trace(operand)
                return Value(self.integer(scalar), int(scalar.example))
            case ast.Call(ast.Name(name), [first, *rest], []) if name not in self._globals:
                return self._call(name, trace(first), *map(trace, rest))
        raise UntraceableError

    def _call(self, name: str, value: Value, *rest: Value) -> Value:
        if name == "type":
            return self._objects.type_of(value)
        if name == "len":
            return whole(len(self._objects.items(value)))
        if name == "id" and value.is_object:
            return Value(self._f.convert("ptrtoint", value.code, "i64"), id(value.example))
        if name in ("min", "max"):
            code = self._f.intrinsic(f"s{name}", self.integer(value), self.integer(rest[0]))
            return Value(code, (min if name == "min" else max)(value.example, rest[0].example))
        if name == "isinstance":
            self._objects.fix_type(value)
            return self._objects.constant(isinstance(value.example, rest[0].example))
        raise UntraceableError

    def _binary(self, op: ast.operator, left: Value, right: Value) -> Value:
        f, a, b = self._f, self.integer(left), self.integer(right)
        if type(op) in _ARITHMETIC:
            function, name = _ARITHMETIC[type(op)]
            return Value(self._objects.checked(name, a, b), function(left.example, right.example))
        if isinstance(op, ast.BitOr):
            return Value(f.binary("or", a, b), left.example | right.example)
        if b.text.isdecimal() and isinstance(op, ast.RShift):
            return Value(f.binary("ashr", a, b), left.example >> right.example)
        if isinstance(op, ast.Pow) and a.text == "2" and right.example < 63:
            self._objects.require(f.binary("icmp ult", b, 63))
            return Value(f.binary("shl", I64.constant(1), b), 2**right.example)
        if isinstance(op, ast.FloorDiv) and right.example > 0:
            self._objects.require(f.binary("icmp sgt", b, 0))
            rounded_up = f.binary("ashr", f.binary("srem", a, b), 63)
            return Value(f.binary("add", f.binary("sdiv", a, b), rounded_up), left.example // right.example)
        raise UntraceableError

    def _compare(self, op: ast.cmpop, left: Value, right: Value) -> Value:
        f, a, b = self._f, left.example, right.example
        match op:
            case ast.Is() | ast.IsNot() if left.is_object and right.is_object:
                same = isinstance(op, ast.Is)
                return Value(f.binary("icmp eq" if same else "icmp ne", left.code, right.code), (a is b) is same)
            case ast.In():
                return self._objects.holds(right, left)
            case ast.Eq() if isinstance(a, tuple):
                pairs = zip(self._objects.items(left), self._objects.items(right), strict=True)
                return self._all([self._compare(op, *pair) for pair in pairs])
            case ast.Eq() if isinstance(a, int):
                return Value(f.binary("icmp eq", self.integer(left), self.integer(right)), a == b)
            case ast.Eq() if a is b:  # only Python can say whether two different objects are equal
                return self._objects.constant_answer(f.binary("icmp eq", left.code, right.code), True)
            case _ if type(op) in _ORDERS:
                function, name = _ORDERS[type(op)]
                if isinstance(a, float) or isinstance(b, float):
                    return Value(f.binary(f"fcmp o{name}", self.real(left), self.real(right)), function(a, b))
                return Value(f.binary(f"icmp s{name}", self.integer(left), self.integer(right)), function(a, b))
        raise UntraceableError

    def _all(self, answers: list[Value]) -> Value:
        if len(answers) == 1:
            return answers[0]
        codes = map(self._objects.truth, answers)
        both = reduce(lambda a, b: self._f.binary("and", a, b), codes, I1.constant("true"))
        return Value(both, all(answer.example for answer in answers))
