"""Runs the passes, and joins the two sides of a workgroup."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelpy.analysis.effects import memory_bytes
from kernelpy.backends.cuda.architectures import Architecture
from kernelpy.backends.cuda.tensor_cores import clusters, ptx
from kernelpy.backends.cuda.tensor_cores.accumulating import add_in_memory
from kernelpy.backends.cuda.tensor_cores.allocation import (
    ALIGNMENT,
    Allocation,
    allocate,
    share_rings,
    single_stages,
    usual_bytes,
)
from kernelpy.backends.cuda.tensor_cores.consumer import Consumer
from kernelpy.backends.cuda.tensor_cores.copies import suits_tma
from kernelpy.backends.cuda.tensor_cores.deepening import deepen_products
from kernelpy.backends.cuda.tensor_cores.epilogues import split_epilogues
from kernelpy.backends.cuda.tensor_cores.instructions import instructions_of
from kernelpy.backends.cuda.tensor_cores.layouts import Prefetching, assign_layouts
from kernelpy.backends.cuda.tensor_cores.loads import share_factors, sink_rows
from kernelpy.backends.cuda.tensor_cores.lookahead import look_ahead
from kernelpy.backends.cuda.tensor_cores.maps import Maps, TensorMap
from kernelpy.backends.cuda.tensor_cores.overlaps import chain_products, read_totals_first
from kernelpy.backends.cuda.tensor_cores.pipelining import pipeline
from kernelpy.backends.cuda.tensor_cores.producer import Producer
from kernelpy.backends.cuda.tensor_cores.registers import WARP, WARPGROUP, result_registers, warpgroups_for
from kernelpy.backends.cuda.tensor_cores.reshaping import Shaped, Table, best_orientation, coarsened, spare_tilings
from kernelpy.backends.cuda.tensor_cores.schedules import (
    CLUSTER,
    Schedule,
    each_thread_of_the_grid,
    plan_schedule,
)
from kernelpy.backends.cuda.tensor_cores.selection import Obstacles, choose, select_instructions
from kernelpy.backends.cuda.tensor_cores.side import Side, Workgroup
from kernelpy.backends.cuda.tensor_cores.stages import open_barriers
from kernelpy.backends.cuda.tensor_cores.stores import staged_stores
from kernelpy.backends.cuda.tensor_cores.warps import may_diverge, specialise_warps
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Id, If, Instr, Program, Space, const, fixed_buffer, position
from kernelpy.ir.tiles import MaskedGather, Move
from kernelpy.ir.traversal import all_blocks, instructions
from kernelpy.ir.types import i32, u8
from kernelpy.ir.verifier import verify
from kernelpy.passes.reciprocals import multiply_by_reciprocals
from kernelpy.passes.tiles.indices import Index
from kernelpy.passes.tiles.masks import skip_open_masks
from kernelpy.passes.tiles.transposes import absorb_transposes

# Of a consumer and of the producer, for this many warpgroups of consumers. A gather keeps an address for each row.
_REGISTERS = {2: (224, 56), 3: (160, 32)}
_REGISTERS_WITH_GATHERS = {2: (208, 88), 3: (152, 56)}
_REGISTERS_FOR_MANY_RESULTS = {**_REGISTERS, 2: (232, 40)}
_FEW_RESULTS, _MANY_RESULTS = 64, 160
_FEW_ROWS = 32
# To fit shared memory. In the last, reductions and transposes stage an eighth as much.
_ATTEMPTS = (Prefetching.ALL, 1), (Prefetching.IN_LOOPS, 1), (Prefetching.NONE, 8)


@dataclass(frozen=True)
class Pipeline:
    """What a kernel on the tensor cores needs from its launch."""

    architecture: Architecture
    maps: Sequence[TensorMap]
    schedule: Schedule | None  # if warps are specialised. The workgroups then share out the grid.
    summary: Sequence[str]  # for `Kernel.explain`


class Lowered(NamedTuple):
    program: Program
    pipeline: Pipeline | None  # if some product uses the tensor cores
    obstacles: Obstacles


def lower_for_tensor_cores(program: Program, architecture: Architecture) -> Lowered:
    diverges = may_diverge(program)  # then only single warps can multiply
    table = [
        row
        for row in instructions_of(architecture)
        if not (diverges and row.is_asynchronous) and (program.fast_math or not row.most_terms)
    ]
    may_specialise = architecture.has_async_copies and not diverges and program.grid[0].dtype is i32
    as_written = Shaped(program, (1,) * len(program.grid))
    oriented = as_written._replace(program=best_orientation(program, table))
    may_coarsen = may_specialise and architecture.is_hopper and not choose(oriented.program, table)[1]
    best = coarsened(oriented.program, table, architecture) if may_coarsen else oriented
    for shaped in dict.fromkeys([best, oriented, as_written]):
        if (lowered := _lower(shaped, table, architecture, may_specialise)).pipeline:
            break
    return lowered


def _lower(shaped: Shaped, table: Table, architecture: Architecture, may_specialise: bool) -> Lowered:
    program = shaped.program
    chosen, obstacles = choose(program, table)
    if not chosen:
        return Lowered(program, None, obstacles)
    selected = select_instructions(program, chosen, architecture.shared_bytes)
    selected = add_in_memory(selected) if architecture.is_hopper else selected
    selected = share_factors(deepen_products(absorb_transposes(selected)))
    split = split_epilogues(selected)
    for prefetching, thrift in _ATTEMPTS:
        placed = assign_layouts(split, prefetching, has_producer=may_specialise)
        verify(placed)
        if prefetching is Prefetching.ALL and usual_bytes(placed) > architecture.shared_bytes:
            continue
        lowering = _Lowering(placed, selected, shaped, architecture, may_specialise, thrift)
        if max(shaped.coarsening) > 1 and not lowering.has_producer:  # only a schedule would launch fewer threads
            return Lowered(program, None, obstacles)
        # A trial finds how much shared memory the consumers take for their reductions and transposes.
        least = single_stages(placed, lowering.hosts, has_producer=lowering.has_producer)
        trial = lowering.run(least)
        needed = memory_bytes(trial[0].body, Space.SHARED) + ALIGNMENT
        if (spare := architecture.shared_bytes - needed) >= 0:
            final = lowering.run(lowering.allocate(least.nbytes + spare)) if lowering.has_producer else trial
            return Lowered(*final, obstacles)
    reason = f"the kernel would need {needed} bytes of shared memory, and the limit is {architecture.shared_bytes}"
    return Lowered(program, None, dict.fromkeys(chosen, reason) | obstacles)


class _Lowering:
    def __init__(
        self,
        program: Program,
        unsplit: Program,
        shaped: Shaped,
        architecture: Architecture,
        may_specialise: bool,
        thrift: int,
    ) -> None:
        """`unsplit` still has one store where an epilogue now has one for each part."""
        self.program, self.architecture, self.thrift = program, architecture, thrift
        instrs = list(instructions(program.body))
        moved = {x.layout: Move.of(x.args).tile for x in instrs if x.op is ops.ASYNC_COPY}
        self.copies = {layout: load for layout, load in moved.items() if layout and isinstance(load, Instr)}
        self.has_producer = may_specialise and bool(self.copies)
        self.checks_tiles = any(x.op is ops.CHECK and x.shape for x in instrs)
        heights = [x.shape[0] for x in instrs if x.op in (ops.MMA, ops.TILE_DOT)]
        converted = [Move.of(x.args).tile_shape[0] for x in instrs if x.op is ops.CONVERT_LAYOUT and x.layout]
        self.warpgroups = max(warpgroups_for(max(heights)), min(2, warpgroups_for(max(converted, default=1))))
        schedule = plan_schedule(program, shaped.coarsening)
        # Stores and clusters gain only if the workgroup can meanwhile start on its next thread of the grid.
        has_tma = self.has_producer and schedule.is_persistent and architecture.is_hopper
        self.stores = staged_stores(unsplit, self.warpgroups) if has_tma else {}
        axes = spare_tilings(shaped.program, shaped.coarsening) if has_tma and self.warpgroups > 1 else {}
        self.multicast = clusters.find_multicast(program, list(axes))
        self.schedule = schedule._replace(cluster_axis=self.multicast.axis)
        # The tiles of a ring must be filled alike, since that decides who arrives at its barriers, and the fences.
        alike = [x for x, load in self.copies.items() if suits_tma(load) and x not in self.multicast.tiles]
        self.hosts = share_rings(program, alike) if self.has_producer else {}

    def allocate(self, room: int) -> Allocation:
        gathers = any(map(MaskedGather.of, self.copies.values()))  # and needs room for its cache
        return allocate(
            self.program,
            room,
            dict(self.stores.values()),
            self.hosts,
            fills_core=self.warpgroups > 1 and not gathers,
            is_persistent=self.schedule.is_persistent,
        )

    def run(self, allocation: Allocation) -> tuple[Program, Pipeline]:
        program, memory = self.program, fixed_buffer(u8, "stages", Space.SHARED, [allocation.nbytes], i32)
        maps = Maps(program.slots)
        stores = {array: store.layout for array, store in self.stores.items() if store.layout in allocation.rings}
        group = Workgroup(
            self.architecture,
            allocation,
            memory,
            maps,
            self.copies,
            stores,
            self.multicast.tiles,
            self.checks_tiles,
            self.thrift,
        )
        if self.has_producer:
            lowered = replace(self.specialised(group), slots=maps.slots)
        else:
            consumer = Consumer(skip_open_masks(program), group, self.warpgroups, has_producer=False)
            consumer.begin()
            lowered = consumer.run()
        used = dict.fromkeys(str(x.target) for x in instructions(program.body) if x.op is ops.MMA)
        stages = (f"{layout.name}[{ring.stages}]" for layout, ring in allocation.rings.items())
        copier = "a warpgroup of their own, ahead of time" if self.has_producer else "the warps that multiply"
        summary = [f"tensor cores: {', '.join(used)}", f"copies: by {copier}, to stages {', '.join(stages)}"]
        if (joined := math.prod(self.schedule.coarsening)) > 1:
            summary.append(f"tiles: those of {joined} neighbouring threads are joined")
        if shared := [layout.name for layout in allocation.rings if layout in self.multicast.tiles]:
            summary.append(f"clusters: two workgroups share each copy of {' and '.join(shared)}")
        schedule = self.schedule if self.has_producer else None
        return lowered, Pipeline(self.architecture, [*maps.made.values()], schedule, summary)

    def specialised(self, group: Workgroup) -> Program:
        copying, multiplying = specialise_warps(self.program)
        rings = group.allocation.rings
        multiplying = read_totals_first(sink_rows(multiplying))
        multiplying = skip_open_masks(look_ahead(multiplying, rings, self.warpgroups))
        multiplying = pipeline(chain_products(multiplying), rings, self.warpgroups)
        consumer = Consumer(multiplying, group, self.warpgroups, has_producer=True)
        producer = Producer(multiply_by_reciprocals(copying), group, has_few_registers=self.warpgroups > 1)
        results = max(result_registers(block, self.warpgroups) for block in all_blocks(self.program.body))
        shares = _REGISTERS_FOR_MANY_RESULTS if results >= _MANY_RESULTS else _REGISTERS
        gathered_rows = max((x.shape[0] for x in producer.gathers), default=0)
        if gathered_rows > _FEW_ROWS:
            shares = _REGISTERS_WITH_GATHERS if results > _FEW_RESULTS else {}
        registers = shares.get(self.warpgroups) if self.architecture.is_hopper else None
        b, threads = Builder(), consumer.threads + WARPGROUP
        thread = Index(b, position(Id.LOCAL, 0, i32, (threads,)))
        with b.when(thread.equals(0)):
            for ring, layout in {ring: layout for layout, ring in rings.items()}.items():
                warps = consumer.threads // WARP * (CLUSTER if layout in group.multicast else 1)
                open_barriers(b, group.base(b), ring, WARPGROUP, warps)
            if self.architecture.is_hopper:  # a fence over all memory, or one for each, would take microseconds
                ptx.fence_proxy(b)
        b.emit(ops.BARRIER)
        if group.multicast:
            clusters.synchronise(b)
        consumer.thread = consumer.index(thread.value)
        producer.thread = producer.index(thread.value) % WARPGROUP
        self.spread(consumer, registers and f"inc.sync.aligned.u32 {registers[0]}")
        self.spread(producer, registers and f"dec.sync.aligned.u32 {registers[1]}")
        b.add(If(thread < consumer.threads, consumer.b.block, producer.b.block))
        grid = (*self.program.grid, const(i32, threads))
        return replace(self.program, body=b.block, grid=grid, workgroup=(threads,), hardware_threads=threads)

    def spread(self, side: Side, registers: str | None) -> None:
        verify(side.program)
        if registers:
            ptx.run(side.b, f"setmaxnreg.{registers};")
        side.begin()
        with each_thread_of_the_grid(side, self.schedule):
            side.block(side.program.body)
        side.end()
