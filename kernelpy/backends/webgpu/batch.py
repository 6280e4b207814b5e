"""Gathers dispatches into one submission, which costs far more than any of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import wgpu
from wgpu.backends.wgpu_native._ffi import ffi, lib

from kernelpy.backends.webgpu import failures

MAX_ARGUMENT_BYTES = 16 << 10
_RING_BYTES = 128 << 10
_MAX_DISPATCHES = 64  # the GPU idles while the first are gathered
_MAX_HELD_COMMANDS = 256
_MAX_GROUPS = 1 << 17  # with this much to do, the GPU had better start

Command = Callable[[Any], None]  # adds itself to a command encoder
# A pipeline, a bind group, the offset of its arguments, its workgroups, and perhaps their counts along x, y and z.
_Dispatch = tuple[Any, Any, int, int, tuple[int, ...]]


class Batch:
    """Each dispatch finds its arguments at its own offset in one uniform buffer."""

    def __init__(self, device: Any, name: str) -> None:
        self._device, self._name = device, name
        self._alignment = device.limits["min-uniform-buffer-offset-alignment"]
        self._widest = device.limits["max-compute-workgroups-per-dimension"]
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        self.uniform = device.create_buffer(size=_RING_BYTES + MAX_ARGUMENT_BYTES, usage=usage)
        self._arguments = bytearray()
        self._commands: list[Command] = []
        self._dispatches: list[_Dispatch] = []  # these follow the commands
        self._groups = 0
        self.is_held = False  # until the next submission, which then starts only when it must
        self.urgent: WeakSet[Any] = WeakSet()  # bind groups with a buffer that others may use at any moment
        self._recording: list[Command] | None = None

    def padded(self, nbytes: int) -> int:
        """The size to which a dispatch's arguments must be padded."""
        return int(-(-nbytes // self._alignment) * self._alignment)

    def add(
        self, pipeline: Any, bind_group: Any, arguments: bytes, groups: int, along_axes: tuple[int, ...] = ()
    ) -> None:
        self._dispatches.append((pipeline, bind_group, len(self._arguments), groups, along_axes))
        self._arguments += arguments
        self._groups += groups
        if bind_group in self.urgent:
            self.submit()
        elif (
            len(self._dispatches) == _MAX_DISPATCHES or self._groups > _MAX_GROUPS or len(self._arguments) > _RING_BYTES
        ):
            self.start()

    def enqueue(self, *commands: Command) -> None:
        """Ends the compute pass, and adds these after it."""
        if self._dispatches:
            self._commands.append(partial(self._encode_pass, self._dispatches))
            self._dispatches = []
        self._commands += commands

    def start(self) -> None:
        """Submits, unless the batch is held and has room."""
        if not self.is_held or len(self._arguments) > _RING_BYTES or len(self._commands) > _MAX_HELD_COMMANDS:
            self.submit()

    def submit(self) -> None:
        self.enqueue()
        if not self._commands:
            return
        commands, arguments = self._commands, self._arguments
        self._commands, self._arguments, self._groups, self.is_held = [], bytearray(), 0, False
        if self._recording is not None:
            self._recording += [self._restoring(arguments), *commands] if arguments else commands
            return
        try:
            encoder = self._device.create_command_encoder()
            for command in commands:
                command(encoder)
            if arguments:
                self._device.queue.write_buffer(self.uniform, 0, arguments)
            self._device.queue.submit([encoder.finish()])
        except wgpu.GPUError as error:
            raise failures.translated(self._name, "submit its launches", error) from error

    def record(self, work: Callable[[], None]) -> Sequence[Command]:
        """What `work` would have submitted, for `replay`."""
        self.submit()
        recorded: list[Command] = []
        self._recording = recorded
        try:
            work()
            self.submit()
        finally:
            self._recording, self._commands, self._dispatches, self._arguments = None, [], [], bytearray()
        return recorded

    def replay(self, recorded: Sequence[Command]) -> None:
        """WebGPU lets a command buffer run only once, so the commands are encoded again."""
        self.enqueue(*recorded)
        self.submit()  # at once, since they overwrite the uniform buffer

    def _restoring(self, arguments: bytearray) -> Command:
        """Refills the uniform buffer from within a submission, so that one can hold any number of dispatches."""
        kept = self._device.create_buffer_with_data(data=arguments, usage=wgpu.BufferUsage.COPY_SRC)
        return lambda encoder: encoder.copy_buffer_to_buffer(kept, 0, self.uniform, 0, kept.size)

    def _encode_pass(self, dispatches: Sequence[_Dispatch], encoder: Any) -> None:
        compute, current = encoder.begin_compute_pass(), None
        # wgpu's Python wrappers would double the cost of a dispatch. Errors are reported by `finish` either way.
        handle, offsets = compute._internal, ffi.new("uint32_t[1]")
        for pipeline, bind_group, offsets[0], groups, along_axes in dispatches:
            if pipeline is not current:
                lib.wgpuComputePassEncoderSetPipeline(handle, (current := pipeline)._internal)
            lib.wgpuComputePassEncoderSetBindGroup(handle, 0, bind_group._internal, 1, offsets)
            rows = -(-groups // self._widest)
            lib.wgpuComputePassEncoderDispatchWorkgroups(handle, *along_axes or (-(-groups // rows), rows, 1))
        compute.end()
