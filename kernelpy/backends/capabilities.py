"""What a device can do, for code that chooses a schedule."""

from __future__ import annotations

from dataclasses import dataclass

from kernelpy.ir.ops import SUBGROUP_SIZE
from kernelpy.ir.types import DType


@dataclass(frozen=True, eq=False, kw_only=True)
class Capabilities:
    """The facts about a device on which a schedule may depend. The defaults describe a portable GPU.

    A device has one such record, which hashes by identity, so it is a cheap key for a cache of plans.
    """

    workgroup_threads: int  # the largest workgroup that every kernel may have
    shared_bytes: int  # the shared memory that a workgroup may have
    max_arrays: int | None = None  # how many arrays a kernel may take, if there is a limit
    subgroup_size: int = SUBGROUP_SIZE
    cores: int | None = None  # a CPU's worker threads or a GPU's multiprocessors, if the driver tells
    vector_bits: int = 0  # the width of the SIMD registers whose lanes are neighbouring threads; 0 under SIMT
    hides_latency: bool = True  # a core switches among many resident threads, rather than count on a prefetcher
    on_chip_shared_memory: bool = True  # shared memory is a scratchpad, rather than ordinary cached memory
    tiles_in_registers: bool = True  # a tile is spread over a workgroup's registers, rather than kept in a core's cache
    matrix_dtypes: frozenset[DType] = frozenset()  # the operands of its matrix instructions; f32 stands for TF32
    accumulator_bytes: int = 64 << 10  # of products' results, that a workgroup's registers hold without spills
    forward_progress: bool = False  # a workgroup may spin until one that started earlier has written
    fast_atomics: bool = True  # a subgroup's atomics are issued together, rather than one lane at a time
    adds_doubles: bool = False  # it has an atomic addition of f64
    fast_exp_keeps_nan: bool = False  # `exp` of NaN is NaN even under `fast_math`
    host_memory: bool = False  # its arrays and NumPy's can share memory
