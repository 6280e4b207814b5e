"""Lets an array library skip its own Python when it calls a function again on arrays of the same layouts.

A call such as `lib.matmul(a, b)` spends most of its time deciding what to launch. `tracer.py` watches one call, and
writes a *trace*: Python that only allocates, makes views and launches. `traced.py` runs that for an op. For a whole
step, `programs.py` also replays as graphs the launches whose arguments do not change, and `placement.py` packs the
temporaries.
"""

from kernelpy.interop.traces.placement import ProgramMemory
from kernelpy.interop.traces.programs import Program
from kernelpy.interop.traces.traced import Traced, call_traced
from kernelpy.runtime.arrays.descriptors import ArrayDescriptor as Descriptor
from kernelpy.runtime.arrays.descriptors import contiguous, reshaped, transposed

__all__ = ["Descriptor", "Program", "ProgramMemory", "Traced", "call_traced", "contiguous", "reshaped", "transposed"]
