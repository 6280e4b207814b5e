"""`NamedTuple` classes as structs. The fields are traced one by one, so the IR never sees a struct."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any

from kernelpy.errors import CompileError
from kernelpy.lang.data_classes import class_of
from kernelpy.lang.tracer import current

# A kernel treats a struct as a plain tuple, so it would ignore an override of any of these.
_FIXED = """
    __new__ __init__ __getattribute__ __getitem__ __iter__ __len__ __bool__ __contains__
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__ _make _replace
"""
_METHODS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and"},
    **{ast.BitOr: "or", ast.BitXor: "xor", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
}


def is_struct(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")


def check_struct(kind: type) -> None:
    for base in kind.__mro__[: kind.__mro__.index(tuple)]:
        generated = ("__new__", "_make", "_replace") if "_fields" in vars(base) else ()
        for name in _FIXED.split():
            if name in vars(base) and name not in generated:
                raise CompileError(
                    f"{kind.__name__} defines {name}, which a kernel would not call",
                    "Give the method another name. A struct may define arithmetic operators, methods and properties.",
                )


def makes_struct(function: object) -> bool:
    """Whether this is the class of a struct, or its `_make` or `_replace`. Python can run these on traced fields."""
    if isinstance(function, MethodType) and function.__name__ in ("_make", "_replace"):
        owner = function.__self__
        function = owner if isinstance(owner, type) else type(owner)
    if not is_struct(function):
        return False
    check_struct(function)  # type: ignore[arg-type]
    return True


def overload(operand: object, operator: ast.AST, prefix: str = "") -> FunctionType | None:
    """The method by which a struct defines an operator. The prefix is "r" for reflected, and "i" for in place."""
    if not is_struct(type(operand)):
        return None
    method = current().guards.observe(getattr, class_of(operand), f"__{prefix}{_METHODS[type(operator)]}__", None)
    return method if isinstance(method, FunctionType) else None


def like(model: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of the kind of `model`: a plain one, a struct, a vector or a matrix."""
    made: tuple[Any, ...] = getattr(type(model), "_make", tuple)(items)
    return made


def are_alike(values: Iterable[Any], model: object) -> bool:
    """Whether these are all tuples of the kind and the length of `model`."""
    return isinstance(model, tuple) and all(type(x) is type(model) and len(x) == len(model) for x in values)
