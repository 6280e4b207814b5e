"""Assigns to names, to tuples of them, to the elements of arrays, and to the components of vectors."""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Space
from kernelpy.lang import aliases
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.data_classes import Fields
from kernelpy.lang.iterables import items_of
from kernelpy.lang.mutation import Components, changed_since
from kernelpy.lang.records import Records
from kernelpy.lang.rows import assignment, creation
from kernelpy.lang.rows.assignment import Masked
from kernelpy.lang.scalars import Scalar, describe
from kernelpy.lang.structs import is_struct
from kernelpy.lang.vectors import Compound, Matrix
from kernelpy.lang.views.shapes import is_array, is_mask_of
from kernelpy.lang.visitor import RESULT, Visitor, unsupported


class Assignments(Visitor):
    @abstractmethod
    def _item(self, owner: Any, index: Any) -> Any: ...

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            _name_after_variable(value, target.id)
            self.frame.variables[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            parts = [part.value if isinstance(part, ast.Starred) else part for part in target.elts]
            self.assign_each(parts, _unpacked(target.elts, items_of(value)))
        elif isinstance(place := self.place(target), Components):
            place.assign(self.frame, value)
        else:
            self.store(target, place, value)

    def assign_each(self, targets: Sequence[ast.expr], values: Sequence[Any]) -> None:
        count = len(self.frame.changes)
        for target, value in zip(targets, values, strict=True):
            if (changed := changed_since(self.frame, count)) and changed & aliases.origins(value):
                reason = f"this statement changes {describe(value)} before it assigns it to {ast.unparse(target)}"
                raise CompileError(reason, "Assign its .copy(), or use two statements.")
            self.assign(target, value)

    def place(self, target: ast.expr, is_update: bool = False) -> ArrayView | Masked | Records | Components:
        """The element of an array that `target` names, or the row that takes a vector; or a part of a vector."""
        owner, row = self._owner(target.value) if isinstance(target, ast.Subscript | ast.Attribute) else (None, ())
        if isinstance(owner, Compound):
            if isinstance(target, ast.Attribute):
                return Components(target, owner, (*row, (owner[0] if row else owner)._named(target.attr)))
            index = self.visit(target.slice)  # type: ignore[attr-defined]
            return Components(target, owner, (*row, *(index if isinstance(index, tuple) else [index])))
        if (
            is_update
            and isinstance(owner, Fields)
            and is_array(field := getattr(owner, getattr(target, "attr", ""), None))
        ):
            return cast(ArrayView, field)  # which `+=` changes in place
        if is_struct(type(owner)):
            hint = f"Make a new one with {'dataclasses.replace' if isinstance(owner, Fields) else '._replace'}()."
            raise CompileError(f"{describe(owner)} cannot be changed in place", hint)
        if isinstance(owner, Records):
            index = target.attr if isinstance(target, ast.Attribute) else self.visit(target.slice)  # type: ignore[attr-defined]
            with self._at(target):
                return _in_memory(owner.part(index))
        if not isinstance(target, ast.Subscript):
            raise unsupported("this assignment", "Assign to a name or to an element of an array.")
        if not isinstance(owner, ArrayView):
            is_tile = isinstance(owner, Scalar) and owner.shape
            hint = (
                "Make a new one with kp.where(mask, value, t)."
                if is_tile
                else "Use np.zeros(n) or kp.local(shape, dtype)."
            )
            raise CompileError(f"cannot assign to an item of {describe(owner)}", hint)
        index = self.visit(target.slice)
        with self._at(target):
            if is_mask_of(owner, index):
                return Masked(owner, index)
            if any(map(is_array, index if isinstance(index, tuple) else [index])):
                raise CompileError("a kernel cannot assign through an array of indices", "Write a loop over them.")
            return owner.part(index)

    def _owner(self, node: ast.expr) -> tuple[Any, tuple[Any, ...]]:
        """The value of `node`; but for a row of a matrix, the matrix and that index, so that `m[r][c]` is `m[r, c]`."""
        if not isinstance(node, ast.Subscript):
            return self.visit(node), ()
        outer, index = self.visit(node.value), self.visit(node.slice)
        if isinstance(outer, Matrix) and not isinstance(index, tuple | slice):
            return outer, (index,)
        with self._at(node):
            return self._item(outer, index), ()

    def store(
        self, target: ast.expr, place: ArrayView | Masked | Records, value: Any, reads: Sequence[object] = ()
    ) -> None:
        """If `reads` has the load of an element, its store ends an augmented assignment."""
        with self._at(target):
            if isinstance(place, Masked):
                return assignment.assign(place, value)
            if isinstance(place, Records):
                for field, part in list(place.fields_with(value)):
                    self.store(target, _in_memory(field), part)
                return
            if isinstance(value, Compound) and value.ndim >= place.ndim:
                elements, numbers = place.elements(value.shape, describe(value)), value.flat
            elif isinstance(value, tuple | list) and place.ndim:
                return assignment.assign(place, creation.array(value))
            elif place.ndim or is_array(value):
                return assignment.assign(place, value)
            else:
                elements, numbers = [place.element(())], (value,)
        loads = {x.args: x for x in reads if isinstance(x, Instr) and x.op is ops.LOAD and x.target is place.buffer}
        for element, number in zip(elements, numbers, strict=True):
            if element in loads and place.buffer.space is not Space.LOCAL:
                place.write(ops.UPDATE, element, Scalar(loads[element]), number)
            else:
                place.store(element, number)

    @contextmanager
    def _at(self, node: ast.expr) -> Iterator[None]:
        outer, self.b.where = self.b.where, self.frame.locate(node)
        yield
        self.b.where = outer


def _in_memory(field: Any) -> ArrayView | Records:
    if not isinstance(field, ArrayView | Records):
        raise CompileError("this record is a copy, whose numbers cannot be changed", "Keep the field in a variable.")
    return field


def _unpacked(targets: Sequence[ast.expr], items: tuple[Any, ...]) -> tuple[Any, ...]:
    """What each target of an unpacking gets. A starred one gets a tuple of the items left over."""
    spare = len(items) - len(targets) + 1
    for position, target in enumerate(targets):
        if isinstance(target, ast.Starred) and spare >= 0:
            return *items[:position], items[position : position + spare], *items[position + spare :]
    if len(items) != len(targets):
        raise CompileError(f"cannot unpack {len(items)} values into {len(targets)}", "Give each a name.")
    return items


def _name_after_variable(value: Any, name: str) -> None:
    """Lets generated source and error messages use the first name that the user gives to a thing."""
    if isinstance(value, Scalar) and isinstance(value.value, Instr) and value.value.name in ("", RESULT):
        value.value.name = name
    elif isinstance(value, ArrayView):
        buffer = value.buffer
        if buffer.space is not Space.GLOBAL and buffer.name == buffer.space.value:
            buffer.name = name
