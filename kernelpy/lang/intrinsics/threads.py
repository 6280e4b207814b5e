"""What a kernel calls to find its position, to get memory, and to cooperate with other threads."""

from __future__ import annotations

import math
from typing import Any

from kernelpy import limits
from kernelpy.errors import CompileError
from kernelpy.ir import ops
from kernelpy.ir.nodes import Id, Space, const, position
from kernelpy.ir.ops import Op
from kernelpy.ir.types import as_dtype, bool_, f32, i32
from kernelpy.lang.arrays import ArrayView
from kernelpy.lang.scalars import Scalar, as_python, constant_int, describe, value_of
from kernelpy.lang.tracer import current, intrinsic
from kernelpy.lang.vectors import Compound, each
from kernelpy.lang.views.allocation import new_buffer


def _axis(axis: int) -> int:
    rank, axis = len(current().program.grid), constant_int(axis, "the axis")
    if not -rank <= axis < rank:
        raise CompileError(
            f"axis {axis} is out of range for a {rank}-D grid", "Launch with one length for each axis, as in k[h, w]."
        )
    return axis % rank


def required_workgroup(user: str) -> tuple[int, ...]:
    workgroup = current().program.workgroup
    if workgroup is None:
        raise CompileError(
            f"kp.{user}() needs a workgroup", "Give its size, as in @kernel(workgroup=256), or at the launch."
        )
    return workgroup


def _position(id: Id, axis: int) -> Scalar:
    tracer = current()
    workgroup = tracer.program.workgroup if id is Id.GLOBAL else required_workgroup(id.value)
    return as_python(position(id, _axis(axis), tracer.default_int, workgroup))


@intrinsic
def global_id(axis: int = 0) -> Any:
    """This thread's position in the grid."""
    return _position(Id.GLOBAL, axis)


@intrinsic
def local_id(axis: int = 0) -> Any:
    """This thread's position in its workgroup."""
    return _position(Id.LOCAL, axis)


@intrinsic
def group_id(axis: int = 0) -> Any:
    """This workgroup's position among the workgroups."""
    return _position(Id.GROUP, axis)


@intrinsic
def group_size(axis: int = 0) -> Any:
    """The number of threads in a workgroup, as a compile-time constant."""
    return as_python(const(current().default_int, required_workgroup("group_size")[_axis(axis)]))


@intrinsic
def grid_size(axis: int = 0) -> Any:
    """The number of threads that run, after any rounding up to whole workgroups."""
    return as_python(current().program.grid[_axis(axis)])


@intrinsic
def num_groups(axis: int = 0) -> Any:
    """The number of workgroups."""
    return grid_size(axis) // required_workgroup("num_groups")[_axis(axis)]


def _allocate(space: Space, shape: Any, dtype: Any) -> ArrayView:
    lengths = [constant_int(n, "an array's shape") for n in (shape if isinstance(shape, tuple) else (shape,))]
    limits.RANK.check(len(lengths))
    if any(n < 1 for n in lengths):
        raise CompileError(
            f"a {space.value} array cannot have the shape {tuple(lengths)}", "Each length must be at least 1."
        )
    dtype = as_dtype(dtype)
    if math.prod(lengths) > i32.max:  # a smaller excess is for the device to report, with its own limit
        (limits.SHARED_BYTES if space is Space.SHARED else limits.LOCAL_BYTES).check(
            math.prod(lengths) * dtype.itemsize
        )
    return ArrayView(new_buffer(dtype, lengths, space))


@intrinsic
def shared(shape: Any, dtype: Any) -> Any:
    """An uninitialised array that the threads of a workgroup share."""
    required_workgroup("shared")
    return _allocate(Space.SHARED, shape, dtype)


@intrinsic
def local(shape: Any, dtype: Any) -> Any:
    """An array of zeros that is private to this thread."""
    array, b = _allocate(Space.LOCAL, shape, dtype), current()

    def zero(indices: tuple[Any, ...]) -> None:
        if len(indices) == array.ndim:
            array.store(indices, 0)
        else:
            with b.counting(array.buffer.shape[len(indices)], "element") as loop:
                zero((*indices, loop.index))

    zero(())
    return array


@intrinsic
def barrier() -> None:
    """Waits for the whole workgroup, and makes its writes to shared and global memory visible to it."""
    required_workgroup("barrier")
    current().emit(ops.BARRIER)


