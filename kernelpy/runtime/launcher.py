"""Generates the Python code that makes a repeated launch cheap.

A *shortcut* is a function for one specialisation on one device. It tests that a call is like the one
that it was made from, packs the argument block and runs it. It passes any other call on, in the end
to the general path, so it only has to be right about the plain cases. Once it is hot, the same text
is compiled to machine code.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import itertools
import operator
import struct
import sys
from collections.abc import Callable, Sequence
from keyword import iskeyword
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from kernelpy.analysis.symbolic import slots_in
from kernelpy.backends import watching
from kernelpy.backends.device import Device, HotCall, HotShortcut
from kernelpy.ir.types import ArrayType, DType, Layout, f32, fixed, i32, i64
from kernelpy.lang.guards import Guard, constant_key
from kernelpy.runtime import dynamo
from kernelpy.runtime.arrays.array import Array, unwrapped
from kernelpy.runtime.arrays.forms import Access, overlap
from kernelpy.runtime.arrays.lenders import Lender, in_order, lender_of
from kernelpy.runtime.arrays.views import MAX_NEAR_OFFSET, strides_nest
from kernelpy.runtime.parameters import OPTIONS, split
from kernelpy.runtime.signature import USUAL_SIZE_LIMIT, Alias, Constant
from kernelpy.runtime.specialisation import Specialisation
from kernelpy.runtime.tiers import Tier

Launch = Callable[..., None]  # takes the grid, every argument, then the device and workgroup options, by position
Shortcut = Callable[[Launch], Launch]  # given where to pass other calls
OnHot = Callable[[HotShortcut], None]

# NumPy's C ABI puts an array's address right after the object header. Reading it there takes a
# twentieth of the time of `array.ctypes.data`.
_ADDRESSES = memoryview((ctypes.c_char * (sys.maxsize - 15)).from_address(object.__basicsize__)).cast("B").cast("Q")
_FORMATS = {"bool": "?7x", "f32": "f4x", "f64": "d", "u64": "Q"}
_ROUNDS_TO_ZERO = 2.0**-150  # in f32
_REMEMBERED_LAUNCHES = 256


def forwarder(signature: inspect.Signature, owner: Any) -> Launch:
    """For `with_signature`. It passes a call on to whatever `owner._launch` is at the time."""
    named, rest_at = split(signature)
    taken, passed = _parameters(len(named)), _parameters(len(named))
    if rest_at is not None:
        taken.append("*rest")
        passed.insert(1 + rest_at, "*rest")
    namespace = {"owner": owner}
    exec(f"def launch({', '.join(taken)}): owner._launch({', '.join(passed)})", namespace)
    return namespace["launch"]  # type: ignore[no-any-return]


def with_signature(launch: Any, name: str, signature: inspect.Signature) -> Callable[..., None]:
    """A generated launch that takes the grid, then the kernel's parameters as it declares them, then the options.

    Python does the binding, and a call has no second function to go through.
    """
    code, own = launch.__code__, split(signature)[0]
    positional = [parameter for parameter in own if parameter.kind is not parameter.KEYWORD_ONLY]
    # A space keeps a name from any keyword. Only a call reads these names; the code has numbers for them.
    names = ("the grid", *(f"the {p.name}" if p.name in OPTIONS else p.name for p in own))
    code = code.replace(
        co_varnames=names + code.co_varnames[len(names) :],
        co_argcount=1 + len(positional),
        co_kwonlyargcount=code.co_argcount - 1 - len(positional),
    )
    defaults = tuple(parameter.default for parameter in positional if parameter.default is not parameter.empty)
    function = FunctionType(code, launch.__globals__, name, defaults, launch.__closure__)
    function.__qualname__ = name
    function.__kwdefaults__ = {p.name: p.default for p in own[len(positional) :] if p.default is not p.empty}
    function.__kwdefaults__ |= {"device": None, "workgroup": None}
    return function


def _parameters(count: int) -> list[str]:
    return ["grid", *(f"a{position}" for position in range(count)), "device", "workgroup"]


def shortcut(
    specialisation: Specialisation, device: Device, options: tuple[Any, Any], given: Sequence[Any], on_hot: OnHot
) -> Shortcut | None:
    """A shortcut for calls like this one, unless it is of a kind that needs the general path."""
    writer = _Writer(specialisation, device)
    return writer.finish(options, len(given), on_hot) if writer.describe(given) else None


def lent(lender: Lender, value: object) -> Array | None:
    """A shortcut sees another library's array as one of ours, even on the host. The general path explains a None."""
    try:
        return Array(*lender.lend(value))
    except BufferError:
        return None


