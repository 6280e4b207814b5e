"""Makes the plan for calls like one that the general path has launched.

A call that fails a guard takes the general path, which launches it or says what is wrong. So the guards may refuse any
unusual call, but must never pass one that the general path would refuse, or would compile differently.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from kernelpy.analysis import symbolic
from kernelpy.backends import hooks
from kernelpy.backends.device import Device
from kernelpy.ir.complex import as_written
from kernelpy.ir.types import ArrayType, DType, Layout, f32, fixed, i32, i64
from kernelpy.lang.components import Box, boxes_in
from kernelpy.lang.guards import constant_key
from kernelpy.runtime.arrays.array import Array, unwrapped
from kernelpy.runtime.arrays.descriptors import Access, overlap
from kernelpy.runtime.arrays.foreign import Producer, producer_of, with_stream_sync
from kernelpy.runtime.arrays.views import MAX_NEAR_OFFSET, strides_nest
from kernelpy.runtime.launch.layouts import ALIGNED, C_CONTIGUOUS, WRITEABLE
from kernelpy.runtime.launch.plan import (
    AnyOf,
    Arithmetic,
    Call,
    Compare,
    Field,
    FloatInRange,
    Guard,
    Input,
    Item,
    Known,
    LaunchPlan,
    NumPyField,
    Slot,
    Unchanged,
    Value,
)
from kernelpy.runtime.parameters import Parameters
from kernelpy.runtime.signature import USUAL_SIZE_LIMIT, Alias, Constant
from kernelpy.runtime.specialisation import Specialisation, storage_of
from kernelpy.runtime.structures import RecordType, Structure, field_names, leaves_of

_ROUNDS_TO_ZERO = 2.0**-150  # in f32
_EXACT_IN_A_DOUBLE = 2**53
_HELD = operator.attrgetter("held")
_PARTS = operator.attrgetter("real"), operator.attrgetter("imag")


class CompletedLaunch(NamedTuple):
    """A launch that the general path has made."""

    call: tuple[Any, ...]  # the grid, every argument, then `device=` and `workgroup=`
    parameters: Parameters
    structure: Structure  # of the arguments
    specialisation: Specialisation
    device: Device
    tape: Callable[..., None] | None = None  # see `taping.py`

    def key(self) -> Hashable:
        """Among calls with one dispatch key, it is equal for those that would get the same plan."""
        grid, *arguments, device, workgroup = self.call
        leaves = leaves_of(arguments, self.structure)
        kinds = [(type(leaf), isinstance(leaf, np.ndarray) and leaf.flags.c_contiguous) for leaf in leaves]
        lengths = tuple(map(type, grid)) if isinstance(grid, tuple) else ()
        return self.specialisation, self.device, type(grid), lengths, device is None, workgroup is None, *kinds


def plan_launch(example: CompletedLaunch) -> LaunchPlan | None:
    """None for a launch that needs the general path every time, such as one that copies an array to the device."""
    try:
        return _Planner(example.specialisation, example.device).plan(example.call, example.structure, example.tape)
    except _UnusualError:
        return None


class _UnusualError(Exception):
    pass


class _Argument(NamedTuple):
    source: Value  # where any call has it
    example: Any


class _Array(NamedTuple):
    source: Value
    example: Any
    type: ArrayType
    is_written: bool
    start: Value  # the lowest address of any element
    stop: Value  # the address after the highest
    storage: Value


class _Planner:
    def __init__(self, specialisation: Specialisation, device: Device) -> None:
        self._specialisation, self._device = specialisation, device
        self._guards: list[Guard] = []
        self._notifications: list[Call] = []
        self._slots: list[Slot] = []
        self._integers: dict[int, Value] = {}  # the lengths and the integer arguments, by slot
        self._arrays: list[_Array] = []
        self._records: dict[Value, Value] = {}  # the structured array that each field is a view of

    def plan(self, call: tuple[Any, ...], structure: Structure, tape: Callable[..., None] | None) -> LaunchPlan:
        specialisation = self._specialisation
        _give_up_unless(specialisation.signature.size_limit == USUAL_SIZE_LIMIT)
        grid, *arguments, option, workgroup = (_Argument(Input(at), value) for at, value in enumerate(call))
        # A capture or a profile sees its thread's launches on the general path.
        has_no_hooks = Compare("==", Call(len, (Known(hooks.active),)), 0)
        self._guards.append(AnyOf((has_no_hooks, _is(Call(hooks.current_hook), None))))
        self._same_or(option, _is(Call(operator.eq, (option.source, Known(option.example))), True))
        self._constant(workgroup)
        lengths = self._grid(grid)
        self._arguments(leaves := list(self._leaves(arguments, structure)))
        self._overlaps()
        for sign, expression, limit in specialisation.assumptions:
            value = self._term(expression)
            self._guards.append(Compare("<=", value, limit) if sign > 0 else Compare("<=", -limit, value))
        self._guards += map(Unchanged, specialisation.guards)
        if tape:
            self._notifications.append(Call(tape, (grid.source, *(leaf.source for leaf in leaves))))

        device, is_foreign = self._device, any(producer_of(type(leaf.example)) for leaf in leaves)
        guards, notifications, slots = self._guards, self._notifications, self._slots
        if delegate := specialisation.delegate(device):
            arrays = [array.source for array in self._arrays]
            return LaunchPlan(
                len(call),
                guards,
                notifications,
                slots,
                lengths,
                arrays,
                device,
                delegate,
                is_foreign,
                is_delegated=True,
            )
        resident = [array for array in self._arrays if isinstance(array.example, Array)]
        storages = [array.storage for array in (self._arrays if specialisation.has_atomics else resident)]
        producers = [array.example._descriptor.producer for array in resident]
        run = with_stream_sync(specialisation.executable(device), device, producers)
        return LaunchPlan(len(call), guards, notifications, slots, lengths, storages, device, run, is_foreign)

    def _same_type(self, source: Value, example: object) -> None:
        self._guards.append(_is(Call(type, (source,)), type(example)))

    def _same_or(self, argument: _Argument, is_equal: Compare) -> None:
        is_same = _is(*argument)
        self._guards.append(is_same if argument.example is None else AnyOf((is_same, is_equal)))

    def _between(self, least: int, value: Value, most: int) -> None:
        self._guards += [Compare("<=", least, value), Compare("<=", value, most)]

    def _constant(self, argument: _Argument) -> None:
        keys = Call(constant_key, (argument.source,)), Known(constant_key(argument.example))
        is_equal = _is(Call(operator.eq, keys), True)
        if any(boxes_in(argument.example)):  # the same vector may hold other numbers by now
            self._guards.append(is_equal)
        else:
            self._same_or(argument, is_equal)

    def _items(self, argument: _Argument) -> list[_Argument]:
        source, example = argument
        self._same_type(source, example)
        self._guards.append(Compare("==", Call(len, (source,)), len(example)))
        if type(example).__getitem__ is tuple.__getitem__:
            return [_Argument(Item(source, at), item) for at, item in enumerate(example)]
        items = []
        for at, item in enumerate(tuple.__iter__(example)):  # a vector's own indexing would run Python
            own: Value = Call(tuple.__getitem__, (source, Known(at)))
            if type(item) is Box:
                self._same_type(own, item)
                own, item = Call(_HELD, (own,)), item.held
            items.append(_Argument(own, item))
        return items

    def _leaves(self, arguments: Sequence[_Argument], structure: Structure) -> Iterator[_Argument]:
        for argument, branch in zip(arguments, structure, strict=True):
            yield from self._leaves(self._parts(argument, branch.kind), branch.parts) if branch else [argument]

    def _parts(self, argument: _Argument, kind: Any) -> list[_Argument]:
        if (names := field_names(kind)) is None:
            return self._items(argument)
        source, example = argument
        self._same_type(source, example)
        read: Any = operator.getitem if isinstance(kind, RecordType) else getattr
        parts = [_Argument(Call(read, (source, Known(name))), read(example, name)) for name in names]
        if isinstance(kind, RecordType):
            self._guards.append(_is(Call(_are_records_of, (source, Known(kind))), True))
            self._records |= {part.source: self._records.get(source, source) for part in parts}
        return parts

    def _grid(self, grid: _Argument) -> list[Value]:
        given = self._items(grid) if isinstance(grid.example, tuple) else [grid]
        workgroup, lengths = self._specialisation.signature.workgroup, list[Value]()
        for axis, (source, example) in enumerate(given):
            _give_up_unless(isinstance(example, int | np.integer))
            self._same_type(source, example)
            length = _as_int(source, example)
            self._guards.append(Compare("<=", 1, length))
            if workgroup and (size := workgroup[axis]) > 1:
                length = _product([Arithmetic("//", _sum([length, size - 1]), size), size])
            lengths.append(length)
        _give_up_unless(bool(lengths))
        self._guards.append(Compare("<=", _product(lengths), USUAL_SIZE_LIMIT))
        # The general path decides whether a larger grid is refused.
        limits = {(update.axis, update.distance) for update in self._specialisation.lost_updates}
        self._guards += [Compare("<=", lengths[axis], distance) for axis, distance in sorted(limits)]
        self._slots += [Slot("q", length) for length in lengths]
        self._integers |= enumerate(lengths)
        return lengths

    def _arguments(self, given: Sequence[_Argument]) -> None:
        specialisation, arguments = self._specialisation, list[_Argument]()
        written = iter(specialisation.written)
        for position, type in enumerate(specialisation.signature.arguments):
            declared = specialisation.declared[position]
            arguments.append(argument := self._unwrap(given[position], specialisation.written_parameters[position]))
            if isinstance(type, Constant):
                self._constant(argument)
            elif isinstance(type, Alias):
                self._alias(argument, arguments[type.position])
            elif isinstance(type, DType) and type.is_complex:
                self._same_type(*argument)
                for get, part in zip(_PARTS, declared.parts, strict=True):
                    source = Call(get, (argument.source,))
                    self._slots.append(self._scalar(source, get(argument.example), fixed(type.real), part.dtype))
            elif isinstance(type, DType):
                self._slots.append(slot := self._scalar(*argument, fixed(type), declared.dtype))
                self._integers[declared.slot] = slot.value
            else:
                describe = self._device_array if isinstance(argument.example, Array) else self._numpy_array
                shape = describe(*argument, type, next(written))
                self._integers |= {length.slot: value for length, value in zip(declared.shape, shape, strict=False)}
        for pair in specialisation.same_shapes:
            for a, b in zip(*(as_written(specialisation.declared[position]).shape for position in pair), strict=True):
                self._guards.append(Compare("==", self._integers[a.slot], self._integers[b.slot]))

    def _unwrap(self, argument: _Argument, is_written: bool) -> _Argument:
        """The `kp.Array` behind a tensor or a foreign array. Anything else stands for itself."""
        source, example = argument
        if producer := producer_of(type(example)):
            array = _Argument(Call(view_or_none, (Known(producer), source)), view_or_none(producer, example))
            notification = Call(producer.mark_written, (source,))
        elif (inner := unwrapped(example)) is not example:
            array = _Argument(Call("__kernelpy_array__", (source, Known(False))), inner)
            notification = Call("__kernelpy_array__", (source, Known(True)))
        else:
            return argument
        self._same_type(source, example)
        if method := getattr(type(example), "__kernelpy_defer__", None):
            self._guards.append(_is(Call(method), None))
        if is_written:
            self._notifications.append(notification)
        return array

    def _alias(self, argument: _Argument, earlier: _Argument) -> None:
        is_same = Compare("is", argument.source, earlier.source)
        if not (isinstance(argument.example, Array) and isinstance(earlier.example, Array)):
            _give_up_unless(argument.example is earlier.example)
            return self._guards.append(is_same)
        _give_up_unless(_is_same_view(argument.example, earlier.example))
        self._guards.append(AnyOf((is_same, _is(Call(_is_same_view, (argument.source, earlier.source)), True))))

    def _scalar(self, source: Value, example: Any, dtype: DType, passed: DType) -> Slot:
        """`dtype` is what the value must fit. A Python float is `passed` as an f64 even where that is f32."""
        self._same_type(source, example)
        if isinstance(example, np.generic | bool):
            pass  # every value of its type fits
        elif isinstance(example, float):
            self._guards.append(FloatInRange(source, _ROUNDS_TO_ZERO if dtype is f32 else 0.0, float(dtype.max)))
        elif dtype.is_float:
            most = min(int(dtype.max), _EXACT_IN_A_DOUBLE)
            self._between(-most, source, most)
        else:
            self._between(int(dtype.min), source, int(dtype.max))
            if dtype is i64 and not i32.min <= example <= i32.max:  # a smaller one may be passed as an i32
                self._guards.append(AnyOf((Compare("<=", source, i32.min - 1), Compare("<=", i32.max + 1, source))))
        if dtype.is_narrow_float:
            return Slot("q", Call(_bits, (Known(dtype), source)))
        if passed.is_float:
            return Slot("f4x" if passed is f32 else "d", source)
        return Slot("Q" if passed.kind == "u" else "q", _as_int(source, example))

    def _device_array(self, source: Value, example: Array, type: ArrayType, is_written: bool) -> list[Value]:
        """Guards the array and fills its slots. Returns its shape."""
        known, descriptor, address = example._descriptor, Field(source, "_descriptor"), Field(source, "_address")
        _give_up_unless(known.is_safe_to_write or not is_written)
        _give_up_unless(self._device._in_host_memory or not known.device._in_host_memory)
        self._same_type(source, example)
        self._same_type(descriptor, known)
        self._guards.append(_is(Field(descriptor, "dispatch_key"), known.dispatch_key))
        self._slots += [Slot("q", address), Slot(f"{len(known.slots)}s", Field(descriptor, "slots"))]
        start, stop = (_sum([address, Field(descriptor, end)]) for end in ("start", "stop"))
        self._arrays.append(_Array(source, example, type, is_written, start, stop, Field(source, "_storage")))
        return [Item(Field(descriptor, "shape"), axis) for axis in range(type.ndim)]

    def _numpy_array(self, source: Value, example: Any, type: ArrayType, is_written: bool) -> list[Value]:
        """As `_device_array`. Here nothing has been worked out in advance, so the guards test the geometry itself."""
        dtype, itemsize, unit = type.dtype.dtype, type.dtype.itemsize, type.dtype.real.itemsize
        pair: list[Value] = [2] if type.dtype.is_complex else []  # the block describes the floats
        _give_up_unless(self._device._in_host_memory and not type.far)
        _give_up_unless(example.__class__ is np.ndarray and example.dtype is dtype and example.flags.aligned)
        flags = ALIGNED | WRITEABLE * is_written | C_CONTIGUOUS * example.flags.c_contiguous
        self._same_type(source, example)
        self._guards += [
            _is(NumPyField(source, "dtype"), dtype),
            Compare("==", NumPyField(source, "ndim"), type.ndim),
            Compare("==", Arithmetic("&", NumPyField(source, "flags"), flags), flags),
        ]
        address, axes = NumPyField(source, "data"), range(type.ndim)
        start: Value
        shape: list[Value] = [Item(NumPyField(source, "shape"), axis) for axis in axes]
        self._between(1, _product(shape), USUAL_SIZE_LIMIT)
        if flags & C_CONTIGUOUS:
            strides = [_product(shape[axis + 1 :] + pair) for axis in axes]
            start, stop = address, _sum([address, _product([*shape, itemsize])])
        else:
            steps = [Item(NumPyField(source, "strides"), axis) for axis in axes]  # in bytes
            strides = [Arithmetic("//", step, unit) for step in steps]
            extents = [_product([_sum([length, -1]), step]) for length, step in zip(shape, steps, strict=True)]
            start = _sum([address, *(Arithmetic("min", extent, 0) for extent in extents)])
            stop = _sum([address, itemsize, *(Arithmetic("max", extent, 0) for extent in extents)])
            self._guards.append(Compare("<=", stop, _sum([start, MAX_NEAR_OFFSET * unit])))
            if type.layout >= Layout.ROWS:
                self._guards.append(AnyOf((Compare("==", steps[-1], itemsize), Compare("==", shape[-1], 1))))
            else:
                self._guards += [Compare("!=", steps[-1], itemsize), Compare("!=", shape[-1], 1)]
            if is_written:
                self._guards.append(_is(Call(_has_distinct_elements, (source,)), True))
        self._slots += [Slot("q", value) for value in (address, *shape, *pair, *strides, *[1] * len(pair))]
        self._arrays.append(_Array(source, example, type, is_written, start, stop, Call(storage_of, (source,))))
        return shape

    def _overlaps(self) -> None:
        """No written array overlaps another. On a device that binds storages, the same arrays share theirs."""
        for a, b in itertools.combinations(self._arrays, 2):
            if not self._device._has_pointers and not (a.type.shares_storage and b.type.shares_storage):
                self._guards.append(Compare("is not", a.storage, b.storage))
            elif (a.is_written or b.is_written) and self._records.get(a.source, 0) != self._records.get(b.source, 1):
                self._guards.append(_disjoint(a, b))
        for a in self._arrays:
            if a.type.shares_storage:
                others = (b for b in self._arrays if b is not a)
                self._guards.append(AnyOf(tuple(Compare("is", a.storage, b.storage) for b in others)))

    def _term(self, term: symbolic.Term) -> Value:
        if isinstance(term, int):
            return term
        if term.op == "argument":
            return self._integers[symbolic.low(term.operands[0])]
        return Arithmetic(term.op, *map(self._term, term.operands))


def _give_up_unless(is_usual: bool) -> None:
    if not is_usual:
        raise _UnusualError


def _is(value: Value, expected: object) -> Compare:
    return Compare("is", value, Known(expected))


def _as_int(source: Value, example: object) -> Value:
    """NumPy's integers would wrap in the guards' arithmetic."""
    return source if isinstance(example, int) else Call(int, (source,))


def _sum(terms: Iterable[Value]) -> Value:
    return reduce(partial(Arithmetic, "+"), terms)


def _product(factors: Sequence[Value]) -> Value:
    return reduce(partial(Arithmetic, "*"), factors or [1])


def _disjoint(a: _Array, b: _Array) -> Guard:
    """The quickest proofs come first."""
    proofs = [Compare("<=", a.stop, b.start), Compare("<=", b.stop, a.start)]
    if isinstance(a.example, Array) and isinstance(b.example, Array):
        if a.example._descriptor.access is b.example._descriptor.access is Access.OWN:
            proofs.insert(0, Compare("is not", a.storage, b.storage))
        proofs.append(_is(Call(_share_elements, (a.source, b.source)), False))
    return AnyOf(tuple(proofs))


# The functions that plans call.


def view_or_none(producer: Producer, value: object) -> Array | None:
    """A foreign array as a `kp.Array`, even on the host. If it cannot be one, the general path says why."""
    try:
        return Array(*producer.view(value))
    except BufferError:
        return None


def _is_same_view(a: object, b: Array) -> bool:
    if (
        type(a) is not Array
        or a._descriptor.dispatch_key is not b._descriptor.dispatch_key
        or a._descriptor.slots != b._descriptor.slots
    ):
        return False
    return a._address == b._address and (a._storage is b._storage or a._descriptor.device._has_pointers)


def _share_elements(a: Array, b: Array) -> bool:
    return overlap(a._descriptor, b._descriptor, b._address - a._address)


def _has_distinct_elements(array: np.ndarray[Any, Any]) -> bool:
    return strides_nest(array.shape, array.strides, array.itemsize)


def _are_records_of(records: Any, kind: RecordType) -> bool:
    """Then the fields overlap only if they did in the launch that the general path took."""
    is_alike = records.ndim == kind.ndim and (records.dtype is kind.dtype or records.dtype == kind.dtype)
    return is_alike and (records.flags.c_contiguous or _has_distinct_elements(records))


def _bits(dtype: DType, number: Any) -> int:
    return int.from_bytes(dtype(number).tobytes(), "little")