def collective(op: Op, number: object) -> Any:
    required_workgroup(op.name)
    if isinstance(number, Compound):
        return each(lambda component: collective(op, component), number)
    b, value = current(), value_of(number)
    dtype = value.dtype
    if dtype is bool_ and op.combine is ops.ADD:
        dtype = b.python_type(b.default_int)
    # 16-bit floats accumulate in f32 and are rounded once.
    working = f32 if dtype.is_narrow_float else i32 if dtype is bool_ else dtype
    return Scalar(b.cast(b.emit(op, b.cast(value, working)), dtype))


@intrinsic
def group_sum(value: Any) -> Any:
    """The sum of `value` over the workgroup, in every thread."""
    return collective(ops.GROUP_SUM, value)


@intrinsic
def group_min(value: Any) -> Any:
    """The least `value` in the workgroup, in every thread."""
    return collective(ops.GROUP_MIN, value)


@intrinsic
def group_max(value: Any) -> Any:
    """The greatest `value` in the workgroup, in every thread."""
    return collective(ops.GROUP_MAX, value)


@intrinsic
def group_scan(value: Any) -> Any:
    """The sum of `value` over this thread and those before it in the workgroup."""
    return collective(ops.GROUP_SCAN, value)


def _atomic(op: Op, array: Any, index: Any, *values: Any) -> Any:
    if not isinstance(array, ArrayView):
        raise CompileError(
            f"kp.{op}() needs an array, but this is {describe(array)}", f"Write kp.{op}(array, index, ...)."
        )
    if array.buffer.space is Space.LOCAL:
        raise CompileError(f"kp.{op}() needs a global or shared array", "A local array is private: assign to it.")
    if array.dtype.is_complex and op is not ops.ATOMIC_ADD:
        raise CompileError(f"kp.{op}() does not take {array.dtype}", "Only addition can be atomic in each part.")
    if array.dtype.real.kind not in op.kinds:
        hint = "Write x[i] |= v, which is atomic too." if array.dtype is bool_ else "Use an array of integers."
        raise CompileError(f"kp.{op}() does not take {array.dtype}", hint)
    model = next((value for value in values if isinstance(value, Compound)), None)
    if model is None:
        return Scalar(array.write(op, array.element(index), *values))
    elements = iter(array.part(index).elements(model.shape, describe(model)))
    return each(lambda *components: Scalar(array.write(op, next(elements), *components)), *values)


@intrinsic
def atomic_add(array: Any, index: Any, value: Any) -> Any:
    """Adds `value` to `array[index]` in one step, and returns the old element."""
    return _atomic(ops.ATOMIC_ADD, array, index, value)


@intrinsic
def atomic_min(array: Any, index: Any, value: Any) -> Any:
    """Lowers `array[index]` to `value` in one step, and returns the old element."""
    return _atomic(ops.ATOMIC_MIN, array, index, value)


@intrinsic
def atomic_max(array: Any, index: Any, value: Any) -> Any:
    """Raises `array[index]` to `value` in one step, and returns the old element."""
    return _atomic(ops.ATOMIC_MAX, array, index, value)


@intrinsic
def atomic_and(array: Any, index: Any, value: Any) -> Any:
    """Does `array[index] &= value` in one step, and returns the old element."""
    return _atomic(ops.ATOMIC_AND, array, index, value)


@intrinsic
def atomic_or(array: Any, index: Any, value: Any) -> Any:
    """Does `array[index] |= value` in one step, and returns the old element."""
    return _atomic(ops.ATOMIC_OR, array, index, value)


@intrinsic
def atomic_xor(array: Any, index: Any, value: Any) -> Any:
    """Does `array[index] ^= value` in one step, and returns the old element."""
    return _atomic(ops.ATOMIC_XOR, array, index, value)


@intrinsic
def atomic_exchange(array: Any, index: Any, value: Any) -> Any:
    """Stores `value` in `array[index]`, and returns the element that it replaced."""
    return _atomic(ops.ATOMIC_EXCHANGE, array, index, value)


@intrinsic
def atomic_cas(array: Any, index: Any, expected: Any, value: Any) -> Any:
    """Stores `value` if `array[index]` has the bits of `expected`, and returns the old element."""
    return _atomic(ops.ATOMIC_CAS, array, index, expected, value)
