"""A kernel that takes the radix of its pass at run time, so that a new length compiles nothing.

Neighbouring threads have neighbouring columns. On a CPU they are the lanes of a vector, and all do the same, so the
stages need no shuffles. On a GPU, several threads also share each column. Stages alternate between two buffers.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import kernelpy as kp
from kernelpy.lib.fourier import factors, tables
from kernelpy.lib.fourier.butterflies import butterfly, times_minus_i
from kernelpy.lib.fourier.passes import Column, Layout, Numbers, Schedule, Steps, Tables, column_at
from kernelpy.lib.operands import Place

_BUTTERFLIES = tuple((radix, butterfly(radix)) for radix in (8, 4, 2, 3, 5))
_CPU_BLOCK = 8  # elements of a row that move together, so that the compiler transposes them by shuffles
_CPU_COLUMNS = 8  # at least; they fill a cache line
_GPU_COLUMNS = 2
_GPU_THREADS = 256
_GPU_SHARED_BYTES = 32 << 10


class Workgroup(NamedTuple):
    threads: int  # for each column
    columns: int
    largest_radix: int
    largest_prime: int
    block: int

    @staticmethod
    def of(capabilities: kp.Capabilities, dtype: kp.DType) -> Workgroup:
        if capabilities.hides_latency:
            threads, columns, block = min(_GPU_THREADS, capabilities.workgroup_threads) // _GPU_COLUMNS, _GPU_COLUMNS, 1
            shared_bytes = min(capabilities.shared_bytes, _GPU_SHARED_BYTES)
        else:
            threads, columns, block = 1, max(_CPU_COLUMNS, capabilities.vector_bits // dtype.real.bits), _CPU_BLOCK
            shared_bytes = capabilities.shared_bytes
        largest_radix = shared_bytes // (2 * columns * dtype.itemsize)
        return Workgroup(threads, columns, largest_radix, factors.largest_prime(capabilities), block)

    # The rest runs in kernels.

    def wait(self) -> None:
        if self.threads > 1:
            kp.barrier()

    def thread(self) -> Any:
        return kp.local_id(0) if self.threads > 1 else 0


class Buffer(NamedTuple):
    """In a kernel: the elements of this thread's column. Real and imaginary parts lie apart, as vectors need them."""

    memory: Any
    start: Any

    def load(self, t: Any) -> Any:
        at, column = kp.u32(self.start + t), kp.local_id(1)
        return complex(self.memory[at, 0, column], self.memory[at, 1, column])

    def store(self, t: Any, z: Any) -> None:
        at, column = kp.u32(self.start + t), kp.local_id(1)
        self.memory[at, 0, column], self.memory[at, 1, column] = z.real, z.imag


def schedule(group: Workgroup, place: Place, layout: Layout, steps: Steps, numbers: Numbers, given: Tables) -> Schedule:
    """A missing table, or a target that is the source, would be another signature to compile."""
    given = given._replace(roots=tables.all_roots(int(numbers.radix), layout.dtype, place.device))
    missing = [name for name, table in given._asdict().items() if table is None]
    given = given._replace(**{name: tables.placeholder(name, layout.dtype, place.device) for name in missing})
    return Schedule(_kernel(group, layout), (group.threads, int(numbers.columns)), (numbers, given, steps), False)


@cache
def _kernel(group: Workgroup, layout: Layout) -> kp.Kernel:
    read_block, write_block = (group.block if rows else 1 for rows in (layout.reads_rows, layout.writes_rows))

    @kp.kernel(workgroup=(group.threads, group.columns), checked=False, fast_math=True)
    def fft(source: Any, target: Any, numbers: Numbers, tables: Tables, steps: Steps) -> None:
        memory = kp.shared((2 * group.largest_radix, 2, group.columns), layout.dtype.real)
        number, length = numbers.columns.dtype(kp.global_id(1)), kp.u32(numbers.radix)
        column = column_at(number, layout, steps, numbers, tables)
        start = kp.u32(0)
        _read(group, read_block, column, source, Buffer(memory, start))
        for is_second in range(1 + steps.convolves):
            if is_second:
                buffer = Buffer(memory, start)
                for t in range(kp.u32(group.thread()), length, group.threads):
                    buffer.store(t, column.filtered(t, buffer.load(t)))
                group.wait()
            span = kp.u32(1)
            while span < length:
                span *= _stage(group, Buffer(memory, start), Buffer(memory, length - start), tables.roots, length, span)
                start = length - start
                group.wait()
        if number < numbers.columns:
            _write(group, write_block, column, Buffer(memory, start), target)

    return fft