def _can_be_written(attribute: str) -> bool:
    """Python would normalise a name outside ASCII, perhaps into that of another attribute."""
    return type(attribute) is str and attribute.isascii() and attribute.isidentifier() and not iskeyword(attribute)


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


class _Operand(NamedTuple):
    name: str
    type: ArrayType
    value: Any
    is_written: bool


class _Writer:
    def __init__(self, specialisation: Specialisation, device: Device) -> None:
        self.specialisation = specialisation
        self.device = device
        self.namespace: dict[str, Any] = {"ndarray": np.ndarray, "Array": Array, **dynamo.NAMES}
        self.namespace |= {"addresses": _ADDRESSES, "key": constant_key}
        self.tests: list[str] = []
        self.reads: list[str] = []  # safe once the tests pass
        self.late_tests: list[str] = []  # of what was read
        self.slots: list[tuple[str, str]] = []  # a `struct` format and an expression
        self.storages: list[str] = []
        self.integers: dict[int, str] = {}  # the expression for each slot that holds one
        self.spans: dict[str, tuple[str, str]] = {}  # where each array starts and stops
        self.arrays: list[_Operand] = []
        self.announcements: list[str] = []  # of writes, to the wrappers of arrays
        self.has_wrappers = False

    def bind(self, thing: object) -> str:
        name = f"k{len(self.namespace)}"
        self.namespace[name] = thing
        return name

    def is_alike(self, name: str, value: object) -> str:
        return f"({name} is {self.bind(value)} or key({name}) == {self.bind(constant_key(value))})"

    def describe(self, given: Sequence[Any]) -> bool:
        signature = self.specialisation.signature
        self.grid(signature.grid_rank, signature.workgroup)
        arguments = [self.unwrap(f"a{position}", value) for position, value in enumerate(given)]
        written = iter(self.specialisation.written)
        declared = self.specialisation.declared
        for type, seen, (name, value) in zip(signature.arguments, declared, arguments, strict=True):
            if isinstance(type, Constant):
                self.tests.append(self.is_alike(name, value))
            elif isinstance(type, Alias):
                if not self.alias(name, value, *arguments[type.position]):
                    return False
            elif isinstance(type, DType):
                self.scalar(name, fixed(type), seen.dtype, value)
                self.integers[seen.slot] = name if isinstance(value, int) else f"int({name})"
            else:
                self.arrays.append(array := _Operand(name, type, value, is_written=next(written)))
                if not (self.device_array if isinstance(value, Array) else self.numpy_array)(*array):
                    return False
                for axis, length in enumerate(seen.shape):
                    is_ours = isinstance(value, Array)
                    self.integers[length.slot] = f"{name}._form.shape[{axis}]" if is_ours else f"{name}_{axis}"
        self.test_pairs()
        for pair in self.specialisation.same_shapes:
            self.tests.append(" == ".join(f"{arguments[position][0]}.shape" for position in pair))
        for position, is_written in enumerate(self.specialisation.written_parameters):
            if is_written and arguments[position][1] is not given[position]:
                self.announce(f"a{position}", given[position])
        return signature.size_limit == USUAL_SIZE_LIMIT

    def unwrap(self, name: str, value: Any) -> tuple[str, Any]:
        if lender := lender_of(type(value)):
            array, read = lent(lender, value), f"{self.bind(functools.partial(lent, lender))}({name})"
        elif (array := unwrapped(value)) is value:
            return name, value
        else:
            read = f"{name}.__kernelpy_array__(False)"
        self.has_wrappers = True
        self.tests += [f"type({name}) is {self.bind(type(value))}", f"({name}_array := {read}) is not None"]
        return f"{name}_array", array

    def announce(self, name: str, value: Any) -> None:
        lender = lender_of(type(value))
        self.announcements.append(
            f"{self.bind(lender.announce_write)}({name})" if lender else f"{name}.__kernelpy_array__(True)"
        )

    def alias(self, name: str, value: Any, earlier_name: str, earlier: Any) -> bool:
        if not (isinstance(value, Array) and isinstance(earlier, Array)):
            self.tests.append(f"{name} is {earlier_name}")
            return value is earlier
        parts = ["_form.kind", "_form.words", "_address", *["_storage"] * (not self.device._has_pointers)]
        is_same = " and ".join(f"{name}.{part} == {earlier_name}.{part}" for part in parts)
        self.tests.append(f"({name} is {earlier_name} or type({name}) is Array and {is_same})")
        return value._form.kind is earlier._form.kind

    def test_pairs(self) -> None:
        """No written array overlaps another; and where storages are bound, the same arrays share theirs."""
        for a, b in itertools.combinations(self.arrays, 2):
            if not self.device._has_pointers and not (a.type.shares_storage and b.type.shares_storage):
                self.tests.append(f"{a.name}._storage is not {b.name}._storage")
            elif a.is_written or b.is_written:
                self.late_tests.append(f"({self.are_apart(a, b)})")
        for a in self.arrays:
            if a.type.shares_storage:
                others = [f"{b.name}._storage" for b in self.arrays if b is not a]
                self.tests.append(f"{a.name}._storage in {_tuple(others)}")

    def are_apart(self, a: _Operand, b: _Operand) -> str:
        (a_start, a_stop), (b_start, b_stop) = self.spans[a.name], self.spans[b.name]
        ways = [f"({a_stop} <= {b_start}) | ({b_stop} <= {a_start})"]  # no branch, so one trace serves either order
        if isinstance(a.value, Array) and isinstance(b.value, Array):
            if a.value._form.access is b.value._form.access is Access.OWN:
                ways.insert(0, f"{a.name}._storage is not {b.name}._storage")
            distance = f"{b.name}._address - {a.name}._address"
            ways.append(f"not {self.bind(overlap)}({a.name}._form, {b.name}._form, {distance})")
        return " or ".join(ways)

    def grid(self, rank: int, workgroup: tuple[int, ...] | None) -> None:
        lengths = [f"g{axis}" for axis in range(rank)]
        is_tuple = f"isinstance(grid, tuple) and len(grid) == {rank}"  # torch.Size is a subclass
        if rank == 1:
            self.tests.append(f"(type(g0 := grid) is int or {is_tuple} and type(g0 := grid[0]) is int)")
        else:
            self.tests.append(is_tuple)
            self.reads.append(f"{', '.join(lengths)} = grid")
            self.late_tests += [f"type({length}) is int" for length in lengths]
        self.integers |= enumerate(lengths)
        for length, size in zip(lengths, workgroup or (1,) * rank, strict=True):
            self.late_tests.append(f"{length} > 0")
            if size > 1:
                self.late_tests.append(f"({length} := -(-{length} // {size}) * {size})")
            self.slots.append(("q", length))
        self.late_tests.append(f"{' * '.join(lengths)} <= {USUAL_SIZE_LIMIT}")
        # The general path decides whether a larger grid is refused.
        self.late_tests += sorted({f"g{lost.axis} <= {lost.distance}" for lost in self.specialisation.lost_updates})

    def scalar(self, name: str, dtype: DType, passed: DType, value: Any) -> None:
        self.tests.append(f"type({name}) is {self.bind(type(value))}")
        if not isinstance(value, np.generic | bool):
            self.tests.append(f"{dtype.min!r} <= {name} <= {dtype.max!r}")
            if dtype is f32 and isinstance(value, float):
                self.tests.append(f"({name} > {_ROUNDS_TO_ZERO} or {name} < -{_ROUNDS_TO_ZERO} or 0 <= {name} <= 0)")
            if dtype is i64 and not i32.min <= value <= i32.max:
                self.tests.append(f"not {i32.min} <= {name} <= {i32.max}")
        if dtype.is_half:
            self.slots.append(("8s", f"{self.bind(dtype)}({name}).tobytes()"))
        else:
            self.slots.append((_FORMATS.get(passed.name, "q"), name))

    def device_array(self, name: str, type: ArrayType, value: Any, is_written: bool) -> bool:
        form = value._form
        self.tests += [f"type({name}) is {self.bind(value.__class__)}", f"{name}._form.kind is {self.bind(form.kind)}"]
        self.slots += [("q", f"{name}._address"), (f"{len(form.words)}s", f"{name}._form.words")]
        self.storages.append(f"{name}._storage")
        self.spans[name] = f"{name}._address + {name}._form.start", f"{name}._address + {name}._form.stop"
        needs_upload = form.device._in_host_memory and not self.device._in_host_memory
        return (form.is_plain_to_write or not is_written) and not needs_upload

    def numpy_array(self, name: str, type: ArrayType, value: Any, is_written: bool) -> bool:
        self.tests += [f"type({name}) is ndarray", f"{name}.dtype is {self.bind(type.dtype.dtype)}"]
        self.tests.append(f"{name}.ndim == {type.ndim}")
        shape = [f"{name}_{axis}" for axis in range(type.ndim)]
        self.reads += [f"[{', '.join(shape)}] = {name}.shape", f"{name}_at = addresses[id({name}) >> 3]"]
        describe = self.contiguous if value.flags.c_contiguous else self.strided
        self.slots += [("q", slot) for slot in (f"{name}_at", *shape, *describe(name, type, shape, is_written))]
        is_plain = value.__class__ is np.ndarray and value.dtype is type.dtype.dtype and value.flags.aligned
        is_plain &= not type.far and _ADDRESSES[id(value) >> 3] == value.ctypes.data
        return self.device._in_host_memory and is_plain

    def contiguous(self, name: str, type: ArrayType, shape: list[str], is_written: bool) -> list[str]:
        """Tests a NumPy array's layout, notes its span, and returns its strides in elements."""
        # `carray` means C-contiguous, aligned and writeable.
        flags = f"{name}.flags.carray" + f" or {name}.flags.c_contiguous and {name}.flags.aligned" * (not is_written)
        self.tests.append(f"({flags})")
        self.reads.append(f"{name}_bytes = {name}.nbytes")
        self.late_tests.append(f"0 < {name}_bytes <= {USUAL_SIZE_LIMIT * type.dtype.itemsize}")
        self.spans[name] = f"{name}_at", f"{name}_at + {name}_bytes"
        return [" * ".join(shape[axis + 1 :]) or "1" for axis in range(type.ndim)]

    def strided(self, name: str, type: ArrayType, shape: list[str], is_written: bool) -> list[str]:
        """As `contiguous`, for any other view."""
        itemsize, strides = type.dtype.itemsize, [f"{length}_stride" for length in shape]
        self.tests += [
            f"{name}.flags.{'behaved' if is_written else 'aligned'}",
            f"0 < {name}.size <= {USUAL_SIZE_LIMIT}",
        ]
        self.reads.append(f"[{', '.join(strides)}] = {name}.strides")
        reaches = [(f"({length} - 1) * {stride}", stride) for length, stride in zip(shape, strides, strict=True)]
        below, above = (" + ".join(f"({n} if {stride} {side} 0 else 0)" for n, stride in reaches) for side in "<>")
        self.reads += [f"{name}_start = {name}_at + {below}", f"{name}_stop = {name}_at + {above} + {itemsize}"]
        has_rows = f"({strides[-1]} == {itemsize} or {shape[-1]} == 1)"
        self.late_tests.append(has_rows if type.layout >= Layout.ROWS else f"not {has_rows}")
        self.late_tests.append(f"{name}_stop - {name}_start <= {MAX_NEAR_OFFSET * itemsize}")
        if is_written:
            self.late_tests.append(f"{self.bind(strides_nest)}({name}.shape, {name}.strides, {itemsize})")
        self.spans[name] = f"{name}_start", f"{name}_stop"
        return [f"{stride} // {itemsize}" for stride in strides]

    def guard(self, guard: Guard) -> str:
        args = [self.bind(arg) for arg in guard.args]
        if guard.read is operator.getitem:
            read = f"{args[0]}[{args[1]}]"
        elif guard.read is operator.contains:
            read = f"({args[1]} in {args[0]})"
        elif guard.read is getattr and len(args) == 2 and _can_be_written(guard.args[1]):
            read = f"{args[0]}.{guard.args[1]}"
        else:
            return f"{self.bind(guard)}.holds()"
        return f"({read} is {self.bind(guard.expected)} or {self.bind(guard)}.holds())"

    def remembered_assumptions(self) -> str | None:
        """In Python, looking up the answer for the same integers is quicker than any but the shortest test."""
        assumptions = self.specialisation.assumptions
        if all(each.expression.size == 1 for each in assumptions):
            return None
        slots = sorted({slot for each in assumptions for slot in slots_in(each.expression)})

        @functools.lru_cache(_REMEMBERED_LAUNCHES)
        def hold(*integers: int) -> bool:
            return all(each.holds(dict(zip(slots, integers, strict=True))) for each in assumptions)

        return f"{self.bind(hold)}({', '.join(self.integers[slot] for slot in slots)})"

    def finish(self, options: tuple[Any, Any], count: int, on_hot: OnHot) -> Shortcut:
        device, workgroup = options
        self.tests.insert(0, "device is None" if device is None else f"device == {self.bind(device)}")
        self.tests.insert(0, "workgroup is None" if workgroup is None else self.is_alike("workgroup", workgroup))
        # A capture or a profile sees its thread's launches on the general path.
        self.tests.append(f"not ({self.bind(watching.anywhere)} and {self.bind(watching.watcher)}())")
        guards = " and ".join(map(self.guard, self.specialisation.guards)) or "True"
        formats, slots = zip(*self.slots, strict=True)
        self.namespace |= {"pack": struct.Struct("<" + "".join(formats)).pack, "where": self.device}
        lenders = [a.value._form.lender if isinstance(a.value, Array) else None for a in self.arrays]
        self.namespace["run"] = in_order(self.specialisation.executable(self.device), self.device, lenders)
        parameters = ", ".join(_parameters(count))
        lengths = [f"g{axis}" for axis in range(self.specialisation.signature.grid_rank)]
        tests, reads, late_tests = " and ".join(self.tests), "; ".join(self.reads), " and ".join(self.late_tests)
        assumed = " and ".join(each.in_python(self.integers) for each in self.specialisation.assumptions) or "True"
        steps = f"assert {tests}\n{reads}\nassert {guards} and {late_tests} and {assumed}"
        call = HotCall(
            self.device, self.namespace["run"], steps, self.slots, lengths, self.storages, self.namespace, {}
        )
        self.namespace["tier"] = Tier(call, _parameters(count), on_hot, needs_python=self.has_wrappers)
        source = f"""
def chain(otherwise):
    def launch({parameters}):
        if tier.compiled and tier.compiled({parameters}):
            return
        if {dynamo.IS_TRACING}:
            return untraced_call()(otherwise, {parameters})
        if {tests}:
            {reads}
            try:
                is_current = {guards}
            except Exception:
                is_current = False
            if is_current and {late_tests} and {self.remembered_assumptions() or assumed}:
                {"; ".join(self.announcements)}
                run(pack({", ".join(slots)}), {_tuple(lengths)}, {_tuple(self.storages)})
                where.launches += 1
                tier.countdown -= 1
                if tier.countdown < 0:
                    tier.compile({parameters})
                return
        otherwise({parameters})
    return launch
"""
        exec(compile(source, "<kernelpy launcher>", "exec"), self.namespace)
        return self.namespace["chain"]  # type: ignore[no-any-return]
