"""The order of the passes."""

from __future__ import annotations

from functools import partial

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.uniformity import check_collectives
from kernelpy.ir.nodes import Program
from kernelpy.ir.verifier import verify
from kernelpy.passes.atomics import lower_atomics
from kernelpy.passes.collectives import lower_collectives
from kernelpy.passes.combining.driver import combine_updates, make_room_for_tables
from kernelpy.passes.dead_code import remove_dead_code
from kernelpy.passes.expand import expand
from kernelpy.passes.faults import contain_faults
from kernelpy.passes.fence_abs import fence_abs
from kernelpy.passes.jumps import remove_scopes
from kernelpy.passes.linear_grid import linearise_grid
from kernelpy.passes.normalise_loops import normalise_loops
from kernelpy.passes.offsets import flatten_indices
from kernelpy.passes.packing.coarsening import coarsen_threads
from kernelpy.passes.packing.merging import merge_accesses, merge_parts
from kernelpy.passes.packing.read_ahead import read_ahead
from kernelpy.passes.packing.rejoining import rejoin_words
from kernelpy.passes.packing.unrolling import unroll_row_loops
from kernelpy.passes.python_floats import fix_float_widths
from kernelpy.passes.python_integers import fix_integer_widths
from kernelpy.passes.simplify import clean_up, simplify
from kernelpy.passes.target import Library, Target
from kernelpy.passes.tiles.fusion import fuse_tiles
from kernelpy.passes.tiles.products import to_elements, to_registers
from kernelpy.passes.tiles.rules import check_tiles, has_tiles
from kernelpy.passes.unroll import unroll_barrier_loops
from kernelpy.passes.vjp.sums import add_partial_sums_atomically


def fix_widths(program: Program, assumptions: Assumptions) -> Program:
    """Gives Python's numbers fixed types. Every later stage, and the interpreter, starts from the result."""
    return fix_float_widths(fix_integer_widths(program, assumptions))


def optimise(program: Program) -> Program:
    """The steps that are the same for every device. No later pass raises a `CompileError`."""
    verify(program)
    program = remove_scopes(program)
    if has_tiles(program):
        check_tiles(program)
        return fuse_tiles(clean_up(program))
    if program.workgroup is not None:
        check_collectives(program)
        program = unroll_barrier_loops(clean_up(program))
    return clean_up(program)


def interpretable(program: Program) -> Program:
    """The program as written, except that the interpreter has no tiles."""
    return to_elements(program) if has_tiles(program) else program


def lower(program: Program, target: Target, library: Library) -> Program:
    """Takes an optimised program to one that `target` can print statement by statement."""
    if had_tiles := has_tiles(program):
        in_registers = partial(to_registers, shared_bytes=target.most_shared_bytes, shuffle_width=target.shuffle_width)
        program = clean_up((target.lower_tiles or in_registers)(program))
    else:
        program = lower_collectives(program, target.shuffle_width)
    if target.is_gpu and (had_tiles or program.hardware_threads):  # its layouts are already chosen
        program = rejoin_words(merge_accesses(simplify(program), target, also_words=had_tiles))
        program = add_partial_sums_atomically(program)
    elif target.is_gpu:
        program = coarsen_threads(make_room_for_tables(program, target), target)
        program = merge_accesses(simplify(program), target)
        program = read_ahead(unroll_row_loops(program, target))
        program = add_partial_sums_atomically(combine_updates(program, target))
    if target.is_gpu:
        program = merge_parts(program, target)
    program = clean_up(expand(lower_atomics(program, target), target, library))
    program = flatten_indices(normalise_loops(program), is_wide=target.has_wide_offsets, is_planar=not target.is_gpu)
    program = contain_faults(program, target)
    if target.is_gpu and not program.hardware_threads:
        program = linearise_grid(program, target)
    program = remove_dead_code(simplify(program))
    if target.is_gpu:
        program = fence_abs(program)
    verify(program)
    return program