def _read(group: Workgroup, block: int, column: Column, source: Any, buffer: Buffer) -> None:
    def read(t: Any) -> None:
        buffer.store(t, column.read(source, t))

    steps, length = column.steps, kp.u32(column.numbers.radix)
    for t in range(_in_blocks(group, block, length, column.is_read, read), length, group.threads):
        if column.is_read(t):
            read(t)
        else:
            buffer.store(t, 0j)
    if steps.reads_half | steps.chirps_input | steps.twiddles:
        for t in range(kp.u32(group.thread()), length, group.threads):
            if column.is_read(t):
                buffer.store(t, column.prepared(t, buffer.load(t)))
    group.wait()


def _write(group: Workgroup, block: int, column: Column, buffer: Buffer, target: Any) -> None:
    def write(t: Any) -> None:
        column.write(target, t, buffer.load(t))

    steps, length = column.steps, kp.u32(column.numbers.radix)
    if steps.chirps_output | steps.writes_half:
        for t in range(kp.u32(group.thread()), length, group.threads):
            if column.is_written(t):
                buffer.store(t, column.finished(t, buffer.load(t)))
    # A pass that both writes rows and cuts them is the only one, so `stop` is then the whole test.
    stop = min(length, kp.u32(column.numbers.target_length))
    for t in range(_in_blocks(group, block, stop, lambda t: True, write), stop, group.threads):
        if column.is_written(t):
            write(t)


def _in_blocks(group: Workgroup, block: int, length: Any, has: Any, visit: Any) -> Any:
    """Visits the whole blocks of a row, and returns this thread's first element after them."""
    t = kp.u32(group.thread())
    if block > 1:
        while t + block <= length and has(t + block - 1):
            for offset in kp.unroll(range(block)):
                visit(t + offset)
            t += block
    return t


def _stage(group: Workgroup, source: Buffer, target: Buffer, roots: Any, length: Any, span: Any) -> Any:
    """Returns the radix that it chose."""
    rest = length // span
    for radix, transform in _BUTTERFLIES:
        if rest % radix == 0:
            stride, power = length // radix, rest // radix
            for j in range(kp.u32(group.thread()), stride, group.threads):
                k = j % span
                x = [source.load(j + t * stride) for t in range(radix)]
                if span > 1:
                    x = [x[t] * roots[t * k * power] if t else x[t] for t in range(radix)]
                y = transform(x)
                for t in kp.unroll(range(radix)):
                    target.store((j - k) * radix + k + t * span, y[t])
            return kp.u32(radix)
    return _prime_stage(group, source, target, roots, length, span)


def _prime_stage(group: Workgroup, source: Buffer, target: Buffer, roots: Any, length: Any, span: Any) -> Any:
    """The loops of `butterflies._of_odd_prime`."""
    rest, radix = length // span, kp.u32(7)
    while rest % radix != 0:
        radix += 2
    stride, half = length // radix, radix // 2
    sums, differences = [kp.local(group.largest_prime // 2 + 1, roots.dtype) for _ in range(2)]
    for j in range(kp.u32(group.thread()), stride, group.threads):
        k = j % span
        start, power = (j - k) * radix + k, k * (rest // radix)
        first = total = source.load(j)
        for t in range(kp.u32(1), half + 1):
            a, b = [source.load(j + each * stride) * roots[each * power] for each in (t, radix - t)]
            sums[t], differences[t] = a + b, times_minus_i(b - a)
            total += a + b
        target.store(start, total)
        for u in range(kp.u32(1), half + 1):
            even, odd, angle = first, 0j, kp.u32(0)
            for t in range(kp.u32(1), half + 1):
                angle += u * stride
                angle = min(angle, angle - length)  # modulo the length, since they are unsigned
                even += sums[t] * roots[angle].real
                odd += differences[t] * roots[angle].imag
            target.store(start + u * span, even + odd)
            target.store(start + (radix - u) * span, even - odd)
    return radix
